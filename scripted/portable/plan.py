"""Splits the parameters that have gradients into batches."""

from typing import NamedTuple

import torch
from torch import Tensor

from scriptoptim.scripted.batch import is_elementwise
from scriptoptim.scripted.jit import interface
from scriptoptim.scripted.portable.pack import Pack
from scriptoptim.scripted.protocols import Protocol
from scriptoptim.scripted.state.codes import is_code
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.tensors import is_small, pack_limit


class Work(NamedTuple):
    """What the portable kernel is to step. The lists of numbers hold parameters' indices."""

    grads: list[Tensor | None]
    indices: list[int]
    sparse: list[int]
    # Beside those that the store has as tied.
    overlapping: list[int]
    # Whether this kernel has screened the gradients. Then it steps those that it vouched for too.
    screened: bool


class Cohort:
    """Parameters that share group, device, dtype, the form of their state and every scalar of it."""

    def __init__(self, store: Store, indices: list[int]) -> None:
        layout = store.layouts[indices[0]]
        assert layout is not None
        self.group = store.groups[indices[0]]
        self.keys = layout.keys
        self.rows = torch.tensor(
            [store.firsts[index] for index in indices], dtype=torch.int64, device=store.scalars.device
        )
        # Views of the store's scalars, made once: a small model's step is mostly such operators.
        self.scalars = store.scalars[store.firsts[indices[0]]]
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

    def add(
        self, store: Store, run: list[int], grads: list[Tensor | None], scratch: dict[str, Tensor]
    ) -> None:
        # A GPU's foreach operators take dozens of tensors in a launch, so there a pack only spares the
        # interpreter.
        if len(run) < 4 or (len(run) < 256 and store.params[run[0]].is_cuda):
            self.loose.extend(run)
            return
        grad = grads[run[0]]
        assert grad is not None
        self.packs.append(Pack(store, run.copy(), self.keys, grad.dtype, scratch))


def _can_be_packed(state: Tensor) -> bool:
    return state.is_contiguous() and not is_code(state.dtype)


def _cohort(
    store: Store, indices: list[int], grads: list[Tensor | None], packing: bool, scratch: dict[str, Tensor]
) -> Cohort:
    cohort = Cohort(store, indices)
    run: list[int] = []
    size = 0
    for index in indices:
        param, state = store.params[index], store.state[index]
        if packing and is_small(param) and all([_can_be_packed(state[key]) for key in cohort.keys]):
            if size + param.numel() > pack_limit(param):
                cohort.add(store, run, grads, scratch)
                run.clear()
                size = 0
            run.append(index)
            size += param.numel()
        else:
            cohort.loose.append(index)
    cohort.add(store, run, grads, scratch)
    return cohort


def _steps_alone(store: Store, index: int, overlaps: bool) -> bool:
    traits = store.traits
    if traits.reach == "batch":
        return store.firsts[index] != index
    # A rule that sees one tensor at a time may work its scalars out from it.
    if not is_elementwise(traits) and len(traits.scalar_names) > 1:
        return True
    return overlaps or store.tied[index]  # Tensors that share memory go one after the other.


def _split(store: Store, work: Work) -> list[Cohort]:
    grads = work.grads
    scalars: list[list[float]] = store.scalars.tolist()
    overlaps = [False] * len(grads)
    for index in work.overlapping:
        overlaps[index] = True
    members: dict[str, list[int]] = {}
    for index in work.indices:
        param, grad, layout = store.params[index], grads[index], store.layouts[index]
        assert grad is not None and layout is not None
        if _steps_alone(store, index, overlaps[index]):
            key = str(index)
        else:
            key = f"{store.groups[index]} {param.device} {param.dtype} {scalars[index]}"
            if store.traits.reach != "batch":
                key += f"{grad.dtype} {layout.dtypes}"
            if not is_elementwise(store.traits):  # Its state may depend on the shape, as Adafactor's does.
                key += f"{layout.keys} {param.dim() if store.traits.reach != 'batch' else 0}"
            elif work.screened and not grad.is_sparse:
                key = "packs " + key
        if key not in members:
            members[key] = [index]
        else:
            members[key].append(index)
    scratch: dict[str, Tensor] = {}
    return [_cohort(store, same, grads, key.startswith("packs"), scratch) for key, same in members.items()]


@interface
class Planner(Protocol):
    """`Splitter`, which few steps call, and which all would pay for optimising if it were inlined."""

    def split(self, store: Store, work: Work) -> list[Cohort]:
        pass


class Splitter:
    def __init__(self) -> None:
        pass

    def split(self, store: Store, work: Work) -> list[Cohort]:
        return _split(store, work)


def planner() -> Planner:
    return Splitter()
