"""The module that an optimizer's artifact holds."""

import math

import torch
from torch import Tensor

from scriptoptim.scripted import snapshot
from scriptoptim.scripted.checks import check_count, check_param
from scriptoptim.scripted.jit import export
from scriptoptim.scripted.kernels import Kernels
from scriptoptim.scripted.local_step import check, local_step, measure, summed
from scriptoptim.scripted.protocols import Fused, Rule, Schedule, Search
from scriptoptim.scripted.rule_graph import RuleGraph
from scriptoptim.scripted.search_step import search_step
from scriptoptim.scripted.state import check_state, complete, no_state
from scriptoptim.scripted.store import Store
from scriptoptim.scripted.tensors import difference, vector

FORMAT = 1


class Engine(RuleGraph):
    """A rule and its store. Every method holds the engine's lock, so any thread may call any of them."""

    rule: Rule
    fused: Fused | None
    search: Search | None
    schedule: Schedule | None
    host_state: dict[str, Tensor]

    def __init__(
        self, store: Store, rule: Rule, fused: Fused | None, search: Search | None, schedule: Schedule | None
    ) -> None:
        super().__init__(rule)
        self.format = FORMAT
        self.torch_version = str(torch.__version__)
        self.host_state = {}
        self.store = store
        self.rule = rule
        self.fused = fused
        self.search = search
        self.schedule = schedule
        self.kernels = Kernels()

    @export
    def step(self, grads: list[Tensor | None]) -> bool:
        return self._step(grads, None, 1.0, True)

    @export
    def params(self) -> list[Tensor]:
        with self.kernels:
            params = self.store.params.copy()
        return params

    @export
    def bind(self, params: list[Tensor]) -> None:
        with self.kernels:
            check_count(self.store, len(params), "tensors")
            for index, param in enumerate(params):
                found = difference(param, self.store.params[index], "the parameter")
                if found != "":
                    raise ValueError(f"tensor {self.store.label(index)} {found}")
            self.store.params = params.copy()
            self.store.forget_layouts()

    @export
    def get_option(self, group: int, name: str) -> float:
        with self.kernels:
            value = self.store.option(group, name)
        return value

    @export
    def set_option(self, group: int, name: str, value: float) -> None:
        self.get_option(group, name)
        if math.isnan(value):
            raise ValueError(f"option '{name}' cannot be NaN")
        self._set_options(group, {name: value})

    @export
    def get_state(self) -> dict[str, Tensor]:
        with self.kernels:
            state = snapshot.get_state(self.store, self.schedule)
        return state

    @export
    def set_state(self, state: dict[str, Tensor]) -> None:
        with self.kernels:
            snapshot.set_state(self.store, self.rule, self.schedule, state, self.kernels.native is None)

    @export
    def report(self, metric: float) -> None:
        schedule = self.schedule
        if schedule is None:
            raise RuntimeError("there is no schedule to report a metric to")
        with self.kernels:
            zeros = self.store.zero_options()
            schedule.report(metric, self.store.options)
            self.store.options_changed(zeros)

    @export
    def describe(self) -> str:
        kernel = "portable" if self.kernels.native is None else "native"
        with self.kernels:
            text = snapshot.describe(self.store, self.schedule, self.format, self.torch_version, kernel)
        return text

    # For every host.

    @export
    def _measure(self, grads: list[Tensor | None]) -> float:
        """Checks the gradients and returns this engine's share of the sum of squares that `_step` takes."""
        self._refuse_search()
        with self.kernels:
            _, _, sparse = check(self.store, self.rule, self.kernels, grads)
            total = measure(self.store, self.kernels, summed(self.store, grads, sparse))
        return total

    @export
    def _step(
        self, grads: list[Tensor | None], sum_of_squares: float | None, grad_scale: float, bump_versions: bool
    ) -> bool:
        self._refuse_search()
        with self.kernels:
            stepped = local_step(
                self.store,
                self.rule,
                self.fused,
                self.schedule,
                self.kernels,
                grads,
                sum_of_squares,
                grad_scale,
                bump_versions,
            )
        return stepped

    @export
    def _search(self, loss: float, grads: list[Tensor | None], first: bool) -> bool:
        search = self.search
        assert search is not None
        with self.kernels:
            again = search_step(self.store, search, self.schedule, self.kernels, loss, grads, first)
        return again

    def _refuse_search(self) -> None:
        if self.search is not None:
            raise RuntimeError(
                f"{self.store.traits.name} evaluates the loss itself: use step(closure) or a job's train_step"
            )

    # For the Python face, which gets only copies of lists and dicts.

    @export
    def _step_from_grad(self) -> int:
        """A step from the parameters' `.grad`, with the native kernel attached. Returns `_revision`."""
        native = self.kernels.native
        assert native is not None
        with self.kernels:
            grads = native.gather(self.store)
            local_step(self.store, self.rule, self.fused, self.schedule, self.kernels, grads, None, 1.0, True)
        return self._revision()

    @export
    def _revision(self) -> int:
        return self.store.revision + self.store.options_revision

    @export
    def _get_options(self) -> tuple[list[dict[str, float]], int]:
        """The options, and the revision of what `_get_tensors` returns."""
        with self.kernels:
            result = [options.copy() for options in self.store.options], self.store.revision
        return result

    @export
    def _set_options(self, group: int, changes: dict[str, float]) -> int:
        """Returns how far that has raised `_revision`."""
        with self.kernels:
            before, zeros = self._revision(), self.store.zero_options()
            self.store.group(group).update(changes)
            self.store.options_changed(zeros)
            rise = self._revision() - before
        return rise

    @export
    def _add_group(self, options: dict[str, float]) -> None:
        schedule = self.schedule
        with self.kernels:
            groups = self.store.options + [options]
            if schedule is not None:
                schedule.add_group(groups)
            self.store.options = groups
            self.store.options_revision += 1

    @export
    def _set_params(
        self, params: list[Tensor], groups: list[int], names: list[str], tied: list[bool], group_count: int
    ) -> None:
        """Starts over with these parameters and no state."""
        with self.kernels:
            store = self.store
            store.params, store.groups, store.names, store.tied = params, groups, names, tied
            store.options = store.options[:group_count]
            store.scalars = store.first_scalars()
            store.state = no_state(len(params))
            store.layouts.clear()
            for _ in params:
                store.layouts.append(None)
            store.revision += 1

    @export
    def _get_tensors(self) -> tuple[list[dict[str, Tensor]], Tensor]:
        with self.kernels:
            result = [state.copy() for state in self.store.state], self.store.scalars
        return result

    @export
    def _adopt(self, indices: list[int], state: list[dict[str, Tensor]], scalars: list[list[float]]) -> None:
        """Takes these very tensors as the state. The next step checks them."""
        with self.kernels:
            for index, tensors, numbers in zip(indices, state, scalars):
                self.store.state[index] = tensors
                self.store.layouts[index] = None
                self.store.scalars[index] = vector(numbers)
            self.store.revision += 1

    @export
    def _distrust_state(self) -> None:
        """Has the next step look at every tensor of state again."""
        with self.kernels:
            self.store.forget_layouts()

    @export
    def _make_state(self, indices: list[int]) -> None:
        """Makes the state now that the first step would make."""
        with self.kernels:
            for index in indices:
                check_param(self.store, index)
                check_state(self.store, self.rule, index)
            complete(self.store, self.rule, indices, self.kernels.native is None)

    @export
    def _get_progress(self) -> dict[str, list[float]]:
        with self.kernels:
            progress = snapshot.get_progress(self.store, self.schedule)
        return progress

    @export
    def _resume(self, scalars: Tensor, progress: dict[str, list[float]]) -> None:
        """Takes this very table, which other processes may share."""
        with self.kernels:
            snapshot.set_progress(self.store, self.schedule, progress)
            self.store.scalars = scalars
            self.store.revision += 1

    @export
    def _load(
        self,
        state: list[dict[str, Tensor]],
        scalars: Tensor,
        options: list[dict[str, float]],
        progress: dict[str, list[float]],
    ) -> None:
        with self.kernels:
            pool = self.kernels.native is None
            snapshot.load(self.store, self.rule, self.schedule, state, scalars, options, progress, pool)
