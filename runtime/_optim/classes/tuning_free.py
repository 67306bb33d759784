"""The rules that need no schedule, or no rate. They keep their own numbers among the groups' options."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.driver import Grads
from scriptoptim._optim.options import Codec
from scriptoptim._optim.spec import NOT_NEGATIVE, POSITIVE, Spec, Variant, arguments
from scriptoptim.scripted.ranges import bounded, one_of
from scriptoptim.scripted.rules import (
    derived,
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

    _spec = Spec(
        "ScheduleFreeAdamW",
        schedule_free.ScheduleFreeAdamW,
        codec=Codec(rounds_at_random=True),
        ranges={
            "warmup_steps": NOT_NEGATIVE,
            "beta1": bounded(above=0, below=1),
            "ema_decay": one_of([0.0], "ScheduleFreeAdamW cannot use NAME: it has an average of its own"),
        },
        kept={"k": 0, "train_mode": False, "weight_sum": 0.0, "lr_max": -1.0, "scheduled_lr": 0.0},
    )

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
        super().__init__(params, arguments(locals()), **common)

    def train(self) -> None:
        """Moves the parameters to where the gradients are taken."""
        self.use_average(False)

    def eval(self) -> None:
        """Moves the parameters to their average, which is the result of training."""
        self.use_average(True)

    def _step(self, closure: Callable[[], Any] | None = None, grads: Grads | None = None) -> Any:
        # torch.distributed.checkpoint has the state made by a step at rate 0.
        if not (groups := self.param_groups)[0]["train_mode"] and any(group["lr"] for group in groups):
            raise RuntimeError(
                "ScheduleFreeAdamW is not in train mode: call its train() before taking gradients"
            )
        return super()._step(closure, grads)


class Prodigy(Optimizer):
    """Mishchenko and Defazio, 2024, with prodigyopt's arguments. A group's `d` is the step size found."""

    _spec = Spec(
        "Prodigy",
        prodigy.Prodigy,
        variants=(Variant("slice_p", 1, sliced_prodigy.SlicedProdigy),),
        codec=Codec(nones={"beta3": math.nan}, rounds_at_random=True),
        ranges={
            **dict.fromkeys(("lr", "eps", "d0", "d_coef"), POSITIVE),
            "beta3": bounded(least=0, most=1),
            "growth_rate": bounded(least=1),
            "slice_p": bounded(least=1, whole=True),
            "fsdp_in_use": one_of([0.0], "NAME must be False: FSDP1 is refused, and FSDP2 needs no flag"),
        },
        derive=derived.first_step_size,
        kept={"d_numerator": 0.0, "d_denom": 0.0, "dlr": 0.0, "k": 0},
    )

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
        super().__init__(params, arguments(locals()), **common)
