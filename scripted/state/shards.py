"""What an engine knows of a parameter that is one rank's part of a tensor."""

from typing import NamedTuple

from torch import Tensor


class Shard(NamedTuple):
    whole_shape: list[int]
    # Whether its state may take 8 bits, which is for the whole to say.
    codable: bool
    # An entry of state with another shape than the parameter's may run along its axes, as a sum for each row
    # does. Then this has the axis of each dimension, or -1.
    axes: dict[str, list[int]]
    # Any other is cut along its first dimension as by `torch.chunk`, for each count and place in turn.
    cuts: list[tuple[int, int]]


def chunk_length(length: int, count: int, place: int) -> int:
    size = (length + count - 1) // count
    return max(0, min(size, length - place * size))


def own_shape(shard: Shard, param: Tensor, name: str, whole: list[int]) -> list[int]:
    """Of this rank's part of an entry."""
    shape = whole.copy()
    if name in shard.axes:
        for dim, axis in enumerate(shard.axes[name]):
            if axis >= 0:
                shape[dim] = param.size(axis)
    elif len(shape) > 0:
        for count, place in shard.cuts:
            shape[0] = chunk_length(shape[0], count, place)
    return shape
