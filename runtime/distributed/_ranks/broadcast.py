"""The Python host of the scripted broadcast."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from scriptoptim.distributed._ranks import agreement, groups
from scriptoptim.scripted import jit
from scriptoptim.scripted.parallel import buckets, collectives


def broadcast_coalesced(
    tensors: Iterable[Tensor],
    src: int = 0,
    group: dist.ProcessGroup | None = None,
    buffer_size: int = 25 * 2**20,
) -> None:
    """Copies the tensors of rank `src` into those of the group's other ranks, in few messages.

    Every rank of the group calls it, with tensors of the same shapes, dtypes, layouts and kinds of device.
    If they differ, every rank raises and nothing is written.

    Args:
        tensors: Dense or sparse, of any dtypes and strides, on any mix of devices.
        src: A global rank, as in `torch.distributed.broadcast`.
        group: The process group; the world by default.
        buffer_size: The most bytes in a message. The extra memory stays within twice this.
    """
    group = groups.resolve(group)
    if isinstance(tensors, Iterable) and not isinstance(tensors, Tensor):
        tensors = list(tensors)
    listed = cast(list[Tensor], tensors)
    accelerator = torch.accelerator.current_accelerator()
    unserved = {"cpu", accelerator.type if accelerator else "cpu"} - set(groups.device_types(group))
    carriers = {kind: groups.home_device(group) for kind in unserved}
    broadcast = _scripted()

    with agreement.voting(listed, src, group, buffer_size) as (kinds, vote):
        counts = list(map(Tensor.numel, listed))
        sparse = [index for index, kind in enumerate(kinds) if kind < 0]
        for index in sparse:
            counts[index] = 0
        root = dist.get_group_rank(group, src)
        # Inference mode lets leaves be written, and halves the cost of a view. The optimising executor has
        # nothing to gain here, and would compile again whenever the shapes change.
        with torch.inference_mode(), jit.optimized_execution(False):
            broadcast(
                listed, kinds, counts, buffer_size, vote, group.boxed(), root, group.rank() == root, carriers
            )
    for index in sparse:
        _send_sparse(listed[index], src, group, buffer_size)


@functools.cache
def _scripted() -> Callable[..., None]:
    jit.script(buckets.Bucket)
    return jit.script(collectives.broadcast)  # type: ignore[no-any-return]


@torch.no_grad()
def _send_sparse(tensor: Tensor, src: int, group: dist.ProcessGroup, buffer_size: int) -> None:
    """Only the source knows how many entries there are, so it first describes its indices and values."""
    parts = _parts(tensor.detach())
    coalesced = tensor.is_sparse and tensor.is_coalesced()
    outline: list[Any] = [[(part.shape, part.dtype) for part in parts], coalesced]
    dist.broadcast_object_list(outline, src, group)
    receiving = dist.get_rank() != src
    if receiving:
        parts = [torch.empty(shape, dtype=dtype, device=tensor.device) for shape, dtype in outline[0]]
    broadcast_coalesced(parts, src, group, buffer_size)
    if not receiving:
        return
    # The public constructors come to these, but in torch 2.11 warn even with check_invariants=False.
    aten, like = torch.ops.aten, {"dtype": tensor.dtype, "layout": tensor.layout, "device": tensor.device}
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.is_sparse:
            received = aten._sparse_coo_tensor_unsafe(*parts, tensor.shape, is_coalesced=outline[1], **like)
            # Emptied first, as a tensor with entries cannot change its number of sparse dimensions.
            tensor.sparse_resize_and_clear_(tensor.shape, received.sparse_dim(), received.dense_dim())
        else:
            received = aten._sparse_compressed_tensor_unsafe(*parts, tensor.shape, **like)
            tensor.resize_as_sparse_(received)
        tensor.copy_(received)


def _parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
