"""The rules that make a matrix's momentum orthogonal."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.spec import Spec, arguments
from scriptoptim._optim.sync.entries import Entries
from scriptoptim._optim.triples import Triples, TriplesCodec
from scriptoptim._optim.values import Group
from scriptoptim.scripted.ranges import bounded
from scriptoptim.scripted.rules import derived, muon, normuon

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ADVICE = "give it to another optimizer, and join the two with combine()"
# Each way to adjust the rate but the original is a flag.
_FLAGS = ("match_rms_adamw", "spectral_unclamped")
_ADJUSTMENTS = {word: {flag: float(flag == word) for flag in _FLAGS} for word in (None, "original", *_FLAGS)}
_SCALES = {word: {"match_rms": float(word == "match_rms")} for word in (None, "preserve_norm", "match_rms")}


def _check_matrices(name: str, group: Group) -> None:
    for index, param in enumerate(group["params"]):
        if not is_lazy(param) and param.dim() < 2:
            raise ValueError(
                f"{name} takes matrices only, but number {index} of its group has shape "
                f"{list(param.shape)}: {_ADVICE}"
            )


class Muon(Optimizer, torch.optim.Muon):
    """`torch.optim.Muon`, scripted.

    A tensor of more dimensions is one matrix of its first by all the rest. With `stacked=True` it is a
    stack of matrices in its last two.
    """

    _spec = Spec(
        "Muon",
        muon.Muon,
        codec=TriplesCodec({}, words={"adjust_lr_fn": _ADJUSTMENTS}),
        entries=Entries("hidden"),
        ranges={"eps": bounded(), "ns_steps": bounded(below=100)},
        gained={"cautious_weight_decay": False},
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Triples = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        stacked: bool = False,
        cautious_weight_decay: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)

    def _check_group(self, group: Group) -> None:
        _check_matrices("Muon", group)


class NorMuon(Optimizer):
    """Li et al., 2025, with pytorch-optimizer's arguments, less those of its built-in AdamW."""

    _spec = Spec(
        "NorMuon",
        normuon.NorMuon,
        codec=TriplesCodec({}, words={"update_scale": _SCALES}, rounds_at_random=True, key="ns_coeffs"),
        ranges={"momentum": bounded(least=0, below=1), "ns_steps": bounded(least=1, below=100)},
        derive=derived.check_caution,
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-2,
        momentum: float = 0.95,
        beta2: float = 0.95,
        weight_decay: float = 0.0,
        weight_decouple: bool = True,
        nesterov: bool = True,
        ns_steps: int = 5,
        ns_coeffs: Triples = "original",
        update_scale: str = "preserve_norm",
        use_adjusted_lr: bool = False,
        *,
        eps: float = 1e-10,
        maximize: bool = False,
        foreach: bool | None = None,
        cautious_weight_decay: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)

    def _check_group(self, group: Group) -> None:
        if not group.get("use_muon", True):
            raise ValueError(f"a group has use_muon=False, but NorMuon has no AdamW of its own: {_ADVICE}")
        _check_matrices("NorMuon", group)
