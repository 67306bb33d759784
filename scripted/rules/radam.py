import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.decay import decayed
from scriptoptim.scripted.rules.moments import bias, moments, zero_moments


class RAdam:
    """Liu et al., 2020: Adam, rectified by how many samples rho its variance rests on.

    p = p - lr r m^ sqrt(1 - beta2^t) / (sqrt(v) + eps) once rho > 5, and p - lr m^ before
    """

    never_negative = ("exp_avg_sq",)

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return zero_moments(param)

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        m, v = moments(batch, decayed(batch, options), options)
        beta2, t = options["beta2"], batch.step
        rate = options["lr"] / bias(options["beta1"], t)
        limit = 2.0 / (1.0 - beta2) - 1.0
        rho = limit - 2.0 * t * math.pow(beta2, t) / bias(beta2, t)
        if rho > 5.0:
            r = math.sqrt((rho - 4.0) * (rho - 2.0) * limit / ((limit - 4.0) * (limit - 2.0) * rho))
            scale = torch._foreach_sqrt(v)
            torch._foreach_add_(scale, options["eps"])
            torch._foreach_addcdiv_(batch.params, m, scale, -rate * r * math.sqrt(bias(beta2, t)))
        else:
            torch._foreach_add_(batch.params, m, alpha=-rate)
