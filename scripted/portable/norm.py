"""The gradients' norm, from stock operators."""

import torch
from torch import Tensor

from scriptoptim.scripted.tensors import is_half


def norms_by_kind(tensors: list[Tensor]) -> list[Tensor]:
    """One in float64 for each device and dtype, on that device. Nothing here waits for it."""
    alike: dict[str, list[Tensor]] = {}
    for tensor in tensors:
        key = f"{tensor.device} {tensor.dtype}"
        # The CPU widens a half's whole tensor before it takes the norm.
        cut = tensor.is_cpu and is_half(tensor) and tensor.dim() > 0
        if cut and tensor.is_contiguous():
            tensor = tensor.view(-1)
        pieces = list(tensor.chunk(1 + tensor.numel() // 131072)) if cut else [tensor]
        if key not in alike:
            alike[key] = pieces
        else:
            alike[key].extend(pieces)
    norms: list[Tensor] = []
    for same in alike.values():
        each = torch.stack(torch._foreach_norm(same, 2, torch.float32 if is_half(same[0]) else None))
        # Some devices have no float64.
        norms.append(torch.linalg.vector_norm(each if each.is_cuda else each.cpu(), dtype=torch.float64))
    return norms
