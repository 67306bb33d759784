"""What an optimizer's class declares beside its signature. Python and the SDK build it from that."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from scriptoptim._optim import settings
from scriptoptim._optim.options import Codec
from scriptoptim._optim.sync.entries import Entries
from scriptoptim._optim.values import Group, Options, changes
from scriptoptim.scripted.ranges import Range, bounded, check_range, complaint, is_within
from scriptoptim.scripted.rules import derived

NOT_NEGATIVE, POSITIVE = bounded(least=0), bounded(above=0)

# What every built-in rule means by these names, unless its `ranges` say otherwise.
_USUAL = {
    **dict.fromkeys(
        ("lr", "initial_lr", "max_lr", "min_lr", "eps", "weight_decay", "momentum"), NOT_NEGATIVE
    ),
    **dict.fromkeys(("beta1", "beta2", "beta3"), bounded(least=0, below=1)),
}


class Variant(NamedTuple):
    """An option that calls for another rule when it leaves its default."""

    option: str
    default: Any
    rule: type


@dataclass(frozen=True, eq=False)
class Spec:
    name: str
    # Classes with the interfaces `Rule`, `Fused` and `Search`.
    rule: type
    fused: type | None = None
    search: type | None = None
    # The rule of each serves the later ones too.
    variants: tuple[Variant, ...] = ()
    # Whether the step also keeps a moving average, for the groups that have an `ema_decay`.
    keeps_average: bool = False
    codec: Codec = field(default_factory=Codec)
    entries: Entries = field(default_factory=Entries)
    # By the engine's names. As in torch.optim, they hold for the constructor's arguments and not for a
    # group's own.
    ranges: Mapping[str, Range] = field(default_factory=dict)
    # One of scripted/rules/derived.py.
    derive: Callable[[Options], None] = derived.nothing
    # Options that make the optimizer what it is, whatever a checkpoint says.
    fixed: Group = field(default_factory=dict)
    # The first values of the numbers that the rule keeps among a group's options.
    kept: Group = field(default_factory=dict)
    # Arguments that its namesake lacks. Groups have them only when they are on.
    unlisted: tuple[str, ...] = ()
    # Other packages' names for its switches.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # The defaults of arguments that an older pickle lacks.
    gained: Group = field(default_factory=dict)
    # Whether the state is made at once, and not by the first step.
    eager_state: bool = False
    built_in: bool = True

    @functools.cached_property
    def all_ranges(self) -> dict[str, Range]:
        common = {name: declared.allowed for name, declared in settings.DECLARED.items()}
        return {**(_USUAL if self.built_in else {}), **common, **self.ranges}

    def check_ranges(self, group: Group, keys: Iterable[str]) -> Options:
        """Returns the options that are not None."""
        options = {}
        for name, value in self.codec.by_name(group, keys).items():
            if value is not None or not (name in self.codec.nones or name in settings.DECLARED):
                options[name] = self.codec.encode_one(name, value)
                if name in self.all_ranges and not is_within(self.all_ranges[name], options[name]):
                    # A user's rule declares its ranges by the engine's names.
                    label, given = (self.codec.label(name), value) if self.built_in else (name, options[name])
                    raise ValueError(complaint(self.all_ranges[name], label, str(given)))
        return options

    def resolve_aliases(self, group: Group) -> None:
        for alias, name in self.aliases.items():
            if alias in group:
                group[name] = group.pop(alias) or group.get(name, False)

    def defaults(self, arguments: Group) -> Group:
        """Checks a constructor's arguments, and adds the options that follow from them."""
        self.resolve_aliases(arguments := arguments.copy())
        options = self.check_ranges(arguments, arguments)
        defaults = {
            key: value
            for key, value in arguments.items()
            if (value is not None if key in settings.STORAGE else key not in self.unlisted or value)
        }
        defaults.update(self.fixed | self.kept)
        self.derive(results := options.copy())
        for name, value in changes(options, results).items():
            defaults[name] = int(value) if name in self.all_ranges and self.all_ranges[name].whole else value
        return defaults

    def encode(self, group: Group, keys: Iterable[str]) -> Options:
        """Refuses what this rule cannot do at all."""
        options = self.codec.encode(group, keys) | self.codec.storage(group)
        lacking = [name for name, default, _ in self.variants if group.get(name, default) != default]
        if self.keeps_average:
            options.setdefault("ema_decay", 0.0)
        elif options.get("ema_decay"):
            lacking.append("ema_decay")
        for name in lacking:
            raise ValueError(
                f"a group has {name}={group[name]!r}, but the optimizer was built without: "
                f"build one with {name}={group[name]!r}, and load_state_dict"
            )
        for name in settings.STORAGE:
            if name in options:
                check_range(self.all_ranges[name], name, options[name])
        return options

    @functools.cached_property
    def of_variants(self) -> dict[str, "Spec"]:
        return {
            variant.option: replace(self, rule=variant.rule, fused=None, variants=self.variants[:place])
            for place, variant in enumerate(self.variants)
        }

    @functools.cached_property
    def with_average(self) -> "Spec":
        return replace(self, keeps_average=True)

    def chosen_for(self, groups: list[Group]) -> "Spec":
        """Itself or what the groups ask for. All of them then get the options that a variant reads."""
        spec = self
        for name, default, _ in self.variants:
            if spec is self and any(group.get(name, default) != default for group in groups):
                spec = self.of_variants[name]
            for group in groups if spec is not self else ():
                group.setdefault(name, default)
        return spec.with_average if any(group.get("ema_decay") is not None for group in groups) else spec


def arguments(local_names: dict[str, Any]) -> Group:
    """A constructor's options, from the `locals()` of its first line."""
    return {k: v for k, v in local_names.items() if k not in ("self", "params", "common", "__class__")}
