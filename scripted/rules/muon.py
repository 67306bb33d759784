import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.decay import shrink


def _orthogonal(wide: Tensor, options: dict[str, float]) -> Tensor:
    """Newton-Schulz in bf16: x = a x + (b s + c s^2) x, with s = x x^T."""
    x = wide.to(torch.bfloat16)
    x = x / torch.linalg.vector_norm(x).clamp(min=options["eps"])
    for _ in range(int(options["ns_steps"])):
        s = x @ x.t()
        x = torch.addmm(
            x, torch.addmm(s, s, s, beta=options["ns_b"], alpha=options["ns_c"]), x, beta=options["ns_a"]
        )
    return x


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
        momentum = options["momentum"]
        shrink(batch, options)
        for p, g, b in zip(batch.params, batch.grads, batch.state["momentum_buffer"]):
            b.lerp_(g, 1.0 - momentum)
            rows, columns = p.size(0), p.size(1)
            if options["match_rms_adamw"] != 0.0:  # Liu et al., 2025.
                scale = 0.2 * math.sqrt(max(rows, columns))
            else:
                scale = math.sqrt(max(1.0, rows / max(1, columns)))
            x = g.lerp(b, momentum) if options["nesterov"] != 0.0 else b
            x = _orthogonal(x.t(), options).t() if rows > columns else _orthogonal(x, options)
            p.add_(x, alpha=-options["lr"] * scale)
