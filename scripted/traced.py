"""What a traced model calls. A trace keeps a scripted function's branches, and never drops its call.

The tracer wants a tensor from each, so the checks return an empty one.
"""

import torch
from torch import Tensor


def check_branch(condition: Tensor, taken: bool, message: str) -> Tensor:
    if bool(condition) != taken:
        raise ValueError(message)
    return torch.empty(0)


def check_numbers(found: Tensor, frozen: Tensor, message: str) -> Tensor:
    if not torch.equal(found, frozen.to(found.device)):
        raise ValueError(message)
    return torch.empty(0)


def keep_in_order(tensor: Tensor) -> Tensor:
    """Of a random draw. The JIT's optimiser moves nothing past a side effect."""
    torch.set_grad_enabled(torch.is_grad_enabled())
    if tensor.dim() < 0:
        raise ValueError("this never happens, but the compiler must think that it may")
    return torch.empty(0)


def free_variable(like: Tensor) -> Tensor:
    return torch.zeros_like(like).requires_grad_(True)


def with_gradient(output: Tensor, free: Tensor, source: Tensor, gradient: Tensor) -> Tensor:
    """`output`, such that it passes `gradient` back to `source` when it is given `free`."""
    if source.requires_grad and gradient.requires_grad:
        zero = torch.nan_to_num(source - source.detach(), 0.0).to(gradient.dtype).expand_as(gradient)
        given: list[Tensor | None] = [zero]
        change = torch.autograd.grad([gradient], [free], given, create_graph=True, allow_unused=True)[0]
        if change is not None:
            return output + change
    return output
