import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.moments import bias, zero_moments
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
        return zero_moments(param)

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        lr, decay, beta1, beta2 = options["lr"], options["weight_decay"], options["beta1"], options["beta2"]
        step = batch.step if options["bias_correction"] != 0.0 else math.inf
        shrink = lr * lr / options["max_lr"] if options["corrected_weight_decay"] != 0.0 else lr
        for p, g, m, v in zip(batch.params, batch.grads, batch.state["exp_avg"], batch.state["exp_avg_sq"]):
            m.mul_(beta1).add_(g, alpha=1.0 - beta1 if options["grad_averaging"] != 0.0 else 1.0)
            v.mul_(beta2).addcmul_(g, g, value=1.0 - beta2)
            u = m * (1.0 / bias(beta1, step)) / (v.sqrt() * bias(beta2, step) ** -0.5 + options["eps"])
            if options["caution"] != 0.0:
                u = cautious(u, g)
            if options["decoupled_decay"] != 0.0:
                p.mul_(1.0 - shrink * decay)
            elif decay != 0.0:
                u.add_(p, alpha=decay)
            if decay != 0.0 or options["always_adapt"] != 0.0:
                size, length = torch.linalg.vector_norm(p), torch.linalg.vector_norm(u)
                trust = ratio(size, length, size / length)
                u.mul_(trust.clamp(max=1.0) if options["trust_clip"] != 0.0 else trust)
            p.sub_(u, alpha=lr)
