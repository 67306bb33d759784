"""Arguments and results as bytes, which can name no class and no function. See cpp/server/values.h."""

import numbers
import struct
from collections.abc import Iterator
from typing import Any

from torch import Tensor

_WHOLE, _REAL, _COMPLEX = struct.Struct("<cq"), struct.Struct("<cd"), struct.Struct("<cdd")
_CONSTANTS = {b"n": None, b"y": True, b"x": False}


def encode(value: Any, tensors: list[Tensor]) -> bytes:
    """Appends the value's tensors to `tensors`."""
    try:
        return _encode(value, tensors)
    except struct.error:
        raise ValueError("an int does not fit in 64 bits") from None


def _encode(value: Any, tensors: list[Tensor]) -> bytes:
    if value is None or value is True or value is False:
        return b"n" if value is None else b"y" if value else b"x"
    if isinstance(value, str):
        text = value.encode()
        return _WHOLE.pack(b"s", len(text)) + text
    if isinstance(value, list) and set(map(type, value)) <= {int}:
        return struct.pack(f"<cq{len(value)}q", b"I", len(value), *value)
    if isinstance(value, list | tuple):
        start = _WHOLE.pack(b"l" if isinstance(value, list) else b"u", len(value))
        return start + b"".join([_encode(item, tensors) for item in value])
    if isinstance(value, Tensor):
        tensors.append(value)
        return b"t"
    if isinstance(value, dict):
        items = [_encode(item, tensors) for pair in value.items() for item in pair]
        return _WHOLE.pack(b"d", len(value)) + b"".join(items)
    if isinstance(value, numbers.Integral):
        return _WHOLE.pack(b"i", value)
    if isinstance(value, numbers.Real):
        return _REAL.pack(b"f", value)
    if isinstance(value, numbers.Complex):
        return _COMPLEX.pack(b"c", value.real, value.imag)
    raise TypeError(
        f"cannot send a {type(value).__name__}: only tensors, numbers, strings and containers of them"
    )


def decode(data: bytes, tensors: list[Tensor]) -> Any:
    return _decode(data, 0, iter(tensors))[0]


def _decode(data: bytes, at: int, tensors: Iterator[Tensor]) -> tuple[Any, int]:
    """The value at that place, and the place after it."""
    tag = data[at : at + 1]
    if tag in _CONSTANTS:
        return _CONSTANTS[tag], at + 1
    if tag == b"t":
        return next(tensors), at + 1
    if tag == b"f":
        return _REAL.unpack_from(data, at)[1], at + _REAL.size
    if tag == b"c":
        return complex(*_COMPLEX.unpack_from(data, at)[1:]), at + _COMPLEX.size
    count, at = _WHOLE.unpack_from(data, at)[1], at + _WHOLE.size
    if tag == b"i":
        return count, at
    if tag == b"s":
        return data[at : at + count].decode(errors="replace"), at + count
    if tag == b"I":
        return list(struct.unpack_from(f"<{count}q", data, at)), at + 8 * count
    if tag not in (b"l", b"u", b"d"):
        raise ValueError("a message holds a value of an unknown kind")
    items = []
    for _ in range(2 * count if tag == b"d" else count):
        item, at = _decode(data, at, tensors)
        items.append(item)
    if tag == b"d":
        return dict(zip(items[::2], items[1::2], strict=True)), at
    return items if tag == b"l" else tuple(items), at
