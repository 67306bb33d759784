"""Random rounding, with bits that follow from the step, the stream and the element's index alone.

The native kernels draw the same bits. Their arithmetic is unsigned; here it is int32's, which wraps alike.
"""

import math

import torch
from torch import Tensor


def bits_of(values: Tensor) -> Tensor:
    # Script takes the dtype in `view(dtype)` for a size.
    return torch.view_copy(values, torch.int32)


def floats_of(bits: Tensor) -> Tensor:
    return torch.view_copy(bits, torch.float32)


def _mix(x: int) -> int:
    """Wellons's lowbias32. The second factor is 0x846CA68B, as an int32 so that the product fits."""
    x = x & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * -0x7B935975) & 0xFFFFFFFF
    return x ^ (x >> 16)


def seed_of(step: float, position: int) -> int:
    """For one parameter in one step. Conversions between steps use step 0.

    Its upper half is the distance between neighbours' counters. Were that the same in every step, two steps'
    counters would differ by a constant, which `random_bits` does not mix away.
    """
    stride = (_mix(int(step) + 0x9E3779B1) >> 1) | 1
    return (stride << 32) + _mix(_mix(int(step)) + position)


def name_hash(name: str) -> int:
    """Script goes through a string's bytes. The parameter itself has the empty name."""
    value = 0
    for byte in name:
        value = (value * 31 + (ord(byte) & 0xFF)) & 0xFFFFFFFF
    return value


def first_counter(seed: int, hashed_name: int, index: int) -> int:
    """`counters_at` for one index, as an int32."""
    value = ((index & 0xFFFFFFFF) * (seed >> 32) + _mix((seed & 0xFFFFFFFF) + hashed_name)) & 0xFFFFFFFF
    return (value ^ 0x80000000) - 0x80000000


def counters_at(offsets: Tensor, seed: int, first: int) -> Tensor:
    """What the random bits are made from, for the elements that come `offsets` after the one with `first`."""
    return offsets.to(torch.int32).mul(seed >> 32).add_(first)


def random_bits(counters: Tensor, count: int) -> Tensor:
    mixed = (counters >> 16).bitwise_and_(0xFFFF).bitwise_xor_(counters).mul_(0x7FEB352D)
    return (mixed >> (32 - count)).bitwise_and_((1 << count) - 1)


def to_bfloat16(values: Tensor, counters: Tensor) -> Tensor:
    """As float32 that bfloat16 holds exactly."""
    # A NaN with all its bits set would carry into the sign.
    plain = values.nan_to_num(math.nan, math.inf, -math.inf)
    return floats_of(bits_of(plain).add_(random_bits(counters, 16)).bitwise_and_(-0x10000))


def to_float16(values: Tensor, counters: Tensor) -> Tensor:
    # The sum puts the subnormal numbers into one binade, and doubling moves the others above it.
    size = values.abs()
    lifted = bits_of(torch.maximum(size + 6.103515625e-05, size * 2.0)).sub_(0x38800000)  # 2^-14
    codes = (lifted.add_(random_bits(counters, 13)) >> 13).clamp_(max=0x7C00).to(torch.int16)
    codes.masked_fill_(values.isnan(), 0x7E00).add_(values.signbit(), alpha=-0x8000)
    return torch.view_copy(codes, torch.float16)
