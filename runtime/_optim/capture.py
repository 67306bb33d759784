"""Chooses the steps that keep their counts on a GPU, and refuses captures that would replay wrongly."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from scriptoptim._optim.sync.aliases import has_shards
from scriptoptim._optim.sync.mirror import Mirror
from scriptoptim._optim.values import Group
from scriptoptim.scripted.step.gpu_step import refuse_capture


class Plan(NamedTuple):
    capturing: bool
    # For each group of all parts, its rate if that stays on the GPU. Then each part's groups of that kind.
    rates: list[Tensor | None]
    unread: dict[Mirror, set[int]]


def is_capturing() -> bool:
    return torch.cuda._initialized and torch.cuda.is_current_stream_capturing()


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def _groups(mirrors: list[Mirror]) -> list[Group]:
    return [group for mirror in mirrors for group in mirror.groups.live]


def _obstacle(mirrors: list[Mirror], hint: str) -> str | None:
    """Why the counts cannot be on a GPU, as every group asks with `hint`."""
    groups = _groups(mirrors)
    if not all(mirror.native or (hint == "fused" and mirror.spec.fused) for mirror in mirrors):
        return "the portable kernel keeps its counts on the CPU: pass kernel='native' and capturable=True"
    if not all(group.get(hint) for group in groups):
        return "its counts are on the CPU: pass capturable=True"
    if not any(_is_on_gpu(param) for group in groups for param in group["params"]):
        return "no parameter is on a GPU"
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    if swaps or any(has_shards(group["params"]) for group in groups):
        return "its parameters are DTensors, or torch swaps them on conversion"
    return None


def is_capturable(mirrors: list[Mirror]) -> bool:
    return _obstacle(mirrors, "capturable") is None


def plan(mirrors: list[Mirror], found_inf: Tensor | None) -> Plan | None:
    """None for a step that keeps its counts on the CPU.

    With `fused=True`, as in torch, a scaler's verdict or a rate on the GPU is not waited for.
    """
    if (capturing := torch.cuda.is_current_stream_capturing()) and (
        cause := _obstacle(mirrors, "capturable")
    ):
        refuse_capture(cause)
    first = next(iter(mirrors[0].groups.live), {})
    if not (first.get("capturable") and is_capturable(mirrors)):
        if not first.get("fused") or _obstacle(mirrors, "fused"):
            return None
        if not any(map(_is_on_gpu, (found_inf, first.get("lr"), mirrors[0].states.view.table))):
            return None
    # A schedule works on the CPU's copy of the rates.
    unread: dict[Mirror, set[int]] = {mirror: set() for mirror in mirrors}
    rates: list[Tensor | None] = []
    for mirror in mirrors:
        for index, group in enumerate(mirror.groups.live):
            stays = mirror.groups.schedule is None and _is_on_gpu(group.get("lr"))
            rates.append(group["lr"] if stays else None)
            if stays:
                unread[mirror].add(index)
    return Plan(capturing, rates, unread)


def check(mirrors: list[Mirror]) -> None:
    for mirror in mirrors:
        if mirror.groups.schedule is not None:
            refuse_capture(
                "a schedule advances on the CPU: pass lr as a CUDA tensor, and set it between replays"
            )
        if mirror.states.view.copied:
            refuse_capture("a count in `state` is a tensor of your own, which is copied around each step")
        for group in mirror.groups.live:
            for name, value in mirror.spec.codec.by_name(group, mirror.groups.keys).items():
                if isinstance(value, Tensor) and not (name == "lr" and value.is_cuda):
                    label = mirror.spec.codec.label(name)
                    refuse_capture(
                        f"{label} is a tensor that a replay would not read: only an lr on the GPU is"
                    )
