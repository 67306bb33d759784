"""The module that an optimizer's artifact holds."""

import math
from typing import cast

import torch
from torch import Tensor

from scriptoptim.scripted.jit import export
from scriptoptim.scripted.lock import Lock
from scriptoptim.scripted.protocols import Adapting, Averaging, Fused, Rule, Schedule, Search
from scriptoptim.scripted.rule_graph import RuleGraph
from scriptoptim.scripted.state import snapshot
from scriptoptim.scripted.state.arranging import arrange, tie_aliases
from scriptoptim.scripted.state.making import check_state, unpool
from scriptoptim.scripted.state.store import Recipe, Store
from scriptoptim.scripted.step import averages
from scriptoptim.scripted.step.capturable import capturable_step, settle
from scriptoptim.scripted.step.checks import check_param, check_replacements
from scriptoptim.scripted.step.kernels import Kernels, OnDevice
from scriptoptim.scripted.step.local_step import check, last_norm, local_step, measure, merge_sparse
from scriptoptim.scripted.step.search_step import search_step

FORMAT = 2


class Engine(RuleGraph):
    """A rule and its store. Every method holds the engine's lock, so any thread may call any of them."""

    rule: Rule
    fused: Fused | None
    search: Search | None
    adapting: Adapting | None
    averaging: Averaging | None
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
        self.adapting = cast("Adapting", rule) if hasattr(rule, "_advance_groups") else None
        self.averaging = cast("Averaging", rule) if hasattr(rule, "_moved_weights") else None
        self.schedule = schedule
        self.kernels = Kernels()
        self.lock = Lock()

    @export
    def step(self, grads: list[Tensor | None]) -> bool:
        return self._step(grads, None, 1.0, True)

    @export
    def params(self) -> list[Tensor]:
        with self.lock:
            params = self.store.params.copy()
        return params

    @export
    def eval_params(self) -> list[Tensor]:
        """The weights to evaluate and to deploy: `params()`, unless the rule keeps an average."""
        averaging = self.averaging
        with self.lock:
            params = (
                self.store.params.copy() if averaging is None else averages.averages(self.store, averaging)
            )
        return params

    @export
    def use_average(self, on: bool) -> None:
        """Puts `eval_params()` into the parameters, or puts back the weights that training goes on from."""
        averaging = self.averaging
        if averaging is not None:
            with self.lock:
                averages.use_average(self.store, averaging, on)

    @export
    def grad_norm(self) -> Tensor | None:
        """The last step's, before clipping. None if it took no norm."""
        with self.lock:
            norm = last_norm(self.store, self.kernels)
        return norm

    @export
    def bind(self, params: list[Tensor]) -> None:
        with self.lock:
            check_replacements(self.store, params)
            self.store.params = params.copy()
            self.store.forget_layouts()
            tie_aliases(self.store)

    @export
    def get_option(self, group: int, name: str) -> float:
        with self.lock:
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
        with self.lock:
            settle(self.store, self.kernels)
            state = snapshot.get_state(self.store, self.schedule)
        return state

    @export
    def set_state(self, state: dict[str, Tensor]) -> None:
        with self.lock:
            settle(self.store, self.kernels)
            pool = self.kernels.native is None
            snapshot.set_state(self.store, self.rule, self.kernels.schemas, self.schedule, state, pool)

    @export
    def report(self, metric: float) -> None:
        schedule = self.schedule
        if schedule is None:
            raise RuntimeError("there is no schedule to report a metric to")
        with self.lock:
            zeros = self.store.zero_options()
            schedule.report(metric, self.store.options)
            self.store.options_changed(zeros)

    @export
    def describe(self) -> str:
        kernel = "portable" if self.kernels.native is None else "native"
        with self.lock:
            settle(self.store, self.kernels)
            rule, schedule = self._rule_name(), self._schedule_name()
            text = snapshot.describe(
                self.store, rule, schedule, self.format, self.torch_version, kernel, self.kernels.last_step
            )
        return text

    # For every host.

    @export
    def _rule_name(self) -> str:
        return self.store.traits.name

    @export
    def _schedule_name(self) -> str:
        """Empty if there is none."""
        schedule = self.schedule
        return "" if schedule is None else schedule.name()

    @export
    def _param_names(self) -> list[str]:
        """Empty for a parameter that has none."""
        with self.lock:
            names = self.store.names.copy()
        return names

    @export
    def _recipe(self) -> Recipe:
        return self.store.recipe

    @export
    def _searches(self) -> bool:
        """Whether a step is made of calls to `_search`."""
        return self.search is not None

    @export
    def _sums_over_all(self) -> bool:
        """Whether the rule is wrong for an engine that has only a part of the parameters."""
        return self.store.traits.sums_over_all

    @export
    def _is_native(self) -> bool:
        return self.kernels.native is not None

    @export
    def _measure(self, grads: list[Tensor | None]) -> float:
        """Checks the gradients and returns this engine's share of the sum of squares that `_step` takes."""
        self._refuse_search()
        with self.lock:
            _, _, sparse = check(self.store, self.rule, self.kernels, grads)
            total = measure(self.store, self.kernels, merge_sparse(self.store, self.kernels, grads, sparse))
        return total

    @export
    def _step(
        self, grads: list[Tensor | None], sum_of_squares: float | None, grad_scale: float, bump_versions: bool
    ) -> bool:
        self._refuse_search()
        with self.lock:
            stepped = local_step(
                self.store,
                self.rule,
                self.fused,
                self.adapting,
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
        with self.lock:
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
        with self.lock:
            grads = native.gather(self.store)
            local_step(
                self.store,
                self.rule,
                self.fused,
                self.adapting,
                self.schedule,
                self.kernels,
                grads,
                None,
                1.0,
                True,
            )
        return self._revision()

    @export
    def _step_capturable(
        self,
        grads: list[Tensor | None] | None,
        rates: list[Tensor | None],
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
        capturing: bool,
    ) -> None:
        """With the native kernel attached. Without `grads`, from the parameters' `.grad`."""
        native = self.kernels.native
        assert native is not None
        with self.lock:
            capturable_step(
                self.store,
                self.rule,
                self.fused,
                self.adapting,
                self.schedule,
                self.kernels,
                native.gather(self.store) if grads is None else grads,
                OnDevice(rates, grad_scale, found_inf),
                capturing,
            )

    @export
    def _settle(self) -> None:
        with self.lock:
            settle(self.store, self.kernels)

    @export
    def _revision(self) -> int:
        return self.store.revision + self.store.options_revision

    @export
    def _get_options(self) -> tuple[list[dict[str, float]], int, int, dict[str, list[float]] | None]:
        """The options, the revision of the tensors, `_revision`, and with a schedule the progress."""
        with self.lock:
            progress: dict[str, list[float]] | None = None
            if self.schedule is not None:
                progress = snapshot.get_progress(self.store, self.schedule)
            options = [group.copy() for group in self.store.options]
            result = options, self.store.revision, self._revision(), progress
        return result

    @export
    def _set_options(self, group: int, changes: dict[str, float]) -> int:
        return self._change_options({group: changes})

    @export
    def _change_options(self, changes: dict[int, dict[str, float]]) -> int:
        """Returns how far that has raised `_revision`."""
        with self.lock:
            before = self._revision()
            self.store.change_options(changes)
            rise = self._revision() - before
        return rise

    @export
    def _add_group(self, options: dict[str, float]) -> dict[str, float] | None:
        """Returns the options as the schedule, if there is one, has set them. Raises `_revision` by one."""
        schedule = self.schedule
        with self.lock:
            groups = self.store.options + [options]
            if schedule is not None:
                schedule.add_group(groups)
            self.store.options = groups
            self.store.options_revision += 1
            result = None if schedule is None else options.copy()
        return result

    @export
    def _set_recipe(self, recipe: Recipe) -> None:
        with self.lock:
            self.store.recipe = recipe

    @export
    def _set_params(
        self,
        params: list[Tensor],
        sources: list[int],
        firsts: list[int],
        groups: list[int],
        names: list[str],
        group_count: int,
    ) -> Tensor:
        """Returns the table of scalars."""
        with self.lock:
            arrange(self.store, params, sources, firsts, groups, names)
            self.store.options = self.store.options[:group_count]
        return self.store.scalars

    @export
    def _swap_params(self, params: list[Tensor]) -> None:
        """`bind` for parameters that may have been converted. The next step checks their state."""
        with self.lock:
            self.store.params = params
            self.store.revision += 1

    @export
    def _set_tied(self, tied: list[bool]) -> None:
        with self.lock:
            if tied != self.store.tied:
                self.store.tied = tied
                self.store.revision += 1

    @export
    def _set_shards(self, shards: dict[int, bool]) -> None:
        with self.lock:
            self.store.shards = shards

    @export
    def _get_tensors(self, since: int = -1) -> tuple[dict[int, dict[str, Tensor]], Tensor]:
        """The states that have got other tensors after the revision `since`, and the table of scalars."""
        with self.lock:
            states: dict[int, dict[str, Tensor]] = {}
            for index, stamp in enumerate(self.store.stamps):
                if stamp > since and self.store.firsts[index] == index:
                    states[index] = self.store.state[index].copy()
            result = states, self.store.scalars
        return result

    @export
    def _adopt(self, states: dict[int, dict[str, Tensor]], scalars: Tensor | None) -> None:
        """Takes these very tensors as the state, with a row of `scalars` each. The next step checks them."""
        with self.lock:
            store = self.store
            store.revision += 1
            for index, state in states.items():
                store.state[index] = state
                store.layouts[index] = None
                store.touch(index)
            for index in store.repeats:
                store.layouts[index] = None
            if scalars is not None:
                rows = torch.tensor(list(states.keys()), dtype=torch.int64, device=store.scalars.device)
                store.scalars.index_copy_(0, rows, scalars.to(rows.device))

    @export
    def _unpool(self, tensors: list[Tensor]) -> None:
        with self.lock:
            unpool(self.store, tensors)

    @export
    def _distrust_state(self) -> None:
        """Has the next step look at every tensor of state again."""
        with self.lock:
            self.store.forget_layouts()

    @export
    def _check_params(self) -> None:
        """Raises now what the first step would for a parameter that the rule cannot take."""
        with self.lock:
            for index, param in enumerate(self.store.params):
                if param.is_floating_point() or param.is_complex():  # No other gets a gradient.
                    check_param(self.store, index)

    @export
    def _make_state(self, indices: list[int]) -> None:
        """Makes the state now that the first step would make."""
        with self.lock:
            for index in indices:
                check_param(self.store, index)
                check_state(self.store, self.rule, self.kernels.schemas, index)
            self.kernels.checks.complete(
                self.store, self.rule, self.kernels.schemas, indices, self.kernels.native is None
            )

    @export
    def _get_progress(self) -> dict[str, list[float]]:
        with self.lock:
            settle(self.store, self.kernels)
            progress = snapshot.get_progress(self.store, self.schedule)
        return progress

    @export
    def _resume(self, scalars: Tensor | None, progress: dict[str, list[float]]) -> None:
        """Takes this very table, which other processes may share."""
        with self.lock:
            settle(self.store, self.kernels)
            snapshot.set_progress(self.store, self.schedule, progress)
            self.store.options_revision += 1
            if scalars is not None:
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
        with self.lock:
            settle(self.store, self.kernels)
            schemas, pool = self.kernels.schemas, self.kernels.native is None
            snapshot.load(
                self.store, self.rule, schemas, self.schedule, state, scalars, options, progress, pool
            )

    # Around a fork.

    @export
    def _hold(self) -> None:
        self.lock.__enter__()

    @export
    def _release(self, in_child: bool) -> None:
        if in_child:  # The old lock may count threads that were waiting, and that the child does not have.
            self.lock = Lock()
        else:
            self.lock.__exit__(None, None, None)
