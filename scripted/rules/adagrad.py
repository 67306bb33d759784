import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.decay import with_l2


def rate(step: float, options: dict[str, float]) -> float:
    warmup = options["warmup_lr_multiplier"] if step <= options["warmup_num_iters"] else 1.0
    return options["lr"] * warmup / (1.0 + (step - 1.0) * options["lr_decay"])


class Adagrad:
    """Duchi et al., 2011.

    s = s + g^2
    p = p - rate g / (sqrt(s) + eps)
    """

    sparse = True
    never_negative = ("sum",)

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {"sum": torch.full_like(param, options["initial_accumulator_value"])}

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        s, g = batch.state["sum"], with_l2(batch, options)
        torch._foreach_addcmul_(s, g, g)
        scale = torch._foreach_sqrt(s)
        torch._foreach_add_(scale, options["eps"])
        torch._foreach_addcdiv_(batch.params, g, scale, -rate(batch.step, options))
