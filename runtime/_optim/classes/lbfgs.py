"""L-BFGS, whose step evaluates the loss several times."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from scriptoptim._errors import plain_errors
from scriptoptim._optim import capture
from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.driver import Grads
from scriptoptim._optim.options import Codec
from scriptoptim._optim.spec import Spec, arguments
from scriptoptim._optim.sync.entries import Entries
from scriptoptim._optim.values import Group, number
from scriptoptim.scripted.ranges import bounded, one_of
from scriptoptim.scripted.rules import derived, lbfgs
from scriptoptim.scripted.step.gpu_step import refuse_capture

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LISTS = ("old_dirs", "old_stps", "ro")
_NUMBERS = {"func_evals": int, "n_iter": int, "t": float, "prev_loss": float}
_REFUSED = {
    **dict.fromkeys(
        ("state_dtype", "stochastic_rounding"),
        one_of([0.0], "LBFGS cannot use NAME: its search needs exact differences of weights and gradients"),
    ),
    "master_weights": one_of(
        [0.0], "LBFGS cannot use NAME: it compares losses, which are those of the rounded weights"
    ),
}


class _History(Entries):
    """torch keeps lists and Python numbers where the engine has only tensors, as in `old_dirs.0`."""

    keys = (*_LISTS, *_NUMBERS, "d", "prev_flat_grad", "H_diag", "ema_param", "training_param")
    has_lists = True

    def show(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        entry: dict[str, Any] = {key: tensors[key] for key in self.keys if key in tensors}
        entry.update({key: kind(entry[key]) for key, kind in _NUMBERS.items() if key in entry})
        for name in _LISTS if "d" in entry else ():
            keys = (f"{name}.{index}" for index in range(len(tensors)))
            entry[name] = [tensors[key] for key in keys if key in tensors]
        return entry

    def tensors(self, entry: dict[str, Any], keys: set[str]) -> dict[str, Tensor]:
        flat = {key: entry[key] for key in self.keys if entry.get(key) is not None}
        for name in _LISTS:
            flat.update({f"{name}.{index}": item for index, item in enumerate(flat.pop(name, ()))})
        return {
            key: value
            if isinstance(value, Tensor)
            else torch.tensor(number(f"state '{key}'", value), dtype=torch.float64)
            for key, value in flat.items()
        }


class LBFGS(Optimizer, torch.optim.LBFGS):
    """`torch.optim.LBFGS`, scripted. The closure is all that runs in Python."""

    _spec = Spec(
        "LBFGS",
        lbfgs.NoUpdate,
        search=lbfgs.LBFGS,
        codec=Codec(
            nones={"max_eval": 0.0},
            words={"line_search_fn": {None: {"strong_wolfe": 0.0}, "strong_wolfe": {"strong_wolfe": 1.0}}},
            wrong_word=RuntimeError,  # As in torch.
        ),
        entries=_History("hidden"),
        ranges={"max_eval": bounded(whole=True), **_REFUSED},
        derive=derived.most_evaluations,
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        maximize: bool = False,
        **common: "Unpack[Common]",
    ) -> None:
        super().__init__(params, arguments(locals()), **common)

    def _check_group(self, group: Group) -> None:
        if len(self.param_groups) != 1:
            raise ValueError(f"LBFGS takes one parameter group, but got {len(self.param_groups)}")
        if not group["params"]:
            raise ValueError("LBFGS's parameter group is empty")

    def _step(self, closure: Callable[[], Any] | None = None, grads: Grads | None = None) -> Any:
        if closure is None or grads is not None:
            raise TypeError("LBFGS evaluates the loss itself: call step(closure), with no grads")
        if capture.is_capturing():
            refuse_capture("LBFGS decides on the CPU, from each loss")
        self._check_group(self.param_groups[0])
        self._driver.sync()
        loss, again = self._evaluate(closure, first=True)
        while again:
            _, again = self._evaluate(closure, first=False)
        self._driver.pull()
        return loss

    def _evaluate(self, closure: Callable[[], Any], first: bool) -> tuple[Any, bool]:
        with torch.enable_grad():
            loss = closure()
        if loss is None:
            raise TypeError("the closure returned None, but LBFGS needs the loss")
        value, grads = (
            number("the closure's loss", loss),
            [param.grad for param in self._driver.params],
        )
        with plain_errors():
            return loss, self._driver.engine._search(value, grads, first)
