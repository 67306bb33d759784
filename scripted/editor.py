"""The modules through which the Python class and the SDK work on an engine. No artifact holds them.

Python gets only copies of a module's lists, dicts and objects, so every change is a method.
"""

from torch import Tensor, nn

from scriptoptim.scripted import snapshot
from scriptoptim.scripted.engine import Engine
from scriptoptim.scripted.jit import export
from scriptoptim.scripted.part import Part
from scriptoptim.scripted.protocols import OnDevice, Schedule
from scriptoptim.scripted.state.arranging import Arrangement, arrange
from scriptoptim.scripted.state.making import check_state
from scriptoptim.scripted.state.shards import Shard
from scriptoptim.scripted.step import dispatch
from scriptoptim.scripted.step.checks import check_param


def _revision(parts: list[Part]) -> int:
    total = 0
    for part in parts:
        total += part.store.revision + part.store.options_revision
    return total


def _has_moved(parts: list[Part]) -> bool:
    moved = False
    for part in parts:
        native = part.kernels.native
        moved = moved or (native is not None and native.has_moved())
    return moved


def _gathered(parts: list[Part]) -> list[Tensor | None]:
    """The parameters' `.grad`. Every part must be native."""
    grads: list[Tensor | None] = []
    for part in parts:
        native = part.kernels.native
        assert native is not None
        grads = native.gather(part.store) if len(grads) == 0 else grads + native.gather(part.store)
    return grads


