"""How parameters and gradients travel: small tensors of a dtype go as one. See cpp/server/packing.h."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from scriptoptim.distributed._client.message import DTYPES, check_sendable

Packed = tuple[list[Tensor], list[int], list[int]]

_SMALL_BYTES = 64 * 2**10
# Just under the largest block that glibc adapts to.
_ADAPTIVE_BYTES = 31 * 2**20


class Packing:
    """For one server, given the dtype and the shape of each of its parameters."""

    def __init__(self, outlines: Sequence[tuple[str, list[int]]]) -> None:
        self._outlines = [
            torch.empty((), dtype=DTYPES[name], device="cpu").expand(shape) for name, shape in outlines
        ]
        self._if_small = [
            (like.shape, like.dtype) if like.numel() * like.element_size() <= _SMALL_BYTES else None
            for like in self._outlines
        ]
        # glibc keeps at hand twice the largest block that it has seen freed. Unless it has seen one of a
        # whole pull's size, it gives each pull's memory back, and page faults double the time of the next.
        total = sum(like.nbytes for like in self._outlines)
        torch.empty(min(total, _ADAPTIVE_BYTES), dtype=torch.uint8, device="cpu")

    def __len__(self) -> int:
        return len(self._outlines)

    def pack(self, grads: Sequence[Tensor | None], first: int) -> Packed:
        """`first` is the place of `grads[0]` among all servers' gradients, for messages."""
        packs: dict[object, list[int]] = {}
        for index, (grad, small) in enumerate(zip(grads, self._if_small, strict=True)):
            if grad is None:
                continue
            if not isinstance(grad, Tensor):
                raise TypeError(f"gradient {first + index} is {type(grad).__name__}, not a tensor or None")
            if grad.layout is not torch.strided or grad.is_nested or grad.is_meta:
                check_sendable(grad, f"gradient {first + index}")
            elif (grad.shape, grad.dtype) == small:
                packs.setdefault((grad.dtype, grad.device), []).append(index)
                continue
            # One that does not fit its parameter goes alone too, and the server says what is wrong with it.
            packs[index] = [index]
        with torch.no_grad():
            parts = [[grads[index] for index in pack] for pack in packs.values()]
            tensors = [part[0] if len(part) == 1 else _flatten_dense_tensors(part) for part in parts]
        return (
            [tensor for tensor in tensors if tensor is not None],
            [len(pack) for pack in packs.values()],
            [index for pack in packs.values() for index in pack],
        )

    def unpack(self, packed: Packed) -> list[Tensor]:
        tensors, counts, indices = packed
        params, start = list(self._outlines), 0
        for tensor, count in zip(tensors, counts, strict=True):
            pack = indices[start : start + count]
            start += count
            parts = [tensor] if count == 1 else _unflatten_dense_tensors(tensor, [params[i] for i in pack])
            for index, part in zip(pack, parts, strict=True):
                params[index] = part
        return params
