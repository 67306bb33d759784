"""Gradient descent, plain and averaged."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.spec import Spec, arguments
from scriptoptim._optim.sync.entries import Entries
from scriptoptim.scripted.batch import Traits
from scriptoptim.scripted.portable.fused import FusedSGD
from scriptoptim.scripted.rules import asgd, derived, sgd

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Momentum(Entries):
    def scalars(self, traits: Traits, entry: dict[str, Any]) -> list[float]:
        return [0.0, float(entry.get("momentum_buffer") is not None)]


class SGD(Optimizer, torch.optim.SGD):
    """`torch.optim.SGD`, scripted."""

    _spec = Spec(
        "SGD",
        sgd.SGD,
        fused=FusedSGD,
        entries=Momentum("hidden"),
        derive=derived.check_nesterov,
        unlisted=("capturable",),
    )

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
        super().__init__(params, arguments(locals()), **common)


class ASGD(Optimizer, torch.optim.ASGD):
    """`torch.optim.ASGD`, scripted."""

    _spec = Spec("ASGD", asgd.ASGD)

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
        super().__init__(params, arguments(locals()), **common)
