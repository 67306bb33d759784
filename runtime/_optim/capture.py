"""`capturable=True`: steps that never wait for a GPU, and the captures that would replay wrongly."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scriptoptim._optim.mirror import Mirror
from scriptoptim._optim.options import Group
from scriptoptim.scripted.step.capturable import refuse_capture


def is_capturing() -> bool:
    return torch.cuda._initialized and torch.cuda.is_current_stream_capturing()


def is_on_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def _obstacle(mirror: Mirror, groups: list[Group]) -> str | None:
    if not mirror.states.native:
        return "the portable kernel keeps its counts on the host: pass kernel='native' and capturable=True"
    if not all(group.get("capturable") for group in groups):
        return "its counts are on the host: pass capturable=True"
    if mirror.aliased:
        return "its parameters are DTensors, or torch swaps them on conversion"
    return None


def counts_on_gpu(mirror: Mirror, groups: list[Group]) -> bool:
    """Whether steps go through `step`."""
    params = (param for group in groups for param in group["params"])
    return _obstacle(mirror, groups) is None and any(map(is_on_gpu, params))


def check_capture(mirror: Mirror, groups: list[Group]) -> None:
    if cause := _obstacle(mirror, groups):
        refuse_capture(cause)
    if not counts_on_gpu(mirror, groups):
        refuse_capture("no parameter is on a GPU")
    if mirror.groups.settings.schedule is not None:
        refuse_capture(
            "a schedule advances on the host: pass lr as a CUDA tensor, and set it between replays"
        )
    if mirror.states.counts.apart:
        refuse_capture("a count in `state` is a tensor of the program's, which is copied around each step")
    for group in groups:
        for key in mirror.groups.keys:
            values = group[key] if isinstance(group.get(key), tuple | list) else [group.get(key)]
            if any(isinstance(value, Tensor) for value in values) and not (
                key == "lr" and is_on_gpu(group[key])
            ):
                refuse_capture(f"{key} is a tensor that a replay would not read: only an lr on the GPU is")


def step(
    mirror: Mirror,
    groups: list[Group],
    grads: Sequence[Tensor | None] | None,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    capturing: bool,
) -> None:
    # A schedule works on the host's copy of the rates.
    live = mirror.groups.settings.schedule is None
    rates = [group["lr"] if live and is_on_gpu(group.get("lr")) else None for group in groups]
    mirror.groups.unread = {index for index, rate in enumerate(rates) if rate is not None}
    try:
        mirror.push(groups)
    finally:
        mirror.groups.unread = set()
    mirror.module._step_capturable(grads, rates, grad_scale, found_inf, capturing)
