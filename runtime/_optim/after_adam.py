"""The rules that people use in AdamW's place."""

from typing import TYPE_CHECKING

from torch import Tensor

from scriptoptim._optim.arguments import arguments, check_betas, not_negative
from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.optional import OptionalCodec
from scriptoptim._optim.options import Group, number
from scriptoptim.scripted.rules import (
    ademamix,
    lion,
    stable_adamw,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _with_max_lr(defaults: Group) -> Group:
    """With `decouple_lr`, weight decay follows lr / max_lr, where max_lr is the first lr unless given."""
    not_negative(defaults, "lr", "weight_decay")
    check_betas(defaults["betas"])
    if defaults["max_lr"] is not None:
        not_negative(defaults, "max_lr")
    elif defaults["decouple_lr"]:
        defaults["max_lr"] = number("lr", defaults["lr"])
    return defaults


class Lion(Optimizer):
    """Chen et al., 2023, with torch-optimi's arguments."""

    _name, _rule = "Lion", lion.Lion
    _codec = OptionalCodec({"max_lr": 0.0})

    def __init__(
        self,
        params: Params,
        lr: float | Tensor,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, _with_max_lr(arguments(locals())), **common)


class StableAdamW(Optimizer):
    """Wortsman et al., 2023, with torch-optimi's arguments."""

    _name, _rule = "StableAdamW", stable_adamw.StableAdamW
    _codec = OptionalCodec({"max_lr": 0.0})

    def __init__(
        self,
        params: Params,
        lr: float | Tensor,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        defaults = _with_max_lr(arguments(locals()))
        not_negative(defaults, "eps")
        super().__init__(params, defaults, **common)


class AdEMAMix(Optimizer):
    """Pagliardini et al., 2024, with pytorch-optimizer's names. Decay is decoupled, as in the paper."""

    _name, _rule = "AdEMAMix", ademamix.AdEMAMix
    _codec = OptionalCodec({"t_alpha_beta3": 0.0}, betas=("beta1", "beta2", "beta3"))

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        *,
        weight_decouple: bool = True,
        alpha: float = 5.0,
        t_alpha_beta3: float | None = None,
        eps: float = 1e-8,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        defaults = arguments(locals())
        not_negative(defaults, "lr", "weight_decay", "alpha", "eps")
        if t_alpha_beta3 is not None:
            not_negative(defaults, "t_alpha_beta3")
        check_betas(betas, len(betas))
        super().__init__(params, defaults, **common)
