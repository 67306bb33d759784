"""Changes which parameters a store has, and which tensors their state is."""

from typing import NamedTuple

import torch
from torch import Tensor

from scriptoptim.scripted.state.making import no_state
from scriptoptim.scripted.state.shards import Shard
from scriptoptim.scripted.state.store import Layout, Store
from scriptoptim.scripted.tensors import vector


class Arrangement(NamedTuple):
    """The lists have an entry for each parameter, and those with a namesake in `Store` replace it."""

    # A store ignores the arrangement that it has, so that an interrupted caller can simply call again.
    serial: int
    params: list[Tensor]
    firsts: list[int]
    groups: list[int]
    names: list[str]
    tied: list[bool]
    shards: dict[int, Shard]
    group_count: int
    # The place whose state and scalars each parameter takes, or -1 for none.
    sources: list[int]
    # These very tensors become the state instead, unchecked until the next step, each with a row of
    # `scalars`.
    edits: dict[int, dict[str, Tensor]]
    scalars: Tensor
    # Only if no row moves. Then views of the table stay good.
    keeps_table: bool


def _table(store: Store, new: Arrangement) -> Tensor:
    table, device = store.scalars, store.scalars.device
    if not new.keeps_table:
        start = vector(store.traits.scalar_starts).to(device).unsqueeze(0)
        table = torch.cat([table, start])[
            torch.tensor(new.sources, dtype=torch.int64, device=device)
        ]  # -1 is `start`.
    if len(new.edits) > 0:
        table.index_copy_(0, torch.tensor(list(new.edits.keys()), device=device), new.scalars.to(device))
    return table


def arrange(store: Store, new: Arrangement) -> None:
    if new.serial == store.serial:
        return
    store.scalars = _table(store, new)
    store.revision += 1
    state: list[dict[str, Tensor]] = []
    layouts: list[Layout | None] = []
    stamps: list[int] = []
    repeats: list[int] = []
    for index, source in enumerate(new.sources):
        first = new.firsts[index]
        if first != index:
            repeats.append(index)
        stays = source >= 0 and first not in new.edits
        own = store.state[source] if stays else new.edits[first] if first in new.edits else no_state(1)[0]
        state.append(own if first == index else state[first])
        layouts.append(store.layouts[source] if stays and store.groups[source] == new.groups[index] else None)
        stamps.append(store.stamps[source] if stays else store.revision)
    store.serial, store.params, store.firsts, store.repeats = new.serial, new.params, new.firsts, repeats
    store.groups, store.names, store.tied, store.shards = new.groups, new.names, new.tied, new.shards
    store.state, store.layouts, store.stamps = state, layouts, stamps
    store.options = store.options[: new.group_count]


def bind(store: Store, params: list[Tensor]) -> None:
    """Also marks parameters that are one stretch of memory.

    Script sees no addresses, so it compares pairs.
    """
    store.params = params
    store.forget_layouts()
    alike: dict[str, list[int]] = {}
    starts: list[Tensor] = []
    for index, param in enumerate(store.params):
        comparable = param.layout == torch.strided and (param.is_cpu or param.is_cuda)
        starts.append(param.detach().as_strided([0], [1]) if comparable else param)
        if comparable:
            key = f"{param.device} {param.numel()} {param.storage_offset()}"
            if key not in alike:
                alike[key] = [index]
            else:
                for other in alike[key]:
                    if starts[other].is_set_to(starts[index]):
                        store.tied[other], store.tied[index] = True, True
                alike[key].append(index)
