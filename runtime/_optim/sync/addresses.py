"""Where tensors' memory lies, which script cannot see: whether it overlaps, and whether it has moved."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_ADDRESS = Tensor.data_ptr


def has_address(value: Any) -> bool:
    """Not so a lazy parameter, a sparse tensor, or a subclass that wraps other tensors."""
    if type(value) is not Tensor and type(value) is not nn.Parameter:
        plain = isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        if not plain or is_lazy(value):
            return False
    return value.layout is torch.strided


def _extent(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def overlapping(owned: Iterable[tuple[int, Tensor]]) -> set[int]:
    """The owners of the tensors that may share memory with another. All must have an address."""
    spans = [(tensor.data_ptr(), _extent(tensor), owner) for owner, tensor in owned]
    found: set[int] = set()
    reach, reacher = 0, 0
    for start, extent, owner in sorted(spans):
        if start and extent:  # An empty or a meta tensor has no memory.
            if start < reach:
                found.update((owner, reacher))
            if start + extent > reach:
                reach, reacher = start + extent, owner
    return found


class Followed:
    """Notices that a tensor has been given other memory, as by assigning `.data`, which nothing reports."""

    def __init__(self, tensors: list[Tensor], lazy: list[Tensor]) -> None:
        self.tensors, self.lazy = tensors, lazy
        self.addresses = list(map(_ADDRESS, tensors))

    def moved(self) -> bool:
        return list(map(_ADDRESS, self.tensors)) != self.addresses or not all(map(is_lazy, self.lazy))
