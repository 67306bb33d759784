"""An engine's lock."""

from typing import Any

import torch

from scriptoptim.scripted.jit import interface
from scriptoptim.scripted.protocols import Protocol


@interface
class Mutex(Protocol):
    def lock(self) -> None:
        pass

    def unlock(self) -> None:
        pass


def _version(tensor: torch.Tensor) -> int:
    version: int = torch.ops.aten._version(tensor)
    return version


class SpinningMutex:
    """A mutex made of stock operators.

    No stock operator locks, but version counters are atomic. One counts the threads that have come and
    the other those that have gone, so a thread is alone when they differ by one.
    """

    def __init__(self) -> None:
        # Written at once, or the compiler would make them constants, shared by every lock.
        self.come = torch.empty(0).zero_()
        self.gone = torch.empty(0).zero_()

    def inside(self) -> int:
        gone = _version(self.gone)  # Read first: a stale value can only make the count too high.
        return (_version(self.come) - gone) % 4294967296

    def lock(self) -> None:
        while not self.try_lock():
            # Threads that keep colliding must fall out of step, so each waits for a different count.
            calm = 1 + _version(self.come) * 7919 % 13
            while calm > 0:
                if self.inside() == 0:
                    calm -= 1

    def try_lock(self) -> bool:
        self.come.zero_()
        if self.inside() == 1:
            return True
        self.unlock()
        return False

    def unlock(self) -> None:
        self.gone.zero_()


def _mutex() -> Mutex:
    """An attribute has the type of its first value whatever its annotation says, so it comes from here."""
    return SpinningMutex()


class Lock:
    """For `with`, which TorchScript also leaves when an exception passes.

    The native library replaces `mutex` by one that sleeps. It is never saved.
    """

    def __init__(self) -> None:
        self.mutex = _mutex()

    def __getstate__(self) -> int:
        return 0

    def __setstate__(self, state: int) -> None:
        self.mutex = _mutex()

    def __enter__(self) -> None:
        self.mutex.lock()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self.mutex.unlock()
