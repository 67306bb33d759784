"""Makes optimizers the parts of a combination: checks that they can be, and gives them its settings."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from scriptoptim._errors import plain_errors
from scriptoptim._optim.base import Optimizer
from scriptoptim._optim.settings import ASSIGNABLE, DECLARED, Settings
from scriptoptim._optim.sync.groups import option_keys
from scriptoptim.schedules import Schedule


def check_part(place: int, part: Any) -> None:
    if not isinstance(part, Optimizer):
        hint = ": use scriptoptim's class of that name, or scriptoptim.rule"
        raise TypeError(
            f"part {place} is a {torch.typename(part)}, but must be a scriptoptim optimizer"
            + hint * isinstance(part, torch.optim.Optimizer)
        )
    if part._spec.search is not None:
        raise ValueError(
            f"part {place} is {part._spec.name}, which evaluates the loss itself and so steps alone"
        )
    for name in ("step", "zero_grad"):
        is_patched = name in vars(part) and not hasattr(vars(part)[name], "_wrapped_by_lr_sched")
        if is_patched or getattr(type(part), name) is not getattr(Optimizer, name):
            raise ValueError(
                f"part {place}, a {type(part).__name__}, has a {name} of its own, which would not run"
            )


def check_disjoint(parts: Sequence[Optimizer]) -> None:
    owners: dict[int, int] = {}
    for place, part in enumerate(parts):
        for index, param in enumerate(param for group in part.param_groups for param in group["params"]):
            if (owner := owners.setdefault(id(param), place)) != place:
                raise ValueError(
                    f"parameter {index} of part {place} ({part._spec.name}) is in part {owner} "
                    f"({parts[owner]._spec.name}) too, but a parameter may be in only one part"
                )


def follow_moved(parts: Sequence[Optimizer]) -> None:
    """A parameter that user code has moved to another part takes its state along, if that has the same
    rule."""
    check_disjoint(parts)
    owners = {id(param): part for part in parts for group in part.param_groups for param in group["params"]}
    for part in parts:
        for param in [key for key in part.state if owners.get(id(key), part) is not part]:
            entry, owner = part.state.pop(param), owners[id(param)]
            if owner._spec.name == part._spec.name:
                owner.state[param] = owner.state.get(param) or entry


def share_of(schedule: Schedule, groups: slice, count: int) -> Schedule:
    """The schedule for these of `count` groups."""
    changes: dict[str, Any] = {}
    for name in schedule._per_group:
        if isinstance(values := getattr(schedule, name), tuple):
            schedule._require(len(values) == count, name, f"one value or a list of {count}")
            changes[name] = values[groups]
    if inner := getattr(schedule, "schedulers", None):
        changes["schedulers"] = [share_of(each, groups, count) for each in inner]
    return dataclasses.replace(schedule, **changes) if changes else schedule


def _check_settings(place: int, part: Optimizer, common: Settings) -> None:
    """`common` has the part's share of the schedule."""
    own, label, schedule = part._mirror.settings(), f"part {place} ({part._spec.name})", common["schedule"]
    for name in ASSIGNABLE:
        if own[name] is not DECLARED[name].default and own[name] != common[name]:
            raise ValueError(
                f"{label} has {name}={own[name]}, but that holds for all parts together: "
                "pass it to combine instead"
            )
    part._mirror.check_in_backward(common)
    if schedule and own["schedule"] and own["schedule"] != schedule:
        raise ValueError(f"{label} has a schedule of its own: give one to combine or to the parts")
    if schedule and part._driver.schedulers:
        raise ValueError(
            f"{label} has a {part._driver.schedulers[0].name}, and a schedule would set its rate too"
        )
    if schedule and not own["schedule"]:
        keys = option_keys(part.defaults, schedule)
        groups = [part._spec.codec.encode(group, keys) for group in part.param_groups]
        if not all("lr" in options for options in groups):
            raise ValueError(f"{label} has no option 'lr' for a schedule to move")
        schedule._build(groups)


def _own_tensors(parts: Sequence[Optimizer]) -> None:
    """A schedule writes an option that is a tensor in place, and each part's would take the others' for
    edits."""
    owners: dict[int, Optimizer] = {}
    for part in parts:
        codec = part._spec.codec
        clones: dict[int, torch.Tensor] = {}
        for group in (part.defaults, *part.param_groups):
            for name, value in codec.by_name(group, part.defaults).items():
                if isinstance(value, torch.Tensor) and owners.setdefault(id(value), part) is not part:
                    codec.put(group, name, clones.setdefault(id(value), value.clone()))


def enlist(parts: Sequence[Optimizer], common: Settings) -> None:
    """Gives every part the common settings, or raises and changes none."""
    count, first, schedules = sum(len(part.param_groups) for part in parts), 0, []
    for place, part in enumerate(parts):
        groups = slice(first, first := first + len(part.param_groups))
        schedules.append(common["schedule"] and share_of(common["schedule"], groups, count))
        _check_settings(place, part, common | {"schedule": schedules[-1]})
    if any(schedules) or any(part._mirror.groups.schedule for part in parts):
        _own_tensors(parts)
    for part, schedule in zip(parts, schedules, strict=True):
        if schedule and not part._mirror.groups.schedule:
            with plain_errors():
                part._mirror.start_schedule(schedule)
        for name in ASSIGNABLE:
            part._driver.assign(name, common[name])
