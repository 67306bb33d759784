import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch, Tensors


def _at_least(norms: Tensors, tensors: Tensors, rms: float) -> list[Tensor]:
    """Each norm, or that of a tensor of its size with this root mean square."""
    return [norm.clamp(min=rms * math.sqrt(max(1, tensor.numel()))) for norm, tensor in zip(norms, tensors)]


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
        p, g, weight = batch.params, batch.grads, math.pow(batch.step, options["beta2_decay"])
        eps1, wide = options["eps1"], p[0].dtype == torch.float64
        if math.isnan(eps1):  # None: the dtype's own epsilon.
            eps1 = 2.0**-52 if wide else 2.0**-23
        sizes = _at_least(torch._foreach_norm(p), p, options["eps2"])
        if options["weight_decay"] != 0.0:
            torch._foreach_mul_(p, 1.0 - options["lr"] * options["weight_decay"])

        u = torch._foreach_pow(g, 2)  # The portable kernel's one temporary.
        if p[0].dim() < 2:  # A batch's tensors have the same entries of state.
            torch._foreach_lerp_(batch.state["variance"], u, weight)
            torch._foreach_copy_(u, batch.state["variance"])
            torch._foreach_rsqrt_(u)
        else:
            rows, columns = batch.state["row_var"], batch.state["col_var"]
            torch._foreach_lerp_(rows, [each.mean(-1, keepdim=True) for each in u], weight)
            torch._foreach_lerp_(columns, [each.mean(-2, keepdim=True) for each in u], weight)
            means = torch._foreach_clamp_min([row.mean(-2, keepdim=True) for row in rows], eps1)
            # No root is taken for each element.
            by_row, by_column = (
                torch._foreach_rsqrt(torch._foreach_div(rows, means)),
                torch._foreach_rsqrt(columns),
            )
            for each, a, b in zip(u, by_row, by_column):
                torch.mul(a, b, out=each)
        torch._foreach_clamp_max_(u, 1.0 / max(eps1, 1e-300 if wide else 1e-38))
        torch._foreach_mul_(u, g)

        scales = torch._foreach_div(sizes, _at_least(torch._foreach_norm(u), u, options["d"]))
        torch._foreach_addcmul_(p, u, scales, -min(options["lr"], 1.0 / math.sqrt(batch.step)) * options["d"])
