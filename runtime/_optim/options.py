"""Translates between a group of `param_groups` and the engine's options, which are all floats."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor

Group = dict[str, Any]

# Accepted for torch.optim's sake. The kernel decides for itself.
HINTS = ("foreach", "fused", "capturable", "differentiable")


def number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str):
            return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(f"{name} is {value!r}, but must be one number")


def _like(old: Any, value: float) -> Any:
    """`value`, in the form that the group had."""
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
        for key, names in self.parts.items():
            if name in names and key in group:
                group[key] = tuple(
                    _like(old, value) if part == name else old
                    for part, old in zip(names, group[key], strict=True)
                )
                return
        group[name] = _like(group.get(name), value)


def is_mutable(value: Any) -> bool:
    """Whether an option can change while its group still holds the same object."""
    if isinstance(value, tuple):
        return any(map(is_mutable, value))
    return not isinstance(value, float | int | str | None)
