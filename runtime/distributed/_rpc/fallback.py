"""Steps, in Python, an optimizer that has no scripted rule."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed.autograd as dist_autograd
from torch import Tensor, nn

from scriptoptim._optim.settings import Settings
from scriptoptim._optim.values import Group
from scriptoptim.distributed._rpc.edits import Options, Pickled
from scriptoptim.distributed._rpc.owner import Owner, compiling, local_groups, locks
from scriptoptim.scripted.control import clip_factor
from scriptoptim.scripted.tensors import widened


def _sum_of_squares(grad: Tensor, skipping: bool) -> float:
    values = widened(grad).coalesce().values() if grad.is_sparse else widened(grad)
    if skipping and not values.isfinite().all():
        return math.nan
    return float(torch.linalg.vector_norm(values).double().square())


class PythonOwner(Owner):
    """The optimizer is given aliases, which share the parameters' memory but not `.grad` or version counters.

    It sees only the groups that have parameters here: many optimizers expect no empty ones.
    """

    kernel = "python"

    def __init__(self, make: Callable[[list[Group]], Any], groups: list[Group], settings: Settings) -> None:
        self._limit, self._skips = settings["max_grad_norm"], settings["skip_nonfinite"]
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._held = [bool(group["params"]) for group in groups]
        self._locks = locks(shared=True)
        groups = [self._aliased(group) for group in local_groups(groups, []) if group["params"]]
        with compiling:  # It may be a subclass of a scripted one.
            self.optimizer = make(groups)

    def _aliased(self, group: Group) -> Group:
        aliases = [nn.Parameter(param.data, param.requires_grad) for param in group["params"]]
        for param, alias in zip(group["params"], aliases, strict=True):
            vars(alias).update(vars(param))  # Some optimizers read marks that a model puts on its parameters.
            self._pairs.append((param, alias))
        return {**group, "params": aliases}

    def _groups(self) -> list[Group]:
        own = iter(self.optimizer.param_groups)
        return [next(own) if held else {} for held in self._held]

    def params(self) -> list[Tensor]:
        return [param for param, _ in self._pairs]

    def options(self) -> Options:
        return [Pickled().encode(group) for group in self._groups()]

    def edit(self, edits: Options | None) -> None:
        for group, changes in zip(self._groups(), edits or (), strict=False):
            for name, value in changes.items():
                Pickled().decode(group, name, value)

    def add_group(self, group: Group) -> None:
        if group["params"]:
            before = self._pairs.copy()
            try:
                self.optimizer.add_param_group(self._aliased(local_groups([group], self.params())[0]))
            except Exception:
                self._pairs = before
                raise
        self._held.append(bool(group["params"]))

    def follow(self, position: None) -> None:
        """There is no schedule to catch up with."""

    def load(self, state_dict: dict[str, Any]) -> None:
        super().load({**state_dict, "param_groups": [g for g in state_dict["param_groups"] if g["params"]]})

    def measure(self, context_id: int) -> float:
        found = dist_autograd.get_gradients(context_id)
        if self._limit is None and not self._skips:
            return 0.0
        grads = [found[param] for param in self.params() if param in found]
        return sum((_sum_of_squares(grad, self._skips) for grad in grads), 0.0)

    def step(self, context_id: int, sum_of_squares: float | None) -> bool:
        total = self.measure(context_id) if sum_of_squares is None else sum_of_squares
        if self._skips and math.isnan(total):
            return False
        factor = clip_factor(self._limit, total, 1.0)
        found = dist_autograd.get_gradients(context_id)
        try:
            for param, alias in self._pairs:
                alias.data = param.data  # The model may have been given new memory,
                alias.grad = found[param] * factor if param in found else None
            places = [alias.data_ptr() for _, alias in self._pairs]
            self.optimizer.step()
            for (param, alias), place in zip(self._pairs, places, strict=True):
                if alias.data_ptr() != place:  # and an optimizer may step by assigning `.data`.
                    param.data = alias.data
        finally:
            for _, alias in self._pairs:
                alias.grad = None
        return True
