import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.decay import shrink
from scriptoptim.scripted.rules.moments import bias, moments, zero_moments
from scriptoptim.scripted.rules.trust import cautious


class CautiousAdamW:
    """Liang et al., 2024: AdamW, with the elements of m left out whose sign is not the gradient's.

    It is apart from Adam since it takes a mean over each tensor, and so cannot be packed or sharded.
    """

    never_negative = ("exp_avg_sq", "max_exp_avg_sq")

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        state = zero_moments(param)
        if options["amsgrad"] != 0.0:
            state["max_exp_avg_sq"] = torch.zeros_like(param)
        return state

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        shrink(batch, options)
        firsts, seconds = moments(batch, batch.grads, options)
        if options["amsgrad"] != 0.0:
            torch._foreach_maximum_(batch.state["max_exp_avg_sq"], seconds)
            seconds = batch.state["max_exp_avg_sq"]
        rate = options["lr"] / bias(options["beta1"], batch.step)
        scale = 1.0 / math.sqrt(bias(options["beta2"], batch.step))
        for p, g, m, v in zip(batch.params, batch.grads, firsts, seconds):
            u = cautious(m, g) if options["cautious"] != 0.0 else m
            p.addcdiv_(u, v.sqrt().mul_(scale).add_(options["eps"]), value=-rate)
