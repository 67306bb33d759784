import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.decay import with_l2


class Adadelta:
    """Zeiler, 2012.

    v = rho v + (1 - rho) g^2
    d = g sqrt(u + eps) / sqrt(v + eps)
    u = rho u + (1 - rho) d^2
    p = p - lr d
    """

    never_negative = ("square_avg", "acc_delta")

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {"square_avg": torch.zeros_like(param), "acc_delta": torch.zeros_like(param)}

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        rho, eps, g = options["rho"], options["eps"], with_l2(batch, options)
        v, u = batch.state["square_avg"], batch.state["acc_delta"]
        torch._foreach_mul_(v, rho)
        torch._foreach_addcmul_(v, g, g, 1.0 - rho)
        d = torch._foreach_add(u, eps)
        torch._foreach_div_(d, torch._foreach_add(v, eps))
        torch._foreach_sqrt_(d)
        torch._foreach_mul_(d, g)
        torch._foreach_mul_(u, rho)
        torch._foreach_addcmul_(u, d, d, 1.0 - rho)
        torch._foreach_add_(batch.params, d, alpha=-options["lr"])
