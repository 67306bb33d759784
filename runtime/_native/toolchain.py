"""Compiles C++ against the installed torch, into a cache that processes share."""

import contextlib
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from scriptoptim._native.errors import BuildError
from scriptoptim._native.places import SHIPPED, SOURCES, TORCH, shipped_dir


def compiler() -> list[str]:
    """The command of the C++ compiler: `CXX`, or the first one on `PATH`."""
    if sys.platform != "linux":
        raise BuildError(f"native code is built on Linux only, and this is {sys.platform}")
    if command := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(command[0]) is None:
            raise BuildError(f"no C++ compiler: CXX names '{command[0]}', which is not a program")
        return command
    for name in ("c++", "g++", "clang++"):
        if found := shutil.which(name):
            return [found]
    advice = "no C++ compiler: install g++ or clang++, or set CXX"
    if not shipped_dir().exists():
        for other in SHIPPED.glob("torch-*"):
            advice += f". The wheel is for torch {other.name.split('-')[1]}, not {torch.__version__}"
    raise BuildError(advice)


def compile_flags() -> list[str]:
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    headers = [f"-isystem{TORCH / folder}" for folder in ("include", "include/torch/csrc/api/include")]
    # What is shipped names no path of the machine that built it.
    paths = [f"-ffile-prefix-map={TORCH}=torch", f"-ffile-prefix-map={SOURCES}=scriptoptim"]
    return ["-std=c++20", "-fPIC", abi, *headers, f"-I{SOURCES}", *paths]


def link_flags() -> list[str]:
    return [f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]


def run_compiler(arguments: Sequence[str | Path]) -> None:
    command = [*compiler(), *map(str, arguments)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"the C++ compiler '{command[0]}' did not start: {error.strerror}") from None
    if result.returncode != 0:
        failure = f"the C++ compiler '{command[0]}' failed with status {result.returncode}"
        raise BuildError(f"{failure}\n{result.stderr[:4000]}".strip())


def link_shared(source: Path, output: Path, flags: Sequence[str], libraries: Sequence[str]) -> None:
    """Makes a library in which no symbol is missing, and which ends in its checksum for `is_whole`."""
    shared = ["-shared", "-s", "-Wl,-z,defs", "-fvisibility=hidden", "-DNDEBUG", *compile_flags()]
    run_compiler([*shared, *flags, source, "-o", output, *libraries])
    checksum = _checksum(output.read_bytes())
    with open(output, "ab") as file:
        file.write(checksum)


def _checksum(content: bytes) -> bytes:
    return hashlib.sha1(content, usedforsecurity=False).hexdigest().encode()


def is_whole(library: Path) -> bool:
    """Whether it is there as `link_shared` left it. Loading one that is cut short would kill the process."""
    try:
        content = library.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise BuildError(
            f"cannot read the cache {library.parent}: {error.strerror}; set SCRIPTOPTIM_CACHE to move it"
        ) from None
    return content[-40:] == _checksum(content[:-40])


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Makes that folder of the cache."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise BuildError(
            f"cannot write to the cache {folder}: {error.strerror}; set SCRIPTOPTIM_CACHE to move it"
        ) from None


@contextlib.contextmanager
def building(target: Path, is_built: Callable[[Path], bool] = Path.exists) -> Iterator[Path | None]:
    """Yields a path to write `target` at, or None if another process has built it meanwhile.

    `target` appears whole or not at all, and only one process builds it at a time.
    """
    import fcntl  # Not on Windows, which `compiler` refuses.

    partial = target.with_name(f".{target.name}.partial")
    with writing_to(target.parent), open(target.with_name(f".{target.name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_built(target):
            yield None
            return
        try:
            yield partial
            with open(partial, "rb") as written:
                os.fsync(written.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
