"""The moving averages that Adam and its kin share."""

import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch, Tensors


def zero_moments(param: Tensor) -> dict[str, Tensor]:
    return {"exp_avg": torch.zeros_like(param), "exp_avg_sq": torch.zeros_like(param)}


def zeros_with_range(like: Tensor) -> Tensor:
    """In float16 the square of a usual gradient underflows. torch's namesakes must live with that."""
    return torch.zeros_like(like, dtype=torch.float32 if like.dtype == torch.float16 else like.dtype)


def zero_moments_with_range(param: Tensor) -> dict[str, Tensor]:
    return {"exp_avg": zeros_with_range(param), "exp_avg_sq": zeros_with_range(param)}


def moments(batch: Batch, grads: Tensors, options: dict[str, float]) -> tuple[Tensors, Tensors]:
    """m = beta1 m + (1 - beta1) g;  v = beta2 v + (1 - beta2) g^2"""
    m, v = batch.state["exp_avg"], batch.state["exp_avg_sq"]
    torch._foreach_lerp_(m, grads, 1.0 - options["beta1"])
    torch._foreach_mul_(v, options["beta2"])
    torch._foreach_addcmul_(v, grads, grads, 1.0 - options["beta2"])
    return m, v


def bias(beta: float, step: float) -> float:
    """The weight that an average started from zero has gathered."""
    return 1.0 - math.pow(beta, step)


def root(v: Tensors, scale: float, eps: float) -> Tensors:
    """scale sqrt(v) + eps"""
    result = torch._foreach_sqrt(v)
    torch._foreach_mul_(result, scale)
    torch._foreach_add_(result, eps)
    return result
