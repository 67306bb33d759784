"""What the collectives need to know about a process group, and how ranks fail together."""

from typing import TypeVar

import torch
import torch.distributed as dist

_T = TypeVar("_T")


def resolve(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """`group`, or the world. This rank must be a member."""
    world = dist.group.WORLD
    if world is None:
        raise RuntimeError("there is no process group: call torch.distributed.init_process_group first")
    if group is None:
        return world
    if not isinstance(group, dist.ProcessGroup):
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
        raise TypeError(f"group must be a ProcessGroup or None, not {type(group).__name__}")
    return group


def device_types(group: dist.ProcessGroup) -> list[str]:
    """The kinds of device whose tensors the group can send."""
    return [device.type for device in group._device_types]


def home_device(group: dist.ProcessGroup) -> torch.device:
    """Where small messages travel: the CPU if the group serves it, else this rank's accelerator."""
    types = device_types(group)
    if "cpu" in types:
        return torch.device("cpu")
    return group.bound_device_id or torch.device(types[0], torch.get_device_module(types[0]).current_device())


def gather(value: _T, group: dist.ProcessGroup) -> dict[int, _T]:
    """Every member's `value`, by global rank, in the group's order."""
    values = [value] * group.size()
    dist.all_gather_object(values, value, group)
    return dict(zip(dist.get_process_group_ranks(group), values, strict=True))
