"""Splits the parameters that have gradients into batches."""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import is_elementwise
from scriptoptim.scripted.jit import interface
from scriptoptim.scripted.portable.pack import Pack
from scriptoptim.scripted.protocols import Protocol
from scriptoptim.scripted.state.codes import is_code
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.tensors import is_small, pack_limit


class Cohort:
    """Parameters that share group, device, dtype and every scalar of state."""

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
        if len(run) < 4:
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


def _steps_alone(store: Store, index: int, screened: bool) -> bool:
    traits = store.traits
    if traits.reach == "batch":
        return store.firsts[index] != index
    # A rule that sees one tensor at a time may work its scalars out from it.
    if not is_elementwise(traits) and len(traits.scalar_names) > 1:
        return True
    # Tensors that share memory go one after the other, and what the native kernel has left may be such.
    return store.tied[index] or (not screened and store.params[index].is_cpu)


def _split(store: Store, indices: list[int], grads: list[Tensor | None], screened: bool) -> list[Cohort]:
    """Only gradients that this kernel has `screened` are packed."""
    scalars: list[list[float]] = store.scalars.tolist()
    elementwise = is_elementwise(store.traits)
    members: dict[str, list[int]] = {}
    for index in indices:
        param, grad = store.params[index], grads[index]
        assert grad is not None
        if _steps_alone(store, index, screened):
            key = str(index)
        else:
            key = f"{store.groups[index]} {param.device} {param.dtype} {scalars[index]}"
            layout = store.layouts[index]
            assert layout is not None
            if not elementwise:  # Its state may depend on the shape, as Adafactor's does.
                key += str(layout.keys)
            elif screened and not grad.is_sparse:
                key = f"packs {grad.dtype} {key}"
                if "stochastic_rounding" in store.options[store.groups[index]]:
                    key += str(layout.dtypes)  # A pack of mixed state would be rounded to the nearest.
        if key not in members:
            members[key] = [index]
        else:
            members[key].append(index)
    scratch: dict[str, Tensor] = {}
    return [_cohort(store, same, grads, key.startswith("packs"), scratch) for key, same in members.items()]


@interface
class Planner(Protocol):
    """`Splitter`, which few steps call, and which all would pay for optimising if it were inlined."""

    def split(
        self, store: Store, indices: list[int], grads: list[Tensor | None], screened: bool
    ) -> list[Cohort]:
        pass


class Splitter:
    def __init__(self) -> None:
        pass

    def split(
        self, store: Store, indices: list[int], grads: list[Tensor | None], screened: bool
    ) -> list[Cohort]:
        return _split(store, indices, grads, screened)


def planner() -> Planner:
    return Splitter()
