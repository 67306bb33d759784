"""Carries one of torch's schedulers into an artifact, as a schedule at its present epoch."""

import contextlib
import copy
import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import lr_scheduler

from scriptoptim import schedules
from scriptoptim._optim.parts import share_of
from scriptoptim._optim.sync.groups import option_keys
from scriptoptim._optim.sync.mirror import Mirror
from scriptoptim._optim.values import Options

# How many epochs ahead the schedule is held to the scheduler.
_TRIED_EPOCHS = 1000


def tree(scheduler: Any) -> list[Any]:
    """The scheduler, and then those inside it."""
    return [scheduler, *(each for inner in getattr(scheduler, "_schedulers", ()) for each in tree(inner))]


def _arguments(kind: str, scheduler: Any) -> dict[str, Any]:
    """Those that the scheduler does not keep under their own names."""
    groups = scheduler.optimizer.param_groups
    match kind:
        case "SequentialLR" | "ChainedScheduler":
            inner = {"schedulers": list(map(_described, scheduler._schedulers))}
            return inner | ({"milestones": scheduler._milestones} if kind == "SequentialLR" else {})
        case "LambdaLR" | "MultiplicativeLR":
            return {"lr_lambda": scheduler.lr_lambdas}
        case "MultiStepLR":
            return {"milestones": list(scheduler.milestones.elements())}
        case "ReduceLROnPlateau":
            return {"min_lr": scheduler.min_lrs}
        case "CyclicLR":
            rise = scheduler.total_size * scheduler.step_ratio
            return {
                "base_lr": scheduler.base_lrs,
                "max_lr": scheduler.max_lrs,
                "step_size_up": rise,
                "step_size_down": scheduler.total_size - rise,
                "scale_fn": scheduler._scale_fn_custom,
                "base_momentum": getattr(scheduler, "base_momentums", 0.0),
                "max_momentum": getattr(scheduler, "max_momentums", 0.0),
            }
        case "OneCycleLR":  # It reads its other bounds from the groups.
            phases = scheduler._schedule_phases
            return {
                "max_lr": [group["max_lr"] for group in groups],
                "pct_start": (phases[0]["end_step"] + 1) / scheduler.total_steps,
                "three_phase": len(phases) == 3,
                "anneal_strategy": scheduler._anneal_func_type,
            }
    return {}


def _described(scheduler: Any) -> schedules.Schedule:
    """From epoch 0."""
    cls = type(scheduler)
    own = next((base for base in cls.__mro__ if base.__module__ == lr_scheduler.__name__), object)
    kind = getattr(schedules, own.__name__, None)
    if kind is None or any(getattr(cls, name) is not getattr(own, name) for name in ("step", "get_lr")):
        raise TypeError(f"scheduler is a {cls.__name__}, but only torch's own schedulers can be saved")
    names = {field.name for field in dataclasses.fields(kind)} - {"last_epoch"}
    same_names = {name: value for name, value in vars(scheduler).items() if name in names}
    schedule: schedules.Schedule = kind(**same_names | _arguments(own.__name__, scheduler))
    return schedule


def _epoch(scheduler: Any) -> int:
    return next(int(each.last_epoch) for each in tree(scheduler) if "last_epoch" in vars(each))


def _placed(schedule: schedules.Schedule, scheduler: Any, groups: slice, options: list[Options]) -> Any:
    built: Any = schedule._build(options)
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        built.best, built.reports = float(scheduler.best), scheduler.last_epoch
        built.failures, built.resting = scheduler.num_bad_epochs, math.ceil(scheduler.cooldown_counter)
    else:
        leaves = [each for each in tree(scheduler) if not hasattr(each, "_schedulers")]
        by_group = zip(*(leaf.base_lrs[groups] for leaf in leaves), strict=True)
        built.steps, built.base_lrs = _epoch(scheduler), [float(lr) for rates in by_group for lr in rates]
    return built


def _rates_ahead(scheduler: Any) -> list[list[float]]:
    """What a copy of it sets in the next epochs, as far as it goes."""
    opt = scheduler.optimizer
    groups = [{**group, "params": [], "lr": float(group["lr"])} for group in opt.param_groups]
    twin = copy.deepcopy(
        scheduler, {id(opt): torch.optim.Optimizer(copy.deepcopy(groups), dict(opt.defaults))}
    )
    ends = [each.total_steps - _epoch(scheduler) - 1 for each in tree(twin) if hasattr(each, "total_steps")]
    rates = []
    with warnings.catch_warnings(), contextlib.suppress(ArithmeticError, LookupError):
        warnings.simplefilter("ignore")  # That the optimizer has not stepped.
        for _ in range(min([_TRIED_EPOCHS, *ends])):
            twin.step()
            rates.append([float(group["lr"]) for group in twin.optimizer.param_groups])
    return rates


def _check_follows(built: Any, options: list[Options], all_rates: list[list[float]], groups: slice) -> None:
    options = copy.deepcopy(options)
    for rates in all_rates:
        built.advance(options)
        for own, wanted in zip(options, rates[groups], strict=True):
            if not math.isclose(own["lr"], wanted, rel_tol=1e-6, abs_tol=1e-9 * own["initial_lr"]):
                raise ValueError(
                    f"the scheduler cannot be saved: at epoch {built.steps} it would set lr to {wanted:g}, "
                    f"and the file to {own['lr']:g}"
                )


@contextlib.contextmanager
def carried(scheduler: Any, mirrors: list[Mirror], steps: int) -> Iterator[None]:
    """Meanwhile the engine has it as its schedule. The optimizer has taken `steps` steps under it."""
    schedule, by_metric = _described(scheduler), isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
    places = {id(group): place for place, group in enumerate(scheduler.optimizer.param_groups)}
    driven = [mirror for mirror in mirrors if any(id(group) in places for group in mirror.groups.live)]
    if sum(len(mirror.groups.live) for mirror in driven) != len(places):
        raise ValueError("the scheduler drives another optimizer than the one that is saved")
    if not by_metric and steps > _epoch(scheduler) + 1:
        raise ValueError(
            f"the scheduler is at epoch {_epoch(scheduler)} after {steps} steps, but in the file it would "
            "advance with every step: for longer epochs use a schedule= with every=N"
        )
    all_rates = [] if by_metric else _rates_ahead(scheduler)
    with contextlib.ExitStack() as undo:
        for mirror in driven:
            live, editor = mirror.groups.live, mirror.editor
            groups = slice(first := places[id(live[0])], first + len(live))
            own = share_of(schedule, groups, len(places))
            options = [mirror.spec.encode(group, option_keys(mirror.groups.defaults, own)) for group in live]
            _check_follows(_placed(own, scheduler, groups, options), options, all_rates, groups)
            undo.callback(editor.add_groups, 0, editor.get_options()[0])
            undo.callback(editor.set_schedule, None)
            editor.add_groups(0, options)
            editor.set_schedule(_placed(own, scheduler, groups, options))
        yield
