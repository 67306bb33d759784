import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.decay import decay_by_rate, shrink_cautiously


class Lion:
    """Chen et al., 2023.

    p = p - lr sign(beta1 m + (1 - beta1) g)
    m = beta2 m + (1 - beta2) g
    """

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {"exp_avg": torch.zeros_like(param)}

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        for p, g, m in zip(batch.params, batch.grads, batch.state["exp_avg"]):
            u = m.lerp(g, 1.0 - options["beta1"]).sign_()
            if options["cautious_weight_decay"] != 0.0:
                shrink_cautiously(p, u, decay_by_rate(options))
            elif options["weight_decay"] != 0.0:
                p.mul_(1.0 - decay_by_rate(options))
            p.sub_(u, alpha=options["lr"])
            m.lerp_(g, 1.0 - options["beta2"])
