"""Translates between a group of `param_groups` and the engine's options, which are all floats."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

Group = dict[str, Any]

# Accepted for torch.optim's sake. The kernel decides for itself.
HINTS = ("foreach", "fused", "capturable", "differentiable")
# Every group may have these, and has them only if asked to. A checkpoint does not change them.
STORAGE = ("state_dtype", "stochastic_rounding")

_PLAIN_NUMBERS = (float, int, bool)
_IMMUTABLE = (float, int, str, type(None), torch.dtype)
STATE_BITS = {None: 0.0, torch.float32: 32.0, torch.bfloat16: 16.0, "8bit": 8.0}


class Unknown:
    """Stands for a number while the SDK traces a constructor."""


def number(name: str, value: Any) -> float:
    if type(value) in _PLAIN_NUMBERS:
        return float(value)
    if isinstance(value, Unknown):
        return value  # type: ignore[return-value]
    try:
        if not isinstance(value, str):
            return float(value.detach() if getattr(value, "requires_grad", False) else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(f"{name} is {value!r}, but must be one number")


def _like(old: Any, value: float) -> Any:
    """`value`, in the form that the group had."""
    if type(old) is float:
        return value
    if isinstance(old, Tensor):
        old.detach().fill_(value)
        return old
    if isinstance(old, bool):
        return value != 0.0
    return int(value) if isinstance(old, int) and value.is_integer() else value


def same(a: float | None, b: float) -> bool:
    return a == b or (a is not None and math.isnan(a) and math.isnan(b))


class Codec:
    """A number is itself. Subclass it for options that are not numbers."""

    def __init__(self, **parts: tuple[str, ...]) -> None:
        """`parts` names the elements of each option that is a tuple."""
        self.parts = {"betas": ("beta1", "beta2"), **parts}

    def encode_one(self, key: str, value: Any) -> dict[str, float]:
        if key in HINTS:
            if key == "differentiable" and value:
                raise RuntimeError("differentiable=True is not supported: a scripted step records no graph")
            return {}
        if key == "state_dtype":
            if not isinstance(value, _IMMUTABLE) or value not in STATE_BITS:
                raise ValueError(
                    f"state_dtype is {value!r}, but must be None, torch.float32, torch.bfloat16 or '8bit'"
                )
            return {key: STATE_BITS[value]}
        if key == "stochastic_rounding":
            if not isinstance(value, int | None):
                raise ValueError(f"stochastic_rounding is {value!r}, but must be True or False")
            return {key: float(bool(value))}
        if key not in self.parts:
            return {key: number(key, value)}
        names = self.parts[key]
        if not isinstance(value, Iterable) or len(values := list(value)) != len(names):
            raise ValueError(f"{key} is {value!r}, but must be {len(names)} numbers")
        return {name: number(name, part) for name, part in zip(names, values, strict=True)}

    def encode(self, group: Group, keys: Iterable[str]) -> dict[str, float]:
        options: dict[str, float] = {}
        for key in keys:
            if key in group:
                options.update(self.encode_one(key, group[key]))
        return options

    def decode_one(self, group: Group, name: str, value: float) -> None:
        if name in STORAGE:
            dtypes = {bits: dtype for dtype, bits in STATE_BITS.items()}
            group[name] = dtypes[value] if name == "state_dtype" else value != 0.0
            return
        for key, names in self.parts.items():
            if name in names and key in group:
                group[key] = tuple(
                    _like(old, value) if part == name else old
                    for part, old in zip(names, group[key], strict=True)
                )
                return
        group[name] = _like(group.get(name), value)


def storage_of(group: Group) -> Group:
    return {key: group[key] for key in STORAGE if key in group}


def rounds_at_random(group: Group) -> bool:
    return bool(group.get("stochastic_rounding")) or group.get("state_dtype") == "8bit"


def is_mutable(value: Any) -> bool:
    """Whether an option can change while its group still holds the same object."""
    if isinstance(value, _IMMUTABLE):
        return False
    return not isinstance(value, tuple) or any(map(is_mutable, value))
