"""The rules that scale each tensor's step to its own size. Their arguments are timm's."""

from typing import TYPE_CHECKING

from torch import Tensor

from scriptoptim._optim.arguments import arguments, check_betas, check_nesterov, not_negative, require
from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.options import number
from scriptoptim._optim.sgd import Momentum
from scriptoptim.scripted.rules import (
    lamb,
    lars,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LAMB(Optimizer):
    """You et al., 2020. With `corrected_weight_decay`, decay goes by lr^2 over the first lr."""

    _name, _rule = "LAMB", lamb.LAMB

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        *,
        trust_clip: bool = False,
        always_adapt: bool = False,
        caution: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        defaults = arguments(locals())
        not_negative(defaults, "lr", "eps", "weight_decay")
        check_betas(betas)
        if corrected_weight_decay:
            require("lr", lr, lambda value: value > 0, "above 0 with corrected_weight_decay")
        super().__init__(params, {**defaults, "max_lr": number("lr", lr)}, **common)


class LARS(Optimizer):
    """You et al., 2017."""

    _name, _rule = "LARS", lars.LARS
    _entries = Momentum("hidden")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        trust_coeff: float = 0.001,
        eps: float = 1e-8,
        trust_clip: bool = False,
        always_adapt: bool = False,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        capturable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        defaults = arguments(locals())
        not_negative(defaults, "lr", "momentum", "weight_decay", "trust_coeff", "eps")
        check_nesterov(defaults)
        super().__init__(params, defaults, **common)
