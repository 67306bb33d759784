"""Wrappers that give an optimizer only a part of the parameters, and do not tell it so.

FSDP1 marks its parameters. The other two leave no sign but their frames on the stack.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from scriptoptim._optim.sync.mirror import Mirror

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
_FLATTENING = tuple(
    f"deepspeed.runtime.{name}" for name in ("zero.", "bf16_optimizer", "fp16.fused_optimizer")
)


class Split(NamedTuple):
    wrapper: str
    # Whether it joins tensors into flat ones, and whether a step sees only some of the elements.
    flattens: bool
    is_partial: bool
    # Whether it may call `step` once for each piece.
    steps_in_pieces: bool = False
    # How to clip under it. Empty if our own clipping is made whole.
    own_clipping: str = ""


def callers(*modules: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if str(frame.f_globals.get("__name__")).startswith(modules):
            yield frame


class SummedStep:
    """The step under `ZeroRedundancyOptimizer`, which clips and skips by the gradients of all its ranks."""

    split = Split("ZeroRedundancyOptimizer", flattens=False, is_partial=True)

    def __init__(self, engine: Any, zero: Any) -> None:
        self.engine, self.group, self.device = engine, zero.process_group, zero._default_device

    def __call__(self, grads: list[Tensor | None], grad_scale: float) -> None:
        total = torch.tensor([self.engine._measure(grads)], dtype=torch.float64, device=self.device)
        dist.all_reduce(total, group=self.group)
        self.engine._step(grads, total.item(), grad_scale, True)


def summed_step(engine: Any) -> SummedStep | None:
    """If it is a `ZeroRedundancyOptimizer` of several ranks that is building the optimizer."""
    for frame in callers(_ZERO):
        if frame.f_code.co_name == "_init_local_optimizer" and frame.f_locals["self"].world_size > 1:
            return SummedStep(engine, frame.f_locals["self"])
    return None


def flattening(params: list[Tensor]) -> Split | None:
    """Call it within a step."""
    if any(callers(*_FLATTENING)):
        return Split("DeepSpeed", True, True, True, "gradient_clipping in its configuration")
    if not (dist.is_available() and dist.is_initialized()):
        return None
    flat = [param for param in params if getattr(param, "_fsdp_flattened", False)]
    # With NO_SHARD and use_orig_params=True they keep their shapes, and are whole.
    if flat and all(param.dim() == 1 for param in flat):
        return Split("FSDP1", True, dist.get_world_size() > 1, False, "the model's clip_grad_norm_")
    return None


def reshard() -> None:
    """After a forward pass with no backward, FSDP2 goes on using the weights that it has gathered."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    for module in list(_module_state_mapping):
        if isinstance(module, FSDPModule):
            module.reshard()


def check(split: Split, mirror: Mirror) -> None:
    """Refuses what would differ from one optimizer over all the parameters."""
    traits, settings, wrapper = mirror.template.traits, mirror.settings(), split.wrapper
    if traits.sums_over_all and split.is_partial:
        raise ValueError(f"{traits.name} sums over all parameters, but {wrapper} gives it only some of them")
    if (traits.reach != "element" or traits.starts_from_whole) and split.flattens:
        raise ValueError(f"{traits.name} needs whole tensors, but {wrapper} joins them into flat pieces")
    if traits.reach == "batch":
        raise ValueError(f"{traits.name} reads across tensors, but {wrapper} gives it only some of them")
    for name in ("max_grad_norm", "skip_nonfinite"):
        if settings[name] and split.is_partial and split.own_clipping:
            instead = f": clip with {split.own_clipping}" if name == "max_grad_norm" else ""
            raise ValueError(f"{name} would see only the gradients that {wrapper} gives this step{instead}")
    if split.steps_in_pieces and (settings["schedule"] or hasattr(mirror.spec.rule, "_advance_groups")):
        counter = "schedule=" if settings["schedule"] else traits.name
        raise ValueError(
            f"{counter} counts steps, but {wrapper} takes one for each piece of the parameters"
            + (": give it one of torch's schedulers instead" if settings["schedule"] else "")
        )
