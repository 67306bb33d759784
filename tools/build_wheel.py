"""Packs the sources with all that they would otherwise compile on this torch. tools/wheel runs this."""

import logging
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from scriptoptim._facts import Source
from scriptoptim._native import cache, places
from scriptoptim._native.errors import BuildError
from scriptoptim._optim.engines import template_of
from scriptoptim._optim.shards.deputies import spec_of_round
from scriptoptim._optim.shards.ways import usual_rounds
from scriptoptim._optim.spec import Spec
from scriptoptim._runner import build, licences, shipping
from scriptoptim._sdk.kernels import build_for_any_cpu
from scriptoptim._sdk.makers import built_in_specs

ROOT = Path(__file__).resolve().parent.parent


def _sources(specs: dict[str, Spec]) -> Iterator[tuple[str, Source]]:
    for name, spec in specs.items():
        yield name, template_of(spec).part
        for number, text in enumerate(usual_rounds(spec)):
            yield f"{name}, round {number}", template_of(spec_of_round(spec.name, text)).part


def _fill(package: Path, specs: dict[str, Spec]) -> None:
    folder = package / places.shipped_dir().relative_to(places.PACKAGE)
    files = [build.build_runner(), build.build_package() / build.LIBRARY]
    files += [cache.build_library(), cache.build_cuda_library()]
    copies = {folder / path.name: path for path in files}
    copies |= {folder / "kernels" / path.name: path for path in build_for_any_cpu(dict(_sources(specs)))}
    shipping.copy_stripped(copies)
    licences.write_licences(folder / "licences", {})


def _stage(folder: Path) -> None:
    for name in ("runtime", "scripted"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)


def main(out: Path, specs: dict[str, Spec]) -> None:
    if places.PACKAGE.resolve() != ROOT / "runtime":
        sys.exit(f"tools/wheel: this environment has another scriptoptim: run pip install -e '{ROOT}[wheel]'")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        _stage(stage := Path(scratch))
        _fill(stage / "runtime", specs)
        # So that pip refuses it where the C library is older.
        glibc = os.confstr("CS_GNU_LIBC_VERSION").split()[1].replace(".", "_")
        tag = f"--build-option=--plat-name=manylinux_{glibc}_{platform.machine()}"
        pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"]
        subprocess.run([*pip, "--config-settings", tag, "--wheel-dir", stage / "dist", stage], check=True)
        (wheel,) = (stage / "dist").iterdir()
        print(shutil.move(wheel, out.absolute() / wheel.name))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("scriptoptim").setLevel(logging.INFO)
    try:
        main(Path(sys.argv[1]), built_in_specs())
    except (BuildError, OSError) as error:
        sys.exit(f"tools/wheel: {error}")
