"""The schedule that follows a reported metric."""

import math
from dataclasses import dataclass
from typing import Literal

from scriptoptim._schedules.base import Groups, PerGroup, Schedule, each, scripted
from scriptoptim.scripted.schedules.plateau import Plateau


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

    def _check(self) -> None:
        self._require(self.mode in ("min", "max"), "mode", "'min' or 'max'")
        self._require(self.factor < 1, "factor", "less than 1")
        self._require(self.threshold_mode in ("rel", "abs"), "threshold_mode", "'rel' or 'abs'")

    def _build(self, groups: Groups) -> object:
        maximize, relative = self.mode == "max", self.threshold_mode == "rel"
        threshold = float(self.threshold if maximize else -self.threshold)
        return scripted(
            Plateau,
            maximize,
            scale=1.0 + threshold if relative else 1.0,
            margin=0.0 if relative else threshold,
            factor=float(self.factor),
            patience=float(self.patience),
            cooldown=max(0, math.ceil(self.cooldown)),
            floors=[float(lr) for lr in each(self.min_lr)],
            capacity=self._capacity(groups),
            eps=float(self.eps),
            every=self.every,
        )
