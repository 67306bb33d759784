"""Reads the built-in classes' signatures and checks into the modules of `scripted/by_name.py`."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from scriptoptim import schedules
from scriptoptim._engine import make_engine
from scriptoptim._optim.base import Optimizer
from scriptoptim._optim.options import HINTS, STATE_BITS, STORAGE
from scriptoptim._optim.settings import Settings
from scriptoptim._sdk.tracing import Path, Symbol, indented, literal, trace
from scriptoptim._source import define
from scriptoptim.scripted import jit
from scriptoptim.scripted.by_name import OptionsMaker, ScheduleMaker, Signature
from scriptoptim.scripted.schedules.arguments import shown
from scriptoptim.scripted.state.store import Recipe

_REQUIRED = inspect.Parameter.empty


class _Constructor:
    """A face's constructor, called with the flat options that `get_option` knows, such as `beta1`."""

    def __init__(self, face: type[Optimizer]) -> None:
        class Unstarted(face):  # type: ignore[valid-type,misc]
            def _start(self, chosen: Settings) -> None:
                self.recipe = chosen.recipe

            def _make_eager_state(self, first_group: int) -> None:
                pass

        self.face, self.unstarted, self.codec = face, Unstarted, face._codec
        parameters = inspect.signature(face).parameters
        own = {k: v.default for k, v in parameters.items() if k not in ("params", "common", *HINTS)}
        self.defaults = own | Recipe(None, False, False)._asdict()
        # An argument that is a word in Python is flags here, such as `strong_wolfe`.
        self.flags: dict[str, float] = {}
        for key in own:
            if parameters[key].annotation == str | None:
                self.flags |= self.codec.encode_one(key, self.defaults.pop(key))

    def names(self) -> list[str]:
        numbers = [name for key in self.defaults for name in self.codec.parts.get(key, [key])]
        return [*numbers, *self.flags, *STORAGE]

    def _number(self, path: Path, name: str, default: Any) -> Symbol | None:
        if default is not None and default is not _REQUIRED:
            return Symbol(path, f"given.get({name!r}, {literal(default)})")
        if path.holds(f"{name!r} in given"):
            return Symbol(path, f"given[{name!r}]")
        if default is _REQUIRED:
            raise ValueError(f"{self.face._name} needs the option '{name}', which has no default")
        return None

    def _storage(self, path: Path) -> dict[str, Any]:
        bits, rounding = (self._number(path, name, 0) for name in STORAGE)
        for dtype, own in STATE_BITS.items():
            if bits == own:
                return {"state_dtype": dtype, "stochastic_rounding": bool(rounding)}
        raise ValueError(f"state_dtype is {bits}, but must be 8, 16 or 32 bits, or 0")

    def __call__(self, path: Path) -> dict[str, Any]:
        arguments, number = self._storage(path), functools.partial(self._number, path)
        for key, default in self.defaults.items():
            parts = self.codec.parts.get(key)
            arguments[key] = tuple(map(number, parts, default)) if parts else number(key, default)
        try:
            opt = self.unstarted([torch.zeros(1, 1)], **arguments)
        except ValueError as error:
            message = str(error)
            for key, names in self.codec.parts.items():
                for index, name in enumerate(names):
                    message = message.replace(f"{key}[{index}]", name)
            raise ValueError(message) from None
        flags = {name: number(name, default) for name, default in self.flags.items()}
        recipe = {name: value for name, value in opt.recipe._asdict().items() if value is not None}
        options: dict[str, Any] = self.codec.encode(opt.defaults, opt.defaults) | flags | recipe
        return options


def options_maker(face: type[Optimizer]) -> jit.ScriptModule:
    constructor = _Constructor(face)
    body = ["options: dict[str, float] = {}", *trace(constructor), "return options"]
    source = f"def construct(given: dict[str, float]) -> dict[str, float]:{indented(body)}\n"
    construct = jit.script(define("construct", source, {"shown": shown}))
    variants = {name: float(default) for name, (default, _) in face._variants.items()}
    schedule_keys = list(schedules.Schedule._group_keys)
    maker = OptionsMaker(
        face._name, construct, constructor.names(), variants, schedule_keys, face._eager_state
    )
    scripted: jit.ScriptModule = jit.script(maker)
    return scripted


def engines(face: type[Optimizer]) -> Iterator[tuple[str, jit.ScriptModule]]:
    """One with no parameters for the rule and for each variant, under the name that its maker gives."""
    name, recipe = face._name, Recipe(None, False, False)
    yield name, make_engine(name, recipe, face._rule, face._fused, face._search, None)
    for option, (_, rule) in face._variants.items():
        yield f"{name}.{option}", make_engine(name, recipe, rule, None, face._search, None)


def _signature(kind: type[schedules.Schedule]) -> Signature:
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    return Signature(
        names=[name for name in defaults if name not in ("schedulers", "scale_fn")],
        required=[name for name, value in defaults.items() if value is dataclasses.MISSING],
        numbers={name: float(value) for name, value in defaults.items() if isinstance(value, int | float)},
        words={name: value for name, value in defaults.items() if isinstance(value, str)},
        per_group=list(kind._per_group),
    )


def schedule_maker() -> jit.ScriptModule:
    kinds = {name: getattr(schedules, name) for name in schedules.__all__ if name != "Schedule"}
    scripted: jit.ScriptModule = jit.script(ScheduleMaker({k: _signature(v) for k, v in kinds.items()}))
    return scripted
