"""Translates between a group of `param_groups` and the engine's options, which are all floats."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from scriptoptim._optim.settings import DECLARED, STORAGE
from scriptoptim._optim.values import PLAIN_NUMBERS, Group, Options, changes, in_form_of, number, same
from scriptoptim.scripted.storage import choose_rounding

# Accepted for torch.optim's sake. They do not choose the kernel.
HINTS = ("foreach", "fused", "capturable", "differentiable")


@dataclass(frozen=True)
class Codec:
    """A group has keys, such as "betas", and the engine has names, such as "beta1". Most are both."""

    # The names of the elements of each key that is a tuple.
    parts: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: {"betas": ("beta1", "beta2")})
    # The number that the rule gets in place of None, by name.
    nones: Mapping[str, float] = field(default_factory=dict)
    # For each key that takes words, the flags that each word stands for.
    words: Mapping[str, Mapping[str | None, Options]] = field(default_factory=dict)
    wrong_word: type[Exception] = ValueError
    # What `stochastic_rounding=None` means without a `state_dtype`. A namesake keeps torch's arithmetic.
    rounds_at_random: bool = False

    def label(self, name: str) -> str:
        """As user code writes it."""
        return next(
            (f"{key}[{names.index(name)}]" for key, names in self.parts.items() if name in names), name
        )

    def _by_name(self, key: str, value: Any) -> Mapping[str, Any]:
        if key in HINTS:
            if key == "differentiable" and value:
                raise RuntimeError("differentiable=True is not supported: a scripted step records no graph")
            return {}
        if key in self.words:
            if value not in (known := tuple(self.words[key])):
                raise self.wrong_word(f"{key} is {value!r}, but must be one of {known}")
            return self.words[key][value]
        if key not in self.parts:
            return {key: value}
        names = self.parts[key]
        if not isinstance(value, Iterable) or len(values := list(value)) != len(names):
            raise ValueError(f"{key} is {value!r}, but must be {len(names)} numbers")
        return dict(zip(names, values, strict=True))

    def by_name(self, group: Group, keys: Iterable[str]) -> dict[str, Any]:
        """The very objects that the group holds."""
        named: dict[str, Any] = {}
        for key in keys:
            if key in group:
                named.update(self._by_name(key, group[key]))
        return named

    def encode_one(self, name: str, value: Any) -> float:
        if name in STORAGE:
            return DECLARED[name].encode(name, value)
        return self.nones[name] if value is None and name in self.nones else number(name, value)

    @functools.cached_property
    def _special(self) -> set[str]:
        return {*HINTS, *STORAGE, *self.parts, *self.words}

    def encode(self, group: Group, keys: Iterable[str]) -> Options:
        options = {}
        for key in filter(group.__contains__, keys):
            if type(value := group[key]) in PLAIN_NUMBERS and key not in self._special:
                options[key] = float(value)
            else:
                for name, each in self._by_name(key, value).items():
                    options[name] = self.encode_one(name, each)
        return options

    def storage(self, group: Group) -> Options:
        """The options that say how the group's numbers are stored. Those that it lacks are off."""
        options = self.encode(group, [name for name in STORAGE if group.get(name) is not None])
        choose_rounding(options, self.rounds_at_random)
        return options

    def edits(self, known: Options, encoded: Options, group: Group) -> Options:
        """What `encoded`, which is some of the group's options, changes."""
        off = {name: 0.0 for name in STORAGE if name in known}
        return changes(known, encoded | off | self.storage(group))

    def put(self, group: Group, name: str, value: Any) -> None:
        for key, names in self.parts.items():
            if name in names and key in group:
                group[key] = tuple(
                    value if own == name else old for own, old in zip(names, group[key], strict=True)
                )
                return
        group[name] = value

    def decode(self, group: Group, name: str, value: float) -> None:
        """Writes one of the engine's options into the group, in the form that it has there."""
        for key, table in self.words.items():
            if name in table[None]:
                flags = table[group[key]] | {name: float(value != 0.0)}
                words = [word for word, own in table.items() if own[name] == flags[name]]
                group[key] = next((word for word in reversed(words) if table[word] == flags), words[-1])
                return
        if name in STORAGE:
            group[name] = DECLARED[name].decode(value)
        elif same(self.nones.get(name), value):
            self.put(group, name, None)
        elif name in group:
            group[name] = in_form_of(group[name], value)
        else:
            self.put(group, name, in_form_of(self.by_name(group, self.parts).get(name), value))
