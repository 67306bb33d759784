"""The modules with which the SDK makes an optimizer by name. No artifact holds them."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from scriptoptim.scripted.protocols import Schedule
from scriptoptim.scripted.ranges import Range, check_range
from scriptoptim.scripted.schedules.arguments import Arguments
from scriptoptim.scripted.schedules.making import make_schedule
from scriptoptim.scripted.schedules.protocols import Function
from scriptoptim.scripted.storage import choose_rounding


class Constructor(NamedTuple):
    """An optimizer's signature and `Spec`, by the engine's names."""

    name: str
    names: list[str]
    # Those that are neither among these nor required are None.
    defaults: dict[str, float]
    required: list[str]
    nones: dict[str, float]
    ranges: dict[str, Range]
    # Options that are no arguments, and arguments that are options only when they are on.
    added: dict[str, float]
    unlisted: list[str]
    settings: list[str]
    storage: list[str]
    rounds_at_random: bool
    # The options that call for another engine when they leave their defaults.
    variants: list[str]
    schedule_keys: list[str]


class OptionsMaker(nn.Module):
    """Does for one built-in optimizer what its Python class does with its arguments.

    `eager` says whether the state is made at once, and not by the first step.
    """

    constructor: Constructor

    def __init__(
        self, constructor: Constructor, derive: Callable[[dict[str, float]], None], eager: bool
    ) -> None:
        super().__init__()
        self.constructor = constructor
        self.derive = derive
        self.eager = eager

    def _check(self, options: dict[str, float], known: list[str], with_ranges: list[str]) -> None:
        own = self.constructor
        for name, value in options.items():
            if name not in known and not (name.startswith("ns_") and name.rstrip("0123456789") in known):
                raise ValueError(f"{own.name} has no option '{name}'; it has {', '.join(own.names)}")
            if math.isnan(value):
                raise ValueError(f"option '{name}' cannot be NaN")
            if name in with_ranges and name in own.ranges:
                check_range(own.ranges[name], name, value)

    def _defaults(self, given: dict[str, float]) -> dict[str, float]:
        own = self.constructor
        self._check(given, own.names, own.names)
        for name in own.required:
            if name not in given:
                raise ValueError(f"{own.name} needs the option '{name}', which has no default")
        options = own.defaults.copy()
        options.update(given)
        for name, value in options.copy().items():
            if name in own.settings or (name in own.unlisted and value == 0.0):
                options.pop(name)
        options.update(own.added)
        self.derive(options)
        for name, value in own.nones.items():
            options.setdefault(name, value)
        return options

    def forward(
        self, given: dict[str, float], groups: list[dict[str, float]], scheduled: bool
    ) -> tuple[str, list[dict[str, float]], dict[str, float]]:
        """The engine's name, each group's options, and the settings that were given."""
        own, defaults = self.constructor, self._defaults(given)
        all_options: list[dict[str, float]] = []
        for group in groups:
            # As in torch.optim, a group's own options are held to no range, and nothing is derived from them.
            self._check(
                group, own.names + own.schedule_keys if scheduled else own.names, own.storage + own.variants
            )
            for name in group.keys():
                if name in own.settings:
                    raise ValueError(
                        f"a group has {name}, which holds for all groups: give it to the optimizer"
                    )
            all_options.append(defaults.copy())
            all_options[-1].update(group)
            choose_rounding(all_options[-1], own.rounds_at_random)
        engine = own.name
        for name in own.variants:
            usual = own.defaults[name]
            if engine == own.name and any(
                [each.get(name, usual) != usual for each in all_options + [defaults]]
            ):
                engine += "." + name
            if engine != own.name:
                for options in all_options:
                    options.setdefault(name, usual)
        if any(["ema_decay" in options for options in all_options]):
            engine += ".ema_decay"
            for options in all_options:
                options.setdefault("ema_decay", 0.0)
        settings: dict[str, float] = {}
        for name, value in given.items():
            if name in own.settings:
                settings[name] = value
        return engine, all_options, settings


class Signature(NamedTuple):
    """A schedule's arguments. `numbers` and `words` are defaults."""

    names: list[str]
    required: list[str]
    numbers: dict[str, float]
    words: dict[str, str]
    per_group: list[str]


def _bind(
    kind: str,
    signature: Signature,
    numbers: dict[str, float],
    lists: dict[str, list[float]],
    words: dict[str, str],
    inner: int,
) -> Arguments:
    if "lr_lambda" in signature.required:
        raise ValueError(f"{kind} takes a function, which only Python can compile: save the optimizer there")
    given = list(numbers.keys()) + list(lists.keys()) + list(words.keys())
    for name in given:
        if name not in signature.names:
            raise ValueError(f"{kind} has no argument '{name}'; it has {', '.join(signature.names)}")
        wanted = "a word" if name in signature.words else "a list" if name == "milestones" else "a number"
        got = "a word" if name in words else "a list" if name in lists else "a number"
        if got != wanted and not (name in lists and name in signature.per_group):
            raise ValueError(f"{kind}'s {name} must be {wanted}, but got {got}")
    for name in signature.required:
        if name not in given and name != "schedulers":
            raise ValueError(f"{kind} needs the argument '{name}', which has no default")
    if inner > 0 and "schedulers" not in signature.required:
        raise ValueError(f"{kind} takes no schedulers")
    functions: list[Function] = []
    per_group: list[str] = []
    args = Arguments(kind, kind, lists.copy(), signature.words.copy(), per_group, functions, inner)
    args.words.update(words)
    for name, value in numbers.items():
        args.numbers[name] = [value]
    for name, value in signature.numbers.items():
        args.numbers.setdefault(name, [value])
    for name, values in args.numbers.items():
        args.require(not any([math.isnan(value) for value in values]), name, "a number")
        if name in lists and name in signature.per_group:
            args.per_group.append(name)
    return args


class ScheduleMaker(nn.Module):
    """Does for any schedule what its Python class does with its arguments."""

    signatures: dict[str, Signature]

    def __init__(self, signatures: dict[str, Signature]) -> None:
        super().__init__()
        self.signatures = signatures

    def forward(
        self,
        tree: list[tuple[str, dict[str, float], dict[str, list[float]], dict[str, str], int]],
        groups: list[dict[str, float]],
    ) -> Schedule:
        """`tree` has each schedule before its inner ones: its name, its arguments, and how many they are."""
        bound: list[Arguments] = []
        for kind, numbers, lists, words, inner in tree:
            if kind not in self.signatures:
                known = ", ".join(list(self.signatures.keys()))
                raise ValueError(f"there is no schedule '{kind}'; there are {known}")
            bound.append(_bind(kind, self.signatures[kind], numbers, lists, words, inner))
        return make_schedule(bound, groups)
