"""The interfaces between a timeline and the shapes that it plays."""

from scriptoptim.scripted.jit import interface
from scriptoptim.scripted.protocols import Protocol


@interface
class Curve(Protocol):
    """The formula of one scheduler. It keeps no state and never raises.

    `move` takes group number `index`, which began at `base_lr`, from the epoch before to this one.
    """

    def move(self, epoch: int, index: int, base_lr: float, group: dict[str, float]) -> None:
        pass


@interface
class Function(Protocol):
    """A function of an epoch or a cycle, such as a user's `lr_lambda`."""

    def at(self, x: int) -> float:
        pass
