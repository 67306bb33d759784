import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.moments import bias, moments, zero_moments


class SparseAdam:
    """Adam on the rows that a sparse gradient touches; the others' averages wait.

    p = p - lr m^ sqrt(1 - beta2^t) / (sqrt(v) + eps)
    """

    sparse = True
    _dense = False
    _complex = False
    never_negative = ("exp_avg_sq",)

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return zero_moments(param)

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        m, v = moments(batch, batch.grads, options)
        rate = (
            options["lr"] * math.sqrt(bias(options["beta2"], batch.step)) / bias(options["beta1"], batch.step)
        )
        scale = torch._foreach_sqrt(v)
        torch._foreach_add_(scale, options["eps"])
        torch._foreach_addcdiv_(batch.params, m, scale, -rate)
