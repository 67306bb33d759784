"""The rules that look at a whole matrix at once."""

import math
from typing import TYPE_CHECKING, Any

from torch import Tensor

from scriptoptim._optim.arguments import arguments, not_negative, require
from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.entries import TensorsOnly
from scriptoptim._optim.options import Codec, Group
from scriptoptim.scripted.rules import adafactor, muon

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _AdafactorCodec(Codec):
    def encode_one(self, key: str, value: Any) -> dict[str, float]:
        if key == "eps" and isinstance(value, tuple | list) and value[0] is None:
            value = (math.nan, *value[1:])
        return super().encode_one(key, value)


class Adafactor(Optimizer):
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
        **common: "Unpack[Common]",
    ) -> None:
        defaults = arguments(locals())
        not_negative(defaults, "lr", "weight_decay")
        not_negative({"eps[0]": eps[0] or 0, "eps[1]": eps[1]}, "eps[0]", "eps[1]")
        require("beta2_decay", beta2_decay, lambda value: value <= 0, "at most 0")
        require("d", d, lambda value: value >= 1, "at least 1")
        super().__init__(params, defaults, **common)


class _MuonCodec(Codec):
    def encode_one(self, key: str, value: Any) -> dict[str, float]:
        if key != "adjust_lr_fn":
            return super().encode_one(key, value)
        if value not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"adjust_lr_fn is {value!r}, but must be None, 'original' or 'match_rms_adamw'")
        return {"match_rms_adamw": float(value == "match_rms_adamw")}

    def decode_one(self, group: Group, name: str, value: float) -> None:
        if name == "match_rms_adamw":
            group["adjust_lr_fn"] = name if value else "original"
        else:
            super().decode_one(group, name, value)


class Muon(Optimizer):
    """`torch.optim.Muon`, scripted."""

    _name, _rule = "Muon", muon.Muon
    _codec = _MuonCodec(ns_coefficients=("ns_a", "ns_b", "ns_c"))
    _entries = TensorsOnly()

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
        **common: "Unpack[Common]",
    ) -> None:
        defaults = arguments(locals())
        not_negative(defaults, "lr", "weight_decay", "momentum")
        require("ns_steps", ns_steps, lambda value: value < 100, "below 100")
        super().__init__(params, defaults, **common)

    def _check_group(self, group: Group) -> None:
        for index, param in enumerate(group["params"]):
            if param.dim() != 2:
                raise ValueError(
                    f"Muon takes matrices only, but number {index} of its group has shape {list(param.shape)}"
                )
