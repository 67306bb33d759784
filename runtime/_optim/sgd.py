"""Gradient descent, plain and averaged."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from scriptoptim._optim.arguments import arguments, check_nesterov, not_negative, with_torchs_keys
from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.entries import Entries
from scriptoptim.scripted.batch import Traits
from scriptoptim.scripted.portable.fused import FusedSGD
from scriptoptim.scripted.rules import asgd, sgd

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Momentum(Entries):
    def scalars(self, traits: Traits, entry: dict[str, Any]) -> list[float]:
        return [0.0, float(entry.get("momentum_buffer") is not None)]


class SGD(Optimizer, torch.optim.SGD):
    """`torch.optim.SGD`, scripted."""

    _name, _rule = "SGD", sgd.SGD
    _fused = FusedSGD
    _entries = Momentum("hidden")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        defaults = with_torchs_keys(arguments(locals()))
        not_negative(defaults, "lr", "momentum", "weight_decay")
        check_nesterov(defaults)
        super().__init__(params, defaults, **common)


class ASGD(Optimizer, torch.optim.ASGD):
    """`torch.optim.ASGD`, scripted."""

    _name, _rule = "ASGD", asgd.ASGD

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        defaults = arguments(locals())
        not_negative(defaults, "lr", "weight_decay")
        super().__init__(params, defaults, **common)
