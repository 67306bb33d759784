"""The rules that look at a whole matrix at once."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.options import Codec
from scriptoptim._optim.spec import NOT_NEGATIVE, Spec, arguments
from scriptoptim._optim.sync.entries import Entries
from scriptoptim._optim.values import Group
from scriptoptim.scripted.ranges import bounded
from scriptoptim.scripted.rules import adafactor, muon

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Adafactor(Optimizer, torch.optim.Adafactor):
    """`torch.optim.Adafactor`, scripted."""

    _spec = Spec(
        "Adafactor",
        adafactor.Adafactor,
        codec=Codec({"eps": ("eps1", "eps2")}, nones={"eps1": math.nan}),
        ranges={
            "eps1": NOT_NEGATIVE,
            "eps2": NOT_NEGATIVE,
            "beta2_decay": bounded(most=0),
            "d": bounded(least=1),
        },
        unlisted=("capturable",),
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)


# Each way to adjust the rate but the original is a flag.
_FLAGS = ("match_rms_adamw", "spectral_unclamped")
_ADJUSTMENTS = {word: {flag: float(flag == word) for flag in _FLAGS} for word in (None, "original", *_FLAGS)}


class Muon(Optimizer, torch.optim.Muon):
    """`torch.optim.Muon`, scripted.

    A tensor of more dimensions is one matrix of its first by all the rest. With `stacked=True` it is a
    stack of matrices in its last two.
    """

    _spec = Spec(
        "Muon",
        muon.Muon,
        codec=Codec({"ns_coefficients": ("ns_a", "ns_b", "ns_c")}, words={"adjust_lr_fn": _ADJUSTMENTS}),
        entries=Entries("hidden"),
        ranges={"eps": bounded(), "ns_steps": bounded(below=100)},
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        stacked: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)

    def _check_group(self, group: Group) -> None:
        for index, param in enumerate(group["params"]):
            if not is_lazy(param) and param.dim() < 2:
                raise ValueError(
                    f"Muon takes matrices only, but number {index} of its group has shape "
                    f"{list(param.shape)}: give it to another optimizer, and join the two with combine()"
                )
