"""Splits the parameters that have gradients into batches."""

import torch
from torch import Tensor

from scriptoptim.scripted.pack import Pack
from scriptoptim.scripted.store import Store
from scriptoptim.scripted.tensors import is_small, pack_limit


class Cohort:
    """Parameters that share group, device, dtype and every scalar of state."""

    def __init__(self, store: Store, indices: list[int]) -> None:
        layout = store.layouts[indices[0]]
        assert layout is not None
        self.group = store.groups[indices[0]]
        self.keys = layout.keys
        self.rows = torch.tensor(indices, dtype=torch.int64)
        # Views of the store's scalars, made once: a small model's step is mostly such operators.
        self.scalars = store.scalars[indices[0]]
        self.repeated = self.scalars.expand(len(indices), -1)
        self.columns = store.scalars.unbind(1)
        self.packs: list[Pack] = []
        self.loose: list[int] = []

    def is_uniform(self, store: Store) -> bool:
        """Step counts are live tensors, which a program or another process may have written."""
        return len(self.rows) == 1 or torch.equal(store.scalars.index_select(0, self.rows), self.repeated)

    def set_scalars(self, values: list[float]) -> None:
        for column, value in zip(self.columns, values):
            column.index_fill_(0, self.rows, value)

    def add(self, store: Store, run: list[int], scratch: dict[str, Tensor]) -> None:
        if len(run) < 4:
            self.loose.extend(run)
            return
        param = store.params[run[0]]
        kind = f"{param.device} {param.dtype}"
        if kind not in scratch:
            scratch[kind] = torch.empty([pack_limit()], dtype=param.dtype, device=param.device)
        self.packs.append(Pack(store, run.copy(), self.keys, scratch[kind]))


def _cohort(store: Store, indices: list[int], packing: bool, scratch: dict[str, Tensor]) -> Cohort:
    cohort = Cohort(store, indices)
    run: list[int] = []
    size = 0
    for index in indices:
        param = store.params[index]
        if packing and is_small(param) and not store.tied[index]:
            if size + param.numel() > pack_limit():
                cohort.add(store, run, scratch)
                run.clear()
                size = 0
            run.append(index)
            size += param.numel()
        else:
            cohort.loose.append(index)
    cohort.add(store, run, scratch)
    return cohort


def split(store: Store, indices: list[int], grads: list[Tensor | None], packing: bool) -> list[Cohort]:
    scalars: list[list[float]] = store.scalars.tolist()
    members: dict[str, list[int]] = {}
    for index in indices:
        param, grad = store.params[index], grads[index]
        assert grad is not None
        key = f"{grad.is_sparse} {store.groups[index]} {param.device} {param.dtype} {scalars[index]}"
        if not store.traits.elementwise:  # Which state it has may depend on the shape, as Adafactor's does.
            key += str(list(store.state[index].keys()))
        if key not in members:
            members[key] = [index]
        else:
            members[key].append(index)
    scratch: dict[str, Tensor] = {}
    return [
        _cohort(store, same, packing and key.startswith("False"), scratch) for key, same in members.items()
    ]
