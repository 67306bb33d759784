"""The kernel made of stock operators."""

import torch
from torch import Tensor

from scriptoptim.scripted.portable.compact import converter
from scriptoptim.scripted.portable.loose import step_loose
from scriptoptim.scripted.portable.norm import total_square
from scriptoptim.scripted.portable.pack import Pack
from scriptoptim.scripted.portable.plan import Cohort, planner
from scriptoptim.scripted.portable.totals import totals
from scriptoptim.scripted.portable.update import RuleCalls, Update
from scriptoptim.scripted.protocols import Adapting, Fused, Rule
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.tensors import as_real, in_inference_mode


def _present(grads: list[Tensor | None], indices: list[int]) -> list[int]:
    present: list[int] = []
    for index in indices:
        if grads[index] is not None:
            present.append(index)
    return present


class Portable:
    """Keeps its batches from one step to the next, for as long as they hold."""

    def __init__(self) -> None:
        self.compact = converter()
        self.planner = planner()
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
        usable = not self.planned_in_inference_mode or in_inference_mode(store.scalars)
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
            total = total_square(values)
        return total

    def totals(
        self, store: Store, adapting: Adapting, grads: list[Tensor | None], indices: list[int], factor: float
    ) -> list[float]:
        return totals(store, adapting, self.compact, grads, indices, factor)

    def holds(self, store: Store, indices: list[int], sparse: list[int]) -> bool:
        same = self.is_current(store) and self.loose == indices and self.sparse == sparse
        return same and all([cohort.is_uniform(store) for cohort in self.cohorts])

    def plan(self, store: Store, grads: list[Tensor | None], indices: list[int], screened: bool) -> None:
        if store.scalars.is_inference() and not in_inference_mode(store.scalars):
            store.scalars = store.scalars.clone()
            store.revision += 1
        everyone = indices.copy()
        for pack in self.packs:
            everyone.extend(pack.indices)
        everyone.sort()
        cohorts = self.planner.split(store, everyone, grads, screened)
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
        self.loose = _present(grads, unpacked) if screened else indices
        self.revision, self.planned_in_inference_mode = store.revision, in_inference_mode(store.scalars)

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
    ) -> int:
        """Steps the parameters at `indices` and, if it has `screened` the gradients, those it vouched for.

        Returns their number.
        """
        count = 0
        with torch.no_grad():
            if not self.holds(store, indices, sparse):
                self.plan(store, grads, indices, screened)
                self.sparse = sparse
            for cohort in self.cohorts:
                scalars: list[float] = cohort.scalars.tolist()
                options, names = store.options[cohort.group], store.traits.scalar_names
                update = Update(RuleCalls(rule, fused, cohort.keys, options, names, scalars, factor))
                for pack in cohort.packs:
                    pack.step(update, self.compact, bump_versions)
                if len(cohort.loose) > 0:
                    step_loose(update, self.compact, store, cohort.loose, grads, bump_versions)
                cohort.set_scalars(update.parts.scalars())
                count += len(cohort.rows)
        return count
