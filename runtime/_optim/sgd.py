"""Gradient descent, plain and averaged."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from scriptoptim._optim.arguments import arguments, not_negative
from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.entries import TensorsOnly
from scriptoptim.scripted.batch import Traits
from scriptoptim.scripted.fused import FusedSGD
from scriptoptim.scripted.rules import asgd, sgd

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Momentum(TensorsOnly):
    def scalars(self, traits: Traits, entry: dict[str, Any]) -> list[float]:
        return [0.0, float(entry.get("momentum_buffer") is not None)]


class SGD(Optimizer):
    """`torch.optim.SGD`, scripted."""

    _name, _rule = "SGD", sgd.SGD
    _fused = FusedSGD
    _entries = _Momentum()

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
        **common: "Unpack[Common]",
    ) -> None:
        defaults = arguments(locals())
        not_negative(defaults, "lr", "momentum", "weight_decay")
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("nesterov=True needs a momentum above 0 and no dampening")
        super().__init__(params, defaults, **common)


class ASGD(Optimizer):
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
