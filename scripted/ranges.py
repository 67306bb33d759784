"""The values that an option may take. Python, the SDK and the runner's `--set` all check with these."""

import math
from typing import NamedTuple

from scriptoptim.scripted.schedules.arguments import shown


class Range(NamedTuple):
    # Both are included.
    least: float
    most: float
    whole: bool
    # If there are any, the value must be one of them.
    among: list[float]
    # With NAME and VALUE to fill in.
    message: str


def is_within(allowed: Range, value: float) -> bool:
    within = allowed.least <= value and value <= allowed.most and not (allowed.whole and value % 1.0 != 0.0)
    return within and (len(allowed.among) == 0 or value in allowed.among)


def complaint(allowed: Range, name: str, value: str) -> str:
    return allowed.message.replace("VALUE", value).replace("NAME", name)


def check_range(allowed: Range, name: str, value: float) -> None:
    if not is_within(allowed, value):
        raise ValueError(complaint(allowed, name, shown(value)))


# The rest is Python's, for declaring them.


def bounded(
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
    whole: bool = False,
) -> Range:
    bounds = {"at least": least, "above": above, "at most": most, "below": below}
    words = " and ".join(f"{phrase} {bound}" for phrase, bound in bounds.items() if bound is not None)
    low = least if above is None else math.nextafter(above, math.inf)
    high = most if below is None else math.nextafter(below, -math.inf)
    message = f"NAME is VALUE, but must be {'a whole number of ' * whole}{words or 'a number'}"
    return Range(-math.inf if low is None else low, math.inf if high is None else high, whole, [], message)


def one_of(values: list[float], message: str) -> Range:
    return Range(-math.inf, math.inf, False, values, message)
