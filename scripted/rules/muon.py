import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch, Tensors
from scriptoptim.scripted.rules.decay import shrink, shrink_cautiously
from scriptoptim.scripted.rules.newton_schulz import iterate, product_dtype, triples_of


def stacked_momenta(batch: Batch, grads: Tensors, options: dict[str, float]) -> Tensor:
    """Moves the buffers, and gives what is to be made orthogonal."""
    momentum, first = options["momentum"], batch.params[0]
    x = torch.empty([len(grads)] + list(first.size()), dtype=product_dtype(first), device=first.device)
    for i, (g, b) in enumerate(zip(grads, batch.state["momentum_buffer"])):
        b.lerp_(g, 1.0 - momentum)
        x[i].copy_(g.lerp(b, momentum) if options["nesterov"] != 0.0 else b)
    return x


def descend(batch: Batch, directions: Tensor, scale: float, decays: bool, options: dict[str, float]) -> None:
    is_cautious = decays and options.get("cautious_weight_decay", 0.0) != 0.0
    if decays and not is_cautious:
        shrink(batch, options)
    for p, u in zip(batch.params, directions.unbind(0)):
        if is_cautious:
            shrink_cautiously(p, u, options["lr"] * options["weight_decay"])
        p.add_(u, alpha=-options["lr"] * scale)


def rate_scale(rows: int, columns: int, matches_adamw: bool, is_clamped: bool) -> float:
    if matches_adamw:  # Liu et al., 2025.
        return 0.2 * math.sqrt(max(rows, columns))
    ratio = rows / max(1, columns)
    return math.sqrt(max(1.0, ratio) if is_clamped else ratio)


class Muon:
    """Jordan et al., 2024: momentum, made orthogonal.

    b = momentum b + (1 - momentum) g
    p = p - lr scale(shape) orthogonal(b)
    """

    _matrices_only = True

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.zeros_like(param)}

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        if batch.params[0].numel() > 0:
            momenta = stacked_momenta(batch, batch.grads, options)
            x = momenta if options.get("stacked", 0.0) != 0.0 else momenta.flatten(2)
            scale = rate_scale(
                x.size(-2),
                x.size(-1),
                options["match_rms_adamw"] != 0.0,
                options["spectral_unclamped"] == 0.0,
            )
            descend(
                batch,
                iterate(x, triples_of(options), options["eps"]).reshape_as(momenta),
                scale,
                True,
                options,
            )
