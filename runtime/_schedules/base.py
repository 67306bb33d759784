"""What all schedules share, and how a description becomes the stages of a timeline."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, ParamSpec, TypeVar

import torch

from scriptoptim.scripted import jit
from scriptoptim.scripted.schedules.protocols import Curve
from scriptoptim.scripted.schedules.timeline import Stage, Timeline

_P = ParamSpec("_P")
_T = TypeVar("_T")

Groups = list[dict[str, float]]
PerGroup = float | Sequence[float]


def scripted(cls: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """An instance of `cls`, which is compiled when it is first needed."""
    jit.script(cls)
    return cls(*args, **kwargs)


def each(value: _T | Sequence[_T]) -> list[_T]:
    """A per-group argument as script takes it: one entry for each group, or one for all."""
    return list(value) if isinstance(value, Sequence) else [value]


class Window(NamedTuple):
    """The steps over which an enclosing schedule puts an inner one in force.

    `begin` is negative for one that was under way when the enclosing schedule resumed.
    """

    begin: int = 0
    end: int = 2**62
    every: int = 1
    resets: bool = False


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

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, torch.optim.Optimizer):
                raise TypeError(f"{type(self).__name__} takes no optimizer: pass it to one, as schedule=...")
            object.__setattr__(self, field.name, _frozen(value))
        self._check_types()
        self._require_count("every", 1)
        if hasattr(self, "last_epoch"):
            self._require_count("last_epoch", -1)
        self._check()

    def _check_types(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type in (int, float, PerGroup):
                for item in each(value) if field.type == PerGroup else [value]:
                    if not isinstance(item, numbers.Real):
                        kind = type(item).__name__
                        raise TypeError(f"{type(self).__name__}'s {field.name} is a {kind}, not a number")

    def _check(self) -> None:
        """Raises for arguments that are wrong whatever the optimizer."""

    def _require(self, holds: bool, name: str, wanted: str) -> None:
        if not holds:
            raise ValueError(
                f"{type(self).__name__}'s {name} must be {wanted}, but got {getattr(self, name)!r}"
            )

    def _require_count(self, name: str, least: int) -> None:
        value = getattr(self, name)
        self._require(isinstance(value, int) and value >= least, name, f"an integer of at least {least}")

    def _check_resumable(self, groups: Groups, *needed: str) -> None:
        if getattr(self, "last_epoch", -1) != -1:
            for index, group in enumerate(groups):
                if missing := [name for name in needed if name not in group]:
                    raise KeyError(
                        f"{type(self).__name__} has a last_epoch, but group {index} has no {missing[0]}"
                    )

    def _capacity(self, groups: Groups) -> int:
        """Checks the per-group lists against `groups`. Returns their length, or 0 if there are none."""
        lists = [name for name in self._per_group if isinstance(getattr(self, name), tuple)]
        for name in lists:
            self._require(
                len(getattr(self, name)) == len(groups), name, f"one value or a list of {len(groups)}"
            )
        return len(groups) if lists else 0

    def _build(self, groups: Groups) -> object:
        """A fresh instance of a compiled class that meets the engine's `Schedule` interface."""
        capacity = self._capacity(groups)
        return scripted(Timeline, type(self).__name__, self._stages(groups, Window()), capacity)

    def _stages(self, groups: Groups, window: Window) -> list[Stage]:
        raise TypeError(f"{type(self).__name__} cannot be run: use the classes of scriptoptim.schedules")


@dataclasses.dataclass(frozen=True)
class CurveSchedule(Schedule):
    """A schedule with a formula of its own, which makes one stage."""

    # Whether the formula ignores the present rate.
    _absolute: ClassVar[bool] = False

    def _curve(self, groups: Groups) -> Curve:
        raise NotImplementedError

    def _presets(self, groups: Groups) -> Groups:
        return [{}]

    def _first_epoch(self) -> int:
        return int(getattr(self, "last_epoch", -1)) + 1

    def _opens(self, epoch: int) -> bool:
        """Whether the formula acts on the epoch that it starts from."""
        return True

    def _stages(self, groups: Groups, window: Window) -> list[Stage]:
        self._check_resumable(groups, "initial_lr")
        epoch = self._first_epoch()
        stage = scripted(
            Stage,
            self._curve(groups),
            self._presets(groups),
            begin=window.begin,
            end=window.end,
            every=window.every * self.every,
            first_epoch=epoch,
            resets=window.resets,
            opens=self._opens(epoch),
            absolute=self._absolute,
        )
        return [stage]


def _frozen(value: Any) -> Any:
    """Lists become tuples, and the scalars of torch and numpy become Python's."""
    if getattr(value, "ndim", None) == 0 or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return value.item()
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(_frozen(item) for item in value)
    return value
