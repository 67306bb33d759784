"""The schedule that follows a reported metric."""

from dataclasses import dataclass
from typing import Literal

from scriptoptim._schedules.base import PerGroup, Schedule


@dataclass(frozen=True)
class ReduceLROnPlateau(Schedule):
    """Multiplies the rate by `factor` when the metric given to `report` stops improving.

    Its epochs are reports, not steps: with `every=N` it heeds every Nth report.
    """

    mode: Literal["min", "max"] = "min"
    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    threshold_mode: Literal["rel", "abs"] = "rel"
    cooldown: int = 0
    min_lr: PerGroup = 0
    eps: float = 1e-8

    _per_group = ("min_lr",)
