"""Adagrad and the rules that adapt each element's rate as it does."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.options import Codec
from scriptoptim._optim.spec import NOT_NEGATIVE, Spec, arguments
from scriptoptim.scripted.portable.fused import FusedAdagrad
from scriptoptim.scripted.ranges import bounded
from scriptoptim.scripted.rules import adadelta, adagrad, rmsprop, row_wise_adagrad, rprop

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Adagrad(Optimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, scripted.

    For a parameter's first `warmup_num_iters` steps, `lr` is multiplied by `warmup_lr_multiplier`.
    `coalesce_grad=False` is the caller's word that a sparse gradient's indices do not repeat.
    """

    _spec = Spec(
        "Adagrad",
        adagrad.Adagrad,
        fused=FusedAdagrad,
        ranges=dict.fromkeys(
            ("lr_decay", "initial_accumulator_value", "warmup_lr_multiplier", "warmup_num_iters"),
            NOT_NEGATIVE,
        ),
        unlisted=("capturable",),
        eager_state=True,
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        warmup_lr_multiplier: float = 1.0,
        warmup_num_iters: float = 0,
        coalesce_grad: bool = True,
        capturable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)

    def share_memory(self) -> None:
        """Moves the state, step counts too, to memory that other processes can map."""
        self._driver.sync()
        for entry in self.state.values():
            for value in entry.values():
                if isinstance(value, Tensor):
                    value.share_memory_()


class RowWiseAdagrad(Optimizer):
    """FBGEMM's exact row-wise Adagrad. With a sparse gradient, only the rows that it has are decayed."""

    _spec = Spec(
        "RowWiseAdagrad",
        row_wise_adagrad.RowWiseAdagrad,
        codec=Codec(rounds_at_random=True),
        ranges={"initial_accumulator_value": NOT_NEGATIVE},
        eager_state=True,
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        decoupled_weight_decay: bool = False,
        initial_accumulator_value: float = 0,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)


class Adadelta(Optimizer, torch.optim.Adadelta):
    """`torch.optim.Adadelta`, scripted."""

    _spec = Spec("Adadelta", adadelta.Adadelta, ranges={"rho": bounded(least=0, most=1)})

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)


class RMSprop(Optimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, scripted."""

    _spec = Spec("RMSprop", rmsprop.RMSprop, ranges={"alpha": NOT_NEGATIVE})

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)


class Rprop(Optimizer, torch.optim.Rprop):
    """`torch.optim.Rprop`, scripted."""

    _spec = Spec(
        "Rprop",
        rprop.Rprop,
        codec=Codec({"etas": ("eta_minus", "eta_plus"), "step_sizes": ("step_size_min", "step_size_max")}),
        ranges={"eta_minus": bounded(above=0, below=1), "eta_plus": bounded(above=1)},
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)
