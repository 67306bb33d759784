"""Collectives over many tensors at once, on a c10d process group. Hosts call them in inference mode.

They are no part of an artifact, which must load where torch has no distributed support.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from scriptoptim.scripted.buckets import as_bytes, plan

if TYPE_CHECKING:
    Group = Any
    Work = Any
else:
    Group = torch.classes.c10d.ProcessGroup
    Work = torch.classes.c10d.Work


def broadcast(
    tensors: list[Tensor],
    kinds: list[int],
    counts: list[int],
    buffer_size: int,
    group: Group,
    root: int,
    is_root: bool,
    carriers: dict[str, torch.device],
) -> None:
    """Copies the dense tensors of the group's rank `root` into those of the others, which must match.

    `carriers` names the device that stands in for each kind of device that the group does not serve.
    """
    buckets = plan(tensors, kinds, counts, buffer_size)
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
                if not is_root:
                    # c10d writes behind autograd's back. Writing nothing bumps the version.
                    flat[:0].zero_()
            elif is_root:
                flat = bucket.pack(device)
            else:
                flat, places = bucket.reserve(device)
            _, work = torch.ops.c10d.broadcast_([as_bytes(flat)], group, root, 0)
            flights.append((work, places))
