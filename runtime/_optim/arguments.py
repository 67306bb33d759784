"""Checks on constructors' arguments. Like torch.optim's, they raise ValueError."""

from collections.abc import Callable
from typing import Any

from scriptoptim._optim.options import Group, number


def arguments(local_names: dict[str, Any]) -> Group:
    """A constructor's options, from the `locals()` of its first line."""
    return {k: v for k, v in local_names.items() if k not in ("self", "params", "common", "__class__")}


def with_torchs_keys(defaults: Group) -> Group:
    """For a rule whose namesake has no `capturable`: its groups have that key only when it is on."""
    return {key: value for key, value in defaults.items() if key != "capturable" or value}


def require(name: str, value: Any, holds: Callable[[float], bool], wanted: str) -> None:
    if not holds(number(name, value)):
        raise ValueError(f"{name} is {value}, but must be {wanted}")


def not_negative(options: Group, *names: str) -> None:
    for name in names:
        require(name, options[name], lambda value: value >= 0, "at least 0")


def check_nesterov(options: Group) -> None:
    if options["nesterov"] and (options["momentum"] == 0 or options["dampening"] != 0):
        raise ValueError("nesterov=True needs a momentum above 0 and no dampening")


def check_betas(betas: Any, count: int = 2) -> None:
    for index in range(count):
        require(f"betas[{index}]", betas[index], lambda value: 0 <= value < 1, "at least 0 and below 1")
