"""The rules that keep statistics of a matrix's rows and columns."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.options import Codec
from scriptoptim._optim.spec import NOT_NEGATIVE, Spec, arguments
from scriptoptim._optim.sync.entries import Entries
from scriptoptim.scripted.ranges import bounded
from scriptoptim.scripted.rules import adafactor, soap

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


class _Bases(Entries):
    keys = soap.SOAP.weights


class SOAP(Optimizer):
    """Vyas et al., 2024, with pytorch-optimizer's arguments."""

    _spec = Spec(
        "SOAP",
        soap.SOAP,
        codec=Codec(
            nones={"shampoo_beta": math.nan},
            words={
                "data_format": {
                    w: {"channels_last": float(w == "channels_last")}
                    for w in (None, "channels_first", "channels_last")
                }
            },
            rounds_at_random=True,
        ),
        entries=_Bases(),
        ranges={
            "shampoo_beta": bounded(least=0, below=1),
            **dict.fromkeys(("precondition_frequency", "max_precondition_dim"), bounded(least=1, whole=True)),
        },
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float | None = None,
        weight_decay: float = 1e-2,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        correct_bias: bool = True,
        normalize_gradient: bool = False,
        data_format: str = "channels_first",
        eps: float = 1e-8,
        maximize: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)
