"""The kernel made of stock operators."""

import torch
from torch import Tensor

from scriptoptim.scripted.portable.compact import converter
from scriptoptim.scripted.portable.counted import step_counted
from scriptoptim.scripted.portable.loose import step_loose
from scriptoptim.scripted.portable.norm import norms_by_kind
from scriptoptim.scripted.portable.pack import Pack
from scriptoptim.scripted.portable.plan import Cohort, Work, planner
from scriptoptim.scripted.portable.totals import Measuring
from scriptoptim.scripted.portable.update import RuleCalls, Update
from scriptoptim.scripted.protocols import Adapting, Fused, OnDevice, Rule
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.tensors import as_real, in_inference_mode, is_half


def _has_halves(store: Store, cohort: Cohort) -> bool:
    index = cohort.loose[0] if len(cohort.loose) > 0 else cohort.packs[0].indices[0]
    return is_half(store.params[index]) or any([is_half(value) for value in store.state[index].values()])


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
        # The parameters in no pack, and those of them that had a gradient. Then the rest of what was planned
        # for.
        self.unpacked: list[int] = []
        self.loose: list[int] = []
        self.sparse: list[int] = []
        self.overlapping: list[int] = []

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

    def norms(self, grads: list[Tensor | None], indices: list[int]) -> list[Tensor]:
        """The norm of these gradients is that of the results."""
        values: list[Tensor] = []
        with torch.no_grad():
            for index in indices:
                grad = grads[index]
                if grad is not None:
                    values.append(as_real(grad._values() if grad.is_sparse else grad))
            norms = norms_by_kind(values)
        return norms

    def totals(
        self,
        store: Store,
        adapting: Adapting,
        grads: list[Tensor | None],
        indices: list[int],
        factor: float,
        others: list[float],
    ) -> list[float]:
        """`others` are the sums over the other parameters, or empty."""
        measuring, none = Measuring(adapting), indices[:0]
        with torch.no_grad():
            for cohort in self.planner.split(store, Work(grads, _present(grads, indices), none, none, False)):
                update = Update(
                    RuleCalls(measuring, None, store, cohort.group, cohort.keys, cohort.scalars, factor, None)
                )
                update.writes = False
                step_loose(update, self.compact, store, cohort.loose, grads, False)
        return measuring.added_to(others)

    def holds(self, store: Store, work: Work) -> bool:
        same = (
            self.loose == work.indices and self.sparse == work.sparse and self.overlapping == work.overlapping
        )
        return same and self.is_current(store) and all([cohort.is_uniform(store) for cohort in self.cohorts])

    def plan(self, store: Store, work: Work) -> None:
        grads = work.grads
        if store.scalars.is_inference() and not in_inference_mode(store.scalars):
            store.scalars = store.scalars.clone()
            store.revision += 1
        everyone = work.indices.copy()
        for pack in self.packs:
            everyone.extend(pack.indices)
        everyone.sort()
        cohorts = self.planner.split(
            store, Work(grads, everyone, work.sparse, work.overlapping, work.screened)
        )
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
        self.loose = _present(grads, unpacked) if work.screened else work.indices
        self.sparse, self.overlapping = work.sparse, work.overlapping
        self.revision, self.planned_in_inference_mode = store.revision, in_inference_mode(store.scalars)

    def apply(
        self,
        store: Store,
        rule: Rule,
        fused: Fused | None,
        work: Work,
        factor: float,
        divisor: Tensor | None,
        bump_versions: bool,
    ) -> int:
        """Returns the number of parameters that it has stepped."""
        count = 0
        with torch.no_grad():
            if not self.holds(store, work):
                self.plan(store, work)
            for cohort in self.cohorts:
                update = Update(
                    RuleCalls(rule, fused, store, cohort.group, cohort.keys, cohort.scalars, factor, divisor)
                )
                update.writes = not store.traits.only_measures
                if update.stochastic and update.options.get("state_dtype", 0.0) == 0.0:
                    update.compact = _has_halves(store, cohort)
                for pack in cohort.packs:
                    pack.step(update, self.compact, bump_versions)
                if len(cohort.loose) > 0:
                    step_loose(update, self.compact, store, cohort.loose, work.grads, bump_versions)
                cohort.set_scalars(update.parts.scalars())
                count += len(cohort.rows)
        return count

    def step_counted(self, store: Store, fused: Fused, grads: list[Tensor | None], given: OnDevice) -> int:
        with torch.no_grad():
            count = step_counted(store, fused, grads, given)
        for pack in self.packs:
            pack.grads = pack.grads[:0]
        return count
