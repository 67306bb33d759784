"""A server's `forward` as a node of the trainer's own graph. See cpp/server/context.h.

Its backward is one more call by the trainer, whose answer has the inputs' gradients. So no server ever calls
a trainer, and a trainer listens to nobody.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed.autograd as dist_autograd
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_unflatten

from scriptoptim.distributed._client.connection import Connection
from scriptoptim.distributed._client.message import Request

_numbers = itertools.count()


def allow_contexts() -> None:
    """`dist_autograd.context()` needs the process to have a worker id, but no RPC agent."""
    # An earlier init_rpc has fixed another id, which serves as well.
    with contextlib.suppress(RuntimeError):
        dist_autograd._init(0)


def _current_context() -> int | None:
    try:
        return dist_autograd._current_context()._context_id() if torch.is_grad_enabled() else None
    except RuntimeError:
        return None


class _Parameters(torch.autograd.Function):
    """Stands for the server's parameters, which get their gradients only if the pass comes this far.

    That of `autograd.grad(loss, inputs)` does not.
    """

    @staticmethod
    def forward(ctx: Any, ask: Callable[..., Any], leaf: Tensor) -> Tensor:
        ctx.ask = ask
        return leaf.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None]:
        ctx.ask("accumulate")
        return None, None


class _Model(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ask: Callable[..., Any], outputs: list[Tensor], params: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.ask, ctx.devices = ask, [tensor.device for tensor in inputs]
        return tuple(output.detach() for output in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        retain = torch._C._autograd._get_current_graph_task_keep_graph()
        found = zip(ctx.ask("backward", list(grads), retain), ctx.devices, strict=True)
        return None, None, None, *(None if grad is None else grad.to(device) for grad, device in found)


def forward(connection: Connection, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    context, number = _current_context(), next(_numbers)
    request = Request("forward", args, kwargs, context, number, tracked=context is not None)
    if context is None:
        return connection.ask(request)
    connection.contexts.add(context)
    leaves, structure = tree_flatten(connection.ask(request))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]

    def ask(name: str, *rest: Any) -> Any:
        return connection.call(name, context, number, *rest)

    if places:
        leaf = torch.empty(0, device="cpu", requires_grad=True)
        params = _Parameters.apply(ask, leaf)  # type: ignore[no-untyped-call]
        inputs = [tensor for tensor in request.tensors if tensor.requires_grad]
        outputs = _Model.apply(ask, [leaves[place] for place in places], params, *inputs)  # type: ignore[no-untyped-call]
        for place, output in zip(places, outputs, strict=True):
            leaves[place] = output
    return tree_unflatten(leaves, structure)
