"""The gradients' norm, from stock operators."""

import torch
from torch import Tensor

from scriptoptim.scripted.tensors import is_half


def total_square(tensors: list[Tensor]) -> float:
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
    total = 0.0
    for same in alike.values():
        norms = torch._foreach_norm(same, 2, torch.float32 if is_half(same[0]) else None)
        total += float(torch.stack(norms).cpu().double().square().sum())
    return total
