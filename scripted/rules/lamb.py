import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch, Tensors
from scriptoptim.scripted.rules.moments import bias, zero_moments_with_range
from scriptoptim.scripted.rules.trust import cautious, ratio


class LAMB:
    """You et al., 2020: Adam's direction, scaled to each tensor's own size.

    u = m^ / (sqrt(v^) + eps) + weight_decay p
    p = p - lr |p| / |u| u, where the ratio is left out without decay, unless `always_adapt`
    """

    never_negative = ("exp_avg_sq",)
    _counts_every_step = True

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return zero_moments_with_range(param)

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        lr, decay, beta1, beta2 = options["lr"], options["weight_decay"], options["beta1"], options["beta2"]
        p, g, m, v = batch.params, batch.grads, batch.state["exp_avg"], batch.state["exp_avg_sq"]
        if options["grad_averaging"] != 0.0:
            torch._foreach_lerp_(m, g, 1.0 - beta1)
        else:
            torch._foreach_mul_(m, beta1)
            torch._foreach_add_(m, g)
        torch._foreach_mul_(v, beta2)
        torch._foreach_addcmul_(v, g, g, 1.0 - beta2)

        # The bias corrections stay in one factor beside `u`, which spares two passes over memory.
        step = batch.step if options["bias_correction"] != 0.0 else math.inf
        factor = math.sqrt(bias(beta2, step)) / bias(beta1, step)
        roots = torch._foreach_sqrt(v)
        torch._foreach_add_(roots, options["eps"] * math.sqrt(bias(beta2, step)))
        u: Tensors = torch._foreach_div(m, roots)
        if options["caution"] != 0.0:
            u = [cautious(each, grad) for each, grad in zip(u, g)]
        if options["decoupled_decay"] != 0.0:
            shrink = lr * lr / options["max_lr"] if options["corrected_weight_decay"] != 0.0 else lr
            torch._foreach_mul_(p, 1.0 - shrink * decay)
        elif decay != 0.0:
            torch._foreach_add_(u, p, alpha=decay / factor)

        if decay != 0.0 or options["always_adapt"] != 0.0:
            size, length = torch.stack(torch._foreach_norm(p)), torch.stack(torch._foreach_norm(u)) * factor
            trust = ratio(size, length, size / length)
            if options["trust_clip"] != 0.0:
                trust = trust.clamp(max=1.0)
            torch._foreach_addcmul_(p, u, trust.unbind(), -lr * factor)
        else:
            torch._foreach_add_(p, u, alpha=-lr * factor)
