"""Finds parameters that share memory, which script cannot see."""

import torch
from torch import Tensor


def tied_params(params: list[Tensor]) -> list[bool]:
    """Which parameters may share memory with another."""
    spans = []
    for index, param in enumerate(params):
        if (
            type(param.data) is Tensor
            and param.layout == torch.strided
            and param.numel()
            and not param.is_meta
        ):
            last = sum((size - 1) * stride for size, stride in zip(param.shape, param.stride(), strict=True))
            spans.append((param.data_ptr(), param.data_ptr() + (last + 1) * param.element_size(), index))
    tied = [False] * len(params)
    reach, owner = 0, 0
    for start, end, index in sorted(spans):
        if start < reach:
            tied[index] = tied[owner] = True
        if end > reach:
            reach, owner = end, index
    return tied
