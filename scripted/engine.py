"""The module that an optimizer's artifact holds."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from scriptoptim.scripted import description, snapshot
from scriptoptim.scripted.control import Control
from scriptoptim.scripted.jit import export
from scriptoptim.scripted.lock import Lock
from scriptoptim.scripted.part import Part, PartModule
from scriptoptim.scripted.ranges import check_range
from scriptoptim.scripted.state.arranging import bind
from scriptoptim.scripted.step import averages, dispatch, early_step, moving_average
from scriptoptim.scripted.step.checks import check_replacement
from scriptoptim.scripted.step.gpu_step import Gpu
from scriptoptim.scripted.step.local_step import check, check_count, measure
from scriptoptim.scripted.step.search_step import search_step
from scriptoptim.scripted.storage import draws_random_bits
from scriptoptim.scripted.tensors import is_half

FORMAT = 3


class Shared(nn.Module):
    """All that an engine has besides its parts.

    The engines of a combination and of its parts have the same.
    """

    def __init__(self, control: Control) -> None:
        super().__init__()
        self.lock = Lock()
        self.control = control
        self.gpu = Gpu()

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


def _find_group(parts: list[Part], group: int) -> tuple[Part, int]:
    """Groups are numbered through all parts. Returns its part, and its number there."""
    count = sum([len(part.store.options) for part in parts])
    if group < 0 or group >= count:
        raise ValueError(f"there is no group {group}: the optimizer has {count}")
    place = 0
    while group >= len(parts[place].store.options):
        group -= len(parts[place].store.options)
        place += 1
    return parts[place], group


class Engine(nn.Module):
    """Parts that step as one. Every method holds the lock, so any thread may call any of them."""

    host_state: dict[str, Tensor]
    if TYPE_CHECKING:  # TorchScript would take the annotation for an interface.
        parts: Any

    def __init__(self, shared: Shared, parts: list[PartModule]) -> None:
        super().__init__()
        self.format = FORMAT
        self.torch_version = str(torch.__version__)
        self.host_state = {}
        self.shared = shared
        self.parts = nn.ModuleList(parts)

    def _parts(self) -> list[Part]:
        if (
            len(self.parts) == 1
        ):  # The compiler then does away with the loops over them, unless the list may be written.
            return [self.parts[0].part]
        return [module.part for module in self.parts]

    def _settle(self) -> None:
        if self.shared.gpu.is_used:
            self.shared.gpu.steps.settle(self.shared.control, self._parts())

    @export
    def step(self, grads: list[Tensor | None]) -> bool:
        return self._step(grads, None, 1.0, True)

    @export
    def params(self) -> list[Tensor]:
        params: list[Tensor] = []
        with self.shared.lock:
            for part in self._parts():
                params.extend(part.store.params)
        return params

    @export
    def eval_params(self) -> list[Tensor]:
        """The weights to evaluate and to deploy: `params()`, unless a rule keeps an average."""
        params: list[Tensor] = []
        with self.shared.lock:
            for part in self._parts():
                averaging = part.averaging
                if averaging is not None:
                    params.extend(averages.averages(part.store, averaging))
                elif part.store.traits.keeps_average:
                    params.extend(moving_average.averages(part.store))
                else:
                    params.extend(part.store.params)
        return params

    @export
    def use_average(self, on: bool) -> None:
        """Puts `eval_params()` into the parameters, or puts back the weights that training goes on from."""
        for part in self._parts():
            averaging = part.averaging
            if averaging is not None:
                with self.shared.lock:
                    averages.use_average(part.store, averaging, on)
            elif part.store.traits.keeps_average:
                with self.shared.lock:
                    moving_average.use_average(part.store, on)

    @export
    def grad_norm(self) -> Tensor | None:
        """The last step's, before clipping. None if it took no norm."""
        first = self.params()[:1]
        doubles = any([param.dtype in [torch.float64, torch.complex128] for param in first])
        dtype = torch.float64 if doubles else torch.float32
        norm: Tensor | None = None
        with self.shared.lock:
            value, on_gpu = self.shared.control.norm.value, self.shared.gpu.steps.last_norm()
            if not value < 0.0:
                norm = (
                    torch.scalar_tensor(value, dtype=dtype)
                    if on_gpu is None
                    else on_gpu.to(dtype, False, True)
                )
        return norm

    @export
    def bind(self, params: list[Tensor]) -> None:
        parts, rest = self._parts(), params
        with self.shared.lock:
            check_count(parts, len(params), "tensors")
            shares: list[list[Tensor]] = []
            for part in parts:
                shares.append(rest[: len(part.store.params)])
                rest = rest[len(part.store.params) :]
                for index, param in enumerate(shares[-1]):
                    check_replacement(part.store, index, param)
            for part, share in zip(parts, shares):
                bind(part.store, share)

    @export
    def get_option(self, group: int, name: str) -> float:
        with self.shared.lock:
            part, own = _find_group(self._parts(), group)
            value = part.store.option(own, name)
        return value

    @export
    def set_option(self, group: int, name: str, value: float) -> None:
        with self.shared.lock:
            part, own = _find_group(self._parts(), group)
            part.store.option(own, name)
            if math.isnan(value):
                raise ValueError(f"option '{name}' cannot be NaN")
            part.store.change_options({own: {name: value}})

    @export
    def get_state(self) -> dict[str, Tensor]:
        with self.shared.lock:
            self._settle()
            state = snapshot.get_state(self.shared.control, self._parts())
        return state

    @export
    def set_state(self, state: dict[str, Tensor]) -> None:
        with self.shared.lock:
            self._settle()
            snapshot.set_state(self.shared.control, self._parts(), state)

    @export
    def report(self, metric: float) -> None:
        heard = False
        with self.shared.lock:
            for part in self._parts():
                schedule = part.schedule
                if schedule is not None:
                    zeros = part.store.zero_options()
                    schedule.report(metric, part.store.options)
                    part.store.options_changed(zeros)
                    heard = True
        if not heard:
            raise RuntimeError("there is no schedule to report a metric to")

    @export
    def describe(self) -> str:
        with self.shared.lock:
            self._settle()
            text = description.describe(self.shared.control, self._parts(), self.format, self.torch_version)
        return text

    # For the package's own hosts. cpp/embed/old_formats.h answers for the files that lack some of these.

    @export
    def _step(
        self, grads: list[Tensor | None], sum_of_squares: float | None, grad_scale: float, bump_versions: bool
    ) -> bool:
        shared = self.shared
        with shared.lock:
            stepped = dispatch.step(
                shared.control, self._parts(), shared.gpu, grads, sum_of_squares, grad_scale, bump_versions
            )
        return stepped

    @export
    def _in_backward(self) -> bool:
        return self.shared.control.settings["in_backward"] != 0.0

    @export
    def _early_sizes(self) -> list[int]:
        """See `least_sizes`. Raises unless `_step_early` can work."""
        with self.shared.lock:
            early_step.check_settings(self.shared.control, self._parts())
            sizes = early_step.least_sizes(self._parts())
        return sizes

    @export
    def _step_early(self, grads: list[Tensor | None]) -> None:
        with self.shared.lock:
            early_step.step_early(self.shared.control, self._parts(), grads)

    @export
    def _has_stepped_early(self) -> bool:
        return self._parts()[0].kernels.early is not None

    @export
    def _measure(self, grads: list[Tensor | None]) -> float:
        """Checks the gradients and returns this engine's share of the sum of squares that `_step` takes."""
        control, parts = self.shared.control, self._parts()
        with self.shared.lock:
            shares = check(control, parts, grads, False)
            total = measure(control, parts, shares) if control.needs_norm else 0.0
        return total

    @export
    def _search(self, loss: float, grads: list[Tensor | None], first: bool) -> bool:
        with self.shared.lock:
            again = search_step(self.shared.control, self._parts(), loss, grads, first)
        return again

    @export
    def _needs_norm(self) -> bool:
        return self.shared.control.needs_norm

    @export
    def _searches(self) -> bool:
        """Whether a step is made of calls to `_search`."""
        return self._parts()[0].search is not None

    @export
    def _sums_over_all(self) -> bool:
        """Whether a rule is wrong for an engine that has only some of the parameters."""
        return any([part.store.traits.sums_over_all for part in self._parts()])

    @export
    def _draws_random_bits(self) -> bool:
        draws = False
        with self.shared.lock:
            for part in self._parts():
                for param, group in zip(part.store.params, part.store.groups):
                    draws = draws or draws_random_bits(part.store.options[group], is_half(param))
        return draws

    @export
    def _rule_names(self) -> list[str]:
        return [part.store.traits.name for part in self._parts()]

    @export
    def _param_names(self) -> list[str]:
        """Empty for a parameter that has none."""
        names: list[str] = []
        with self.shared.lock:
            for part in self._parts():
                names.extend(part.store.names)
        return names

    @export
    def _states(self) -> list[dict[str, Tensor]]:
        """Each parameter's live state."""
        states: list[dict[str, Tensor]] = []
        with self.shared.lock:
            for part in self._parts():
                states.extend([state.copy() for state in part.store.state])
        return states

    @export
    def _steps(self) -> int:
        return self.shared.control.steps

    @export
    def _watched_metric(self) -> str:
        """Whether `report` wants its metric at its "min" or its "max". Empty if there is no schedule."""
        wanted = ""
        for part in self._parts():
            schedule = part.schedule
            if schedule is not None and wanted != "max":
                wanted = "max" if schedule.maximizes() else "min"
        return wanted

    @export
    def _check_setting(self, group: int, name: str, value: float) -> None:
        """Raises unless the optimizer could have been built with that value, and would keep it."""
        part, _ = _find_group(self._parts(), group)
        schedule = part.schedule
        if schedule is not None and name in schedule.dictated():
            raise ValueError(f"the job's schedule sets {name} by itself; save the job with another")
        if name in part.store.ranges:
            check_range(part.store.ranges[name], name, value)

    @export
    def _tie(self, indices: list[int]) -> None:
        """Marks parameters that share memory, which script cannot see."""
        with self.shared.lock:
            for part in self._parts():
                for index in indices:
                    if index >= 0 and index < len(part.store.params):
                        part.store.tied[index] = True
                part.store.revision += 1
                indices = [index - len(part.store.params) for index in indices]
