"""Makes optimizers the parts of a combination: checks that they can be, and gives them its settings."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from scriptoptim._optim.base import Optimizer
from scriptoptim._optim.groups import option_keys
from scriptoptim._optim.settings import ASSIGNABLE, Settings
from scriptoptim.schedules import Schedule


def check_part(place: int, part: Any) -> None:
    if not isinstance(part, Optimizer):
        hint = ": use scriptoptim's class of that name, or scriptoptim.rule"
        raise TypeError(
            f"part {place} is a {torch.typename(part)}, but must be a scriptoptim optimizer"
            + hint * isinstance(part, torch.optim.Optimizer)
        )
    if part._search is not None:
        raise ValueError(f"part {place} is {part._name}, which evaluates the loss itself and so steps alone")
    if type(part).step is not Optimizer.step:
        raise ValueError(f"part {place}, a {type(part).__name__}, has a step of its own, which would not run")


def check_disjoint(parts: Sequence[Optimizer]) -> None:
    owners: dict[int, int] = {}
    for place, part in enumerate(parts):
        for index, param in enumerate(param for group in part.param_groups for param in group["params"]):
            if (owner := owners.setdefault(id(param), place)) != place:
                raise ValueError(
                    f"parameter {index} of part {place} ({part._name}) is in part {owner} "
                    f"({parts[owner]._name}) too, but a parameter may be in only one part"
                )


def _share(schedule: Schedule, groups: slice, count: int) -> Schedule:
    """The schedule for these of `count` groups."""
    changes: dict[str, Any] = {}
    for name in schedule._per_group:
        if isinstance(values := getattr(schedule, name), tuple):
            schedule._require(len(values) == count, name, f"one value or a list of {count}")
            changes[name] = values[groups]
    if inner := getattr(schedule, "schedulers", None):
        changes["schedulers"] = [_share(each, groups, count) for each in inner]
    return dataclasses.replace(schedule, **changes) if changes else schedule


def _settings(place: int, part: Optimizer, common: Settings) -> Settings:
    """`common`, whose schedule is the part's share, beside what the part may keep of its own."""
    own, recipe = part._settings, common.recipe
    for name in ASSIGNABLE:
        value = getattr(own.recipe, name)
        if value is not None and value is not False and value != getattr(recipe, name):
            raise ValueError(
                f"part {place} ({part._name}) has {name}={value}, but that holds for all parts together: "
                "pass it to combine instead"
            )
    if own.schedule and common.schedule and own.schedule != common.schedule:
        raise ValueError(
            f"part {place} ({part._name}) has a schedule of its own: give one to combine or to the parts"
        )
    recipe = recipe._replace(master_weights=own.recipe.master_weights)
    chosen = Settings(own.kernel, own.schedule or common.schedule, recipe)
    if chosen.schedule and not own.schedule:
        keys = option_keys(part.defaults, chosen)
        groups = [part._codec.encode(group, keys) for group in part.param_groups]
        if not all("lr" in options for options in groups):
            raise ValueError(f"part {place} ({part._name}) has no option 'lr' for a schedule to move")
        chosen.schedule._build(groups)
    return chosen


def _start_schedule(part: Optimizer, chosen: Settings) -> None:
    state = part.state_dict()["state"]
    part._reconfigure(chosen.schedule, chosen.recipe, part.param_groups)
    if state:
        part.load_state_dict(part.state_dict() | {"state": state})


def enlist(parts: Iterable[Optimizer], common: Settings) -> None:
    """Gives every part the common settings, or raises and changes none."""
    parts, first, all_chosen = list(parts), 0, []
    count = sum(len(part.param_groups) for part in parts)
    for place, part in enumerate(parts):
        groups = slice(first, first := first + len(part.param_groups))
        schedule = common.schedule and _share(common.schedule, groups, count)
        all_chosen.append(_settings(place, part, common._replace(schedule=schedule)))
    for part, chosen in zip(parts, all_chosen, strict=True):
        if chosen.schedule is not part._settings.schedule:
            _start_schedule(part, chosen)
        for name in ASSIGNABLE:
            setattr(part, name, getattr(chosen.recipe, name))
