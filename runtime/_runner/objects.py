"""Compiles the runner's sources to object files, each cached by its own text and that of its headers."""

import logging
import platform
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from scriptoptim._native import toolchain

_log = logging.getLogger("scriptoptim")

_FLAGS = ["-O1", "-DUSE_DISTRIBUTED", "-DUSE_RPC", "-DUSE_TENSORPIPE", "-DUSE_C10D_GLOO"]
_STUBS = toolchain.SOURCES / "runner" / "stubs"
# A compiler that has read torch's headers holds over a gigabyte.
_JOBS = 2
# Precompiling costs as much as two files that include torch, and takes two thirds off each.
_WORTH_PRECOMPILING = 4


def _with_headers(source: Path) -> set[Path]:
    """`source` and the project's headers that it includes, directly or not."""
    found: set[Path] = set()
    waiting = [source]
    while waiting:
        path = waiting.pop()
        if path not in found and path.is_file():
            found.add(path)
            for name in re.findall(r'^#include "(.+)"', path.read_text(encoding="utf-8"), re.MULTILINE):
                waiting += [path.parent / name, toolchain.SOURCES / name]
    return found


def object_path(source: Path) -> Path:
    # No path is in the key, so that environments with the same torch share objects.
    facts = [torch.__version__, str(torch.version.git_version), platform.machine(), *_FLAGS]
    key = toolchain.digest(_with_headers(source), *facts)
    return toolchain.cache_dir().parent / "objects" / f"{source.stem}-{key}.o"


def _includes_torch(source: Path) -> bool:
    return any(
        re.search(rb"^#include <(torch|ATen)/", path.read_bytes(), re.M) for path in _with_headers(source)
    )


def _compile(source: Path, flags: Sequence[str | Path] = ()) -> None:
    with toolchain.building(object_path(source)) as partial:
        if partial is not None:
            _log.info("compiling %s", source.relative_to(toolchain.SOURCES))
            flags = [*toolchain.compile_flags(), *_FLAGS, f"-I{_STUBS}", *flags]
            toolchain.run_compiler([*flags, "-c", source, "-o", partial])


def _precompile(folder: Path) -> list[str | Path]:
    """Precompiles torch's headers in `folder`, and returns the flags that use them."""
    _log.info("precompiling torch's headers")
    header = folder / "torch.h"
    try:
        header.write_text("#include <torch/csrc/jit/api/module.h>\n")
        toolchain.run_compiler(
            [*toolchain.compile_flags(), *_FLAGS, "-x", "c++-header", header, "-o", f"{header}.gch"]
        )
    except (OSError, toolchain.BuildError):
        # They only save time, and half a gigabyte may not fit. Any other fault will show again.
        return []
    return ["-include", header]


def compile_objects(sources: Sequence[Path]) -> None:
    """Makes sure that the `object_path` of each source exists."""
    missing = [source for source in sources if not object_path(source).exists()]
    slow = [source for source in missing if _includes_torch(source)]
    with tempfile.TemporaryDirectory(prefix="scriptoptim-") as folder, ThreadPoolExecutor(_JOBS) as pool:
        precompiled = pool.submit(
            _precompile if len(slow) >= _WORTH_PRECOMPILING else lambda _: [], Path(folder)
        )
        list(pool.map(_compile, [source for source in missing if source not in slow]))
        list(pool.map(lambda source: _compile(source, precompiled.result()), slow))
