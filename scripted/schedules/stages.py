"""Checks the arguments of each schedule that has a formula, and makes its stage."""

from typing import NamedTuple

from scriptoptim.scripted.schedules.arguments import Arguments
from scriptoptim.scripted.schedules.curves import (
    Constant,
    Cosine,
    Lambda,
    Linear,
    Multiplicative,
    MultiStep,
    Polynomial,
    Step,
    WarmRestarts,
)
from scriptoptim.scripted.schedules.cyclic import Cyclic, Geometric, OneCycle
from scriptoptim.scripted.schedules.protocols import Curve, Function
from scriptoptim.scripted.schedules.timeline import Stage


class Window(NamedTuple):
    """The steps over which an enclosing schedule puts an inner one in force.

    `begin` is negative for one that was under way when the enclosing schedule resumed.
    """

    begin: int
    end: int
    every: int
    resets: bool


def _rows(columns: dict[str, list[float]]) -> list[dict[str, float]]:
    """Per-group arguments as one dict for each group, or one for all."""
    count = max([1] + [len(values) for values in columns.values()])
    rows: list[dict[str, float]] = []
    for index in range(count):
        rows.append({name: values[index % len(values)] for name, values in columns.items()})
    return rows


def _momentum_option(args: Arguments, groups: list[dict[str, float]]) -> str:
    if args.number("cycle_momentum") == 0.0:
        return ""
    for name in ["beta1", "momentum"]:
        if all([name in group for group in groups]):
            return name
    raise ValueError(
        f"{args.title} cycles momentum, but the optimizer has neither momentum nor betas: "
        + "pass cycle_momentum=False"
    )


def _cyclic(args: Arguments, groups: list[dict[str, float]]) -> Curve:
    up = args.positive("step_size_up")
    down = args.numbers.get("step_size_down", [up])[0]
    args.require(down >= 0.0, "step_size_down", "at least 0")
    by_cycle = args.choice("scale_mode", ["cycle", "iterations"]) == "cycle"
    amplitudes: list[Function] = args.functions.copy()
    if len(amplitudes) == 0:
        mode = args.choice("mode", ["triangular", "triangular2", "exp_range"])
        by_cycle = mode != "exp_range"
        if mode == "triangular2":
            amplitudes.append(Geometric(0.5, 1))
        else:
            amplitudes.append(Geometric(1.0 if by_cycle else args.number("gamma"), 0))
    bounds = _rows(
        {name: args.numbers[name] for name in ["base_lr", "max_lr", "base_momentum", "max_momentum"]}
    )
    return Cyclic(bounds, up, down, amplitudes[0], by_cycle, _momentum_option(args, groups))


def _one_cycle(args: Arguments, groups: list[dict[str, float]]) -> Curve:
    if "total_steps" in args.numbers:
        length = args.count("total_steps", 1)
    elif "epochs" in args.numbers and "steps_per_epoch" in args.numbers:
        length = args.count("epochs", 1) * args.count("steps_per_epoch", 1)
    else:
        raise ValueError("OneCycleLR needs total_steps, or both epochs and steps_per_epoch")
    peak = args.fraction("pct_start") * length - 1.0
    cosine = args.choice("anneal_strategy", ["cos", "linear"]) == "cos"
    knots = [(0.0, "initial_lr", "max_momentum"), (peak, "max_lr", "base_momentum")]
    if args.number("three_phase") != 0.0:
        knots.append((2.0 * peak, "initial_lr", "max_momentum"))
    knots.append((length - 1.0, "min_lr", "max_momentum"))
    momentum = _momentum_option(args, groups)
    args.check_resumable(groups, ["max_lr", "min_lr"])
    if momentum != "":
        args.check_resumable(groups, ["base_momentum", "max_momentum"])
    return OneCycle(knots, cosine, momentum)


