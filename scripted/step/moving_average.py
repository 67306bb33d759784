"""`ema_decay`: an exponential moving average of the weights, which any rule keeps in its own pass."""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.protocols import Fused, FusedNumbers, Rule
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.tensors import widened


def with_average(state: dict[str, Tensor], param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
    state = state.copy()
    if options["ema_decay"] != 0.0:
        state["ema_param"] = widened(param).clone()
    return state


def follow(batch: Batch, options: dict[str, float]) -> None:
    """It begins at the first step's result."""
    if options["ema_decay"] != 0.0:
        weight = 1.0 if batch.step == 1.0 else 1.0 - options["ema_decay"]
        torch._foreach_lerp_(batch.state["ema_param"], batch.params, weight)


class AveragedRule:
    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return with_average(self.rule.init(param, options), param, options)

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        state = batch.state.copy()
        batch.state.pop("ema_param", batch.params)  # A user's rule may go through all entries.
        self.rule.update(batch, options)
        batch.state = state
        follow(batch, options)


class AveragedFused:
    def __init__(self, fused: Fused) -> None:
        self.fused = fused

    def takes(self, param: Tensor) -> bool:
        return self.fused.takes(param)

    def steady_scalars(self, options: dict[str, float]) -> dict[str, float] | None:
        return self.fused.steady_scalars(options)

    def update(self, batch: Batch, options: dict[str, float], numbers: FusedNumbers) -> None:
        self.fused.update(batch, options, numbers)
        follow(batch, options)


def _decay(store: Store, index: int) -> float:
    return store.options[store.groups[index]].get("ema_decay", 0.0)


def _average(store: Store, index: int) -> Tensor | None:
    return store.state[index].get("ema_param") if _decay(store, index) != 0.0 else None


def _move(store: Store, index: int, average: Tensor, weight: float) -> None:
    weights = store.state[index].get("master_param", store.params[index])
    average.lerp_(weights.detach().to(average.dtype), weight)


def follow_idle(store: Store, grads: list[Tensor | None]) -> None:
    """For the parameters that no rule has stepped. One that never was is its own average."""
    for index, grad in enumerate(grads):
        average = _average(store, index) if grad is None and store.firsts[index] == index else None
        if average is not None:
            _move(store, index, average, 1.0 - _decay(store, index))


def follow_search(store: Store) -> None:
    for index, param in enumerate(store.params):
        average = _average(store, index)
        if average is not None:
            _move(store, index, average, 1.0 - _decay(store, index))
        elif _decay(store, index) != 0.0:
            store.state[index]["ema_param"] = widened(param.detach()).clone()
            store.revision += 1
            store.touch(index)


def set_aside(store: Store, grads: list[Tensor | None], new: list[int], steps: int) -> dict[int, Tensor]:
    """Copies of the averages that a rule's pass would get wrong.

    It sees only some rows of a sparse gradient, and only its own share of a step on shared memory. And it
    takes a late parameter's first step for the optimizer's.
    """
    copies: dict[int, Tensor] = {}
    for index, grad in enumerate(grads):
        if grad is not None and store.firsts[index] == index:
            is_late = steps > 0 and index in new and float(store.scalars[index][0]) == 0.0
            average = _average(store, index) if grad.is_sparse or store.tied[index] or is_late else None
            if average is not None:
                copies[index] = average.clone()
    return copies


def mend(store: Store, aside: dict[int, Tensor], steps: int) -> None:
    for index, before in aside.items():
        average = store.state[index]["ema_param"].copy_(before)
        _move(store, index, average, 1.0 if steps == 0 else 1.0 - _decay(store, index))


def averages(store: Store) -> list[Tensor]:
    params = store.params.copy()
    for index, param in enumerate(store.params):
        average = _average(store, index)
        if average is not None:
            params[index] = average.to(param.dtype, False, True)
    return params


def use_average(store: Store, on: bool) -> None:
    """Meanwhile the weights that training goes on from are an entry of state, so a checkpoint has them."""
    swaps: list[tuple[Tensor, Tensor]] = []
    for index, param in enumerate(store.params):
        state, average = store.state[index], _average(store, index)
        if ("training_param" in state) == on:
            continue
        if not on:
            swaps.append((param, state.pop("training_param")))
        elif average is not None:
            state["training_param"] = param.detach().clone()
            swaps.append((param, average))
        store.revision += 1
        store.touch(index)
    for param, weights in swaps:  # Only now, since parameters may share memory.
        param.detach().copy_(weights)


def check_in_training(store: Store) -> None:
    """Only a change to the tensors can make that so."""
    if store.checked_revision == store.revision:
        return
    for state in store.state:
        if "training_param" in state:
            raise RuntimeError(
                "the parameters hold their moving average, from which no step can go on: "
                + "call use_average(False) before taking gradients"
            )
    store.checked_revision = store.revision
