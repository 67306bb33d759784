import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.decay import decayed
from scriptoptim.scripted.rules.moments import bias, moments, root, zero_moments


class Adam:
    """Kingma and Ba, 2015; with decoupled weight decay, AdamW.

    p = p - lr m^ / (sqrt(v^) + eps), where ^ corrects an average's bias
    AMSGrad (Reddi et al., 2018) takes the largest v so far.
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
        m, v = moments(batch, decayed(batch, options), options)
        if options["amsgrad"] != 0.0:
            torch._foreach_maximum_(batch.state["max_exp_avg_sq"], v)
            v = batch.state["max_exp_avg_sq"]
        scale = root(v, 1.0 / math.sqrt(bias(options["beta2"], batch.step)), options["eps"])
        torch._foreach_addcdiv_(batch.params, m, scale, -options["lr"] / bias(options["beta1"], batch.step))
