"""An option's value as user code holds it: a number, a tensor, or a tuple of those."""

import math
from collections.abc import Collection
from operator import is_
from typing import Any

import torch
from torch import Tensor

# One of `param_groups`, and the same as the engine has it.
Group = dict[str, Any]
Options = dict[str, float]

PLAIN_NUMBERS = (float, int, bool)
_IMMUTABLE = (float, int, str, type(None), torch.dtype)


def number(name: str, value: Any) -> float:
    if type(value) in PLAIN_NUMBERS:
        return float(value)
    try:
        if not isinstance(value, str):
            return float(value.detach() if getattr(value, "requires_grad", False) else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(f"{name} is {value!r}, but must be one number")


def in_form_of(old: Any, value: float) -> Any:
    """A tensor is written in place, as torch's schedulers write it."""
    if type(old) is float:
        return value
    if isinstance(old, Tensor):
        old.detach().fill_(value)
        return old
    if isinstance(old, bool):
        return value != 0.0
    return int(value) if isinstance(old, int) and value.is_integer() else value


def same(a: Any, b: Any) -> bool:
    """NaN, which stands for None in some options, is the same as NaN."""
    return bool(a == b) or (isinstance(a, float) and isinstance(b, float) and math.isnan(a) and math.isnan(b))


def changes(known: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    old = known.get
    return {name: new for name, new in options.items() if old(name) != new and not same(old(name), new)}


def identical(a: Collection[Any], b: Collection[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def is_mutable(value: Any) -> bool:
    """Whether an option can change while its group still holds the same object."""
    if isinstance(value, _IMMUTABLE):
        return False
    return not isinstance(value, tuple) or any(map(is_mutable, value))
