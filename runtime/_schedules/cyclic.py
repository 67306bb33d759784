"""The schedules that move momentum against the learning rate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from scriptoptim._schedules.base import CurveSchedule, Groups, PerGroup, each, scripted
from scriptoptim._schedules.functions import compile_function
from scriptoptim.scripted.schedules.cyclic import Cyclic, Geometric, OneCycle
from scriptoptim.scripted.schedules.protocols import Curve, Function


def _rows(**columns: PerGroup) -> Groups:
    """Per-group arguments as one dict for each group, or one for all."""
    lists = {name: each(value) for name, value in columns.items()}
    count = max(map(len, lists.values()))
    return [
        {name: float(values[row % len(values)]) for name, values in lists.items()} for row in range(count)
    ]


def _momentum_option(schedule: "CyclicLR | OneCycleLR", groups: Groups) -> str:
    if not schedule.cycle_momentum:
        return ""
    for name in ("beta1", "momentum"):
        if all(name in group for group in groups):
            return name
    raise ValueError(
        f"{type(schedule).__name__} cycles momentum, but the optimizer has neither momentum nor betas: "
        "pass cycle_momentum=False"
    )


def _presets(schedule: "CyclicLR | OneCycleLR", groups: Groups, **rates: PerGroup) -> Groups:
    if schedule.last_epoch != -1:
        return [{}]
    if option := _momentum_option(schedule, groups):
        top = schedule.max_momentum
        rates |= {option: top, "max_momentum": top, "base_momentum": schedule.base_momentum}
    return _rows(**rates)


@dataclass(frozen=True)
class CyclicLR(CurveSchedule):
    """Moves the rate from `base_lr` to `max_lr` and back, again and again, and momentum the other way."""

    base_lr: PerGroup
    max_lr: PerGroup
    step_size_up: int = 2000
    step_size_down: int | None = None
    mode: Literal["triangular", "triangular2", "exp_range"] = "triangular"
    gamma: float = 1.0
    scale_fn: Callable[[int], float] | None = None
    scale_mode: Literal["cycle", "iterations"] = "cycle"
    cycle_momentum: bool = True
    base_momentum: PerGroup = 0.8
    max_momentum: PerGroup = 0.9
    last_epoch: int = -1

    _per_group = ("base_lr", "max_lr", "base_momentum", "max_momentum")
    _absolute = True

    def _check(self) -> None:
        self._require(self.step_size_up > 0, "step_size_up", "positive")
        self._require((self.step_size_down or 0) >= 0, "step_size_down", "at least 0")
        self._require(self.scale_mode in ("cycle", "iterations"), "scale_mode", "'cycle' or 'iterations'")
        self._amplitude()

    def _amplitude(self) -> tuple[Function, bool]:
        """The function that scales a cycle, and whether it takes the cycle's number or the epoch."""
        if self.scale_fn is not None:
            return compile_function(self.scale_fn, "scale_fn"), self.scale_mode == "cycle"
        modes = {"triangular": (1.0, 0), "triangular2": (0.5, 1), "exp_range": (float(self.gamma), 0)}
        self._require(self.mode in modes, "mode", f"one of {list(modes)}")
        return scripted(Geometric, *modes[self.mode]), self.mode != "exp_range"

    def _presets(self, groups: Groups) -> Groups:
        return _presets(self, groups, lr=self.base_lr)

    def _curve(self, groups: Groups) -> Curve:
        bounds = _rows(**{name: getattr(self, name) for name in self._per_group})
        down = self.step_size_up if self.step_size_down is None else self.step_size_down
        momentum = _momentum_option(self, groups)
        return scripted(Cyclic, bounds, float(self.step_size_up), float(down), *self._amplitude(), momentum)


@dataclass(frozen=True)
class OneCycleLR(CurveSchedule):
    """Raises the rate to `max_lr`, then anneals it to nearly zero, with momentum going the other way.

    Past its end, where torch's raises, it holds the values of its last step.
    """

    max_lr: PerGroup
    total_steps: int | None = None
    epochs: int | None = None
    steps_per_epoch: int | None = None
    pct_start: float = 0.3
    anneal_strategy: Literal["cos", "linear"] = "cos"
    cycle_momentum: bool = True
    base_momentum: PerGroup = 0.85
    max_momentum: PerGroup = 0.95
    div_factor: float = 25.0
    final_div_factor: float = 1e4
    three_phase: bool = False
    last_epoch: int = -1

    _per_group = ("max_lr", "base_momentum", "max_momentum")
    _absolute = True

    def _check(self) -> None:
        self._length()
        fraction = isinstance(self.pct_start, float) and 0 <= self.pct_start <= 1
        self._require(fraction, "pct_start", "a float in [0, 1]")
        self._require(self.anneal_strategy in ("cos", "linear"), "anneal_strategy", "'cos' or 'linear'")
        self._require(self.div_factor > 0, "div_factor", "positive")
        self._require(self.final_div_factor > 0, "final_div_factor", "positive")

    def _length(self) -> int:
        if self.total_steps is not None:
            self._require_count("total_steps", 1)
            return self.total_steps
        if self.epochs is None or self.steps_per_epoch is None:
            raise ValueError("OneCycleLR needs total_steps, or both epochs and steps_per_epoch")
        self._require_count("epochs", 1)
        self._require_count("steps_per_epoch", 1)
        return self.epochs * self.steps_per_epoch

    def _presets(self, groups: Groups) -> Groups:
        initial = [lr / self.div_factor for lr in each(self.max_lr)]
        final = [lr / self.final_div_factor for lr in initial]
        return _presets(self, groups, initial_lr=initial, max_lr=self.max_lr, min_lr=final)

    def _curve(self, groups: Groups) -> Curve:
        length, momentum = self._length(), _momentum_option(self, groups)
        peak = self.pct_start * length - 1
        knots = [(0.0, "initial_lr", "max_momentum"), (peak, "max_lr", "base_momentum")]
        if self.three_phase:
            knots.append((2 * peak, "initial_lr", "max_momentum"))
        knots.append((length - 1.0, "min_lr", "max_momentum"))
        self._check_resumable(
            groups, "max_lr", "min_lr", *(["base_momentum", "max_momentum"] if momentum else [])
        )
        return scripted(OneCycle, knots, self.anneal_strategy == "cos", momentum)
