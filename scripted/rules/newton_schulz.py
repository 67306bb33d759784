"""Makes matrices nearly orthogonal, by products alone."""

import torch
from torch import Tensor

from scriptoptim.scripted.tensors import widened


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


def product_dtype(like: Tensor) -> torch.dtype:
    return like.dtype if like.is_cpu and not _cpu_multiplies_bf16(like) else torch.bfloat16


def _add_product(base: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    if base.dim() == 2:
        return torch.addmm(base, left, right, beta=beta, alpha=alpha)
    return torch.baddbmm(base, left, right, beta=beta, alpha=alpha)


def iterate(x: Tensor, triples: list[tuple[float, float, float]], eps: float) -> Tensor:
    """On the last two dimensions, made wide: x = a x + (b s + c s^2) x, with s = x x^T, for each triple."""
    shape, is_tall = x.size(), x.size(-2) > x.size(-1)
    x = x.unsqueeze(0).flatten(0, -3).squeeze(0)
    x = x.mT if is_tall else x
    x = x / torch.linalg.vector_norm(x, dim=[-2, -1], keepdim=True).clamp(min=eps)
    for a, b, c in triples:
        s = x @ x.mT
        x = _add_product(x, _add_product(s, s, s, b, c), x, a, 1.0)
    return (x.mT if is_tall else x).reshape(shape)


def triples_of(options: dict[str, float]) -> list[tuple[float, float, float]]:
    """The second is ns_a2, ns_b2 and ns_c2. The last of the `ns_triples` serves all later iterations."""
    triples: list[tuple[float, float, float]] = []
    a, b, c = options["ns_a"], options["ns_b"], options["ns_c"]
    for n in range(1, int(options["ns_steps"]) + 1):
        if n <= options["ns_triples"]:
            a, b, c = options.get(f"ns_a{n}", a), options.get(f"ns_b{n}", b), options.get(f"ns_c{n}", c)
        triples.append((a, b, c))
    return triples


def orthogonal(matrix: Tensor, steps: int = 5) -> Tensor:
    """Muon's Newton-Schulz iteration, on a matrix or on a stack of them in the last two dimensions."""
    if matrix.dim() < 2:
        raise ValueError(f"orthogonal takes a matrix, but got shape {list(matrix.size())}")
    if matrix.is_complex():
        raise ValueError("orthogonal takes a real matrix, but got a complex one")
    triples = [(3.4445, -4.775, 2.0315) for _ in range(steps)]
    return iterate(matrix.to(product_dtype(widened(matrix))), triples, 1e-7).to(matrix.dtype)
