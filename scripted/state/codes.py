"""8-bit state: small floats, each block of 16 under one power of two. docs/memory.md has the format.

Codes of dtype int8 have a sign, and those of uint8 one more bit of exponent. Each row of the scales belongs
to an equal run of the codes, whatever their shape.
"""

import math

import torch
from torch import Tensor

from scriptoptim.scripted.state.rounding import bits_of, floats_of, random_bits
from scriptoptim.scripted.tensors import difference


def is_code(dtype: torch.dtype) -> bool:
    return dtype == torch.int8 or dtype == torch.uint8


def scale_key(name: str) -> str:
    return name + "_scale"


def scales_of(state: dict[str, Tensor], name: str) -> Tensor | None:
    return state.get(scale_key(name)) if is_code(state[name].dtype) else None


def product(sizes: list[int]) -> int:
    result = 1
    for size in sizes:
        result *= size
    return result


def is_worth_coding(shape: list[int]) -> bool:
    return product(shape) >= 4096


def has_scales_by_row(shape: list[int]) -> bool:
    """Then no block spans two rows. Shorter rows would spend too much on scales."""
    return product(shape[1:]) >= 8


def scales_shape(shape: list[int]) -> list[int]:
    if has_scales_by_row(shape):
        return [shape[0], (product(shape[1:]) + 15) // 16]
    return [1, (product(shape) + 15) // 16]


def codes_fault(codes: Tensor, scales: Tensor | None, name: str) -> str:
    """Why they cannot be decoded, as the end of a sentence; or nothing."""
    if scales is None:
        return f"holds 8-bit codes, but there is no '{scale_key(name)}'"
    shape = scales_shape(list(codes.size()))
    if scales.dtype != torch.uint8 or list(scales.size()) != shape or scales.device != codes.device:
        wanted = torch.empty([], dtype=torch.uint8, device=codes.device).expand(shape)
        return f"has a '{scale_key(name)}' that " + difference(scales, wanted, "a right one")
    return ""


def _spread(exponents: Tensor, width: int) -> Tensor:
    """For each element, the power of two that has its block's biased exponent."""
    powers = floats_of(exponents << 23)
    return powers.unsqueeze(2).expand(-1, -1, 16).flatten(1)[:, :width]


def _values(like: Tensor) -> Tensor:
    """What each byte stands for, in units of its scale."""
    signed = like.dtype == torch.int8
    lifted = floats_of(
        (torch.arange(126 if signed else 254, dtype=torch.int32, device=like.device) + 1024) << 20
    )
    finite = torch.minimum(lifted - 2.0, lifted * 0.5)
    sizes = torch.cat([finite, finite.new_full([1], math.inf), finite.new_full([1], math.nan)])
    return torch.cat([sizes, -sizes]) if signed else sizes


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """As float32, in the shape of the codes."""
    if codes.numel() == 0:
        return codes.float()
    values = _values(codes).index_select(0, codes.reshape(-1).to(torch.uint8).int()).view(scales.size(0), -1)
    return values.mul_(_spread(scales.int(), values.size(1))).view(codes.size())


def encode(values: Tensor, counters: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Writes `codes` and `scales`."""
    if codes.numel() == 0:
        return
    signed, rows = codes.dtype == torch.int8, scales.size(0)
    values = values.reshape(rows, -1)
    size, width = values.float().abs(), values.size(1)
    finite = size.nan_to_num(0.0, 0.0)
    if width % 16 != 0:
        finite = torch.constant_pad_nd(finite, [0, 16 - width % 16])
    largest = bits_of(finite.view(rows, -1, 16).amax(2)) >> 23
    exponents = largest.sub_(14 if signed else 30).clamp_(min=1)
    scales.copy_(exponents)

    # The sum puts the subnormal numbers into one binade, and doubling moves the others above it.
    size.mul_(_spread(254 - exponents, width))
    lifted = torch.maximum(size + 2.0, size * 2.0)
    last = 65536.0 if signed else 4294967296.0  # The binade whose last two codes are Inf and NaN.
    lifted.nan_to_num_(1.875 * last, 1.75 * last)
    noise = random_bits(counters.reshape(rows, -1), 20)
    result = (bits_of(lifted).sub_(0x40000000).add_(noise) >> 20).to(codes.dtype)
    if signed:
        result.add_(values.signbit(), alpha=-128)
    else:
        result = torch.maximum(result, values != 0.0).masked_fill_(values < 0.0, 255)
    codes.copy_(result.view(codes.size()))
