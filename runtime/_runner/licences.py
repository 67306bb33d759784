"""Gathers the licences of what a bundle, an SDK or a wheel holds."""

import importlib.metadata
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from scriptoptim._native import places

# torch's wheel has libgomp and none of its terms, and a system keeps libstdc++'s wherever it likes.
_OF_GCC = re.compile(r"lib(gomp|stdc\+\+|gcc_s|gfortran)\b")
_LICENCE = re.compile(r"licen[cs]e|notice|copying", re.IGNORECASE)


def _copy_from(package: importlib.metadata.Distribution, folder: Path) -> None:
    for file in package.files or ():
        if file.parts[0].endswith(".dist-info") and _LICENCE.search(inner := "/".join(file.parts[1:])):
            target = folder / package.name / inner.removeprefix("licenses/")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file.locate(), target)


def write_licences(folder: Path, libraries: Iterable[str]) -> None:
    """Of the libraries with these names, and always of scriptoptim and torch."""
    packages = {name: importlib.metadata.distribution(name) for name in ("scriptoptim", "torch")}
    owners = {
        file.name: package
        for package in importlib.metadata.distributions(path=[str(places.TORCH.parent)])
        for file in package.files or ()
        if file.name.startswith("lib") and ".so" in file.name
    }
    lines = ["scriptoptim's own files: scriptoptim/, and torch/ for the code of torch's headers in them"]
    for name in sorted(name for name in libraries if not name.startswith("libscriptoptim")):
        if _OF_GCC.match(name):
            shutil.copytree(places.PACKAGE / "licences", folder / "gcc", dirs_exist_ok=True)
            lines.append(f"{name}: gcc/. Its source is GCC's, at https://gcc.gnu.org")
        elif owner := owners.get(name):
            packages[owner.name] = owner
            lines.append(f"{name}: {owner.name}/")
        else:
            lines.append(f"{name}: not from a Python package. Add its licence before you pass this folder on")
    for package in packages.values():
        _copy_from(package, folder)
    (folder / "README.txt").write_text("\n".join(["Where each file's terms are.", "", *lines, ""]))
