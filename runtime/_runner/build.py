"""Links the runner and the embedding library, in a folder of the cache that is also a CMake package."""

import contextlib
import importlib.metadata
import itertools
import logging
import re
import shutil
import string
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from scriptoptim._native import cache, places, toolchain
from scriptoptim._runner import data_parallel
from scriptoptim._runner.objects import HOSTS, MAIN, Unit

_log = logging.getLogger("scriptoptim")

LIBRARY = "libscriptoptim.so"
_EMBED = places.SOURCES / "embed"
_VERSION_CHECK = places.SOURCES / "sdk" / "version_check.h.in"
_CONFIG = _EMBED / "scriptoptimConfig.cmake.in"
_EXPORTS = _EMBED / "exports.map"
# One binary serves the cache, a wheel and a bundle: libraries lie beside it or in `lib`.
_SEARCH = "$ORIGIN:$ORIGIN/lib"
# The slowest first.
_UNITS = (HOSTS, MAIN)
# A compiler that has read torch's headers holds over a gigabyte.
JOBS = 2


def _copy(source: Path, target: Path, is_there: Callable[[Path], bool] = Path.exists) -> None:
    if not is_there(target):
        with toolchain.building(target, is_there) as partial:
            if partial is not None:
                shutil.copy(source, partial)


def _prepare_folder() -> None:
    """Links all that the runner loads into its folder. A wheel's files are copied to the cache for it."""
    folder, shipped = places.runner_dir(), places.shipped_dir()
    for path in (*shipped.glob("kernels/*.so"), *shipped.glob("libscriptoptim_*.so")):
        _copy(path, places.cache_dir() / path.relative_to(shipped), toolchain.is_whole)
    links = {name: Path("..", name) for name in (cache.LIBRARY, cache.CUDA_LIBRARY, "kernels")}
    for name, target in (links | {"lib": places.TORCH / "lib"}).items():
        if not (folder / name).is_symlink():
            with toolchain.writing_to(folder), contextlib.suppress(FileExistsError):
                (folder / name).symlink_to(target)


def _compile(units: Sequence[Unit], linked: str) -> None:
    """Makes what is linked into `linked`, and tells how far that is."""
    steps: dict[str, Callable[[], object]] = {
        f"compiling {unit.name}": unit.compile for unit in units if not unit.object_path().exists()
    }
    if not steps:
        return
    steps["building the native library"] = cache.build_library
    numbers = itertools.count(1)

    def announce(step: str) -> None:
        _log.info("[%d/%d] %s", next(numbers), len(steps) + 1, step)

    def run(step: str) -> None:
        announce(step)
        steps[step]()

    with ThreadPoolExecutor(JOBS) as pool:
        list(pool.map(run, steps))
    announce(f"linking {linked}")


def _link(name: str, search: str, more: Callable[[], Sequence[str | Path]]) -> Path:
    """`more` gives the linker's other arguments."""
    shipped, target = places.shipped_dir() / name, places.runner_dir() / name
    if not shipped.exists() and not target.exists():
        toolchain.compiler()  # With none, nothing is written.
    _prepare_folder()
    if shipped.exists():
        _copy(shipped, target)
    elif not target.exists():
        with toolchain.building(target) as partial:
            if partial is not None:
                _compile(_UNITS, name)
                objects = [unit.object_path() for unit in _UNITS]
                # An RPATH, unlike a RUNPATH, also serves the libraries' own needs, and wins over
                # another libtorch on LD_LIBRARY_PATH.
                rpath = ["-Wl,--disable-new-dtags", "-Xlinker", f"-rpath={search}"]
                libraries = [str(cache.build_library()), *toolchain.link_flags(), "-ldl", "-pthread"]
                toolchain.run_compiler([*more(), *objects, "-o", partial, *rpath, *libraries])
    cache.build_library()
    if torch.version.cuda:
        cache.build_cuda_library()
    return target


def _write(target: Path, text: str) -> None:
    if not target.exists():
        with toolchain.building(target) as partial:
            if partial is not None:
                partial.write_text(text, encoding="utf-8")


def build_runner() -> Path:
    """The path of `scriptoptim-run`, which is built if the cache lacks it."""

    def collectives() -> list[str | Path]:
        _write(generated := places.runner_dir() / "saved_collectives.cpp", data_parallel.source())
        return [*toolchain.compile_flags(), generated]

    return _link(places.RUNNER, _SEARCH, collectives)


def filled(template: Path) -> str:
    """The file's text, with facts about this installation in place of `@name`."""

    class Template(string.Template):
        delimiter = "@"  # `$` is CMake's and pkg-config's.

    major, minor, patch = re.findall(r"\d+", torch.__version__)[:3]
    facts = {"major": major, "minor": minor, "patch": patch, "version": f"{major}.{minor}.{patch}"}
    return Template(template.read_text(encoding="utf-8")).substitute(
        facts,
        torch=places.TORCH,
        abi=int(torch.compiled_with_cxx11_abi()),
        own_version=importlib.metadata.version("scriptoptim"),
    )


def public_headers() -> dict[str, str]:
    headers = {name: (_EMBED / name).read_text(encoding="utf-8") for name in ("optimizer.h", "c_api.h")}
    headers["optimizer.h"] += filled(_VERSION_CHECK)
    return headers


def build_package() -> Path:
    """Builds the embedding library beside the runner, and returns that folder for `CMAKE_PREFIX_PATH`."""
    flags = [
        "-shared",
        f"-Wl,-soname,{LIBRARY}",
        "-Wl,--gc-sections",
        "-Xlinker",
        f"--version-script={_EXPORTS}",
    ]
    folder = _link(LIBRARY, f"{_SEARCH}:$ORIGIN/../libtorch/lib", lambda: flags).parent  # That is an SDK's.
    for name, text in public_headers().items():
        _write(folder / "include" / "scriptoptim" / name, text)
    _write(folder / _CONFIG.stem, filled(_CONFIG))
    return folder
