"""The owner's side of a `DistributedOptimizer`'s step. RPC runs a script function without the GIL."""

from typing import Any

import torch.distributed.autograd as dist_autograd
from torch import Tensor, nn
from torch.distributed.rpc import RRef

from scriptoptim.scripted.jit import export, interface
from scriptoptim.scripted.lock import Lock


class Mutex(nn.Module):
    """An engine's lock without the engine: it spins, unless the native library has been attached."""

    def __init__(self) -> None:
        super().__init__()
        self.lock = Lock()

    @export
    def acquire(self) -> None:
        self.lock.__enter__()

    @export
    def release(self) -> None:
        self.lock.__exit__(None, None, None)


@interface
class Remote(nn.Module):
    """What an RRef's type says of an `Endpoint`, whose own type differs from rule to rule."""

    def measure(self, context_id: int, edits: list[dict[str, float]] | None) -> float:  # type: ignore[empty-body]
        pass

    def step(  # type: ignore[empty-body]
        self, context_id: int, edits: list[dict[str, float]] | None, sum_of_squares: float | None
    ) -> tuple[bool, list[dict[str, float]] | None]:
        pass


class Endpoint(nn.Module):
    """An owner's engine, as RPC reaches it. Those that share `turn` step in turn, and wait in `queue`."""

    def __init__(self, editor: Any, queue: Any, turn: Any, scheduled: bool) -> None:
        super().__init__()
        self.editor = editor
        self.queue = queue
        self.turn = turn
        self.scheduled = scheduled

    @export
    def measure(self, context_id: int, edits: list[dict[str, float]] | None) -> float:
        self.edit(edits)  # First, since options decide which gradients are valid.
        total: float = self.editor.engine._measure(self.gradients(context_id))
        return total

    @export
    def step(
        self, context_id: int, edits: list[dict[str, float]] | None, sum_of_squares: float | None
    ) -> tuple[bool, list[dict[str, float]] | None]:
        """Whether it stepped, and the options if a schedule moves them."""
        grads = self.gradients(context_id)
        options: list[dict[str, float]] | None = None
        with self.queue.lock, self.turn.lock:
            self.edit(edits)
            # A bumped version would fail the backward pass of every trainer that is past its forward.
            stepped = self.editor.engine._step(grads, sum_of_squares, 1.0, False)
            if self.scheduled:
                options = self.editor.get_options()[0]
        return stepped, options

    @export
    def edit(self, edits: list[dict[str, float]] | None) -> None:
        if edits is not None:
            for group, changes in enumerate(edits):
                self.editor.change_options({group: changes})

    def gradients(self, context_id: int) -> list[Tensor | None]:
        found = dist_autograd.get_gradients(context_id)
        return [found.get(param) for param in self.editor.engine.params()]


def measure(endpoint: RRef[Remote], context_id: int, edits: list[dict[str, float]] | None) -> float:
    remote: Remote = endpoint.local_value()
    return remote.measure(context_id, edits)


def step(
    endpoint: RRef[Remote],
    context_id: int,
    edits: list[dict[str, float]] | None,
    sum_of_squares: float | None,
) -> tuple[bool, list[dict[str, float]] | None]:
    remote: Remote = endpoint.local_value()
    return remote.step(context_id, edits, sum_of_squares)
