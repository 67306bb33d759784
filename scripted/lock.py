"""A mutex made of stock operators."""

from typing import Any

import torch


def _version(tensor: torch.Tensor) -> int:
    version: int = torch.ops.aten._version(tensor)
    return version


class Lock:
    """For `with`, which TorchScript also leaves when an exception passes.

    No stock operator locks, but version counters are atomic. One counts the threads that have come and
    the other those that have gone, so a thread is alone when they differ by one. Waiting spins.
    """

    def __init__(self) -> None:
        # Written at once, or the compiler would make them constants, shared by every lock.
        self.come = torch.empty(0).zero_()
        self.gone = torch.empty(0).zero_()

    def inside(self) -> int:
        gone = _version(self.gone)  # Read first: a stale value can only make the count too high.
        return (_version(self.come) - gone) % 4294967296

    def acquire(self) -> None:
        while not self.try_acquire():
            # Threads that keep colliding must fall out of step, so each waits for a different count.
            calm = 1 + _version(self.come) * 7919 % 13
            while calm > 0:
                if self.inside() == 0:
                    calm -= 1

    def try_acquire(self) -> bool:
        self.come.zero_()
        if self.inside() == 1:
            return True
        self.release()
        return False

    def release(self) -> None:
        self.gone.zero_()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self.release()
