"""One rule with its parameters. A plain optimizer's engine has one part, and a combination's has several."""

import math
from typing import NamedTuple

from torch import Tensor, nn

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.control import Control
from scriptoptim.scripted.jit import export, interface
from scriptoptim.scripted.portable.plan import Work
from scriptoptim.scripted.protocols import (
    Adapting,
    Averaging,
    Fused,
    OnDevice,
    Protocol,
    Rule,
    Schedule,
    Search,
)
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.step import moving_average
from scriptoptim.scripted.step.counting import catch_up, count_idle
from scriptoptim.scripted.step.kernels import Kernels


class Share(NamedTuple):
    """A part's gradients, once they have been checked. The other lists hold parameters' indices."""

    grads: list[Tensor | None]
    # No kernel has vouched for their gradients.
    doubtful: list[int]
    lacking_state: list[int]
    sparse: list[int]


def _waited_for(factor: float, divisor: Tensor | None) -> float:
    return factor if divisor is None else factor / float(divisor)


@interface
class OptionalStages(Protocol):
    """The methods of `Part` that only some steps call.

    Inlined, they would double the time of a small step.
    """

    def try_groups(self) -> None:
        pass

    def sum_of_squares(self, grads: list[Tensor | None], nan_unless_finite: bool) -> float:
        pass

    def adapt(self, grads: list[Tensor | None], factor: float, divisor: Tensor | None) -> None:
        pass

    def advance_groups(self, totals: list[float]) -> None:
        pass

    def totals(self, grads: list[Tensor | None], factor: float) -> list[float]:
        pass

    def check_in_training(self) -> None:
        pass

    def set_averages_aside(self, grads: list[Tensor | None], new: list[int], steps: int) -> dict[int, Tensor]:
        pass

    def mend_averages(self, aside: dict[int, Tensor], steps: int) -> None:
        pass

    def count_idle(self, grads: list[Tensor | None]) -> None:
        pass

    def advance_schedule(self) -> None:
        pass

    def begin_early(self) -> None:
        pass

    def check_not_stepped(self, grads: list[Tensor | None]) -> None:
        pass

    def note_early(self, grads: list[Tensor | None], natively: int, portably: int) -> None:
        pass

    def end_early(self) -> None:
        pass


