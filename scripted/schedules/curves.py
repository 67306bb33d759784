"""The curves that move the learning rate alone.

Most scale the present rate, as torch's do, so that they chain and an edit of `lr` carries on.
"""

import math

from scriptoptim.scripted.schedules.protocols import Function


def half_cosine(fraction: float) -> float:
    """Falls from 1 to 0 as `fraction` goes from 0 to 1."""
    return (1.0 + math.cos(math.pi * fraction)) / 2.0


class Lambda:
    def __init__(self, functions: list[Function]) -> None:
        self.functions = functions

    def move(self, epoch: int, index: int, base_lr: float, group: dict[str, float]) -> None:
        group["lr"] = base_lr * self.functions[min(index, len(self.functions) - 1)].at(epoch)


class Multiplicative:
    def __init__(self, functions: list[Function]) -> None:
        self.functions = functions

    def move(self, epoch: int, index: int, base_lr: float, group: dict[str, float]) -> None:
        group["lr"] *= self.functions[min(index, len(self.functions) - 1)].at(epoch)


class Step:
    def __init__(self, size: float, gamma: float) -> None:
        self.size = size
        self.gamma = gamma

    def move(self, epoch: int, index: int, base_lr: float, group: dict[str, float]) -> None:
        if epoch > 0 and math.fmod(epoch, self.size) == 0.0:
            group["lr"] *= self.gamma


class MultiStep:
    def __init__(self, milestones: list[float], gamma: float) -> None:
        self.milestones = milestones
        self.gamma = gamma

    def move(self, epoch: int, index: int, base_lr: float, group: dict[str, float]) -> None:
        group["lr"] *= self.gamma ** self.milestones.count(float(epoch))


class Constant:
    def __init__(self, factor: float, length: float) -> None:
        self.factor = factor
        self.length = length

    def move(self, epoch: int, index: int, base_lr: float, group: dict[str, float]) -> None:
        if epoch == 0:
            group["lr"] *= self.factor
        elif epoch == self.length:
            group["lr"] = base_lr if self.factor == 0.0 else group["lr"] * (1.0 / self.factor)


class Linear:
    def __init__(self, start: float, end: float, length: float) -> None:
        self.start = start
        self.rise = end - start
        self.length = length

    def move(self, epoch: int, index: int, base_lr: float, group: dict[str, float]) -> None:
        if epoch == 0:
            group["lr"] *= self.start
        elif epoch <= self.length:
            group["lr"] *= 1.0 + self.rise / (self.length * self.start + (epoch - 1) * self.rise)


class Polynomial:
    def __init__(self, length: float, power: float) -> None:
        self.length = length
        self.power = power

    def move(self, epoch: int, index: int, base_lr: float, group: dict[str, float]) -> None:
        if epoch <= self.length:
            left, left_before = 1.0 - epoch / self.length, 1.0 - (epoch - 1) / self.length
            group["lr"] *= math.pow(left / left_before, self.power)


class Cosine:
    def __init__(self, length: float, floor: float) -> None:
        self.length = length
        self.floor = floor

    def move(self, epoch: int, index: int, base_lr: float, group: dict[str, float]) -> None:
        if math.fmod(epoch - 1 - self.length, 2.0 * self.length) == 0.0:
            # At the bottom nothing is left to scale, so the climb starts from the base.
            group["lr"] += (base_lr - self.floor) * (1.0 - math.cos(math.pi / self.length)) / 2.0
        else:
            ratio = half_cosine(epoch / self.length) / half_cosine((epoch - 1) / self.length)
            group["lr"] = self.floor + ratio * (group["lr"] - self.floor)


class WarmRestarts:
    """Loshchilov and Hutter, 2017."""

    def __init__(self, length: int, growth: int, floor: float) -> None:
        self.length = length
        self.growth = growth
        self.floor = floor

    def move(self, epoch: int, index: int, base_lr: float, group: dict[str, float]) -> None:
        length = self.length
        while self.growth > 1 and epoch >= length:
            epoch -= length
            length *= self.growth
        group["lr"] = self.floor + (base_lr - self.floor) * half_cosine(epoch % length / length)
