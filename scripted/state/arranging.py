"""Changes which parameters a store has."""

import torch
from torch import Tensor

from scriptoptim.scripted.state.making import no_state
from scriptoptim.scripted.state.store import Layout, Store
from scriptoptim.scripted.tensors import vector


def _scalars(store: Store, sources: list[int]) -> Tensor:
    """The old table if no row moves, since the face shows views of it."""
    fresh: list[int] = []
    in_place = len(sources) == len(store.params)
    for index, source in enumerate(sources):
        if source < 0:
            fresh.append(index)
        elif source != index:
            in_place = False
    table, start = store.scalars, vector(store.traits.scalar_starts).to(store.scalars.device)
    if in_place and len(fresh) < len(sources):
        for index in fresh:
            table[index] = start
        return table
    # -1 picks the last row.
    return torch.cat([table, start.unsqueeze(0)])[
        torch.tensor(sources, dtype=torch.int64, device=table.device)
    ]


def arrange(
    store: Store,
    params: list[Tensor],
    sources: list[int],
    firsts: list[int],
    groups: list[int],
    names: list[str],
) -> None:
    """Each parameter takes the state that was at its place in `sources`, or none for -1."""
    state: list[dict[str, Tensor]] = []
    layouts: list[Layout | None] = []
    repeats: list[int] = []
    for index, source in enumerate(sources):
        state.append(no_state(1)[0] if source < 0 else store.state[source])
        layouts.append(None)
        if source >= 0 and store.groups[source] == groups[index]:
            layouts[index] = store.layouts[source]
        if firsts[index] != index:
            repeats.append(index)
    store.scalars = _scalars(store, sources)
    store.stamps = [0 if source < 0 else store.stamps[source] for source in sources]
    store.tied = [source >= 0 and store.tied[source] for source in sources]
    store.params, store.firsts, store.repeats = params, firsts, repeats
    store.groups, store.names, store.state, store.layouts = groups, names, state, layouts
    store.shards.clear()
    store.revision += 1


def tie_aliases(store: Store) -> None:
    """Marks parameters that are one stretch of memory. Script sees no addresses, so it compares pairs."""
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
