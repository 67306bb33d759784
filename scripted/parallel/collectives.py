"""Collectives over many tensors at once, on a c10d process group. Hosts call them with autograd off.

They are no part of an artifact, which must load where torch has no distributed support.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from scriptoptim.scripted.parallel.buckets import Bucket, as_bytes, plan

if TYPE_CHECKING:
    Group = Any
    Work = Any
else:
    Group = torch.classes.c10d.ProcessGroup
    Work = torch.classes.c10d.Work


def start_sum(tensor: Tensor, group: Group) -> Work:
    _, work = torch.ops.c10d.allreduce_([tensor], group, torch.classes.c10d.ReduceOp(), None)
    return work


def exchange(
    buckets: list[Bucket], group: Group, root: int | None, sends: bool, carriers: dict[str, torch.device]
) -> None:
    """Broadcasts the buckets from the group's rank `root` or, with no root, sums them over all ranks.

    `carriers` names the device that stands in for each kind of device that the group does not serve.
    """
    receives = root is None or not sends
    flights: list[tuple[Work, list[Tensor]]] = []
    # Two are in flight, so that one travels while the other is packed or unpacked.
    for index in range(len(buckets) + 2):
        if index >= 2:
            work, arrived = flights.pop(0)
            work.wait()
            buckets[index - 2].unpack(arrived)
        if index < len(buckets):
            bucket = buckets[index]
            first = bucket.tensors[0]
            device = carriers.get(first.device.type, first.device)
            places: list[Tensor] = []
            if bucket.is_flat(device):
                flat = first.view(-1)
                if receives:
                    # c10d writes behind autograd's back. Writing nothing bumps the version.
                    flat[:0].zero_()
            else:
                flat = bucket.pack(device) if sends else bucket.allocate(device)
                if receives:
                    places = list(flat.split_with_sizes(bucket.counts))
            if root is None:
                work = start_sum(torch.view_as_real(flat) if flat.is_complex() else flat, group)
            else:
                _, work = torch.ops.c10d.broadcast_([as_bytes(flat)], group, root, 0)
            flights.append((work, places))


def broadcast(
    tensors: list[Tensor],
    kinds: list[int],
    counts: list[int],
    buffer_size: int,
    vote: tuple[Work, Tensor],
    group: Group,
    root: int,
    is_root: bool,
    carriers: dict[str, torch.device],
) -> None:
    """Copies the dense tensors of `root` into those of the other ranks, if the vote's two extremes meet.

    The vote is still in flight, so that its round trip costs no more than the planning.
    """
    buckets = plan(tensors, kinds, counts, buffer_size)
    work, extremes = vote
    work.wait()
    if int(extremes[0]) == -int(extremes[1]):
        exchange(buckets, group, root, is_root, carriers)
