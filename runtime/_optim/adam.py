"""Adam and its kin."""

from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from scriptoptim._optim.arguments import arguments, check_betas, not_negative, require
from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.entries import Entries
from scriptoptim._optim.options import Group
from scriptoptim._optim.variants import Variants
from scriptoptim.scripted.portable.fused import FusedAdam
from scriptoptim.scripted.rules import adam, adamax, cautious_adamw, nadam, radam, sparse_adam

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Adam(Optimizer, torch.optim.Adam):
    """`torch.optim.Adam`, scripted."""

    _name, _rule = "Adam", adam.Adam
    _fused = FusedAdam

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
        defaults = arguments(locals())
        not_negative(defaults, "lr", "eps", "weight_decay")
        check_betas(betas)
        super().__init__(params, defaults, **common)


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, scripted. `cautious=True` is that of Liang et al., 2024, as timm has it."""

    _name = "AdamW"
    _fixed: ClassVar[Group] = {"decoupled_weight_decay": True}
    _variants: ClassVar[Variants] = {"cautious": (False, cautious_adamw.CautiousAdamW)}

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
        **common: "Unpack[Common]",
    ) -> None:
        defaults = arguments(locals()) | self._fixed
        not_negative(defaults, "lr", "eps", "weight_decay")
        check_betas(betas)
        if not cautious:  # Groups then have torch's keys.
            del defaults["cautious"]
        Optimizer.__init__(self, params, defaults, **common)


class Adamax(Optimizer, torch.optim.Adamax):
    """`torch.optim.Adamax`, scripted."""

    _name, _rule = "Adamax", adamax.Adamax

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
        defaults = arguments(locals())
        not_negative(defaults, "lr", "eps", "weight_decay")
        check_betas(betas)
        super().__init__(params, defaults, **common)


class NAdam(Optimizer, torch.optim.NAdam):
    """`torch.optim.NAdam`, scripted."""

    _name, _rule = "NAdam", nadam.NAdam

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
        defaults = arguments(locals())
        not_negative(defaults, "lr", "eps", "weight_decay", "momentum_decay")
        check_betas(betas)
        super().__init__(params, defaults, **common)


class RAdam(Optimizer, torch.optim.RAdam):
    """`torch.optim.RAdam`, scripted."""

    _name, _rule = "RAdam", radam.RAdam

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
        defaults = arguments(locals())
        not_negative(defaults, "lr", "eps", "weight_decay")
        check_betas(betas)
        super().__init__(params, defaults, **common)


class SparseAdam(Optimizer, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam`, scripted."""

    _name, _rule = "SparseAdam", sparse_adam.SparseAdam
    _entries = Entries("ints")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        defaults = arguments(locals())
        for name in ("lr", "eps"):
            require(name, defaults[name], lambda value: value > 0, "above 0")
        check_betas(betas)
        super().__init__(params, defaults, **common)

    def _check_group(self, group: Group) -> None:
        for index, param in enumerate(group["params"]):
            if param.is_sparse or param.is_complex():
                kind = "sparse" if param.is_sparse else "complex"
                raise ValueError(
                    f"SparseAdam takes dense, real parameters, but number {index} of its group is {kind}"
                )
