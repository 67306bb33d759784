"""Moves between the weights that a rule trains at and those that it is evaluated at.

The option `train_mode` says which of the two a group's parameters hold.
"""

import torch
from torch import Tensor

from scriptoptim.scripted.protocols import Averaging
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.tensors import as_real, widened


def _moved(store: Store, averaging: Averaging, index: int, to_average: bool) -> Tensor | None:
    """In the precision of a step. None if the parameter is there already."""
    first, options = store.firsts[index], store.options[store.groups[index]]
    param, state = store.params[index].detach(), store.state[first]
    if len(state) == 0 or (options["train_mode"] != 0.0) != to_average:
        return None
    weights = widened(param)
    if "master_param" in state:
        master = state["master_param"]
        weights = torch.where(master.to(param.dtype) == param, master, weights)
    reals = {key: as_real(value) for key, value in state.items()}
    moved = averaging._moved_weights(as_real(weights), reals, options, to_average)
    return torch.view_as_complex(moved.contiguous()) if param.is_complex() else moved


def averages(store: Store, averaging: Averaging) -> list[Tensor]:
    params = store.params.copy()
    for index, param in enumerate(store.params):
        moved = _moved(store, averaging, index, True)
        if moved is not None:
            params[index] = moved.to(param.dtype)
    return params


def use_average(store: Store, averaging: Averaging, on: bool) -> None:
    if all([(options["train_mode"] == 0.0) == on for options in store.options]):
        return
    with torch.no_grad():
        for index, param in enumerate(store.params):
            moved = _moved(store, averaging, index, on) if store.firsts[index] == index else None
            if moved is not None:
                param.copy_(moved)
                if "master_param" in store.state[index]:
                    store.state[index]["master_param"].copy_(moved)
    for options in store.options:
        options["train_mode"] = 0.0 if on else 1.0
    store.options_revision += 1
