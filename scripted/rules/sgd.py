import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.decay import with_l2


class SGD:
    """Sutskever et al., 2013.

    b = momentum b + (1 - dampening) g, and at first b = g
    p = p - lr b, or with Nesterov's momentum p - lr (g + momentum b)
    """

    scalars = {"moving": 0.0}
    sparse = True

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        if options["momentum"] != 0.0:
            state["momentum_buffer"] = torch.zeros_like(param)
        return state

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        momentum, g = options["momentum"], with_l2(batch, options)
        if momentum != 0.0:
            b = batch.state["momentum_buffer"]
            torch._foreach_mul_(b, momentum)
            torch._foreach_add_(b, g, alpha=1.0 - options["dampening"] * batch.scalars["moving"])
            batch.scalars["moving"] = 1.0
            g = torch._foreach_add(g, b, alpha=momentum) if options["nesterov"] != 0.0 else b
        torch._foreach_add_(batch.params, g, alpha=-options["lr"])
