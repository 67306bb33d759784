"""The CUDA target: the text that the native library hands to NVRTC."""

import re

from scriptoptim._native import places
from scriptoptim._native.render import Rendered

_HEADERS = ("abi.h", "extents.h", "cuda/launch.h", "cuda/scalar.cuh", "functions.h", "rounding.h")
_KERNELS = tuple(
    f"cuda/{name}.cuh" for name in ("formats", "blocks", "registers", "update", "points", "passes", "measure")
)


def _inlined(name: str) -> str:
    text = (places.SOURCES / "native" / name).read_text(encoding="utf-8")
    return re.sub(r'^(#pragma once|#include ".*"| *//.*)\n', "", text, flags=re.MULTILINE)


def source(rule: Rendered) -> str:
    """One file that includes no other."""
    return "".join([*map(_inlined, _HEADERS), rule.text, *map(_inlined, _KERNELS)])
