"""The schedule that follows a reported metric instead of the steps."""

import math

from scriptoptim.scripted.schedules.checks import check_room, check_state, count_in


class Plateau:
    """Cuts the rate once the metric has failed to improve more than `patience` times in a row.

    An improvement passes `best * scale + margin`. `floors` holds one rate for each group, or one for all.
    """

    def __init__(
        self,
        maximize: bool,
        scale: float,
        margin: float,
        factor: float,
        patience: float,
        cooldown: int,
        floors: list[float],
        capacity: int,
        eps: float,
        every: int,
    ) -> None:
        self.maximize = maximize
        self.scale = scale
        self.margin = margin
        self.factor = factor
        self.patience = patience
        self.cooldown = cooldown
        self.floors = floors
        self.capacity = capacity
        self.eps = eps
        self.every = every
        self.best = -math.inf if maximize else math.inf
        self.reports = 0
        self.failures = 0
        self.resting = 0

    def name(self) -> str:
        return "ReduceLROnPlateau"

    def add_group(self, options: list[dict[str, float]]) -> None:
        check_room(self.name(), len(options), self.capacity)

    def advance(self, options: list[dict[str, float]]) -> None:
        pass

    def report(self, metric: float, options: list[dict[str, float]]) -> None:
        self.reports += 1
        if self.reports % self.every != 0:
            return
        bar = self.best * self.scale + self.margin
        if metric > bar if self.maximize else metric < bar:
            self.best = metric
            self.failures = 0
        else:
            self.failures += 1
        if self.resting > 0:
            self.resting -= 1
            self.failures = 0
        if self.failures > self.patience:
            self.resting = self.cooldown
            self.failures = 0
            for index, group in enumerate(options):
                lr = max(group["lr"] * self.factor, self.floors[min(index, len(self.floors) - 1)])
                if group["lr"] - lr > self.eps:
                    group["lr"] = lr

    def keep_groups(self, count: int) -> None:
        pass

    def maximizes(self) -> bool:
        return self.maximize

    def dictated(self) -> list[str]:
        return []

    def get_state(self) -> dict[str, list[float]]:
        return {
            "best": [self.best],
            "reports": [float(self.reports)],
            "failures": [float(self.failures)],
            "resting": [float(self.resting)],
        }

    def set_state(self, state: dict[str, list[float]]) -> None:
        check_state(self.name(), state, self.get_state())
        counts = count_in(state, "reports"), count_in(state, "failures"), count_in(state, "resting")
        self.reports, self.failures, self.resting = counts
        self.best = state["best"][0]
