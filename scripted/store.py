"""All that an optimizer remembers."""

from typing import NamedTuple

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Traits
from scriptoptim.scripted.tensors import vector


class Recipe(NamedTuple):
    max_grad_norm: float | None
    skip_nonfinite: bool
    master_weights: bool


class Layout(NamedTuple):
    """The kind of parameter that a state was found to fit, and the entries of it that the rule uses."""

    shape: list[int]
    dtype: torch.dtype
    device: torch.device
    keys: list[str]


class Store:
    """Lists hold one entry per parameter, but for `options`, which holds one per group.

    The native library reads these attributes by name, so they are part of the artifact format.
    """

    def __init__(self, traits: Traits, recipe: Recipe) -> None:
        self.traits = traits
        self.recipe = recipe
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
        self.steps = 0
        self.skipped = 0
        # These rise when a tensor or a layout is replaced, and when an option changes.
        self.revision = 0
        self.options_revision = 0

    def label(self, index: int) -> str:
        name = self.names[index]
        return str(index) if name == "" else f"{index} ({name})"

    def first_scalars(self) -> Tensor:
        row = vector(self.traits.scalar_starts)
        return row.repeat(len(self.params), 1)

    def forget_layouts(self) -> None:
        for index in range(len(self.layouts)):
            self.layouts[index] = None
        self.revision += 1

    def zero_options(self) -> list[bool]:
        zeros: list[bool] = []
        for options in self.options:
            for value in options.values():
                zeros.append(value == 0.0)
        return zeros

    def options_changed(self, zeros_before: list[bool]) -> None:
        """An option that leaves zero, such as momentum, may need state that is not there yet."""
        if self.zero_options() != zeros_before:
            self.forget_layouts()
        self.options_revision += 1

    def group(self, index: int) -> dict[str, float]:
        if index < 0 or index >= len(self.options):
            raise ValueError(f"there is no group {index}: the optimizer has {len(self.options)}")
        return self.options[index]

    def option(self, group: int, name: str) -> float:
        options = self.group(group)
        if name not in options:
            known = ", ".join(list(options.keys()))
            raise ValueError(f"{self.traits.name} has no option '{name}'; it has {known}")
        return options[name]
