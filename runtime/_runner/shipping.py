"""What bundles and SDKs share: a new folder that fills whole or not at all, and stripped libraries."""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from scriptoptim._native import places
from scriptoptim._native.errors import BuildError

# The C library must be that of the machine's own loader, and the GPU's driver that of its kernel.
_MACHINES_OWN = re.compile(r"(ld-|ld64|lib(c|m|mvec|dl|rt|pthread|util|resolv|cuda)\.so)")
# What a run on a GPU opens by name: the back end, its linear algebra, and torch's link to NVRTC.
_GPU_LIBRARIES = ("libtorch.so", "libtorch_cuda_linalg.so", "libcaffe2_nvrtc.so")
# Kernels and the native library are stripped already, and end in a checksum. Third parties' stay as they are.
_TO_STRIP = re.compile(r"scriptoptim-run|lib(scriptoptim|torch\w*|c10\w*)\.so")


def check_folder(folder: Path, gpu: bool) -> None:
    """Raises ValueError if filling it would overwrite something, or there is nowhere to write."""
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"cannot write into {folder}: it exists and is not an empty folder")
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"cannot write into {folder}: {nearest} is not a folder that can be written")
    if gpu and torch.version.cuda is None:
        raise ValueError(f"cannot build for a GPU: torch {torch.__version__} is not built for CUDA")


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[None]:
    """If the block fails, the folder is as it was: empty, or not there."""
    check_folder(folder, False)
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        for path in list(folder.iterdir()) if existed else [folder]:
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
        raise


def _tool(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise BuildError(f"cannot find {command[0]}: install binutils, and the C library's ldd") from None
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", "") or error
        raise BuildError(f"cannot run {command[0]} on {command[-1]}: {cause}".strip()) from None


def _loaded_by(program: Path) -> dict[str, Path]:
    listing = _tool("ldd", program)
    if missing := [
        name for name in re.findall(r"(\S+) => not found", listing) if not _MACHINES_OWN.match(name)
    ]:
        raise BuildError(f"{program.name} needs {', '.join(missing)}, which ldd does not find")
    found = re.findall(r"^\s*([^/\s]+) => (.+) \(0x", listing, re.MULTILINE)
    return {name: Path(path) for name, path in found if not _MACHINES_OWN.match(name)}


def _gpu_libraries() -> dict[str, Path]:
    libraries = {name: places.TORCH / "lib" / name for name in _GPU_LIBRARIES}
    for root in list(libraries.values()):
        libraries |= _loaded_by(root)
    # NVRTC and cuDNN open their own parts by name.
    for name, parts in (("libnvrtc.so", "libnvrtc-builtins.so*"), ("libcudnn.so", "libcudnn_*.so*")):
        for path in [path for key, path in libraries.items() if key.startswith(name)]:
            libraries |= {part.name: part for part in path.parent.glob(parts)}
    return libraries


def needed_libraries(program: Path, gpu: bool) -> dict[str, Path]:
    """By the names under which they are loaded."""
    return (_gpu_libraries() if gpu else {}) | _loaded_by(program)


def copy_stripped(copies: Mapping[Path, Path]) -> None:
    """Copies each value to its key, in order."""
    for target, source in copies.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)
        if _TO_STRIP.fullmatch(target.name):
            _tool("strip", "--strip-unneeded", target.absolute())
