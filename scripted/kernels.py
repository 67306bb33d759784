"""The part of an engine that belongs to this process, and is never saved."""

from typing import Any

from torch import Tensor

from scriptoptim.scripted.jit import interface
from scriptoptim.scripted.lock import Lock
from scriptoptim.scripted.portable import Portable
from scriptoptim.scripted.protocols import Fused, Protocol, Rule
from scriptoptim.scripted.scrutiny import Scrutiny
from scriptoptim.scripted.store import Store


@interface
class Native(Protocol):
    """What the native library attaches. Its methods are called in this order, under its lock."""

    def lock(self) -> None:
        pass

    def gather(self, store: Store) -> list[Tensor | None]:
        """The parameters' `.grad`, which script cannot tell from None."""
        pass

    def screen(self, store: Store, grads: list[Tensor | None]) -> list[int]:
        """The gradients that it cannot vouch for."""
        pass

    def sum_of_squares(self, grads: list[Tensor | None]) -> tuple[float, list[int]]:
        """The sum over the gradients that it can read, and the others."""
        pass

    def apply(
        self, store: Store, grads: list[Tensor | None], factor: float, bump_versions: bool
    ) -> list[int]:
        """Steps the parameters that it can prove safe, and returns the others."""
        pass

    def unlock(self) -> None:
        pass


# The next two have one implementation each. They are interfaces so that they are not inlined: every call
# of a step would pay for their registers, and its first calls for optimising them.


@interface
class Stock(Protocol):
    """`Portable`."""

    def screen(self, store: Store, grads: list[Tensor | None]) -> list[int]:
        pass

    def sum_of_squares(self, grads: list[Tensor | None], indices: list[int] | None) -> float:
        pass

    def apply(
        self,
        store: Store,
        rule: Rule,
        fused: Fused | None,
        grads: list[Tensor | None],
        indices: list[int],
        sparse: list[int],
        factor: float,
        bump_versions: bool,
        screened: bool,
    ) -> None:
        pass


@interface
class Checks(Protocol):
    """`Scrutiny`."""

    def check(
        self, store: Store, rule: Rule, grads: list[Tensor | None], indices: list[int]
    ) -> tuple[list[int], list[int]]:
        pass

    def complete(self, store: Store, rule: Rule, indices: list[int], pool: bool) -> None:
        pass


def _parts() -> tuple[Native | None, Stock, Checks]:
    """An attribute has the type of its first value whatever its annotation says, so they come from here."""
    return None, Portable(), Scrutiny()


class Kernels:
    """`with` holds the engine's lock."""

    def __init__(self) -> None:
        native, portable, checks = _parts()
        self.native = native
        self.portable = portable
        self.checks = checks
        self.lock = Lock()

    def __getstate__(self) -> int:
        return 0

    def __setstate__(self, state: int) -> None:
        native, portable, checks = _parts()
        self.native = native
        self.portable = portable
        self.checks = checks
        self.lock = Lock()

    def __enter__(self) -> None:
        native = self.native
        if native is not None:
            native.lock()
        else:
            self.lock.acquire()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        native = self.native
        if native is not None:
            native.unlock()
        else:
            self.lock.release()
