"""L-BFGS, whose step evaluates the loss several times."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from scriptoptim._errors import plain_errors
from scriptoptim._optim import capture
from scriptoptim._optim.arguments import arguments, not_negative
from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.entries import Entries
from scriptoptim._optim.options import STORAGE, Codec, Group, number
from scriptoptim.scripted.rules import lbfgs
from scriptoptim.scripted.step.capturable import refuse_capture

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LISTS = ("old_dirs", "old_stps", "ro")
_NUMBERS = {"func_evals": int, "n_iter": int, "t": float, "prev_loss": float}


class _LineSearch(Codec):
    def encode_one(self, key: str, value: Any) -> dict[str, float]:
        if key in STORAGE and value:
            raise ValueError(
                f"LBFGS cannot use {key}: its search needs exact differences of weights and gradients"
            )
        if key != "line_search_fn":
            return super().encode_one(key, value)
        if value not in (None, "strong_wolfe"):
            raise RuntimeError(f"line_search_fn is {value!r}, but must be None or 'strong_wolfe'")
        return {"strong_wolfe": float(value is not None)}

    def decode_one(self, group: Group, name: str, value: float) -> None:
        if name == "strong_wolfe":
            group["line_search_fn"] = "strong_wolfe" if value else None
        else:
            super().decode_one(group, name, value)


class _History(Entries):
    """torch keeps lists and Python numbers where the engine has only tensors, as in `old_dirs.0`."""

    keys = (*_LISTS, *_NUMBERS, "d", "prev_flat_grad", "H_diag")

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

    _name, _rule = "LBFGS", lbfgs.NoUpdate
    _search = lbfgs.LBFGS
    _codec = _LineSearch()
    _entries = _History("hidden")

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
        defaults = arguments(locals())
        not_negative(defaults, "lr")
        if max_eval is None:
            defaults["max_eval"] = max_iter * 5 // 4
        if common.get("master_weights"):
            raise ValueError(
                "LBFGS cannot use master_weights: it compares losses, which are those of the rounded weights"
            )
        super().__init__(params, defaults, **common)

    def _check_group(self, group: Group) -> None:
        if len(self.param_groups) != 1:
            raise ValueError(f"LBFGS takes one parameter group, but got {len(self.param_groups)}")
        if not group["params"]:
            raise ValueError("LBFGS's parameter group is empty")

    def _sync(self) -> None:
        super()._sync()
        # The history's lists can be edited in place, which no watched dict sees.
        mirror = self._mirror
        entry = mirror.states.state.get(mirror.states.params[0], {})
        shown = self._entries.tensors({name: entry.get(name) for name in _LISTS}, set())
        kept = {key: value for key, value in mirror.engine._get_tensors(-1)[0][0].items() if "." in key}
        if shown.keys() != kept.keys() or any(shown[key] is not kept[key] for key in kept):
            mirror.engine._adopt({0: self._entries.tensors(entry, set())}, None)

    def _step(
        self, closure: Callable[[], Any] | None = None, grads: Sequence[Tensor | None] | None = None
    ) -> Any:
        if closure is None or grads is not None:
            raise TypeError("LBFGS evaluates the loss itself: call step(closure), with no grads")
        if capture.is_capturing():
            refuse_capture("LBFGS decides on the host, from each loss")
        self._check_group(self.param_groups[0])
        self._sync()
        loss, again = self._evaluate(closure, first=True)
        while again:
            _, again = self._evaluate(closure, first=False)
        self._mirror.pull(self.param_groups)
        return loss

    def _evaluate(self, closure: Callable[[], Any], first: bool) -> tuple[Any, bool]:
        with torch.enable_grad():
            loss = closure()
        if loss is None:
            raise TypeError("the closure returned None, but LBFGS needs the loss")
        value, grads = (
            number("the closure's loss", loss),
            [param.grad for param in self._mirror.states.params],
        )
        with plain_errors():
            return loss, self._mirror.engine._search(value, grads, first)
