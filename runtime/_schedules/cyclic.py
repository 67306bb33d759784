"""The schedules that move momentum against the learning rate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

from scriptoptim._schedules.base import PerGroup, Schedule


@dataclass(frozen=True)
class CyclicLR(Schedule):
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


@dataclass(frozen=True)
class OneCycleLR(Schedule):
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
    _exact_types: ClassVar = {"total_steps": int | None, "pct_start": float}
