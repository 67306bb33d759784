"""The rules that need no schedule, or no rate. They keep their own numbers among the groups' options."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from scriptoptim._optim.arguments import arguments, check_betas, not_negative, require
from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.optional import OptionalCodec
from scriptoptim._optim.options import number
from scriptoptim._optim.variants import Variants
from scriptoptim.scripted.rules import (
    prodigy,
    schedule_free,
    sliced_prodigy,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ScheduleFreeAdamW(Optimizer):
    """Defazio et al., 2024, with the arguments of schedulefree's `AdamWScheduleFree`.

    Call `train()` before training, and `eval()` before evaluating the model or saving its weights.
    """

    _name, _rule = "ScheduleFreeAdamW", schedule_free.ScheduleFreeAdamW

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        defaults = arguments(locals())
        not_negative(defaults, "lr", "eps", "weight_decay", "warmup_steps")
        check_betas(betas)
        require("betas[0]", betas[0], lambda value: value > 0, "above 0, or the average cannot be had")
        kept = {"k": 0, "train_mode": False, "weight_sum": 0.0, "lr_max": -1.0, "scheduled_lr": 0.0}
        super().__init__(params, defaults | kept, **common)

    def train(self) -> None:
        """Moves the parameters to where the gradients are taken."""
        self._use_average(False)

    def eval(self) -> None:
        """Moves the parameters to their average, which is the result of training."""
        self._use_average(True)

    def _use_average(self, on: bool) -> None:
        with self._mirror.lock:
            self._sync()
            self._mirror.module.use_average(on)
            self._sync()

    def _step(
        self, closure: Callable[[], Any] | None = None, grads: Sequence[Tensor | None] | None = None
    ) -> Any:
        if not self.param_groups[0]["train_mode"]:
            raise RuntimeError(
                "ScheduleFreeAdamW is not in train mode: call its train() before taking gradients"
            )
        return super()._step(closure, grads)


class Prodigy(Optimizer):
    """Mishchenko and Defazio, 2024, with prodigyopt's arguments. A group's `d` is the step size found."""

    _name, _rule = "Prodigy", prodigy.Prodigy
    _variants: ClassVar[Variants] = {"slice_p": (1, sliced_prodigy.SlicedProdigy)}
    _codec = OptionalCodec({"beta3": math.nan})

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        *,
        maximize: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        defaults = arguments(locals())
        for name in ("lr", "eps", "d0", "d_coef"):
            require(name, defaults[name], lambda value: value > 0, "above 0")
        not_negative(defaults, "weight_decay")
        check_betas(betas)
        if beta3 is not None:
            require("beta3", beta3, lambda value: 0 <= value <= 1, "from 0 to 1")
        require("growth_rate", growth_rate, lambda value: value >= 1, "at least 1")
        require("slice_p", slice_p, lambda value: value >= 1 and value.is_integer(), "a whole number from 1")
        require(
            "fsdp_in_use", fsdp_in_use, lambda value: not value, "False: Prodigy's sums cover one process"
        )
        kept = dict.fromkeys(("d", "d_max", "d_hat", "d_last"), number("d0", d0))
        kept |= {"d_numerator": 0.0, "d_denom": 0.0, "dlr": 0.0, "k": 0}
        super().__init__(params, defaults | kept, **common)