def _curve(args: Arguments, groups: list[dict[str, float]]) -> Curve:
    curves: list[Curve] = []  # TorchScript widens a class to its interface here, but not between branches.
    kind = args.kind
    if kind == "LambdaLR":
        curves.append(Lambda(args.functions))
    elif kind == "MultiplicativeLR":
        curves.append(Multiplicative(args.functions))
    elif kind == "StepLR":
        curves.append(Step(args.positive("step_size"), args.number("gamma")))
    elif kind == "MultiStepLR":
        curves.append(MultiStep(args.numbers["milestones"], args.number("gamma")))
    elif kind == "ConstantLR":
        curves.append(Constant(args.fraction("factor"), args.number("total_iters")))
    elif kind == "LinearLR":
        start = args.number("start_factor")
        args.require(start > 0.0 and start <= 1.0, "start_factor", "in (0, 1]")
        curves.append(Linear(start, args.fraction("end_factor"), args.number("total_iters")))
    elif kind == "ExponentialLR":
        curves.append(Step(1.0, args.number("gamma")))
    elif kind == "PolynomialLR":
        curves.append(Polynomial(args.number("total_iters"), args.number("power")))
    elif kind == "CosineAnnealingLR":
        curves.append(Cosine(args.positive("T_max"), args.number("eta_min")))
    elif kind == "CosineAnnealingWarmRestarts":
        curves.append(WarmRestarts(args.count("T_0", 1), args.count("T_mult", 1), args.number("eta_min")))
    elif kind == "CyclicLR":
        curves.append(_cyclic(args, groups))
    elif kind == "OneCycleLR":
        curves.append(_one_cycle(args, groups))
    else:
        raise TypeError(f"{args.title} cannot be run: use the classes of scriptoptim.schedules")
    return curves[0]


def _presets(args: Arguments, groups: list[dict[str, float]]) -> list[dict[str, float]]:
    """The options that a joining group is given."""
    columns: dict[str, list[float]] = {}
    if args.kind == "CyclicLR":
        columns["lr"] = args.numbers["base_lr"]
    elif args.kind == "OneCycleLR":
        columns["initial_lr"] = [lr / args.positive("div_factor") for lr in args.numbers["max_lr"]]
        columns["max_lr"] = args.numbers["max_lr"]
        columns["min_lr"] = [lr / args.positive("final_div_factor") for lr in columns["initial_lr"]]
    if args.first_epoch() > 0:
        columns.clear()
    momentum = _momentum_option(args, groups) if len(columns) > 0 else ""
    if momentum != "":
        columns[momentum] = args.numbers["max_momentum"]
        for name in ["max_momentum", "base_momentum"]:
            columns[name] = args.numbers[name]
    return _rows(columns)


def make_stage(args: Arguments, groups: list[dict[str, float]], window: Window) -> Stage:
    curve, kind = _curve(args, groups), args.kind
    args.check_resumable(groups, ["initial_lr"])
    epoch, resets = args.first_epoch(), window.resets
    # A decay leaves the rate of its first epoch as it finds it.
    opens = kind not in ["ExponentialLR", "PolynomialLR", "CosineAnnealingLR"]
    if kind == "LinearLR":
        opens = epoch == 0
    elif kind == "MultiplicativeLR":
        # At a milestone torch's carries on from the present rate, where all others start afresh.
        opens = window.begin > 0
        resets = resets and not opens
    elif kind == "CosineAnnealingWarmRestarts":
        # However late torch resumes, it does so in the second period.
        period = args.count("T_0", 1)
        epoch = min(epoch, period + epoch % period)
    absolute = kind in ["LambdaLR", "CosineAnnealingWarmRestarts", "CyclicLR", "OneCycleLR"]
    every = window.every * args.count("every", 1)
    dictated = ["lr", _momentum_option(args, groups)] if kind in ["CyclicLR", "OneCycleLR"] else [kind][:0]
    presets = _presets(args, groups)
    return Stage(curve, presets, window.begin, window.end, every, epoch, resets, opens, absolute, dictated)
