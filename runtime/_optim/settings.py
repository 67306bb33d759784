"""The arguments of every optimizer, which hold for all its groups together."""

from typing import Any, Literal, NamedTuple, TypedDict

import torch

from scriptoptim._native import kernels
from scriptoptim._optim.options import Group, number
from scriptoptim.schedules import Schedule
from scriptoptim.scripted.state.store import Recipe


class Common(TypedDict, total=False):
    """The keyword-only arguments of every optimizer."""

    kernel: str
    schedule: Schedule | None
    max_grad_norm: float | None
    skip_nonfinite: bool
    master_weights: bool
    # Each group may have its own of these two.
    state_dtype: torch.dtype | Literal["8bit"] | None
    stochastic_rounding: bool


class Settings(NamedTuple):
    kernel: str
    schedule: Schedule | None
    recipe: Recipe


NAMES = frozenset({"schedule", *Recipe._fields})
# These may change after the optimizer is built, and a combination gives them to all its parts.
ASSIGNABLE = ("max_grad_norm", "skip_nonfinite")


def checked(
    kernel: str, schedule: Any, max_grad_norm: Any, skip_nonfinite: Any, master_weights: Any
) -> Settings:
    kernels.requested(kernel)
    if schedule is not None and not isinstance(schedule, Schedule):
        raise TypeError(f"schedule is a {type(schedule).__name__}, but must be one of scriptoptim.schedules")
    if max_grad_norm is not None and not (max_grad_norm := number("max_grad_norm", max_grad_norm)) >= 0:
        raise ValueError(f"max_grad_norm is {max_grad_norm}, but must be at least 0")
    return Settings(kernel, schedule, Recipe(max_grad_norm, bool(skip_nonfinite), bool(master_weights)))


def _contradicts(settings: Settings, name: str, value: Any) -> bool:
    """A value that could not be the setting, such as the name of a schedule, is a program's own note."""
    if name == "schedule":
        return isinstance(value, Schedule) and value != settings.schedule
    is_setting = isinstance(value, int | float) or (value is None and name == "max_grad_norm")
    return is_setting and value != getattr(settings.recipe, name)


def check_group(group: Group, settings: Settings) -> None:
    for name in NAMES.intersection(group):
        if _contradicts(settings, name, group[name]):
            raise ValueError(
                f"a group has {name}={group[name]!r}, but {name} holds for all groups together: "
                "pass it to the optimizer, or give that group an optimizer of its own"
            )


def assigned(settings: Settings, name: str, value: Any) -> Settings:
    """The settings after `opt.name = value`."""
    if name in ASSIGNABLE:
        return checked(settings.kernel, settings.schedule, *settings.recipe._replace(**{name: value}))
    if _contradicts(settings, name, value):
        raise AttributeError(
            f"{name} is fixed when an optimizer is built: build another, and load_state_dict"
        )
    return settings
