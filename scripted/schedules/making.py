"""Makes a schedule from its arguments. Python runs this as it stands, and the SDK compiled."""

import math

from scriptoptim.scripted.protocols import Schedule
from scriptoptim.scripted.schedules.arguments import Arguments
from scriptoptim.scripted.schedules.plateau import Plateau
from scriptoptim.scripted.schedules.stages import Window, make_stage
from scriptoptim.scripted.schedules.timeline import Stage, Timeline


def _plateau(args: Arguments, capacity: int) -> Schedule:
    maximize = args.choice("mode", ["min", "max"]) == "max"
    args.require(args.number("factor") < 1.0, "factor", "less than 1")
    relative = args.choice("threshold_mode", ["rel", "abs"]) == "rel"
    threshold = args.number("threshold") if maximize else -args.number("threshold")
    return Plateau(
        maximize,
        1.0 + threshold if relative else 1.0,
        0.0 if relative else threshold,
        args.number("factor"),
        args.number("patience"),
        max(0, math.ceil(args.number("cooldown"))),
        args.numbers["min_lr"],
        capacity,
        args.number("eps"),
        args.count("every", 1),
    )


def _sequence(args: Arguments, groups: list[dict[str, float]], window: Window) -> list[Window]:
    epochs = [0.0] + args.numbers["milestones"]
    args.require(len(epochs) == args.inner, "milestones", "one fewer than the schedulers")
    whole = all([epoch % 1.0 == 0.0 and epoch < 2.0**40 for epoch in epochs])
    args.require(whole and epochs == sorted(epochs), "milestones", "whole epochs in rising order")
    args.check_resumable(groups, ["initial_lr"])
    every = window.every * args.count("every", 1)
    begins = [window.begin + (int(epoch) - args.first_epoch()) * every for epoch in epochs] + [window.end]
    return [Window(begins[i], min(begins[i + 1], window.end), every, True) for i in range(args.inner)]


def _chain(args: Arguments, window: Window) -> list[Window]:
    every = window.every * args.count("every", 1)
    # A second reset would undo the first schedule's opening move.
    return [Window(window.begin, window.end, every, window.resets and i == 0) for i in range(args.inner)]


def make_schedule(tree: list[Arguments], groups: list[dict[str, float]]) -> Schedule:
    """`tree` lists each schedule before its inner ones. With no groups, this checks what holds for any."""
    capacity = max([args.capacity(len(groups)) for args in tree])
    if tree[0].kind == "ReduceLROnPlateau":
        return _plateau(tree[0], capacity)
    stages: list[Stage] = []
    windows = [Window(0, 1 << 62, 1, False)]
    for args in tree:
        window = windows.pop()
        if args.kind == "ReduceLROnPlateau":
            raise ValueError(f"{tree[0].title} holds a ReduceLROnPlateau, which can only run alone")
        elif args.kind == "SequentialLR" or args.kind == "ChainedScheduler":
            args.require(args.inner > 0, "schedulers", "at least one schedule")
            inner = _sequence(args, groups, window) if args.kind == "SequentialLR" else _chain(args, window)
            inner.reverse()
            windows.extend(inner)
        else:
            stages.append(make_stage(args, groups, window))
    return Timeline(tree[0].title, stages, capacity)
