"""All that one part of an optimizer remembers."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Traits
from scriptoptim.scripted.ranges import Range, check_range
from scriptoptim.scripted.state.shards import Shard


class Layout(NamedTuple):
    """The kind of parameter that a state was found to fit, and the entries of it that the rule uses."""

    shape: list[int]
    dtype: torch.dtype
    device: torch.device
    keys: list[str]
    dtypes: list[torch.dtype]
    shapes: list[list[int]]


class Store:
    """Lists hold one entry per parameter, but for `options`, which holds one per group.

    The native library reads these attributes by name, so they are part of the artifact format.

    `settings` are the options that hold for all of this part's groups. `storage_options` are those of a group
    that say which numbers it keeps, and how. A checkpoint does not change them.
    """

    def __init__(
        self, traits: Traits, ranges: dict[str, Range], settings: dict[str, float], storage_options: list[str]
    ) -> None:
        self.traits = traits
        self.ranges = ranges
        self.settings = settings
        self.storage_options = storage_options
        self.options: list[dict[str, float]] = []
        self.params: list[Tensor] = []
        self.groups: list[int] = []
        self.names: list[str] = []
        # Parameters that share memory with another, and so must be stepped one after the other.
        self.tied: list[bool] = []
        self.state: list[dict[str, Tensor]] = []
        # None until the state is known to be complete and to fit the parameter.
        self.layouts: list[Layout | None] = []
        # One row per parameter, so that a batch's step counts advance in one operation.
        self.scalars = torch.zeros([0, len(traits.scalar_names)], dtype=torch.float64)
        # These rise when a tensor or a layout is replaced, and when an option changes.
        self.revision = 0
        self.options_revision = 0
        # Where each parameter is first listed. One that is listed again shares that place's state.
        self.firsts: list[int] = []
        self.repeats: list[int] = []
        # The revision at which each parameter's state last got other tensors.
        self.stamps: list[int] = []
        self.shards: dict[int, Shard] = {}
        # The number of its first parameter among those of all parts.
        self.first_position = 0
        self.checked_revision = -1  # At which no parameter was found to hold its moving average.
        self.serial = 0  # Of its `Arrangement`.

    def label(self, index: int) -> str:
        name, number = self.names[index], index + self.first_position
        return str(number) if name == "" else f"{number} ({name})"

    def touch(self, index: int) -> None:
        self.stamps[self.firsts[index]] = self.revision

    def forget_layouts(self) -> None:
        for index in range(len(self.layouts)):
            self.layouts[index] = None
        self.revision += 1

    def zero_options(self) -> list[int]:
        """Changes if a schedule moves an option to or from zero. It moves the rate and at most one other."""
        return [
            2 * list(options.values()).count(0.0) + int(options.get("lr", 1.0) == 0.0)
            for options in self.options
        ]

    def options_changed(self, zeros_before: list[int]) -> None:
        """An option that leaves zero, such as momentum, may need state that is not there yet."""
        if self.zero_options() != zeros_before:
            self.forget_layouts()
        self.options_revision += 1

    def _restart_averages(self, group: int) -> None:
        """With a decay of 0 an average is the weights, and no step has kept it so."""
        for index, state in enumerate(self.state):
            if self.groups[index] == group and "ema_param" in state:
                weights = state.get("master_param", state.get("training_param", self.params[index]))
                state["ema_param"].copy_(weights.detach())

    def change_options(self, changes: dict[int, dict[str, float]]) -> None:
        """As `options_changed`, at a cost that does not grow with the groups that stay as they are."""
        crossed = False
        for values in changes.values():
            for name in self.storage_options:
                if name in values:
                    check_range(self.ranges[name], name, values[name])
        for index, values in changes.items():
            options = self.options[index]
            for name, value in values.items():
                old = options.get(name)
                options[name] = value
                if name == "ema_decay" and old is not None and old == 0.0:
                    self._restart_averages(index)
                if old is None or (
                    old != value and (name in self.storage_options or name in self.traits.thresholds)
                ):
                    crossed = True
                elif not old * value > 0.0:
                    crossed = (
                        crossed or (old == 0.0) != (value == 0.0) or math.isnan(old) != math.isnan(value)
                    )
        if crossed:
            self.forget_layouts()
        self.options_revision += 1

    def option(self, group: int, name: str) -> float:
        options = self.options[group]
        if name not in options:
            known = ", ".join(list(options.keys()))
            raise ValueError(f"{self.traits.name} has no option '{name}'; it has {known}")
        return options[name]
