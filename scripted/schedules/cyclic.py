"""The curves that move momentum against the learning rate. `momentum` is the option's name, or empty."""

import math

from scriptoptim.scripted.schedules.curves import half_cosine
from scriptoptim.scripted.schedules.protocols import Function


class Geometric:
    """ratio^(x - origin): the amplitude of each built-in mode of `Cyclic`."""

    def __init__(self, ratio: float, origin: int) -> None:
        self.ratio = ratio
        self.origin = origin

    def at(self, x: int) -> float:
        return math.pow(self.ratio, x - self.origin)


class Cyclic:
    """Smith, 2017. `bounds` holds one entry for each group, or one for all."""

    def __init__(
        self,
        bounds: list[dict[str, float]],
        up: float,
        down: float,
        amplitude: Function,
        by_cycle: bool,
        momentum: str,
    ) -> None:
        self.bounds = bounds
        self.period = up + down
        self.peak = up / (up + down)
        self.amplitude = amplitude
        self.by_cycle = by_cycle
        self.momentum = momentum

    def move(self, epoch: int, index: int, base_lr: float, group: dict[str, float]) -> None:
        cycle = math.floor(1.0 + epoch / self.period)
        phase = 1.0 + epoch / self.period - cycle
        height = phase / self.peak if phase <= self.peak else (1.0 - phase) / (1.0 - self.peak)
        height *= self.amplitude.at(cycle if self.by_cycle else epoch)
        bounds = self.bounds[min(index, len(self.bounds) - 1)]
        group["lr"] = bounds["base_lr"] + (bounds["max_lr"] - bounds["base_lr"]) * height
        if self.momentum != "":
            top = bounds["max_momentum"]
            group[self.momentum] = top - (top - bounds["base_momentum"]) * height


class OneCycle:
    """Smith and Topin, 2018. Phase `i` runs from knot `i` to knot `i + 1`.

    A knot is an epoch and the names of the group's options that hold the rate and the momentum there.
    """

    def __init__(self, knots: list[tuple[float, str, str]], cosine: bool, momentum: str) -> None:
        self.knots = knots
        self.cosine = cosine
        self.momentum = momentum

    def move(self, epoch: int, index: int, base_lr: float, group: dict[str, float]) -> None:
        # torch goes one epoch beyond the last knot and then raises, which a step may not.
        last = self.knots[-1][0]
        now = last if epoch > last + 1.0 else float(epoch)
        phase = 0
        while phase + 2 < len(self.knots) and now > self.knots[phase + 1][0]:
            phase += 1
        start, start_lr, start_momentum = self.knots[phase]
        end, end_lr, end_momentum = self.knots[phase + 1]
        done = 1.0 if end == start else (now - start) / (end - start)
        left = half_cosine(done) if self.cosine else 1.0 - done
        self.blend(group, "lr", start_lr, end_lr, left)
        if self.momentum != "":
            self.blend(group, self.momentum, start_momentum, end_momentum, left)

    def blend(self, group: dict[str, float], option: str, start: str, end: str, left: float) -> None:
        # A user may have deleted the keys, or loaded groups that never had them.
        if start in group and end in group:
            group[option] = group[end] + (group[start] - group[end]) * left
