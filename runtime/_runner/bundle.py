"""Gathers the runner and all that it loads in a folder that can be moved to a machine with no Python."""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from scriptoptim._native.toolchain import BuildError
from scriptoptim._runner.build import RUNNER, build_movable_runner, build_runner

_LIBRARIES = "lib"
# The C library must be that of the machine's own loader.
_GLIBC = re.compile(r"(ld-|ld64|lib(c|m|mvec|dl|rt|pthread|util|resolv)\.so)")


def check_bundle(folder: Path, artifacts: Sequence[Path]) -> None:
    """Raises ValueError if `write_bundle` would overwrite something, or has nowhere to write."""
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"cannot bundle into {folder}: it exists and is not an empty folder")
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"cannot bundle into {folder}: {nearest} is not a folder that can be written")
    names = [RUNNER, _LIBRARIES]
    for artifact in artifacts:
        if artifact.name in names:
            raise ValueError(f"cannot bundle {artifact}: the bundle already has a '{artifact.name}'")
        names.append(artifact.name)


def _needed_libraries(program: Path) -> dict[str, Path]:
    try:
        listing = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"cannot list the runner's libraries with ldd: {error}") from None
    if missing := re.findall(r"(\S+) => not found", listing):
        raise BuildError(f"the runner needs {', '.join(missing)}, which ldd does not find")
    found = re.findall(r"^\s*([^/\s]+) => (.+) \(0x", listing, re.MULTILINE)
    return {name: Path(path) for name, path in found if not _GLIBC.match(name)}


def write_bundle(folder: Path, artifacts: Sequence[Path], kernels: Iterable[Path]) -> Path:
    """Returns the path of the bundle's runner. A failure leaves nothing behind."""
    libraries = folder / _LIBRARIES
    copies = {libraries / name: path for name, path in _needed_libraries(build_runner()).items()}
    copies |= {libraries / "kernels" / kernel.name: kernel for kernel in kernels}
    copies |= {folder / artifact.name: artifact for artifact in artifacts}
    # Last, so that a bundle that has a runner is whole.
    copies[folder / RUNNER] = build_movable_runner()
    check_bundle(folder, artifacts)
    existed = folder.exists()
    try:
        for target, source in copies.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
    except BaseException:
        shutil.rmtree(libraries if existed else folder, ignore_errors=True)
        for target in copies:
            with contextlib.suppress(OSError):
                target.unlink()
        raise
    return folder.absolute() / RUNNER
