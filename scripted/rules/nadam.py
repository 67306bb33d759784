import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.decay import decayed
from scriptoptim.scripted.rules.moments import bias, moments, root, zero_moments


def _mu(step: float, options: dict[str, float]) -> float:
    return options["beta1"] * (1.0 - 0.5 * math.pow(0.96, step * options["momentum_decay"]))


class NAdam:
    """Dozat, 2016: Adam with Nesterov's momentum, which rises with t.

    mu_t = beta1 (1 - 0.96^(t momentum_decay) / 2), and P_t is their product so far
    p = p - lr ((1 - mu_t) g / (1 - P_t) + mu_t+1 m / (1 - P_t+1)) / (sqrt(v^) + eps)
    """

    scalars = {"mu_product": 1.0}
    never_negative = ("exp_avg_sq",)

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return zero_moments(param)

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        lr, g = options["lr"], decayed(batch, options)
        m, v = moments(batch, g, options)
        mu, mu_next = _mu(batch.step, options), _mu(batch.step + 1.0, options)
        product = batch.scalars["mu_product"] * mu
        batch.scalars["mu_product"] = product
        ahead = torch._foreach_mul(g, (1.0 - mu) / (1.0 - product))
        torch._foreach_add_(ahead, m, alpha=mu_next / (1.0 - product * mu_next))
        scale = root(v, 1.0 / math.sqrt(bias(options["beta2"], batch.step)), options["eps"])
        torch._foreach_addcdiv_(batch.params, ahead, scale, -lr)
