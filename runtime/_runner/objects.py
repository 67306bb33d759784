"""Compiles the C++ hosts to object files, each cached by the text that goes into it."""

import platform
import re
from pathlib import Path
from typing import NamedTuple

import torch

from scriptoptim._native import places, toolchain

_FLAGS = [
    "-O1",
    "-DNDEBUG",  # As libtorch was built. Some of its classes have other members without it.
    "-ffunction-sections",  # So that the embedding library can leave out the runner's code.
    "-fdata-sections",
    "-DAT_PER_OPERATOR_HEADERS",
    *("-DUSE_DISTRIBUTED", "-DUSE_C10D_GLOO"),
]
_STUBS = places.SOURCES / "ranks" / "stubs"


def flags() -> list[str]:
    return [*toolchain.compile_flags(), *_FLAGS, f"-I{_STUBS}"]


class Unit(NamedTuple):
    """Sources that are compiled as one, since reading torch's headers is nearly all of a compiler's work.

    So they share their unnamed namespaces, and a name may be defined in only one of them.
    """

    name: str
    patterns: tuple[str, ...]

    def sources(self) -> list[Path]:
        return [path for pattern in self.patterns for path in sorted(places.SOURCES.glob(pattern))]

    def object_path(self) -> Path:
        # No path is in the key, so that environments with the same torch share objects.
        facts = [torch.__version__, str(torch.version.git_version), platform.machine(), *_FLAGS]
        key = places.digest(_with_headers(self.sources()), *facts)
        return places.cache_dir().parent / "objects" / f"{self.name}-{key}.o"

    def compile(self) -> None:
        with toolchain.building(self.object_path()) as partial:
            if partial is not None:
                includes = [argument for source in self.sources() for argument in ("-include", str(source))]
                toolchain.run_compiler([*flags(), *includes, "-x", "c++", "-c", "/dev/null", "-o", partial])


_HOSTS = ("embed", "common", "data", "job", "ranks", "train", "deploy", "server")
HOSTS = Unit("hosts", tuple(f"{folder}/*.cpp" for folder in _HOSTS))
# What needs few of torch's headers, and so can be compiled meanwhile.
MAIN = Unit("main", ("main.cpp", "formats/*.cpp"))


def _with_headers(sources: list[Path]) -> set[Path]:
    """`sources` and the project's headers that they include, directly or not."""
    found: set[Path] = set()
    waiting = list(sources)
    while waiting:
        path = waiting.pop()
        if path not in found and path.is_file():
            found.add(path)
            for name in re.findall(r'^#include "(.+)"', path.read_text(encoding="utf-8"), re.MULTILINE):
                waiting += [path.parent / name, places.SOURCES / name]
    return found
