import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch, Tensors
from scriptoptim.scripted.rules.decay import with_l2


class RMSprop:
    """Tieleman and Hinton, 2012; centred and with momentum, Graves, 2013.

    v = alpha v + (1 - alpha) g^2, less the square of g's own average if centred
    p = p - lr g / (sqrt(v) + eps)
    """

    never_negative = ("square_avg",)
    _cancelling = ("square_avg", "grad_avg")

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        state = {"square_avg": torch.zeros_like(param)}
        if options["momentum"] > 0.0:
            state["momentum_buffer"] = torch.zeros_like(param)
        if options["centered"] != 0.0:
            state["grad_avg"] = torch.zeros_like(param)
        return state

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        alpha, g = options["alpha"], with_l2(batch, options)
        v: Tensors = batch.state["square_avg"]
        torch._foreach_mul_(v, alpha)
        torch._foreach_addcmul_(v, g, g, 1.0 - alpha)
        if options["centered"] != 0.0:
            mean = batch.state["grad_avg"]
            torch._foreach_lerp_(mean, g, 1.0 - alpha)
            v = torch._foreach_addcmul(v, mean, mean, -1.0)
        scale = torch._foreach_sqrt(v)
        torch._foreach_add_(scale, options["eps"])
        if options["momentum"] > 0.0:
            b = batch.state["momentum_buffer"]
            torch._foreach_mul_(b, options["momentum"])
            torch._foreach_addcdiv_(b, g, scale)
            torch._foreach_add_(batch.params, b, alpha=-options["lr"])
        else:
            torch._foreach_addcdiv_(batch.params, g, scale, -options["lr"])
