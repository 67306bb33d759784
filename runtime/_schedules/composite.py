"""The schedules made of other schedules."""

from collections.abc import Sequence
from dataclasses import dataclass

from scriptoptim._schedules.base import Groups, Schedule, Window
from scriptoptim._schedules.plateau import ReduceLROnPlateau
from scriptoptim.scripted.schedules.timeline import Stage


@dataclass(frozen=True)
class _Composite(Schedule):
    schedulers: Sequence[Schedule]

    def _check(self) -> None:
        name = type(self).__name__
        if not isinstance(self.schedulers, tuple):
            raise TypeError(
                f"{name} takes a list of schedules first, but got {type(self.schedulers).__name__}"
            )
        self._require(len(self.schedulers) > 0, "schedulers", "at least one schedule")
        for index, inner in enumerate(self.schedulers):
            if not isinstance(inner, Schedule):
                kind = f"{type(inner).__module__}.{type(inner).__name__}"
                raise TypeError(f"{name}'s schedule {index} is a {kind}, not one of scriptoptim.schedules")
            if isinstance(inner, ReduceLROnPlateau):
                raise ValueError(
                    f"{name}'s schedule {index} is a ReduceLROnPlateau, which can only run alone"
                )

    def _capacity(self, groups: Groups) -> int:
        return max(inner._capacity(groups) for inner in self.schedulers)


@dataclass(frozen=True)
class SequentialLR(_Composite):
    """Runs the `schedulers` one after another, passing to the next at each of the `milestones`."""

    milestones: Sequence[int]
    last_epoch: int = -1

    def _check(self) -> None:
        super()._check()
        epochs = list(self.milestones)
        self._require(len(epochs) == len(self.schedulers) - 1, "milestones", "one fewer than the schedulers")
        whole = all(epoch >= 0 and float(epoch).is_integer() for epoch in epochs)
        self._require(whole and epochs == sorted(epochs), "milestones", "whole epochs in rising order")

    def _stages(self, groups: Groups, window: Window) -> list[Stage]:
        self._check_resumable(groups, "initial_lr")
        every = window.every * self.every
        begins = [
            window.begin + (int(epoch) - self.last_epoch - 1) * every for epoch in (0, *self.milestones)
        ]
        ends = [min(end, window.end) for end in (*begins[1:], window.end)]
        stages = []
        for inner, begin, end in zip(self.schedulers, begins, ends, strict=True):
            stages += inner._stages(groups, Window(begin, end, every, resets=True))
        return stages


@dataclass(frozen=True)
class ChainedScheduler(_Composite):
    """Applies all the `schedulers` every epoch, in order."""

    def _stages(self, groups: Groups, window: Window) -> list[Stage]:
        window = window._replace(every=window.every * self.every)
        stages = []
        for inner in self.schedulers:
            stages += inner._stages(groups, window)
            # A second reset would undo the first schedule's opening move.
            window = window._replace(resets=False)
        return stages
