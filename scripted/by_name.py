"""The modules with which the SDK makes an optimizer by name. No artifact holds them."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from scriptoptim.scripted.protocols import Schedule
from scriptoptim.scripted.schedules.arguments import Arguments
from scriptoptim.scripted.schedules.making import make_schedule
from scriptoptim.scripted.schedules.protocols import Function
from scriptoptim.scripted.state.store import Recipe, is_storage_option


def _is_common(name: str) -> bool:
    return name in ["max_grad_norm", "skip_nonfinite", "master_weights"]


class OptionsMaker(nn.Module):
    """Does for one built-in optimizer what its Python class does with its arguments.

    Args:
        construct: the class's constructor, traced.
        variants: the options that call for another engine when they leave these defaults.
        schedule_keys: what a group may hold for a schedule.
        eager: whether the state is made at once, and not by the first step.
    """

    variants: dict[str, float]

    def __init__(
        self,
        name: str,
        construct: Callable[[dict[str, float]], dict[str, float]],
        names: list[str],
        variants: dict[str, float],
        schedule_keys: list[str],
        eager: bool,
    ) -> None:
        super().__init__()
        self.name = name
        self.construct = construct
        self.names = names
        self.variants = variants
        self.schedule_keys = schedule_keys
        self.eager = eager

    def _check(self, options: dict[str, float], known: list[str]) -> None:
        for name, value in options.items():
            if name not in known:
                raise ValueError(f"{self.name} has no option '{name}'; it has {', '.join(self.names)}")
            if math.isnan(value):
                raise ValueError(f"option '{name}' cannot be NaN")

    def _options(self, given: dict[str, float], group: dict[str, float]) -> dict[str, float]:
        """As in torch.optim, a group's own options are held to no range, and nothing is derived from them."""
        arguments = given.copy()
        for name, value in group.items():
            if _is_common(name):
                raise ValueError(f"a group has {name}, which holds for all groups: give it to the optimizer")
            if name in self.variants or is_storage_option(name):
                arguments[name] = value
        options: dict[str, float] = {}
        for name, value in self.construct(arguments).items():
            if not _is_common(name):
                options[name] = value
        for name, value in group.items():
            if name not in self.variants:
                options[name] = value
        return options

    def forward(
        self, given: dict[str, float], groups: list[dict[str, float]], scheduled: bool
    ) -> tuple[str, list[dict[str, float]], tuple[float | None, bool, bool]]:
        """The engine's name, each group's options, and the fields of the recipe."""
        self._check(given, self.names)
        common = self.construct(given)
        all_options: list[dict[str, float]] = []
        for group in groups:
            self._check(group, self.names + self.schedule_keys if scheduled else self.names)
            all_options.append(self._options(given, group))
        engine = self.name
        for name, default in self.variants.items():
            if any([options.get(name, default) != default for options in all_options + [common]]):
                engine = f"{self.name}.{name}"
                for options in all_options:
                    options.setdefault(name, default)
        recipe = Recipe(
            common.get("max_grad_norm"), common["skip_nonfinite"] != 0.0, common["master_weights"] != 0.0
        )
        return engine, all_options, recipe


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
