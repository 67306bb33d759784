import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch


def _rms(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor)
    return norm / math.sqrt(max(1, tensor.numel()))


class Adafactor:
    """Shazeer and Stern, 2018: a matrix keeps only the row and column means of its squared gradient.

    u = g / sqrt(max(v, eps1^2)), with v their outer product
    p = p - max(eps2, rms(p)) min(lr, 1 / sqrt(t)) u / max(1, rms(u) / d)
    """

    never_negative = ("variance",)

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
        for i, (p, g) in enumerate(zip(batch.params, batch.grads)):
            eps1, wide = options["eps1"], p.dtype == torch.float64
            if math.isnan(eps1):  # None: the dtype's own epsilon.
                eps1 = 2.0**-52 if wide else 2.0**-23
            size = _rms(p).clamp(min=options["eps2"]) * rate
            if options["weight_decay"] != 0.0:
                p.mul_(1.0 - options["lr"] * options["weight_decay"])
            u = g * g  # The portable kernel's one temporary.
            if g.dim() < 2:
                torch.rsqrt(batch.state["variance"][i].lerp_(u, weight), out=u)
            else:
                rows = batch.state["row_var"][i].lerp_(u.mean(-1, keepdim=True), weight)
                columns = batch.state["col_var"][i].lerp_(u.mean(-2, keepdim=True), weight)
                rows = rows / rows.mean(-2, keepdim=True).clamp(min=eps1)
                torch.mul(rows.rsqrt(), columns.rsqrt(), out=u)  # No root is taken for each element.
            u.clamp_(max=1.0 / max(eps1, 1e-300 if wide else 1e-38)).mul_(g)
            p.addcmul_(u, size / (_rms(u) / options["d"]).clamp(min=1.0), value=-1.0)
