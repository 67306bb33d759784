import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.decay import shrink


def _rms(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor)
    return norm / math.sqrt(max(1, tensor.numel()))


class Adafactor:
    """Shazeer and Stern, 2018: a matrix keeps only the row and column means of its squared gradient.

    u = g / sqrt(max(v, eps1^2)), with v their outer product
    p = p - max(eps2, rms(p)) min(lr, 1 / sqrt(t)) u / max(1, rms(u) / d)
    """

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        if param.dim() < 2:
            return {"variance": torch.zeros_like(param)}
        lead, rows, columns = list(param.size())[:-2], param.size(-2), param.size(-1)
        return {"row_var": param.new_zeros(lead + [rows, 1]), "col_var": param.new_zeros(lead + [1, columns])}

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        weight = math.pow(batch.step, options["beta2_decay"])
        rate = min(options["lr"], 1.0 / math.sqrt(batch.step))
        # Kept as tensors: reading one would make a GPU wait.
        sizes = [_rms(p).clamp(min=options["eps2"]) * rate for p in batch.params]
        shrink(batch, options)
        for i, (p, g) in enumerate(zip(batch.params, batch.grads)):
            eps1 = options["eps1"]
            if math.isnan(eps1):  # None: the dtype's own epsilon.
                eps1 = math.pow(2.0, -52.0 if p.dtype == torch.float64 else -23.0)
            if g.dim() < 2:
                u = batch.state["variance"][i].lerp_(g * g, weight).clone()
            else:
                u = g * g
                rows = batch.state["row_var"][i].lerp_(u.mean(-1, keepdim=True), weight)
                columns = batch.state["col_var"][i].lerp_(u.mean(-2, keepdim=True), weight)
                torch.mul(rows / rows.mean(-2, keepdim=True).clamp(min=eps1), columns, out=u)
            u.clamp_(min=eps1 * eps1).rsqrt_().mul_(g)
            p.addcmul_(u, sizes[i] / (_rms(u) / options["d"]).clamp(min=1.0), value=-1.0)
