"""Lion, which steps by a sign."""

from typing import TYPE_CHECKING

from torch import Tensor

from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.options import Codec
from scriptoptim._optim.spec import Spec, arguments
from scriptoptim.scripted.rules import (
    derived,
    lion,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Lion(Optimizer):
    """Chen et al., 2023, with torch-optimi's arguments."""

    _spec = Spec(
        "Lion",
        lion.Lion,
        codec=Codec(nones={"max_lr": 0.0}, rounds_at_random=True),
        derive=derived.first_rate_if_decoupled,
        gained={"cautious_weight_decay": False},
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        *,
        cautious_weight_decay: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)
