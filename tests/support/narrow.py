"""The formats of docs/memory.md in numpy, written apart from the kernels, and a rule that shows them."""

import math

import numpy as np
import torch

import scriptoptim as so

U32 = np.uint32
KERNELS = ["portable", "native"]


@so.rule(lr=1.0)
class Copying:
    """Every stream takes the gradient, so what it then holds is the gradient in its format."""

    never_negative = ("größe",)
    sparse = True

    def init(self, param: torch.Tensor, options: dict[str, float]) -> dict[str, torch.Tensor]:
        return {"signed": torch.zeros_like(param), "größe": torch.zeros_like(param)}

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        torch._foreach_copy_(batch.params, batch.grads)
        torch._foreach_copy_(batch.state["signed"], batch.grads)
        torch._foreach_copy_(batch.state["größe"], torch._foreach_abs(batch.grads))


def _mix(x):
    x %= 2**32
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = (x ^ x >> shift) * factor % 2**32
    return x ^ x >> 16


def noise(count, step, position, name):
    hashed = 0
    for byte in name.encode():
        hashed = hashed * 31 + byte
    stride = _mix(step + 0x9E3779B1) >> 1 | 1
    h = np.arange(count, dtype=U32) * U32(stride) + U32(_mix(_mix(_mix(step) + position) + hashed))
    return (h ^ h >> 16) * U32(0x7FEB352D)


@np.errstate(all="ignore")
def to_half(values, dtype, h):
    x = values.float().reshape(-1).numpy()
    if dtype == torch.bfloat16:
        bits = (x.view(U32) + (h >> 16)) >> 16
    else:
        tiny = np.float32(2**-14)
        lifted = np.maximum(abs(x) + tiny, 2 * abs(x))
        bits = np.minimum((lifted.view(U32) - tiny.view(U32) + (h >> 19)) >> 13, 0x7C00)
        bits |= x.view(U32) >> 31 << 15
    rounded = torch.from_numpy(bits.astype(np.uint16).view(np.int16)).view(dtype).view(values.shape)
    return rounded.masked_fill(values.isnan(), math.nan)


@np.errstate(all="ignore")
def to_8bit(values, signed, h):
    """What the codes stand for, and the scales."""
    row = math.prod(values.shape[1:])
    width, top = row if row >= 8 else values.numel(), 14 if signed else 30
    x = values.float().reshape(-1, width).numpy()
    finite = np.pad(np.where(np.isfinite(x), abs(x), 0), [(0, 0), (0, -width % 16)])
    exponents = finite.reshape(len(x), -1, 16).max(2).view(np.int32) >> 23
    scales = np.maximum(exponents - top, 1)
    unit = np.ldexp(np.float32(1), scales - 127).repeat(16, 1)[:, :width]
    y = abs(x) / unit
    codes = (np.maximum(y + 2, 2 * y).view(U32) - U32(0x40000000) + (h.reshape(x.shape) >> 12)) >> 20
    if not signed:
        codes = np.maximum(codes, x != 0)
    lifted = ((codes << 20) + U32(0x40000000)).view(np.float32)
    held = np.where(np.isfinite(x), np.copysign(np.minimum(lifted - 2, lifted / 2) * unit, x), x)
    return torch.from_numpy(held).view(values.shape), torch.from_numpy(scales.astype(np.uint8))


def expanded(opt, index=0):
    return opt.state_dict(expand=True)["state"][index]


def state_bytes(entry):
    return sum(value.nbytes for key, value in entry.items() if value.dim() > 0)
