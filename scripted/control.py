"""What the parts of an engine have in common, besides its lock."""

import math

import torch
from torch import Tensor


class LastNorm:
    """Of the last step's gradients, and negative if it took none. It is never saved."""

    def __init__(self) -> None:
        self.value = -1.0

    def __getstate__(self) -> int:
        return 0

    def __setstate__(self, state: int) -> None:
        self.value = -1.0


def _limit(settings: dict[str, float]) -> float | None:
    return None if math.isnan(settings["max_grad_norm"]) else settings["max_grad_norm"]


class Control:
    """`settings` are the options that hold for all parts together. NaN stands for None.

    `flags` names the settings, a part's own too, that are true or false.
    """

    def __init__(self, settings: dict[str, float], flags: list[str]) -> None:
        self.settings = settings
        self.flags = flags
        self.steps = 0
        self.skipped = 0
        self.norm = LastNorm()
        # What every step asks, which is slower to look up.
        self.max_grad_norm = _limit(settings)
        self.skips_nonfinite = settings["skip_nonfinite"] != 0.0
        self.needs_norm = self.skips_nonfinite or self.max_grad_norm is not None

    def set(self, name: str, value: float) -> None:
        self.settings[name] = value
        self.max_grad_norm = _limit(self.settings)
        self.skips_nonfinite = self.settings["skip_nonfinite"] != 0.0
        self.needs_norm = self.skips_nonfinite or self.max_grad_norm is not None


def clip_factor(limit: float | None, sum_of_squares: float, grad_scale: float) -> float:
    """What the gradients are multiplied by. The 1e-6 is `clip_grad_norm_`'s."""
    if limit is None:
        return 1.0 / grad_scale
    shrink = limit / (math.sqrt(sum_of_squares) / grad_scale + 1e-6)
    return (1.0 if shrink > 1.0 else shrink) / grad_scale


def clip_divisor(limit: float, norm: Tensor) -> Tensor:
    """The inverse of that factor, for a norm that stays on its GPU."""
    return torch.add(norm, 1e-6).div_(limit).clamp_(min=1.0)
