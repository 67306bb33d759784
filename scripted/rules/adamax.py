import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.decay import with_l2
from scriptoptim.scripted.rules.moments import bias


class Adamax:
    """Kingma and Ba, 2015, section 7.

    m = beta1 m + (1 - beta1) g
    u = max(beta2 u, |g| + eps)
    p = p - lr m^ / u, where ^ corrects the average's bias
    """

    never_negative = ("exp_inf",)

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {"exp_avg": torch.zeros_like(param), "exp_inf": torch.zeros_like(param)}

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        m, u, g = batch.state["exp_avg"], batch.state["exp_inf"], with_l2(batch, options)
        torch._foreach_lerp_(m, g, 1.0 - options["beta1"])
        size = torch._foreach_abs(g)
        torch._foreach_add_(size, options["eps"])
        torch._foreach_mul_(u, options["beta2"])
        torch._foreach_maximum_(u, size)
        torch._foreach_addcdiv_(batch.params, m, u, -options["lr"] / bias(options["beta1"], batch.step))
