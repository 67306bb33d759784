"""What the rules share that scale a step by a fact about its whole tensor."""

import torch
from torch import Tensor


def ratio(size: Tensor, length: Tensor, value: Tensor) -> Tensor:
    """A trust ratio is 1 where the weights or their step are all zero."""
    return torch.where((size > 0.0) & (length > 0.0), value, 1.0)


def cautious(u: Tensor, g: Tensor) -> Tensor:
    """Liang et al., 2024: only the elements that agree with the gradient move, and they move further."""
    agrees = (u * g > 0.0).to(g.dtype)
    return u * (agrees / agrees.mean().clamp(min=1e-3))
