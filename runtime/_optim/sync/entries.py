"""Translates between a parameter's entry in `opt.state` and the engine's tensors and scalars."""

import contextlib
import copy
from typing import Any, Literal

import torch
from torch import Tensor

from scriptoptim._optim.sync import coded
from scriptoptim._optim.values import Options, number
from scriptoptim.scripted.batch import Traits


class Entries:
    """Subclass it where torch.optim shows something other than the engine's tensors."""

    # Keys that belong to the engine although the rule's `init` does not make them.
    keys: tuple[str, ...] = ()
    # Whether an entry holds lists, whose edits no watched dict sees.
    has_lists = False

    def __init__(self, scalars: Literal["tensors", "ints", "hidden"] = "tensors") -> None:
        """`scalars` says how the step count and its like show: tensors are live, and ints are copies."""
        self.shows_scalars_as = scalars

    def show(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        return tensors

    def tensors(self, entry: dict[str, Any], keys: set[str]) -> dict[str, Tensor]:
        """The part of the entry that the engine keeps; `keys` are those that the rule is known to use."""
        found = {key: value for key, value in entry.items() if key in keys and value is not None}
        for key, value in found.items():
            if not isinstance(value, Tensor):
                raise TypeError(f"state '{key}' is a {type(value).__name__}, but must be a tensor")
        return found

    def scalars(self, traits: Traits, entry: dict[str, Any]) -> list[float]:
        pairs = zip(traits.scalar_names, traits.scalar_starts, strict=True)
        return [number(f"state '{name}'", entry.get(name, start)) for name, start in pairs]


class Translator:
    """One class's. Keys that its rule does not use, such as a wrapper's, stay in Python."""

    def __init__(self, entries: Entries, traits: Traits, rule: Any) -> None:
        self.entries, self.traits, self.rule = entries, traits, rule
        self.has_lists = entries.has_lists
        self.hides_counts = entries.shows_scalars_as == "hidden"
        self.copies_counts = entries.shows_scalars_as == "ints"
        # The keys that hold live views of the table of scalars, and those of the engine's tensors.
        self.counts = traits.scalar_names if entries.shows_scalars_as == "tensors" else []
        self.keys = {"master_param", *entries.keys}
        self.keys.update(key for name in traits.entries for key in coded.keys_for(name))
        self._tried: set[tuple[bool, ...]] = set()

    def showing_steps(self) -> "Translator":
        """For a rule that hides its counts."""
        shown = copy.copy(self)
        shown.counts = ["step"]
        return shown

    def learn_keys(self, all_options: list[Options]) -> None:
        """From `init`, also with every option on, since one may be switched on later."""
        for options in (*all_options, *(dict.fromkeys(first, 1.0) for first in all_options[:1])):
            if (kind := tuple(value == 0 for value in options.values())) not in self._tried:
                for shape in ((1,), (1, 1)):
                    names = self.initial_dtypes(shape, None, options)
                    self.keys.update(key for name in names for key in coded.keys_for(name))
                self._tried.add(kind)

    def initial_dtypes(
        self, shape: tuple[int, ...], dtype: torch.dtype | None, options: Options
    ) -> dict[str, torch.dtype]:
        """Of the entries that `init` gives such a parameter. A rule for other shapes or options has none."""
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
            state = self.rule.init(torch.ones(shape, dtype=dtype, device="cpu"), options)
            return {name: value.dtype for name, value in state.items()}
        return {}

    def concerns_engine(self, entry: dict[str, Any], before: dict[str, Any]) -> bool:
        return any(entry.get(key) is not before.get(key) for key in (*self.traits.scalar_names, *self.keys))

    def tensors(self, entry: dict[str, Any]) -> dict[str, Tensor]:
        """What the engine keeps of an entry, under the engine's names."""
        return coded.as_stored(self.entries.tensors(entry, self.keys), self.keys)

    def row(self, entry: dict[str, Any], tensors: dict[str, Tensor], count: float) -> list[float]:
        """Of the table of scalars.

        `count` stands in for a hidden one, since the random bits follow from it.
        """
        scalars = self.entries.scalars(self.traits, {**tensors, **entry})
        if self.hides_counts:
            given = entry.get("step")
            scalars[0] = (
                float(given) if isinstance(given, Tensor) and given.dim() == 0 else scalars[0] or count
            )
        return scalars

    def show(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        self.keys.update(tensors)
        self.keys.update(tensors := coded.as_shown(tensors))
        return self.entries.show(tensors)
