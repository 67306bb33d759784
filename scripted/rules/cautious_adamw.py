"""AdamW's two cautious forms. They are apart from Adam, which has a fused operator."""

import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.decay import shrink_cautiously
from scriptoptim.scripted.rules.moments import bias, moments, zero_moments
from scriptoptim.scripted.rules.trust import cautious


def _first_state(param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
    state = zero_moments(param)
    if options["amsgrad"] != 0.0:
        state["max_exp_avg_sq"] = torch.zeros_like(param)
    return state


def _update(batch: Batch, options: dict[str, float], masks: bool) -> None:
    firsts, seconds = moments(batch, batch.grads, options)
    if options["amsgrad"] != 0.0:
        torch._foreach_maximum_(batch.state["max_exp_avg_sq"], seconds)
        seconds = batch.state["max_exp_avg_sq"]
    rate, decay = options["lr"] / bias(options["beta1"], batch.step), options["lr"] * options["weight_decay"]
    scale = 1.0 / math.sqrt(bias(options["beta2"], batch.step))
    for p, g, m, v in zip(batch.params, batch.grads, firsts, seconds):
        u = cautious(m, g) if masks else m
        if options["cautious_weight_decay"] != 0.0:
            shrink_cautiously(p, u, decay)
        else:
            p.mul_(1.0 - decay)
        p.addcdiv_(u, v.sqrt().mul_(scale).add_(options["eps"]), value=-rate)


class CautiousDecayAdamW:
    """AdamW that may decay cautiously."""

    never_negative = ("exp_avg_sq", "max_exp_avg_sq")

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return _first_state(param, options)

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        _update(batch, options, False)


class CautiousAdamW:
    """Liang et al., 2024: the elements of m are left out whose sign is not the gradient's.

    It takes a mean over each tensor, and so is not elementwise.
    """

    never_negative = ("exp_avg_sq", "max_exp_avg_sq")

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return _first_state(param, options)

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        _update(batch, options, options["cautious"] != 0.0)
