"""The interfaces between the engine and its replaceable parts."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.jit import interface

# TorchScript allows no base class, and mypy needs one to match classes by their methods.
if TYPE_CHECKING:
    from typing import Protocol
else:
    Protocol = object


@interface
class Rule(Protocol):
    """An optimizer's mathematics.

    Always called through this interface: inlined, an in-place foreach call on a list built nearby
    looks like dead code to the compiler and is deleted.
    """

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        """The first state. Which entries it has may depend on which options are zero."""
        pass

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        pass


class OnDevice(NamedTuple):
    """The numbers of a step that are tensors on a GPU, which the CPU would have to wait for."""

    rates: list[Tensor | None]  # Each group's `lr`, if it is one.
    grad_scale: Tensor | None  # What the gradients are divided by.
    found_inf: Tensor | None


class FusedNumbers(NamedTuple):
    """The same for one call of a fused operator. With no `counts`, all parameters have the batch's."""

    counts: list[Tensor]
    rate: Tensor | None
    grad_scale: Tensor | None
    found_inf: Tensor | None


@interface
class Fused(Protocol):
    """One of torch's operators that does a rule's whole update."""

    def takes(self, param: Tensor) -> bool:
        pass

    def steady_scalars(self, options: dict[str, float]) -> dict[str, float] | None:
        """Scalars, each 0 or 1, with which any step is right and which it leaves.

        None if the true ones matter.
        """
        pass

    def update(self, batch: Batch, options: dict[str, float], numbers: FusedNumbers) -> None:
        pass


@interface
class Adapting(Protocol):
    """The part of a rule that keeps numbers for whole groups, among their options."""

    def _measure_all(self, batch: Batch, options: dict[str, float]) -> list[list[Tensor]]:
        """For each sum, each tensor's term. They add up over any pieces of a tensor. It writes nothing."""
        pass

    def _advance_groups(self, totals: list[float], options: list[dict[str, float]]) -> None:
        """Called before `update`, and for a rule with sums, also before they are taken, with none.

        Raises before it writes.
        """
        pass


@interface
class Averaging(Protocol):
    """The part of a rule that takes its gradients at other weights than those that it arrives at."""

    def _moved_weights(
        self, weights: Tensor, state: dict[str, Tensor], options: dict[str, float], to_average: bool
    ) -> Tensor:
        """From the one to the other, as a new tensor."""
        pass


@interface
class Schedule(Protocol):
    """Moves the groups' options, in place, as training goes on."""

    def name(self) -> str:
        pass

    def add_group(self, options: list[dict[str, float]]) -> None:
        """Sets up the last group of `options`. Called once for each group, in order, also mid-run."""
        pass

    def keep_groups(self, count: int) -> None:
        """Forgets any later ones."""
        pass

    def advance(self, options: list[dict[str, float]]) -> None:
        """Called after every applied step."""
        pass

    def report(self, metric: float, options: list[dict[str, float]]) -> None:
        pass

    def maximizes(self) -> bool:
        """Whether a reported metric is better when it is higher."""
        pass

    def dictated(self) -> list[str]:
        """The options that it overwrites, whatever they were set to."""
        pass

    def get_state(self) -> dict[str, list[float]]:
        pass

    def set_state(self, state: dict[str, list[float]]) -> None:
        """Takes a state with the keys of `get_state`. Raises before it changes anything."""
        pass


@interface
class Search(Protocol):
    """A rule that evaluates the loss several times in a step, and asks its host for each value."""

    def begin(self, undoable: bool) -> None:
        """Forgets an unfinished step. Being able to `undo` the next costs a copy of the parameters."""
        pass

    def undo(self) -> None:
        """Forgets an unfinished step, and puts the parameters back where it found them."""
        pass

    def advance(
        self,
        params: list[Tensor],
        loss: float,
        grads: list[Tensor],
        state: dict[str, Tensor],
        options: dict[str, float],
    ) -> bool:
        """Takes the loss and gradients at `params` and moves them. True asks for another evaluation."""
        pass
