import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.decay import with_l2


class ASGD:
    """Polyak and Juditsky, 1992, with Bottou's rates.

    p = (1 - lambd eta) p - eta g
    a = a + mu (p - a)
    eta = lr / (1 + lambd lr t)^alpha;  mu = 1 / max(1, t - t0)
    """

    scalars = {"eta": 0.0, "mu": 1.0}
    weights = ("ax",)

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {"ax": torch.zeros_like(param)}

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        lr, lambd, g = options["lr"], options["lambd"], with_l2(batch, options)
        eta = lr if batch.step == 1.0 else batch.scalars["eta"]
        torch._foreach_mul_(batch.params, 1.0 - lambd * eta)
        torch._foreach_add_(batch.params, g, alpha=-eta)
        if batch.scalars["mu"] == 1.0:
            torch._foreach_copy_(batch.state["ax"], batch.params)
        else:
            torch._foreach_lerp_(batch.state["ax"], batch.params, batch.scalars["mu"])
        batch.scalars["eta"] = lr / math.pow(1.0 + lambd * lr * batch.step, options["alpha"])
        batch.scalars["mu"] = 1.0 / max(1.0, batch.step - options["t0"])
