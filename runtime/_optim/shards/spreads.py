"""How a tensor lies over a mesh."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from scriptoptim.scripted.state.codes import has_scales_by_row, scales_shape


class Spread(NamedTuple):
    shape: torch.Size
    placements: tuple[Placement, ...]


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def spread_of(param: DTensor) -> Spread:
    return Spread(param.shape, param.placements)


def cut_dim(placement: Placement) -> int | None:
    return getattr(placement, "dim", None)


def cutting(placement: Any, dim: int | None) -> Placement:
    """The same kind of cut, along another dimension or none."""
    if dim is None or placement.is_replicate():
        return Replicate()
    return (
        Shard(dim) if type(placement) is Shard else type(placement)(dim, split_factor=placement.split_factor)
    )


def hops(mesh: DeviceMesh, placements: tuple[Placement, ...]) -> tuple[int, ...]:
    """The mesh's dimensions, in the order in which they cut the tensor.

    FSDP2 cuts what tensor parallelism has left, although its dimension comes first, and calls that strided.
    """
    strided = [hop for hop, placement in enumerate(placements) if hasattr(placement, "split_factor")]
    for hop in strided:
        later = range(hop + 1, mesh.ndim)
        pieces = math.prod(
            mesh.size(other) for other in later if cut_dim(placements[other]) == cut_dim(placements[hop])
        )
        if placements[hop].split_factor != pieces or len(strided) > 1:  # type: ignore[attr-defined]
            raise ValueError(f"only elementwise rules can step a DTensor with the placements {placements}")
    return tuple(sorted(range(mesh.ndim), key=strided.__contains__))


def of_scales(param: DTensor) -> Spread | None:
    """Makes the shards' scales shards of the whole's. None if a block of codes would span two ranks."""
    shape, by_row = list(param.shape), has_scales_by_row(list(param.shape))
    # Rows have scales of their own, so only a cut along the dimension after them can split a block.
    along, pieces = int(by_row), 1
    placements: list[Placement] = []
    for size, placement in zip(param.device_mesh.shape, param.placements, strict=True):
        if type(placement) is Shard and placement.dim == along:
            pieces *= size
            placements.append(Shard(1))
        elif placement.is_replicate() or (by_row and cut_dim(placement) == 0):
            placements.append(placement)
        else:
            return None
    if pieces > 1 and (shape[along] % pieces or math.prod(shape[along:]) // pieces % 16):
        return None
    return Spread(torch.Size(scales_shape(shape)), tuple(placements))


def as_dtensor(shard: Tensor, param: Tensor, spread: Spread | None = None) -> Tensor:
    """It lies like `param`, unless `spread` says otherwise."""
    if not isinstance(param, DTensor):
        return shard
    shape, placements = spread or spread_of(param)
    strides = param.stride() if shape == param.shape else torch.empty(shape, device="meta").stride()
    # `from_local` would move an offloaded shard to the mesh's device.
    meta = TensorMeta(shape, strides, shard.dtype)
    return DTensor(shard, DTensorSpec(param.device_mesh, placements, meta), requires_grad=False)
