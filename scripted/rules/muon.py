import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.decay import shrink


def _cpu_multiplies_bf16(like: Tensor) -> bool:
    """Otherwise torch emulates it, at a third of float32's speed with AVX-512 and far less without.

    No operator tells. But the instructions take a subnormal input as zero, and the emulation does not.
    """
    if torch.ops.aten._get_cpu_capability() != "AVX512":
        return False
    # Products of up to 16 by 16 by 16 never reach the instructions.
    subnormal = like.new_zeros([32, 32], dtype=torch.bfloat16)
    subnormal[0, 0] = 2.0**-130
    return not bool((subnormal @ torch.full_like(subnormal, 2.0**100))[0, 0])


def _product_dtype(like: Tensor) -> torch.dtype:
    return like.dtype if like.is_cpu and not _cpu_multiplies_bf16(like) else torch.bfloat16


def _add_product(base: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    if base.dim() == 2:
        return torch.addmm(base, left, right, beta=beta, alpha=alpha)
    return torch.baddbmm(base, left, right, beta=beta, alpha=alpha)


def _orthogonal(x: Tensor, options: dict[str, float]) -> Tensor:
    """Newton-Schulz on a wide matrix, or a stack of them: x = a x + (b s + c s^2) x, with s = x x^T."""
    x = x / torch.linalg.vector_norm(x, dim=[-2, -1], keepdim=True).clamp(min=options["eps"])
    for _ in range(int(options["ns_steps"])):
        s = x @ x.mT
        x = _add_product(x, _add_product(s, s, s, options["ns_b"], options["ns_c"]), x, options["ns_a"], 1.0)
    return x


def _scale(rows: int, columns: int, options: dict[str, float]) -> float:
    if options["match_rms_adamw"] != 0.0:  # Liu et al., 2025.
        return 0.2 * math.sqrt(max(rows, columns))
    ratio = rows / max(1, columns)
    return math.sqrt(ratio if options["spectral_unclamped"] != 0.0 else max(1.0, ratio))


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
        momentum, first = options["momentum"], batch.params[0]
        if first.numel() == 0:
            return
        shrink(batch, options)
        x = torch.empty(
            [len(batch.params)] + list(first.size()), dtype=_product_dtype(first), device=first.device
        )
        for i, (g, b) in enumerate(zip(batch.grads, batch.state["momentum_buffer"])):
            b.lerp_(g, 1.0 - momentum)
            x[i].copy_(g.lerp(b, momentum) if options["nesterov"] != 0.0 else b)
        shape = x.size()
        x = (x.flatten(0, -3) if options.get("stacked", 0.0) != 0.0 else x.flatten(2)).squeeze(0)
        rows, columns = x.size(-2), x.size(-1)
        x = _orthogonal(x.mT, options).mT if rows > columns else _orthogonal(x, options)
        for p, direction in zip(batch.params, x.reshape(shape).unbind(0)):
            p.add_(direction, alpha=-options["lr"] * _scale(rows, columns, options))
