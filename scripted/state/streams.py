"""Reads and writes a tensor in its stored format, in parts that keep the temporaries small."""

from typing import NamedTuple

import torch
from torch import Tensor

from scriptoptim.scripted.state.codes import decode, encode, has_scales_by_row, product
from scriptoptim.scripted.state.rounding import (
    counters_at,
    first_counter,
    name_hash,
    to_bfloat16,
    to_float16,
)
from scriptoptim.scripted.tensors import is_half


class Stream(NamedTuple):
    values: Tensor
    # Only if the values are 8-bit codes.
    scales: Tensor | None
    # Whether it is rounded at random, as codes always are.
    random: bool
    hashed_name: int


def stream_of(name: str, values: Tensor, scales: Tensor | None, stochastic: bool) -> Stream:
    return Stream(values, scales, scales is not None or (stochastic and is_half(values)), name_hash(name))


def part_size(like: Tensor) -> int:
    """On the CPU a part stays in cache. On a GPU it only bounds the temporaries."""
    return 65536 if like.is_cpu else 4194304


def spans(like: Tensor, whole_rows: bool) -> list[tuple[int, int]]:
    """The start and the length of each part. None splits a block of codes."""
    shape, total, limit = list(like.size()), like.numel(), part_size(like)
    if total <= limit:
        return [(0, total)]
    row, by_row = product(shape[1:]), has_scales_by_row(shape)
    run, length = total, limit
    if whole_rows or (by_row and row <= limit):
        unit = row if by_row else 16 * row
        length = max(1, limit // unit) * unit
    elif by_row:
        run = row
    found: list[tuple[int, int]] = []
    for first in range(0, total, run):
        for start in range(0, run, length):
            found.append((first + start, min(length, run - start)))
    return found


def _cut(tensor: Tensor, start: int, count: int) -> Tensor:
    if count == tensor.numel():
        return tensor
    if tensor.is_contiguous():
        return tensor.view(-1).narrow(0, start, count)
    row = tensor.numel() // tensor.size(0)
    return tensor.narrow(0, start // row, count // row)


def part_of(stream: Stream, start: int, count: int) -> Stream:
    """One of `spans`, which must be whole rows unless the stream is contiguous."""
    scales = stream.scales
    if scales is not None and count < stream.values.numel():
        width = stream.values.numel() // scales.size(0)
        scales = scales.narrow(0, start // width, max(1, count // width))
        scales = scales.narrow(1, start % width // 16, (min(count, width) + 15) // 16)
    return Stream(_cut(stream.values, start, count), scales, stream.random, stream.hashed_name)


def read(stream: Stream, dtype: torch.dtype) -> Tensor:
    """The very tensor, if it has that dtype."""
    scales = stream.scales
    return (stream.values if scales is None else decode(stream.values, scales)).to(dtype)


def write_at_random(stream: Stream, values: Tensor, counters: Tensor) -> None:
    stored, scales = stream.values, stream.scales
    if scales is not None:
        encode(values, counters, stored, scales)
    elif stored.dtype == torch.bfloat16:
        stored.copy_(to_bfloat16(values.float().reshape(-1), counters).view(stored.size()))
    else:
        stored.copy_(to_float16(values.float().reshape(-1), counters).view(stored.size()))


def write(part: Stream, values: Tensor, seed: int, start: int) -> None:
    """`start` is the place of its first element in the whole stream."""
    if part.random:
        offsets = torch.arange(values.numel(), dtype=torch.int32, device=values.device)
        write_at_random(
            part, values, counters_at(offsets, seed, first_counter(seed, part.hashed_name, start))
        )
    else:
        part.values.copy_(values.reshape(part.values.size()))


def transfer(source: Stream, target: Stream, seed: int) -> None:
    """Copies between any two formats and devices."""
    if source.scales is None and not target.random:
        target.values.copy_(source.values)
        return
    dtype = source.values.dtype if source.scales is None else torch.float32
    whole_rows = not (source.values.is_contiguous() and target.values.is_contiguous())
    for start, count in spans(target.values, whole_rows):
        values = read(part_of(source, start, count), dtype).to(target.values.device)
        write(part_of(target, start, count), values, seed, start)


def expanded(stream: Stream, like: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy with the strides of `like`."""
    result = torch.empty_like(like, dtype=dtype)
    transfer(stream, stream_of("", result, None, False), 0)
    return result
