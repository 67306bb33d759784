"""Translates between a parameter's entry in `opt.state` and the engine's tensors and scalars."""

from typing import Any

from torch import Tensor

from scriptoptim._optim.options import number
from scriptoptim.scripted.batch import Traits


class Entries:
    """Scalars show as live 0-dimensional tensors. Subclass it where torch.optim shows something else."""

    # Whether an entry goes out of date with every step.
    copies_scalars = False
    # Keys that belong to the engine although the rule's `init` does not make them.
    keys: tuple[str, ...] = ()

    def show(self, traits: Traits, tensors: dict[str, Tensor], row: Tensor) -> dict[str, Any]:
        return {**dict(zip(traits.scalar_names, row.unbind(), strict=True)), **tensors}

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


class TensorsOnly(Entries):
    def show(self, traits: Traits, tensors: dict[str, Tensor], row: Tensor) -> dict[str, Any]:
        return dict(tensors)
