"""The module that the artifact of `scriptoptim.combine` holds."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from scriptoptim.scripted.engine import FORMAT, Engine
from scriptoptim.scripted.jit import export
from scriptoptim.scripted.lock import Lock
from scriptoptim.scripted.protocols import Adapting, Schedule
from scriptoptim.scripted.state import joined, snapshot
from scriptoptim.scripted.state.store import Recipe, Store
from scriptoptim.scripted.step.checks import check_count, check_replacements


def _rehearse(store: Store, adapting: Adapting | None) -> None:
    """Raises what a rule refuses for its groups, which a part's own step would find only after others'."""
    if adapting is not None:
        adapting._advance_groups([], [options.copy() for options in store.options])


class Combined(nn.Module):
    """Engines that step as one, behind the methods of one.

    Each part holds the common recipe and its own groups' share of the schedule, so this holds no state. Its
    lock is taken before any part's.
    """

    host_state: dict[str, Tensor]
    if TYPE_CHECKING:  # TorchScript would take the annotation for an interface.
        parts: Any

    def __init__(self, parts: list[Engine]) -> None:
        super().__init__()
        self.format = FORMAT
        self.torch_version = str(torch.__version__)
        self.host_state = {}
        self.parts = nn.ModuleList(parts)
        self.lock = Lock()

    def _stores(self) -> list[Store]:
        stores: list[Store] = []
        for part in self.parts:
            stores.append(part.store)
        return stores

    @export
    def step(self, grads: list[Tensor | None]) -> bool:
        return self._step(grads, None, 1.0, True)

    @export
    def params(self) -> list[Tensor]:
        params: list[Tensor] = []
        with self.lock:
            for part in self.parts:
                params.extend(part.params())
        return params

    @export
    def eval_params(self) -> list[Tensor]:
        params: list[Tensor] = []
        with self.lock:
            for part in self.parts:
                params.extend(part.eval_params())
        return params

    @export
    def use_average(self, on: bool) -> None:
        with self.lock:
            for part in self.parts:
                part.use_average(on)

    @export
    def grad_norm(self) -> Tensor | None:
        with self.lock:
            norm: Tensor | None = self.parts[0].grad_norm()
        return norm

    @export
    def bind(self, params: list[Tensor]) -> None:
        with self.lock:
            check_replacements(joined.store(self._stores()), params)
            starts = joined.param_starts(self._stores())
            for place, part in enumerate(self.parts):
                part.bind(params[starts[place] : starts[place + 1]])

    @export
    def get_option(self, group: int, name: str) -> float:
        value = 0.0
        with self.lock:
            owner, own_group = joined.find_group(self._stores(), group)
            for place, part in enumerate(self.parts):
                if place == owner:
                    value = part.get_option(own_group, name)
        return value

    @export
    def set_option(self, group: int, name: str, value: float) -> None:
        with self.lock:
            owner, own_group = joined.find_group(self._stores(), group)
            for place, part in enumerate(self.parts):
                if place == owner:
                    part.set_option(own_group, name, value)

    @export
    def get_state(self) -> dict[str, Tensor]:
        states: list[dict[str, Tensor]] = []
        with self.lock:
            for part in self.parts:
                states.append(part.get_state())
            state = joined.join_states(self._stores(), states)
        return state

    @export
    def set_state(self, state: dict[str, Tensor]) -> None:
        with self.lock:
            states = joined.split_state(self._stores(), state)
            schedules: list[Schedule | None] = []
            for part in self.parts:
                schedules.append(part.schedule)
            undo = joined.Undo(self._stores(), schedules)
            with undo:
                for place, part in enumerate(self.parts):
                    part.set_state(states[place])
                undo.cancel()

    @export
    def report(self, metric: float) -> None:
        heard = False
        with self.lock:
            for part in self.parts:
                if part.schedule is not None:
                    part.report(metric)
                    heard = True
        if not heard:
            raise RuntimeError("there is no schedule to report a metric to")

    @export
    def describe(self) -> str:
        kernel = "native" if self._is_native() else "portable"
        natively, portably = 0, 0
        with self.lock:
            for part in self.parts:
                part._settle()
                natively += part.kernels.last_step[0]
                portably += part.kernels.last_step[1]
            whole, rule, schedule = joined.store(self._stores()), self._rule_name(), self._schedule_name()
            text = snapshot.describe(
                whole, rule, schedule, self.format, self.torch_version, kernel, (natively, portably)
            )
        return text

    # For every host.

    @export
    def _rule_name(self) -> str:
        return "+".join([store.traits.name for store in self._stores()])

    @export
    def _schedule_name(self) -> str:
        """Empty if no part has one. Unless all have the same, it names each part's."""
        names: list[str] = []
        for part in self.parts:
            schedule = part.schedule
            names.append("None" if schedule is None else schedule.name())
        if names.count(names[0]) < len(names):
            return "+".join(names)
        return "" if names[0] == "None" else names[0]

    @export
    def _param_names(self) -> list[str]:
        names: list[str] = []
        with self.lock:
            for part in self.parts:
                names.extend(part._param_names())
        return names

    @export
    def _number_parameters(self) -> None:
        """Has the parts' messages count parameters through all parts."""
        with self.lock:
            joined.param_starts(self._stores())

    @export
    def _recipe(self) -> Recipe:
        return joined.recipe(self._stores())

    @export
    def _searches(self) -> bool:
        return False

    @export
    def _sums_over_all(self) -> bool:
        return any([store.traits.sums_over_all for store in self._stores()])

    @export
    def _is_native(self) -> bool:
        """Whether any part is."""
        native = False
        for part in self.parts:
            native = native or part._is_native()
        return native

    @export
    def _measure(self, grads: list[Tensor | None]) -> float:
        with self.lock:
            total = self._check(self._shares(grads))
        return total

    @export
    def _step(
        self, grads: list[Tensor | None], sum_of_squares: float | None, grad_scale: float, bump_versions: bool
    ) -> bool:
        stepped = True
        with self.lock:
            shares = self._shares(grads)
            total = self._check(shares)
            if sum_of_squares is not None:
                total = sum_of_squares
            # From one sum and one recipe, all parts clip alike, and all skip or none does.
            for place, part in enumerate(self.parts):
                stepped = part._step(shares[place], total, grad_scale, bump_versions)
        return stepped

    @export
    def _search(self, loss: float, grads: list[Tensor | None], first: bool) -> bool:
        """A job's script names it."""
        assert self._searches(), "no part of a combination evaluates the loss itself"
        return False

    def _shares(self, grads: list[Tensor | None]) -> list[list[Tensor | None]]:
        stores = self._stores()
        starts = joined.param_starts(stores)
        if len(grads) != starts[-1]:
            check_count(joined.store(stores), len(grads), "gradients")
        joined.check_recipes(stores)
        return [grads[starts[place] : starts[place + 1]] for place in range(len(stores))]

    def _check(self, shares: list[list[Tensor | None]]) -> float:
        """Raises what any part's step would. Returns the sum of squares, if the recipe needs it."""
        total = 0.0
        for place, part in enumerate(self.parts):
            total += part._measure(shares[place])
            _rehearse(part.store, part.adapting)
        return total

    # Around a fork. The parts are held after it.

    @export
    def _hold(self) -> None:
        self.lock.__enter__()

    @export
    def _release(self, in_child: bool) -> None:
        if in_child:
            self.lock = Lock()
        else:
            self.lock.__exit__(None, None, None)
