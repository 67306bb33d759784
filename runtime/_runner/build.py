"""Links the runner and the embedding library, in a folder of the cache that is also a CMake package."""

import string
from collections.abc import Sequence
from pathlib import Path

import torch

from scriptoptim._native import kernels, toolchain
from scriptoptim._runner import data_parallel
from scriptoptim._runner.objects import compile_objects, object_path

RUNNER = "scriptoptim-run"
_LIBRARY = "libscriptoptim.so"
_CONFIG = toolchain.SOURCES / "embed" / "scriptoptimConfig.cmake.in"
# The native library lies in the folder above.
_SEARCH_IN_CACHE = f"$ORIGIN/..:{toolchain.TORCH / 'lib'}"


def _sources(folders: Sequence[str] = ("server", "runner", "embed")) -> list[Path]:
    return [source for folder in folders for source in sorted((toolchain.SOURCES / folder).glob("*.cpp"))]


def _folder() -> Path:
    # What is linked remembers where torch is, so each installation of it has a folder of its own.
    objects = [object_path(source).name for source in _sources()]
    inputs = [Path(__file__), _CONFIG, *data_parallel.INPUTS]
    return toolchain.cache_dir() / f"runner-{toolchain.digest(inputs, _SEARCH_IN_CACHE, *objects)}"


def _link(target: Path, sources: Sequence[Path], search: str, *flags: str | Path) -> Path:
    libraries: list[str | Path] = [kernels.build_library(), *toolchain.link_flags(), "-ldl", "-pthread"]
    if not target.exists():
        with toolchain.building(target) as partial:
            if partial is not None:
                compile_objects(sources)
                # An RPATH, unlike a RUNPATH, also serves the libraries' own needs, and wins over
                # another libtorch on LD_LIBRARY_PATH.
                rpath = ["-Wl,--disable-new-dtags", "-Xlinker", f"-rpath={search}"]
                toolchain.run_compiler(
                    [*flags, *map(object_path, sources), "-o", partial, *rpath, *libraries]
                )
    return target


def _write(target: Path, text: str) -> None:
    if not target.exists():
        with toolchain.building(target) as partial:
            if partial is not None:
                partial.write_text(text, encoding="utf-8")


def _link_runner(target: Path, search: str) -> Path:
    generated = _folder() / "saved_collectives.cpp"
    if not generated.exists():
        _write(generated, data_parallel.source())
    return _link(target, _sources(), search, *toolchain.compile_flags(), generated)


def build_runner() -> Path:
    """The path of `scriptoptim-run`, which is built if the cache lacks it."""
    return _link_runner(_folder() / RUNNER, _SEARCH_IN_CACHE)


def build_movable_runner() -> Path:
    """A runner that looks for its libraries in `lib` beside it, and so does not start from the cache."""
    return _link_runner(_folder() / "movable" / RUNNER, "$ORIGIN/lib")


def build_package() -> Path:
    """Builds the embedding library beside the runner, and returns that folder for `CMAKE_PREFIX_PATH`."""
    folder = _folder()
    _link(folder / _LIBRARY, _sources(["embed"]), _SEARCH_IN_CACHE, "-shared", f"-Wl,-soname,{_LIBRARY}")
    header = toolchain.SOURCES / "embed" / "optimizer.h"
    _write(folder / "include" / "scriptoptim" / header.name, header.read_text(encoding="utf-8"))
    facts = {"torch": toolchain.TORCH, "abi": int(torch.compiled_with_cxx11_abi())}
    _write(folder / _CONFIG.stem, string.Template(_CONFIG.read_text(encoding="utf-8")).safe_substitute(facts))
    return folder
