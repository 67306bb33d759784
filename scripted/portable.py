"""The kernel made of stock operators."""

import torch
from torch import Tensor

from scriptoptim.scripted.pack import Pack
from scriptoptim.scripted.plan import Cohort, split
from scriptoptim.scripted.protocols import Fused, Rule
from scriptoptim.scripted.store import Store
from scriptoptim.scripted.tensors import as_real, is_half, widened
from scriptoptim.scripted.update import Update


def _step_rows(update: Update, row: list[Tensor]) -> None:
    """A sparse step: gathers the touched rows, steps them and puts them back."""
    grad = row[1]
    if update.options.get("coalesce_grad", 1.0) != 0.0:
        grad = widened(grad).coalesce()
    places: list[Tensor | None] = []
    for place in grad._indices().unbind(0):
        places.append(place)
    values = grad._values()
    if len(places) == 0:
        update.run([[values.sum(0) if i == 1 else tensor] for i, tensor in enumerate(row)])
        return
    columns = [[values if i == 1 else torch.ops.aten.index(tensor, places)] for i, tensor in enumerate(row)]
    update.run(columns)
    for i, tensor in enumerate(row):
        if i != 1:
            tensor.index_put_(places, columns[i][0])


def _block_size(param: Tensor) -> int:
    """Enough elements to pay for waking threads at each operator, and few enough for the last-level cache."""
    if is_half(param):  # Every column gets a widened copy.
        return 131072 if param.is_cpu else 1048576
    return (2097152 if param.is_cpu else 4194304) // param.element_size()


