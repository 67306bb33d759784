"""The schedules made of other schedules."""

from collections.abc import Sequence
from dataclasses import dataclass

from scriptoptim._schedules.base import Schedule


@dataclass(frozen=True)
class _Composite(Schedule):
    schedulers: Sequence[Schedule]

    def _inner(self) -> Sequence[Schedule]:
        name = type(self).__name__
        if not isinstance(self.schedulers, tuple):
            raise TypeError(
                f"{name} takes a list of schedules first, but got {type(self.schedulers).__name__}"
            )
        for index, inner in enumerate(self.schedulers):
            if not isinstance(inner, Schedule):
                kind = f"{type(inner).__module__}.{type(inner).__name__}"
                raise TypeError(f"{name}'s schedule {index} is a {kind}, not one of scriptoptim.schedules")
        return self.schedulers


@dataclass(frozen=True)
class SequentialLR(_Composite):
    """Runs the `schedulers` one after another, passing to the next at each of the `milestones`."""

    milestones: Sequence[int]
    last_epoch: int = -1


@dataclass(frozen=True)
class ChainedScheduler(_Composite):
    """Applies all the `schedulers` every epoch, in order."""
