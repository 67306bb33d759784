"""Notices that a tensor has been given other memory, as by assigning `.data`, which nothing reports."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from scriptoptim._optim.watched import Entry, Resting

_ADDRESS = Tensor.data_ptr
# How often to see whether the counts still need following.
_CHECKS_BEFORE_REST = 16

# Each tensor with whatever says where it belongs.
Owned = Iterable[tuple[Any, Tensor]]


class Followed:
    """Tensors, and where their memory was."""

    def __init__(self, owned: Owned = ()) -> None:
        self.tensors = [tensor for _, tensor in owned]
        self.addresses = list(map(_ADDRESS, self.tensors))

    def moved(self) -> bool:
        return list(map(_ADDRESS, self.tensors)) != self.addresses


def _most_holders(objects: list[Any]) -> int:
    """The most references that any of them has, besides the list's."""
    return max(map(sys.getrefcount, objects)) - max(map(sys.getrefcount, [object()]))


class Moves:
    """The tensors whose addresses are compared before a step."""

    def __init__(
        self, params: Owned = (), state: Owned = (), counts: Owned = (), lazy: Iterable[Tensor] = ()
    ) -> None:
        self.params, self.state, self.counts = Followed(params), Followed(state), Followed(counts)
        self.lazy = list(lazy)
        self.possible = bool(self.params.tensors or self.state.tensors or self.counts.tensors or self.lazy)
        # Whether the counts need no comparing, since no program can reach one unnoticed.
        self.resting = False
        self.checks = 0

    def found(self, entries: list[Any], may_rest: bool) -> bool:
        params, state = self.params, self.state
        if (params.tensors and params.moved()) or (state.tensors and state.moved()):
            return True
        if self.lazy and not all(map(is_lazy, self.lazy)):
            return True
        if self.resting or not self.counts.tensors:
            return False
        if self.counts.moved():
            return True
        self.checks += 1
        if may_rest and self.checks % _CHECKS_BEFORE_REST == 0:
            self._try_to_rest([entry for entry in entries if type(entry) is Entry])
        return False

    def _try_to_rest(self, entries: list[Entry]) -> None:
        """Most programs look at the state, or save it, and keep none of it. They should not pay for good."""
        for index in range(len(entries)):  # A loop variable would be a holder.
            entries[index].__class__ = Resting
        # Two holders are ours: `state` and `held` for an entry, and the entry and `shown` for a count.
        self.resting = all(
            _most_holders(objects) <= 2 for objects in (entries, self.counts.tensors) if objects
        )
        if not self.resting:
            for entry in entries:
                entry.__class__ = Entry
