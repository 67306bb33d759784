"""A line search for the strong Wolfe conditions (Nocedal and Wright, algorithms 3.5 and 3.6).

It never calls the loss: it names a step length and waits to be told what lies there. The constants
and safeguards are those of torch.optim.LBFGS, so both try the same lengths.

A last-digit difference in one length grows over the iterations, so the rounding is torch's too. There a
number is a Python float until it meets a slope, and has the gradient's precision from then on. Here the
first kind is a float64 tensor of shape [] and the second has shape [1]: type promotion does the rest.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Point(NamedTuple):
    """The loss at a step length, its gradient, and the gradient's component along the line."""

    length: Tensor
    loss: float
    grad: Tensor
    slope: Tensor


def _ordered(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return (a, b) if bool(a <= b) else (b, a)


def cubic_minimum(a: Point, b: Point, least: Tensor, most: Tensor) -> Tensor:
    """Where the cubic through both points is lowest, within the bounds; their middle if it has no minimum."""
    rise, run = 3.0 * (a.loss - b.loss), a.length - b.length
    # Python divides a float by a tensor through its reciprocal.
    secant = run.reciprocal() * rise if run.dim() > 0 else torch.full_like(run, rise) / run
    d1 = a.slope + b.slope - secant
    d2 = (d1 * d1 - a.slope * b.slope).sqrt()
    near, far = (a, b) if bool(a.length <= b.length) else (b, a)
    back = (far.slope + d2 - d1) / (far.slope - near.slope + 2.0 * d2)
    length = far.length - (far.length - near.length) * back
    if bool(length.isnan()):
        return (least + most) / 2.0
    return least if bool(length < least) else most if bool(length > most) else length


class WolfeSearch:
    """Extends the step until it brackets an acceptable length, then narrows the bracket.

    Args:
        length: the first length to try.
        reach: the largest change of any parameter per unit of length.
        budget: the most evaluations after the first.
    """

    def __init__(self, origin: Point, length: Tensor, reach: float, budget: int) -> None:
        self.origin = origin
        self.length = length
        self.reach = reach
        self.budget = budget
        self.retries = 0
        self.bracketed = False
        self.stalled = False
        # The bracket, and which end is lower. Until there is one, the last two points.
        self.ends = [origin, origin]
        self.low = 0

    def best(self) -> Point:
        return self.ends[self.low]

    def tell(self, point: Point) -> bool:
        """Takes the point at `length`. True if it wants the one at the new `length`; else `best` is final."""
        again = self.narrow(point) if self.bracketed else self.extend(point)
        if again:
            self.retries += 1
        return again

    def too_high(self, point: Point) -> bool:
        # Put this way round, a NaN is too high, and the search backs out of where the loss is undefined.
        return not bool(1e-4 * point.length * self.origin.slope + self.origin.loss >= point.loss)

    def flat_enough(self, point: Point) -> bool:
        return bool(point.slope.abs() <= -0.9 * self.origin.slope)

    def find_low(self) -> None:
        first, second = self.ends[0].loss, self.ends[1].loss
        self.low = 1 if second < first or math.isnan(first) else 0

    def extend(self, point: Point) -> bool:
        if self.retries >= self.budget:
            self.ends = [self.origin, point]
            self.find_low()
            return False
        last = self.ends[1]
        self.ends = [last, point]
        overshot = self.too_high(point) or (self.retries > 1 and point.loss >= last.loss)
        if not overshot and self.flat_enough(point):
            self.low = 1
            return False
        if overshot or bool(point.slope >= 0.0):
            self.bracketed = True
            self.find_low()
            return self.aim_inside()
        least = point.length + 0.01 * (point.length - last.length)
        self.length = cubic_minimum(last, point, least, 10.0 * point.length)
        return True

    def narrow(self, point: Point) -> bool:
        low, high = self.ends[self.low], self.ends[1 - self.low]
        if self.too_high(point) or point.loss >= low.loss:
            self.ends[1 - self.low] = point
            self.find_low()
            return self.aim_inside()
        self.ends[self.low] = point
        if self.flat_enough(point):
            return False
        if bool(point.slope * (high.length - low.length) >= 0.0):
            self.ends[1 - self.low] = low
        return self.aim_inside()

    def aim_inside(self) -> bool:
        a, b = self.ends[0], self.ends[1]
        least, most = _ordered(a.length, b.length)
        if self.retries >= self.budget or float(most - least) * self.reach < 1e-9:
            return False
        length = cubic_minimum(a, b, least, most)
        # Hugging an end gains little. It is allowed once, but not twice running, and never on the end.
        margin = 0.1 * (most - least)
        hugs = bool(most - length < margin) or bool(length - least < margin)
        push = hugs and (self.stalled or bool(length >= most) or bool(length <= least))
        if push:
            length = most - margin if bool(most - length < length - least) else least + margin
        self.stalled = hugs and not push
        self.length = length
        return True