class Part:
    """Its methods are the stages of a step, and are called under the engine's lock.

    `adapting` and `averaging` are `rule` again, if it has their methods.
    """

    def __init__(
        self,
        store: Store,
        rule: Rule,
        fused: Fused | None,
        search: Search | None,
        adapting: Adapting | None,
        averaging: Averaging | None,
        schedule: Schedule | None,
    ) -> None:
        self.store = store
        self.rule = rule
        self.fused = fused
        self.search = search
        self.adapting = adapting
        self.averaging = averaging
        self.schedule = schedule
        self.kernels = Kernels()

    def each_once(self, grads: list[Tensor | None]) -> list[Tensor | None]:
        """In a norm a parameter counts once, however often it is listed."""
        if len(self.store.repeats) > 0:
            grads = grads.copy()
            for index in self.store.repeats:
                grads[index] = None
        return grads

    def try_groups(self) -> None:
        """Raises now what `adapt` would, when other parts may have stepped."""
        adapting = self.adapting
        if adapting is not None:
            adapting._advance_groups([], [options.copy() for options in self.store.options])

    def sum_of_squares(self, grads: list[Tensor | None], nan_unless_finite: bool) -> float:
        grads, native, total = self.each_once(grads), self.kernels.native, 0.0
        if native is None:
            rest = list(range(len(grads)))
        else:
            total, rest = native.sum_of_squares(grads)
        if len(rest) > 0:
            for norm in self.kernels.portable.norms(grads, rest):
                total += float(norm) ** 2
        # Finite gradients can overflow it too.
        if nan_unless_finite and math.isinf(total) and not self.kernels.checks.all_finite(grads):
            total = math.nan
        return total

    def adapt(self, grads: list[Tensor | None], factor: float, divisor: Tensor | None) -> None:
        none: list[float] = []
        self.advance_groups(none)
        if self.store.traits.sums_over_all:  # The sums wait for a GPU anyway.
            self.advance_groups(self.totals(grads, _waited_for(factor, divisor)))

    def advance_groups(self, totals: list[float]) -> None:
        adapting = self.adapting
        assert adapting is not None
        adapting._advance_groups(totals, self.store.options)
        self.store.options_revision += 1

    def totals(self, grads: list[Tensor | None], factor: float) -> list[float]:
        native, adapting = self.kernels.native, self.adapting
        assert adapting is not None
        totals: list[float] = []
        if native is None:
            rest = list(range(len(grads)))
        else:
            totals, rest = native.totals(self.store, grads, factor)
        return self.kernels.portable.totals(self.store, adapting, grads, rest, factor, totals)

    def check_in_training(self) -> None:
        moving_average.check_in_training(self.store)

    def set_averages_aside(self, grads: list[Tensor | None], new: list[int], steps: int) -> dict[int, Tensor]:
        return moving_average.set_aside(self.store, grads, new, steps)

    def mend_averages(self, aside: dict[int, Tensor], steps: int) -> None:
        moving_average.mend(self.store, aside, steps)

    def count_idle(self, grads: list[Tensor | None]) -> None:
        if self.store.traits.counts_every_step:
            count_idle(self.store, grads)
        if self.store.traits.keeps_average:
            moving_average.follow_idle(self.store, grads)

    def advance_schedule(self) -> None:
        schedule = self.schedule
        if schedule is not None:
            zeros = self.store.zero_options()
            schedule.advance(self.store.options)
            self.store.options_changed(zeros)

    def begin_early(self) -> None:
        """What a step does once, before it writes any parameter."""
        if self.kernels.early is None:
            if self.adapting is not None:
                none: list[float] = []
                self.advance_groups(none)
            if self.store.traits.counts_every_step:
                catch_up(self.store, list(range(len(self.store.params))))
            stepped = {0: self.store.scalars}
            stepped.clear()  # One that is built empty would be a shared constant.
            self.kernels.early, self.kernels.last_step = stepped, (0, 0)

    def check_not_stepped(self, grads: list[Tensor | None]) -> None:
        early = self.kernels.early
        assert early is not None
        for index in early.keys():
            if index < len(grads) and grads[index] is not None:
                raise RuntimeError(
                    f"with in_backward, parameter {self.store.label(index)} has been stepped, and has a "
                    + "gradient again: give none after backward, and under DDP call opt.follow(model) first"
                )

    def note_early(self, grads: list[Tensor | None], natively: int, portably: int) -> None:
        early, before = self.kernels.early, self.kernels.last_step
        assert early is not None
        for index, grad in enumerate(grads):
            if grad is not None:
                early[index] = self.store.params[index]
        self.kernels.last_step = (before[0] + natively, before[1] + portably)

    def end_early(self) -> None:
        early = self.kernels.early
        if early is not None:
            self.kernels.early = None
            store = self.store
            stepped: list[Tensor | None] = []
            for index in range(len(store.params)):
                stepped.append(early.get(index))
            self.count_idle(stepped)
            for index, state in enumerate(store.state if store.traits.counts_every_step else store.state[:0]):
                if len(state) == 0 and float(store.scalars[index][0]) == 1.0:  # `opt.state` now shows it.
                    store.revision += 1
                    store.touch(index)

    def check(self, control: Control, grads: list[Tensor | None], may_capture: bool) -> Share:
        """Raises on invalid input."""
        store, kernels = self.store, self.kernels
        if self.search is not None:
            raise RuntimeError(
                f"{store.traits.name} evaluates the loss itself: use step(closure) or a job's train_step"
            )
        if not (store.scalars.is_cpu or kernels.counts_on_gpu):  # Loading onto a device moves every tensor.
            store.scalars = store.scalars.cpu()
            store.revision += 1
        native = kernels.native
        doubtful = (
            kernels.portable.screen(store, grads)
            if native is None
            else native.screen(store, grads, may_capture)
        )
        if len(doubtful) == 0:
            return Share(grads, doubtful, doubtful, doubtful)
        grads, lacking, sparse = kernels.checks.check(
            store, self.rule, kernels.schemas, grads, doubtful, control.needs_norm
        )
        return Share(grads, doubtful, lacking, sparse)

    def make_state(self, indices: list[int]) -> None:
        if len(indices) > 0:
            kernels = self.kernels
            kernels.checks.complete(self.store, self.rule, kernels.schemas, indices, kernels.early is None)

    def apply(
        self, share: Share, factor: float, divisor: Tensor | None, bump_versions: bool
    ) -> tuple[int, int]:
        """Steps on the gradients times `factor`, or over `divisor`, which is on a GPU.

        The native kernel takes what it can prove safe, and the portable one the rest. Returns their counts.
        """
        store, native = self.store, self.kernels.native
        natively, portably, rest = -1, 0, share.doubtful
        if native is not None:
            if divisor is not None:
                no_rates: list[Tensor | None] = []
                given, rest = OnDevice(no_rates, divisor, None), rest[:0]
                natively = native.step_on_gpu(
                    store, share.grads, None, False, 1.0, bump_versions, given, False
                )
            if natively < 0:
                natively, rest = native.apply(store, share.grads, _waited_for(factor, divisor), bump_versions)
        if native is None or len(rest) > 0:
            overlapping = rest[:0] if native is None else native.overlapping()
            work = Work(share.grads, rest, share.sparse, overlapping, native is None)
            portably = self.kernels.portable.apply(
                store, self.rule, self.fused, work, factor, divisor, bump_versions
            )
        return max(natively, 0), portably


def optional(part: Part) -> OptionalStages:
    """The part itself, by way of a list, in which the compiler loses sight of its type."""
    stages: list[OptionalStages] = []
    stages.append(part)
    return stages.pop()


class RuleGraph(nn.Module):
    """Holds a rule by its own type and not by the interface, so that its graph can be inlined."""

    defaults: dict[str, float]

    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self.concrete_rule = rule
        # Those of a user's rule, which the generator tries `init` with.
        self.defaults = dict(getattr(rule, "_defaults", {}))

    @export
    def _init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        """Tells the generator the shapes of the state."""
        return self.concrete_rule.init(param, options)

    @export
    def _update(self, batch: Batch, options: dict[str, float]) -> None:
        """Never called: this graph is what a native kernel is generated from and keyed by."""
        if hasattr(self.concrete_rule, "_measure_all"):
            batch.totals = self.concrete_rule._measure_all(batch, options)
        self.concrete_rule.update(batch, options)


class PartModule(RuleGraph):
    """A part as hosts see it. Unlike a script class, a module can be handed from Python to another engine."""

    def __init__(self, rule: Rule, part: Part) -> None:
        super().__init__(rule)
        self.part = part


class AveragedPartModule(PartModule):
    """Its graphs are those of `AveragedRule`, with the rule inlined."""

    @export
    def _init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return moving_average.with_average(self.concrete_rule.init(param, options), param, options)

    @export
    def _update(self, batch: Batch, options: dict[str, float]) -> None:
        if hasattr(self.concrete_rule, "_measure_all"):
            batch.totals = self.concrete_rule._measure_all(batch, options)
        self.concrete_rule.update(batch, options)
        moving_average.follow(batch, options)
