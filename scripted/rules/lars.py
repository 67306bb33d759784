import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.trust import ratio


class LARS:
    """You et al., 2017: SGD on a gradient that is scaled to each tensor's own size.

    g = trust_coeff |p| / (|g| + weight_decay |p| + eps) (g + weight_decay p)
    Without decay g stays as it is, unless `always_adapt`. `trust_clip` keeps the scale below lr (LARC).
    """

    scalars = {"moving": 0.0}

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        if options["momentum"] != 0.0:
            state["momentum_buffer"] = torch.zeros_like(param)
        return state

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        lr, decay, momentum = options["lr"], options["weight_decay"], options["momentum"]
        for i, (p, g) in enumerate(zip(batch.params, batch.grads)):
            u = g
            if decay != 0.0 or options["always_adapt"] != 0.0:
                size, length = torch.linalg.vector_norm(p), torch.linalg.vector_norm(g)
                trust = options["trust_coeff"] * size / (length + decay * size + options["eps"])
                trust = ratio(size, length, trust)
                if options["trust_clip"] != 0.0:
                    trust = torch.where(trust < lr, trust / lr, 1.0)
                u = g.add(p, alpha=decay).mul_(trust)
            if momentum != 0.0:
                b = batch.state["momentum_buffer"][i]
                b.mul_(momentum).add_(u, alpha=1.0 - options["dampening"] * batch.scalars["moving"])
                u = u.add(b, alpha=momentum) if options["nesterov"] != 0.0 else b
            p.sub_(u, alpha=lr)
        if momentum != 0.0:
            batch.scalars["moving"] = 1.0
