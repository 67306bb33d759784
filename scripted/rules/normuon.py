import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch, Tensors
from scriptoptim.scripted.rules.decay import with_l2
from scriptoptim.scripted.rules.muon import descend, rate_scale, stacked_momenta
from scriptoptim.scripted.rules.newton_schulz import iterate, triples_of
from scriptoptim.scripted.tensors import widened


def _norms(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=[1, 2], keepdim=True)
    return norms


class NorMuon:
    """Li et al., 2025: Muon, with each row of its direction o divided by that row's usual size.

    v = beta2 v + (1 - beta2) mean(o^2), for each row
    u = o / (sqrt(v) + eps), scaled back to o's norm, or with `match_rms` to a root mean square of 0.2
    """

    weights = ("second_momentum_buffer",)  # A column's has its shape, and would be narrowed.
    _matrices_only = True

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        rows = widened(param.new_zeros([param.size(0), 1]))
        return {"momentum_buffer": torch.zeros_like(param), "second_momentum_buffer": rows}

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        if batch.params[0].numel() == 0:
            return
        decoupled, eps = options["weight_decouple"] != 0.0, options["eps"]
        grads: Tensors = batch.grads
        if not decoupled:
            grads = with_l2(batch, options)
        momenta, seconds = stacked_momenta(batch, grads, options), batch.state["second_momentum_buffer"]
        o = iterate(momenta.flatten(2), triples_of(options), 1e-7).to(batch.params[0].dtype)
        rows, columns = o.size(1), o.size(2)

        # Each row's length is all that the scales need of the matrix.
        lengths = torch.linalg.vector_norm(o, dim=2, keepdim=True)
        v = torch.stack(seconds).lerp_(lengths.square() / columns, 1.0 - options["beta2"])
        torch._foreach_copy_(seconds, v.unbind(0))
        factors = v.sqrt().add_(eps).reciprocal_()
        factors.div_(_norms(lengths * factors).add_(eps))
        if options["match_rms"] != 0.0:
            scale = 0.2 * math.sqrt(rows * columns)
        else:
            factors.mul_(_norms(lengths))
            scale = rate_scale(rows, columns, options["use_adjusted_lr"] != 0.0, True)
        descend(batch, (o * factors).reshape_as(momenta), scale, decoupled, options)
