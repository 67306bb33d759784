"""Links the runner and the embedding library, in a folder of the cache that is also a CMake package."""

import importlib.metadata
import itertools
import logging
import re
import string
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from scriptoptim._native import kernels, toolchain
from scriptoptim._runner import data_parallel
from scriptoptim._runner.objects import HOSTS, MAIN, Unit

_log = logging.getLogger("scriptoptim")

RUNNER = "scriptoptim-run"
LIBRARY = "libscriptoptim.so"
_EMBED = toolchain.SOURCES / "embed"
_VERSION_CHECK = toolchain.SOURCES / "sdk" / "version_check.h.in"
_CONFIG = _EMBED / "scriptoptimConfig.cmake.in"
_EXPORTS = _EMBED / "exports.map"
# The native library lies in the folder above.
_SEARCH_IN_CACHE = f"$ORIGIN/..:{toolchain.TORCH / 'lib'}"
# The slowest first.
_UNITS = (HOSTS, MAIN)
# A compiler that has read torch's headers holds over a gigabyte.
JOBS = 2


def _folder() -> Path:
    # What is linked remembers where torch is, so each installation of it has a folder of its own.
    objects = [unit.object_path().name for unit in _UNITS]
    inputs = [Path(__file__), _CONFIG, _EXPORTS, _VERSION_CHECK, *data_parallel.INPUTS]
    return toolchain.cache_dir() / f"runner-{toolchain.digest(inputs, _SEARCH_IN_CACHE, *objects)}"


def _compile(units: Sequence[Unit], linked: str) -> None:
    """Makes what is linked into `linked`, and tells how far that is."""
    steps: dict[str, Callable[[], object]] = {
        f"compiling {unit.name}": unit.compile for unit in units if not unit.object_path().exists()
    }
    if not steps:
        return
    steps["building the native library"] = kernels.build_library
    numbers = itertools.count(1)

    def announce(step: str) -> None:
        _log.info("[%d/%d] %s", next(numbers), len(steps) + 1, step)

    def run(step: str) -> None:
        announce(step)
        steps[step]()

    with ThreadPoolExecutor(JOBS) as pool:
        list(pool.map(run, steps))
    announce(f"linking {linked}")


def _link(target: Path, units: Sequence[Unit], search: str, *flags: str | Path) -> Path:
    if not target.exists():
        with toolchain.building(target) as partial:
            if partial is not None:
                _compile(units, target.name)
                objects = [unit.object_path() for unit in units]
                # An RPATH, unlike a RUNPATH, also serves the libraries' own needs, and wins over
                # another libtorch on LD_LIBRARY_PATH.
                rpath = ["-Wl,--disable-new-dtags", "-Xlinker", f"-rpath={search}"]
                libraries = [str(kernels.build_library()), *toolchain.link_flags(), "-ldl", "-pthread"]
                toolchain.run_compiler([*flags, *objects, "-o", partial, *rpath, *libraries])
    kernels.build_library()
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
    return _link(target, _UNITS, search, *toolchain.compile_flags(), generated)


def build_runner() -> Path:
    """The path of `scriptoptim-run`, which is built if the cache lacks it."""
    return _link_runner(_folder() / RUNNER, _SEARCH_IN_CACHE)


def build_movable_runner() -> Path:
    """A runner that looks for its libraries in `lib` beside it, and so does not start from the cache."""
    return _link_runner(_folder() / "movable" / RUNNER, "$ORIGIN/lib")


def filled(template: Path) -> str:
    """The file's text, with facts about this installation in place of `@name`."""

    class Template(string.Template):
        delimiter = "@"  # `$` is CMake's and pkg-config's.

    major, minor, patch = re.findall(r"\d+", torch.__version__)[:3]
    facts = {"major": major, "minor": minor, "patch": patch, "version": f"{major}.{minor}.{patch}"}
    return Template(template.read_text(encoding="utf-8")).substitute(
        facts,
        torch=toolchain.TORCH,
        abi=int(torch.compiled_with_cxx11_abi()),
        own_version=importlib.metadata.version("scriptoptim"),
    )


def public_headers() -> dict[str, str]:
    headers = {name: (_EMBED / name).read_text(encoding="utf-8") for name in ("optimizer.h", "c_api.h")}
    headers["optimizer.h"] += filled(_VERSION_CHECK)
    return headers


def _link_library(target: Path, search: str) -> Path:
    only_the_library = ["-Wl,--gc-sections", "-Xlinker", f"--version-script={_EXPORTS}"]
    return _link(target, _UNITS, search, "-shared", f"-Wl,-soname,{LIBRARY}", *only_the_library)


def build_movable_library() -> Path:
    """An embedding library that looks for the others where an SDK has them."""
    return _link_library(_folder() / "movable" / LIBRARY, "$ORIGIN:$ORIGIN/../libtorch/lib")


def build_package() -> Path:
    """Builds the embedding library beside the runner, and returns that folder for `CMAKE_PREFIX_PATH`."""
    folder = _folder()
    _link_library(folder / LIBRARY, _SEARCH_IN_CACHE)
    for name, text in public_headers().items():
        _write(folder / "include" / "scriptoptim" / name, text)
    _write(folder / _CONFIG.stem, filled(_CONFIG))
    return folder
