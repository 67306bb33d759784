"""Translates between a parameter's entry in `opt.state` and the engine's tensors and scalars."""

from typing import Any, Literal

from torch import Tensor

from scriptoptim._optim.options import number
from scriptoptim.scripted.batch import Traits


class Entries:
    """Subclass it where torch.optim shows something other than the engine's tensors."""

    # Keys that belong to the engine although the rule's `init` does not make them.
    keys: tuple[str, ...] = ()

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
