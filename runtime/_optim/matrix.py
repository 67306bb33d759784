"""The rules that look at a whole matrix at once."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from scriptoptim._optim.arguments import arguments, not_negative, require, with_torchs_keys
from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.entries import Entries
from scriptoptim._optim.options import Codec, Group
from scriptoptim.scripted.rules import adafactor, muon

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _AdafactorCodec(Codec):
    def encode_one(self, key: str, value: Any) -> dict[str, float]:
        if key == "eps" and isinstance(value, tuple | list) and value[0] is None:
            value = (math.nan, *value[1:])
        return super().encode_one(key, value)


class Adafactor(Optimizer, torch.optim.Adafactor):
    """`torch.optim.Adafactor`, scripted."""

    _name, _rule = "Adafactor", adafactor.Adafactor
    _codec = _AdafactorCodec(eps=("eps1", "eps2"))

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        defaults = with_torchs_keys(arguments(locals()))
        not_negative(defaults, "lr", "weight_decay")
        not_negative({"eps[0]": eps[0] or 0, "eps[1]": eps[1]}, "eps[0]", "eps[1]")
        require("beta2_decay", beta2_decay, lambda value: value <= 0, "at most 0")
        require("d", d, lambda value: value >= 1, "at least 1")
        super().__init__(params, defaults, **common)


class _MuonCodec(Codec):
    """Each way to adjust the rate but the original is a flag."""

    flags = ("match_rms_adamw", "spectral_unclamped")

    def encode_one(self, key: str, value: Any) -> dict[str, float]:
        if key != "adjust_lr_fn":
            return super().encode_one(key, value)
        if value not in (known := (None, "original", *self.flags)):
            raise ValueError(f"adjust_lr_fn is {value!r}, but must be one of {known}")
        return {flag: float(value == flag) for flag in self.flags}

    def decode_one(self, group: Group, name: str, value: float) -> None:
        if name not in self.flags:
            super().decode_one(group, name, value)
        elif value or group["adjust_lr_fn"] == name:
            group["adjust_lr_fn"] = name if value else "original"


class Muon(Optimizer, torch.optim.Muon):
    """`torch.optim.Muon`, scripted.

    A tensor of more dimensions is one matrix of its first by all the rest. With `stacked=True` it is a
    stack of matrices in its last two.
    """

    _name, _rule = "Muon", muon.Muon
    _codec = _MuonCodec(ns_coefficients=("ns_a", "ns_b", "ns_c"))
    _entries = Entries("hidden")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        stacked: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        defaults = arguments(locals())
        not_negative(defaults, "lr", "weight_decay", "momentum")
        require("ns_steps", ns_steps, lambda value: value < 100, "below 100")
        super().__init__(params, defaults, **common)

    def _check_group(self, group: Group) -> None:
        for index, param in enumerate(group["params"]):
            if not is_lazy(param) and param.dim() < 2:
                raise ValueError(
                    f"Muon takes matrices only, but number {index} of its group has shape "
                    f"{list(param.shape)}: give it to another optimizer, and join the two with combine()"
                )
