"""Gathers the licences of what a bundle, an SDK or a wheel holds."""

import importlib.metadata
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from scriptoptim._native import places

# torch's wheel has libgomp and none of its terms, and a system keeps libstdc++'s wherever it likes.
_OF_GCC = ("libgomp", "libstdc++", "libgcc_s", "libgfortran")
# In a package's metadata, or at the top of a checkout or of one of NVIDIA's folders.
_PLACES = r"[^/]+-info/(?:licenses/)?|(?:nvidia/\w+/)?(?=[^/]+$)"
_LICENCE = re.compile(rf"(?:{_PLACES})(.*(?:licen[cs]e|notice|copying).*)", re.IGNORECASE)
_UNKNOWN = "its licence was not found. Add it before you pass this folder on"


def _copy_from(package: importlib.metadata.Distribution, folder: Path) -> str:
    """Returns where they are."""
    if not (folder / package.name).exists():
        for file in package.files or ():
            if found := _LICENCE.fullmatch(str(file)):
                (target := folder / package.name / found[1]).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file.locate(), target)
    return f"{package.name}/" if (folder / package.name).exists() else _UNKNOWN


def write_licences(folder: Path, libraries: Mapping[str, Path]) -> None:
    """Of these libraries, by the names that they have there, and always of scriptoptim and torch."""
    folder.mkdir(parents=True)
    owners = {
        Path(file.locate()).resolve(): package
        for package in (importlib.metadata.distributions() if libraries else ())
        for file in package.files or ()
        if file.name.startswith("lib") and ".so" in file.name
    }
    ours, torchs = (_copy_from(importlib.metadata.distribution(n), folder) for n in ("scriptoptim", "torch"))
    lines = [f"scriptoptim's own files: {ours}", f"torch's headers, and their code in those files: {torchs}"]
    for name, path in sorted(libraries.items()):
        if name.startswith(_OF_GCC):
            shutil.copytree(places.PACKAGE / "licences", folder / "gcc", dirs_exist_ok=True)
            lines.append(f"{name}: gcc/. Its source is GCC's, at https://gcc.gnu.org")
        elif not name.startswith("libscriptoptim"):
            owner = owners.get(path.resolve())
            lines.append(f"{name}: {_copy_from(owner, folder) if owner else _UNKNOWN}")
    (folder / "README.txt").write_text("\n".join(["Where each file's terms are.", "", *lines, ""]))
