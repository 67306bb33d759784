"""Adam and its kin."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.options import Codec
from scriptoptim._optim.spec import NOT_NEGATIVE, POSITIVE, Spec, Variant, arguments
from scriptoptim._optim.sync.entries import Entries
from scriptoptim._optim.values import Group
from scriptoptim.scripted.portable.fused import FusedAdam
from scriptoptim.scripted.rules import (
    adam,
    adamax,
    ademamix,
    cautious_adamw,
    derived,
    nadam,
    radam,
    sparse_adam,
    stable_adamw,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Adam(Optimizer, torch.optim.Adam):
    """`torch.optim.Adam`, scripted."""

    _spec = Spec("Adam", adam.Adam, fused=FusedAdam)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, scripted. `cautious=True`, or timm's `caution`, is that of Liang et al., 2024."""

    _spec = Spec(
        "AdamW",
        adam.Adam,
        fused=FusedAdam,
        variants=(
            Variant("cautious", False, cautious_adamw.CautiousAdamW),
            Variant("cautious_weight_decay", False, cautious_adamw.CautiousDecayAdamW),
        ),
        fixed={"decoupled_weight_decay": True},
        unlisted=("cautious", "cautious_weight_decay"),
        aliases={"caution": "cautious"},
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        cautious: bool = False,
        caution: bool = False,
        cautious_weight_decay: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        Optimizer.__init__(self, params, arguments(locals()), **common)


class Adamax(Optimizer, torch.optim.Adamax):
    """`torch.optim.Adamax`, scripted."""

    _spec = Spec("Adamax", adamax.Adamax)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)


class NAdam(Optimizer, torch.optim.NAdam):
    """`torch.optim.NAdam`, scripted."""

    _spec = Spec("NAdam", nadam.NAdam, ranges={"momentum_decay": NOT_NEGATIVE})

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)


class RAdam(Optimizer, torch.optim.RAdam):
    """`torch.optim.RAdam`, scripted."""

    _spec = Spec("RAdam", radam.RAdam)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)


class SparseAdam(Optimizer, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam`, scripted."""

    _spec = Spec(
        "SparseAdam",
        sparse_adam.SparseAdam,
        entries=Entries("ints"),
        ranges={"lr": POSITIVE, "eps": POSITIVE},
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)

    def _check_group(self, group: Group) -> None:
        for index, param in enumerate(group["params"]):
            if param.is_sparse or param.is_complex():
                kind = "sparse" if param.is_sparse else "complex"
                raise ValueError(
                    f"SparseAdam takes dense, real parameters, but number {index} of its group is {kind}"
                )


class StableAdamW(Optimizer):
    """Wortsman et al., 2023, with torch-optimi's arguments."""

    _spec = Spec(
        "StableAdamW",
        stable_adamw.StableAdamW,
        codec=Codec(nones={"max_lr": 0.0}, rounds_at_random=True),
        derive=derived.first_rate_if_decoupled,
    )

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
        super().__init__(params, arguments(locals()), **common)


class AdEMAMix(Optimizer):
    """Pagliardini et al., 2024, with pytorch-optimizer's names. Decay is decoupled, as in the paper."""

    _spec = Spec(
        "AdEMAMix",
        ademamix.AdEMAMix,
        codec=Codec(
            {"betas": ("beta1", "beta2", "beta3")}, nones={"t_alpha_beta3": 0.0}, rounds_at_random=True
        ),
        ranges=dict.fromkeys(("alpha", "t_alpha_beta3"), NOT_NEGATIVE),
    )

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
        super().__init__(params, arguments(locals()), **common)
