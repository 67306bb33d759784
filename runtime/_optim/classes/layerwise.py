"""The rules that scale each tensor's step to its own size. Their arguments are timm's."""

from typing import TYPE_CHECKING

from torch import Tensor

from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.classes.sgd import Momentum
from scriptoptim._optim.options import Codec
from scriptoptim._optim.spec import NOT_NEGATIVE, Spec, arguments
from scriptoptim.scripted.rules import (
    derived,
    lamb,
    lars,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LAMB(Optimizer):
    """You et al., 2020. With `corrected_weight_decay`, decay goes by lr^2 over the first lr."""

    _spec = Spec("LAMB", lamb.LAMB, codec=Codec(rounds_at_random=True), derive=derived.first_rate)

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
        super().__init__(params, arguments(locals()), **common)


class LARS(Optimizer):
    """You et al., 2017."""

    _spec = Spec(
        "LARS",
        lars.LARS,
        codec=Codec(rounds_at_random=True),
        entries=Momentum("hidden"),
        ranges={"trust_coeff": NOT_NEGATIVE},
        derive=derived.check_nesterov,
    )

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
        super().__init__(params, arguments(locals()), **common)