def _step_blocks(update: Update, row: list[Tensor], limit: int) -> None:
    """Cuts a large tensor, so that temporaries stay in cache and memory is crossed once."""
    if all([tensor.is_contiguous() for tensor in row]):
        row = [tensor.view(-1) for tensor in row]
    param, dim = row[0], 0
    for other in range(param.dim()):
        if param.size(other) > param.size(dim):
            dim = other
    length = max(1, limit * param.size(dim) // param.numel())
    for start in range(0, param.size(dim), length):
        update.run([[tensor.narrow(dim, start, min(length, param.size(dim) - start))] for tensor in row])


def _step_loose(
    update: Update, store: Store, indices: list[int], grads: list[Tensor | None], bump: bool
) -> None:
    limit = _block_size(store.params[indices[0]])
    waiting: list[list[Tensor]] = []
    size = 0
    for index in indices:
        param, grad, state = store.params[index], grads[index], store.state[index]
        assert grad is not None
        row = [param if bump else param.data, grad] + [state[key] for key in update.keys]
        if bump and update.fused is not None:  # torch's fused operators leave the version as it was.
            param.as_strided([0], [1]).zero_()
        if grad.is_sparse:
            _step_rows(update, row)
        elif not store.traits.elementwise or store.tied[index]:
            update.run([[tensor] for tensor in row])
        else:
            cost = 0 if update.needs_no_temporaries([[tensor] for tensor in row]) else param.numel()
            if cost > limit:
                _step_blocks(update, row, limit)
            else:
                # One tensor that cannot be fused would send those that wait with it down the slow path.
                if len(waiting) > 0 and (size + cost > limit or (size == 0) != (cost == 0)):
                    update.run(waiting)
                    waiting.clear()
                    size = 0
                for i, tensor in enumerate(row):
                    if i == len(waiting):
                        waiting.append([tensor])
                    else:
                        waiting[i].append(tensor)
                size += cost
    if len(waiting) > 0:
        update.run(waiting)


def _present(grads: list[Tensor | None], indices: list[int]) -> list[int]:
    present: list[int] = []
    for index in indices:
        if grads[index] is not None:
            present.append(index)
    return present


def _sum_of_squares(tensors: list[Tensor]) -> float:
    alike: dict[str, list[Tensor]] = {}
    for tensor in tensors:
        key = f"{tensor.device} {tensor.dtype}"
        # The CPU widens a half's whole tensor before it takes the norm.
        cut = tensor.is_cpu and is_half(tensor) and tensor.dim() > 0
        pieces = list(tensor.chunk(1 + tensor.numel() // 131072)) if cut else [tensor]
        if key not in alike:
            alike[key] = pieces
        else:
            alike[key].extend(pieces)
    total = 0.0
    for same in alike.values():
        norms = torch._foreach_norm(same, 2, torch.float32 if is_half(same[0]) else None)
        total += float(torch.stack(norms).cpu().double().square().sum())
    return total


def _in_inference_mode(store: Store) -> bool:
    return store.scalars.new_empty([0]).is_inference()


class Portable:
    """Keeps its batches from one step to the next, for as long as they hold."""

    def __init__(self) -> None:
        self.revision = -1
        self.planned_in_inference_mode = False
        self.cohorts: list[Cohort] = []
        self.packs: list[Pack] = []
        # The parameters in no pack, those of them that had a gradient, and those whose gradient was sparse.
        self.unpacked: list[int] = []
        self.loose: list[int] = []
        self.sparse: list[int] = []

    def is_current(self, store: Store) -> bool:
        """Tensors made in inference mode, as a plan's may be, cannot be written outside it."""
        usable = not self.planned_in_inference_mode or _in_inference_mode(store)
        return usable and self.revision == store.revision

    def screen(self, store: Store, grads: list[Tensor | None]) -> list[int]:
        """The gradients that it cannot vouch for."""
        holds = self.is_current(store)
        for pack in self.packs:
            holds = holds and pack.take(grads)
        if holds:
            return _present(grads, self.unpacked)
        self.revision = -1
        self.packs = self.packs[:0]
        return _present(grads, list(range(len(grads))))

    def sum_of_squares(self, grads: list[Tensor | None], indices: list[int] | None) -> float:
        values: list[Tensor] = []
        with torch.no_grad():
            for index in list(range(len(grads))) if indices is None else indices:
                grad = grads[index]
                if grad is not None:
                    values.append(as_real(grad._values() if grad.is_sparse else grad))
            total = _sum_of_squares(values)
        return total

    def holds(self, store: Store, indices: list[int], sparse: list[int]) -> bool:
        same = self.is_current(store) and self.loose == indices and self.sparse == sparse
        return same and all([cohort.is_uniform(store) for cohort in self.cohorts])

    def plan(self, store: Store, grads: list[Tensor | None], indices: list[int], packing: bool) -> None:
        everyone = indices.copy()
        for pack in self.packs:
            everyone.extend(pack.indices)
        everyone.sort()
        cohorts = split(store, everyone, grads, packing and store.traits.elementwise)
        packs: list[Pack] = []
        packed = [False] * len(grads)
        for cohort in cohorts:
            for pack in cohort.packs:
                pack.take(grads)
                packs.append(pack)
                for index in pack.indices:
                    packed[index] = True
        unpacked: list[int] = []
        for index, is_packed in enumerate(packed):
            if not is_packed:
                unpacked.append(index)
        self.cohorts, self.packs, self.unpacked = cohorts, packs, unpacked
        self.loose = _present(grads, unpacked) if packing else indices
        self.revision, self.planned_in_inference_mode = store.revision, _in_inference_mode(store)

    def apply(
        self,
        store: Store,
        rule: Rule,
        fused: Fused | None,
        grads: list[Tensor | None],
        indices: list[int],
        sparse: list[int],
        factor: float,
        bump_versions: bool,
        screened: bool,
    ) -> None:
        """Steps the parameters at `indices` and, if it has `screened` the gradients, those it vouched for."""
        with torch.no_grad():
            if not self.holds(store, indices, sparse):
                self.plan(store, grads, indices, screened)
                self.sparse = sparse
            for cohort in self.cohorts:
                scalars: list[float] = cohort.scalars.tolist()
                options = store.options[cohort.group]
                update = Update(rule, fused, cohort.keys, options, store.traits.scalar_names, scalars, factor)
                for pack in cohort.packs:
                    pack.step(update, bump_versions)
                if len(cohort.loose) > 0:
                    _step_loose(update, store, cohort.loose, grads, bump_versions)
                cohort.set_scalars(update.scalars())