class Stepper(nn.Module):
    """The steps that only Python takes, for an engine of any number of parts."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine

    @export
    def revision(self) -> int:
        """It rises when a tensor is replaced or an option changes."""
        return _revision(self.engine._parts())

    @export
    def step_unlocked(self, grads: list[Tensor | None] | None, grad_scale: float) -> int:
        """For an engine that only Python has, under a lock of its own. Ours is a tenth of a small step.

        With no `grads`, on `.grad`. Returns `revision` or, having done nothing, -1 if `has_moved`.
        """
        shared, parts, revision = self.engine.shared, self.engine._parts(), -1
        if not _has_moved(parts):
            dispatch.step(
                shared.control,
                parts,
                shared.gpu,
                _gathered(parts) if grads is None else grads,
                None,
                grad_scale,
                True,
            )
            revision = _revision(parts)
        return revision

    @export
    def step(self, grads: list[Tensor | None] | None, grad_scale: float) -> int:
        with self.engine.shared.lock:
            revision = self.step_unlocked(grads, grad_scale)
        return revision

    @export
    def has_moved(self) -> bool:
        """Whether a tensor that `watch` was given has other memory now."""
        with self.engine.shared.lock:
            moved = _has_moved(self.engine._parts())
        return moved

    @export
    def counted_step(
        self,
        grads: list[Tensor | None] | None,
        rates: list[Tensor | None],
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
        capturing: bool,
    ) -> None:
        shared, parts, given = (
            self.engine.shared,
            self.engine._parts(),
            OnDevice(rates, grad_scale, found_inf),
        )
        with shared.lock:
            shared.gpu.is_used = True
            shared.gpu.steps.counted_step(
                shared.control, parts, _gathered(parts) if grads is None else grads, given, capturing
            )

    @export
    def number_parameters(self) -> None:
        """Through all parts, for messages and for random bits."""
        first = 0
        with self.engine.shared.lock:
            for part in self.engine._parts():
                if part.store.first_position != first:
                    part.store.first_position = first
                    part.store.revision += 1
                first += len(part.store.params)

    @export
    def settle(self) -> None:
        with self.engine.shared.lock:
            self.engine._settle()


class Editor(Stepper):
    """For an engine of one part."""

    def _part(self) -> Part:
        return self.engine._parts()[0]

    @export
    def get_settings(self) -> dict[str, float]:
        with self.engine.shared.lock:
            settings = self.engine.shared.control.settings.copy()
            settings.update(self._part().store.settings)
        return settings

    @export
    def configure(self, settings: dict[str, float]) -> None:
        control, part = self.engine.shared.control, self._part()
        with self.engine.shared.lock:
            for name, value in settings.items():
                if name in control.settings:
                    control.set(name, value)
                elif part.store.settings[name] != value:  # It may change the state's entries.
                    part.store.settings[name] = value
                    part.store.forget_layouts()
                    part.kernels.schemas.known.clear()

    @export
    def set_schedule(self, schedule: Schedule | None) -> None:
        """It begins with no groups: add them again."""
        with self.engine.shared.lock:
            self._part().schedule = schedule

    @export
    def add_groups(self, first: int, groups: list[dict[str, float]]) -> None:
        """They replace any from number `first` on. A schedule sets their first rates."""
        store, schedule = self._part().store, self._part().schedule
        with self.engine.shared.lock:
            options = store.options[:first]
            for group in groups:
                options.append(group)
                if schedule is not None:
                    schedule.add_group(options)
            store.options = options
            store.options_revision += 1

    @export
    def change_options(self, changes: dict[int, dict[str, float]]) -> int:
        """Returns how far that has raised `revision`."""
        with self.engine.shared.lock:
            before = self.revision()
            self._part().store.change_options(changes)
            rise = self.revision() - before
        return rise

    @export
    def get_options(self) -> tuple[list[dict[str, float]], int, int, dict[str, list[float]] | None]:
        """The options, the revision of the tensors, `revision`, and with a schedule the progress."""
        part = self._part()
        with self.engine.shared.lock:
            progress: dict[str, list[float]] | None = None
            if part.schedule is not None:
                progress = snapshot.get_progress(self.engine.shared.control, part)
            result = (
                [group.copy() for group in part.store.options],
                part.store.revision,
                self.revision(),
                progress,
            )
        return result

    @export
    def arrange(self, arrangement: Arrangement) -> Tensor:
        """Returns the table of scalars."""
        schedule = self._part().schedule
        with self.engine.shared.lock:
            arrange(self._part().store, arrangement)
            if schedule is not None:
                schedule.keep_groups(arrangement.group_count)
        return self._part().store.scalars

    @export
    def watch(self, tensors: list[Tensor]) -> None:
        native = self._part().kernels.native
        if native is not None:
            with self.engine.shared.lock:
                native.watch(tensors)

    @export
    def get_tensors(self, since: int) -> tuple[dict[int, dict[str, Tensor]], Tensor]:
        """The states that have got other tensors after the revision `since`, and the table of scalars.

        Call it outside inference mode: it replaces state that was made there, which user code could not
        write.
        """
        store = self._part().store
        with self.engine.shared.lock:
            states: dict[int, dict[str, Tensor]] = {}
            for index, stamp in enumerate(store.stamps):
                if stamp > since and store.firsts[index] == index:
                    for key, value in store.state[index].items():
                        if value.is_inference():
                            store.state[index][key] = value.clone()
                            store.revision += 1
                    states[index] = store.state[index].copy()
            result = states, store.scalars
        return result

    @export
    def start(
        self,
        params: list[Tensor],
        groups: list[int],
        names: list[str],
        options: list[dict[str, float]],
        eager: bool,
    ) -> None:
        """For the SDK, whose parameters never change.

        Raises now what the first step would for one of them.
        """
        self.add_groups(0, options)
        store, places, count = self._part().store, list(range(len(params))), len(params)
        shards: dict[int, Shard] = {}
        edits: dict[int, dict[str, Tensor]] = {}
        self.arrange(
            Arrangement(
                1,
                params,
                places,
                groups,
                names,
                [False] * count,
                shards,
                len(options),
                [-1] * count,
                edits,
                store.scalars,
                False,
            )
        )
        steppable: list[int] = []
        for index, param in enumerate(params):
            if param.is_floating_point() or param.is_complex():  # No other gets a gradient.
                check_param(store, index)
                steppable.append(index)
        self.engine.use_average(False)
        if eager and not store.traits.keeps_average:
            self.make_state(steppable)

    @export
    def make_state(self, indices: list[int]) -> None:
        """Makes the state now that the first step would make."""
        part = self._part()
        with self.engine.shared.lock:
            for index in indices:
                check_param(part.store, index)
                check_state(part.store, part.rule, part.kernels.schemas, index)
            part.make_state(indices)

    @export
    def whole_shapes(self, index: int) -> dict[str, list[int]]:
        """Of a shard's entries of state."""
        part, shapes = self._part(), {"": [index]}
        shapes.clear()
        with self.engine.shared.lock:
            store = part.store
            for entry in part.kernels.schemas.of_whole(
                store, part.rule, index, store.options[store.groups[index]]
            ):
                shape = entry.shape
                shapes[entry.name] = store.shards[index].whole_shape if shape is None else shape
        return shapes

    @export
    def get_progress(self) -> dict[str, list[float]]:
        with self.engine.shared.lock:
            self.engine._settle()
            progress = snapshot.get_progress(self.engine.shared.control, self._part())
        return progress

    @export
    def resume(self, progress: dict[str, list[float]], scalars: Tensor | None = None) -> None:
        """Takes this very table, which other processes may share."""
        store = self._part().store
        with self.engine.shared.lock:
            self.engine._settle()
            snapshot.set_progress(self.engine.shared.control, self._part(), progress)
            store.options_revision += 1
            if scalars is not None:
                store.scalars = scalars
                store.revision += 1

    @export
    def load(
        self,
        state: list[dict[str, Tensor]],
        scalars: Tensor,
        options: list[dict[str, float]],
        progress: dict[str, list[float]],
    ) -> None:
        with self.engine.shared.lock:
            self.engine._settle()
            snapshot.load(
                self.engine.shared.control,
                [self._part()],
                [snapshot.Saved(state, scalars, options, progress)],
            )
