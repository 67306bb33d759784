"""A step in phases, between which Python lets the ranks talk. No artifact holds these modules."""

import torch
from torch import Tensor, nn

from scriptoptim.scripted.engine import Engine
from scriptoptim.scripted.jit import export
from scriptoptim.scripted.part import Part, optional
from scriptoptim.scripted.state.codes import scale_key, scales_of
from scriptoptim.scripted.state.converting import allocate
from scriptoptim.scripted.state.making import layout_of, no_state
from scriptoptim.scripted.state.schema import shape_of
from scriptoptim.scripted.state.shards import Shard
from scriptoptim.scripted.state.store import Layout
from scriptoptim.scripted.step.counting import catch_up
from scriptoptim.scripted.step.local_step import decide, note_stepped


class Phases(nn.Module):
    """Those of an engine of one part. It takes no lock: the engine refuses a step of its own meanwhile."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine

    def _part(self) -> Part:
        return self.engine._parts()[0]

    @export
    def check(self, grads: list[Tensor | None]) -> list[int]:
        """Raises on invalid input. Returns the parameters whose state may be lacking."""
        optional(self._part()).try_groups()
        optional(self._part()).check_in_training()
        if self._part().kernels.early is not None:
            optional(self._part()).check_not_stepped(grads)
        return self._part().check(self.engine.shared.control, grads, False).lacking_state

    @export
    def decide(self, sum_of_squares: float, grad_scale: float) -> float | None:
        """For all parts: what the gradients are multiplied by, or None to skip the step."""
        shared = self.engine.shared
        factor = decide(shared.control, self.engine._parts(), sum_of_squares, grad_scale)
        if shared.gpu.is_used:
            shared.gpu.steps.note_cpu_step(shared.control)
        return factor

    @export
    def room_for_lacking(self, index: int) -> dict[str, Tensor]:
        part, room = self._part(), no_state(1)[0]
        store, param = part.store, part.store.params[index]
        for entry in part.kernels.schemas.of(store, part.rule, index, store.options[store.groups[index]]):
            if entry.name not in store.state[index]:
                like = param if entry.shape is None else param.new_empty(shape_of(entry, param))
                allocate(store, index, entry, like, room)
        return room

    @export
    def make_state(self, indices: list[int], made: dict[int, dict[str, Tensor]]) -> None:
        """`made` has the entries that a shard cannot make alone."""
        store = self._part().store
        if store.traits.counts_every_step and self._part().kernels.early is None:
            catch_up(store, indices)
        store.revision += 1
        for index, entries in made.items():
            store.state[index].update(entries)
            store.touch(index)
        self._part().make_state(indices)

    @export
    def in_use(self, indices: list[int]) -> list[dict[str, Tensor]]:
        """The entries that a step reads, and their scales."""
        store, states = self._part().store, no_state(len(indices))
        for index, state in zip(indices, states):
            layout = store.layouts[index]
            assert layout is not None
            for key in layout.keys:
                state[key], scales = store.state[index][key], scales_of(store.state[index], key)
                if scales is not None:
                    state[scale_key(key)] = scales
        return states

    @export
    def scalars(self) -> Tensor:
        return self._part().store.scalars

    @export
    def advance_groups(self, totals: list[float]) -> None:
        optional(self._part()).advance_groups(totals)

    @export
    def totals(self, grads: list[Tensor | None], factor: float) -> list[float]:
        share = self._part().check(self.engine.shared.control, grads, False)
        return optional(self._part()).totals(share.grads, factor)

    @export
    def set_averages_aside(self, grads: list[Tensor | None], new: list[int]) -> dict[int, Tensor]:
        return optional(self._part()).set_averages_aside(grads, new, self.engine.shared.control.steps)

    @export
    def apply_to(self, grads: list[Tensor | None], factor: float) -> tuple[int, int]:
        """Returns how many parameters each kernel has stepped."""
        part = self._part()
        share = part.check(self.engine.shared.control, grads, False)
        return part.apply(share, factor, None, not part.store.traits.only_measures)

    @export
    def begin_early(self) -> None:
        optional(self._part()).begin_early()

    @export
    def note(
        self, grads: list[Tensor | None], natively: int, portably: int, aside: dict[int, Tensor]
    ) -> None:
        note_stepped(self._part(), grads, natively, portably)
        optional(self._part()).mend_averages(aside, self.engine.shared.control.steps)

    @export
    def finish(self, is_last: bool) -> None:
        optional(self._part()).end_early()
        optional(self._part()).advance_schedule()
        self.engine.shared.control.steps += int(is_last)


class Deputy(Phases):
    """An engine that steps other tensors in the places of another's parameters, with that one's options."""

    def __init__(self, engine: Engine, principal: Engine) -> None:
        super().__init__(engine)
        self.principal = principal

    @export
    def take(
        self, params: dict[int, Tensor], states: dict[int, dict[str, Tensor]], more_scalars: Tensor | None
    ) -> None:
        """It lets go of those that it had. A state is taken to be complete, unless `states` lacks it."""
        store, theirs = self._part().store, self.principal._parts()[0].store
        count, nothing = len(theirs.params), torch.empty([0], device=theirs.scalars.device)
        store.params, store.state = [params.get(index, nothing) for index in range(count)], no_state(count)
        layouts: list[Layout | None] = []
        shards: dict[int, Shard] = {}
        for index in range(count):
            layouts.append(None)
            if index in states:
                state, keys = states[index], list(states[index].keys())
                for key in state.keys():
                    if scales_of(state, key) is not None:
                        keys.remove(scale_key(key))
                store.state[index], layouts[index] = state, layout_of(params[index], state, keys)
            elif index in params:
                shard = theirs.shards[index]
                shards[index] = Shard(shard.whole_shape, shard.codable, shard.axes, shard.cuts[:0])
        store.layouts, store.shards, store.settings = layouts, shards, theirs.settings
        store.options, store.groups, store.names = theirs.options, theirs.groups, theirs.names
        store.tied, store.firsts, store.first_position = theirs.tied, theirs.firsts, theirs.first_position
        store.scalars = (
            theirs.scalars.clone() if more_scalars is None else torch.cat([theirs.scalars, more_scalars], 1)
        )
        store.stamps = [0] * count
        store.revision += 1
        store.options_revision += 1
        # The kernels keep the tensors that they saw last.
        none: list[Tensor | None] = [None for _ in range(count)]
        self._part().check(self.engine.shared.control, none, False)
