"""What all schedules share. Their ranges and formulas are in `scripted/schedules`, for C++ to use too."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

import torch

from scriptoptim._schedules.functions import compile_function
from scriptoptim.scripted import jit
from scriptoptim.scripted.schedules.arguments import Arguments
from scriptoptim.scripted.schedules.making import make_schedule

_T = TypeVar("_T")

Groups = list[dict[str, float]]
PerGroup = float | Sequence[float]

_script_once: Callable[[Any], Any] = functools.cache(jit.script)


def each(value: _T | tuple[_T, ...]) -> list[_T]:
    """A per-group argument as script takes it: one entry for each group, or one for all."""
    return list(value) if isinstance(value, tuple) else [value]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """An immutable description of a schedule. One may serve any number of optimizers.

    Args:
        every: the number of applied steps in one of the schedule's epochs.
    """

    every: int = dataclasses.field(default=1, kw_only=True)

    # What torch's schedulers keep in a parameter group. With a schedule they are options like the others.
    _group_keys: ClassVar = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")
    # The arguments that take a list with one entry for each group.
    _per_group: ClassVar[tuple[str, ...]] = ()
    # For these torch raises ValueError, and not TypeError, and refuses even 2.0 for 2.
    _exact_types: ClassVar[dict[str, Any]] = {}

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, torch.optim.Optimizer):
                raise TypeError(f"{type(self).__name__} takes no optimizer: pass it to one, as schedule=...")
            object.__setattr__(self, field.name, _frozen(value))
        for name, kind in self._exact_types.items():
            self._require(
                isinstance(getattr(self, name), kind), name, f"of type {getattr(kind, '__name__', kind)}"
            )
        make_schedule(self._tree(), [])

    def _require(self, holds: bool, name: str, wanted: str) -> None:
        if not holds:
            raise ValueError(
                f"{type(self).__name__}'s {name} must be {wanted}, but got {getattr(self, name)!r}"
            )

    def _numbers(self, name: str, value: Any) -> list[float]:
        if name == "milestones" and not isinstance(value, tuple):
            raise TypeError(f"{type(self).__name__}'s {name} is a {type(value).__name__}, not a list")
        values = each(value) if name in ("milestones", *self._per_group) else [value]
        for item in values:
            if not isinstance(item, numbers.Real):
                raise TypeError(f"{type(self).__name__}'s {name} is a {type(item).__name__}, not a number")
        return list(map(float, values))

    def _inner(self) -> Sequence["Schedule"]:
        return ()

    def _tree(self) -> list[Arguments]:
        """Its own arguments, and then those of the schedules inside it."""
        own = next(cls for cls in type(self).__mro__ if cls.__module__.startswith("scriptoptim."))
        lists = [name for name in self._per_group if isinstance(getattr(self, name), tuple)]
        args = Arguments(own.__name__, type(self).__name__, {}, {}, lists, [], len(self._inner()))
        for field in dataclasses.fields(own):
            name, value = field.name, getattr(self, field.name)
            if name == "schedulers" or (value is None and field.default is None):
                continue
            if name in ("lr_lambda", "scale_fn"):
                args.functions = [compile_function(function, name) for function in each(value)]
            elif isinstance(field.default, str):
                args.words[name] = str(value)
            else:
                args.numbers[name] = self._numbers(name, value)
        return [args, *(entry for inner in self._inner() for entry in inner._tree())]

    def _build(self, groups: Groups) -> object:
        """A fresh instance of a compiled class that meets the engine's `Schedule` interface."""
        schedule = make_schedule(self._tree(), groups)
        _compile_classes(schedule)
        return schedule


def _compile_classes(value: Any) -> None:
    """Only those that a schedule uses are compiled, when it is first built."""
    if isinstance(value, list):
        for item in value:
            _compile_classes(item)
    elif type(value).__module__.startswith("scriptoptim.scripted."):
        _compile_classes(list(vars(value).values()))
        _script_once(type(value))


def _frozen(value: Any) -> Any:
    """Lists become tuples, and the scalars of torch and numpy become Python's."""
    if getattr(value, "ndim", None) == 0 or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return value.item()
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(_frozen(item) for item in value)
    return value
