"""The kinds of weight decay."""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch, Tensors


def with_l2(batch: Batch, options: dict[str, float]) -> Tensors:
    """The gradients, plus that of an L2 penalty."""
    grads: Tensors = batch.grads
    if options["weight_decay"] != 0.0:
        grads = torch._foreach_add(grads, batch.params, alpha=options["weight_decay"])
    return grads


def shrink(batch: Batch, options: dict[str, float]) -> None:
    """Decoupled decay: Loshchilov and Hutter, 2019."""
    if options["weight_decay"] != 0.0:
        torch._foreach_mul_(batch.params, 1.0 - options["lr"] * options["weight_decay"])


def decayed(batch: Batch, options: dict[str, float]) -> Tensors:
    """The gradients to go on with, after the kind of decay that the options ask for."""
    grads: Tensors = batch.grads
    if options["decoupled_weight_decay"] != 0.0:
        shrink(batch, options)
    else:
        grads = with_l2(batch, options)
    return grads


def decay_by_rate(options: dict[str, float]) -> float:
    """The share that a step takes off the weights. With `decouple_lr`, only the rate's schedule scales it."""
    scale = options["lr"]
    if options["decouple_lr"] != 0.0:
        scale = scale / options["max_lr"] if options["max_lr"] > 0.0 else 1.0
    return scale * options["weight_decay"]


def shrink_cautiously(p: Tensor, u: Tensor, share: float) -> None:
    """Chen et al., 2025: only where `u`, which the step subtracts, draws the weight towards zero too."""
    p.sub_(p * (u * p >= 0.0).to(p.dtype), alpha=share)
