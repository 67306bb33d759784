"""Makes, checks and loads the parameters' state."""

import torch
from torch import Tensor

from scriptoptim.scripted.protocols import Rule
from scriptoptim.scripted.store import Layout, Store
from scriptoptim.scripted.tensors import (
    as_real,
    difference,
    is_expanded,
    is_half,
    is_small,
    pack_limit,
    widened,
)


def no_state(count: int) -> list[dict[str, Tensor]]:
    states: list[dict[str, Tensor]] = []
    for _ in range(count):
        state: dict[str, Tensor] = {}
        state.clear()  # Unless it is written here, the compiler makes it a constant that all of them share.
        states.append(state)
    return states


def _init(store: Store, rule: Rule, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
    # What `init` builds from constants alone is built once and returned every time, so it is copied.
    state = rule.init(param, options).copy()
    if not store.traits.elementwise:
        for key, value in state.items():
            state[key] = value.clone()
    return state


def first_state(store: Store, rule: Rule, index: int, options: dict[str, float]) -> dict[str, Tensor]:
    param = store.params[index].detach()
    if store.recipe.master_weights and is_half(param):
        master = param.float()
        state = _init(store, rule, master, options)
        state["master_param"] = master
        return state
    state = _init(store, rule, as_real(param), options)
    if param.is_complex():
        for key, value in state.items():
            state[key] = torch.view_as_complex(value.contiguous())
    return state


def is_ready(store: Store, index: int) -> bool:
    """Whether the state is complete and still fits, whatever `.data` has been assigned since."""
    layout, param = store.layouts[index], store.params[index]
    if layout is None:
        return False
    if list(param.size()) != layout.shape or param.dtype != layout.dtype or param.device != layout.device:
        return False
    state = store.state[index]
    for key in layout.keys:
        value = state[key]
        if value.device != layout.device:
            return False
        if store.traits.elementwise and not value.is_same_size(param):
            return False
        if value.dtype != layout.dtype and not (value.dtype == torch.float32 and is_half(param)):
            return False
    return True


def check_state(store: Store, rule: Rule, index: int) -> None:
    state = store.state[index]
    if len(state) == 0:
        return
    for key, wanted in first_state(store, rule, index, store.options[store.groups[index]]).items():
        if key in state:
            value = state[key]
            # A half-precision parameter may keep its state in float32.
            found = difference(value, wanted if is_half(value) else widened(wanted), "the parameter")
            if value.layout != torch.strided:
                found = "is not a dense tensor"
            elif is_expanded(value):
                found = "is expanded: its elements share memory"
            if found != "":
                raise RuntimeError(
                    f"state '{key}' of parameter {store.label(index)} {found}; "
                    + "after converting a model, call load_state_dict(state_dict()) or build a new optimizer"
                )


def _pool(states: list[dict[str, Tensor]]) -> None:
    for key in states[0].keys():
        values = [state[key] for state in states]
        flat = torch.cat([value.reshape(-1) for value in values])
        pieces = flat.split([value.numel() for value in values])
        for state, value, piece in zip(states, values, pieces):
            state[key] = piece.view(value.size()).data


def pool_small(store: Store, indices: list[int], states: list[dict[str, Tensor]]) -> None:
    """Lays new states of small parameters side by side, for the portable kernel to step as one tensor."""
    if not store.traits.elementwise:
        return
    run: list[dict[str, Tensor]] = []
    first, size = 0, 0
    for index, state in zip(indices, states):
        param = store.params[index]
        fits = is_small(param) and not store.tied[index]
        for value in state.values():
            fits = fits and value.is_same_size(param)
        if fits:
            if len(run) > 0 and (
                size + param.numel() > pack_limit()
                or store.groups[index] != store.groups[first]
                or param.dtype != store.params[first].dtype
                or param.device != store.params[first].device
                or list(state.keys()) != list(run[0].keys())
            ):
                _pool(run)
                run.clear()
            if len(run) == 0:
                first, size = index, 0
            run.append(state)
            size += param.numel()
    if len(run) > 1:
        _pool(run)


def complete(store: Store, rule: Rule, indices: list[int], pool: bool) -> None:
    """Gives these parameters, whose state has been checked, the entries that they lack."""
    added: list[dict[str, Tensor]] = []
    layouts: list[Layout] = []
    for index in indices:
        param = store.params[index]
        state = first_state(store, rule, index, store.options[store.groups[index]])
        layouts.append(Layout(list(param.size()), param.dtype, param.device, list(state.keys())))
        for key in store.state[index].keys():
            if key in state:
                state.pop(key)
        added.append(state)
    if pool:
        pool_small(store, indices, added)
    for index, state, layout in zip(indices, added, layouts):
        store.state[index].update(state)
        store.layouts[index] = layout
    store.revision += 1


def _copy(
    store: Store, rule: Rule, index: int, given: dict[str, Tensor], options: dict[str, float]
) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    if len(given) == 0:
        return state
    first = first_state(store, rule, index, options)
    for key, value in given.items():
        dense = value.detach().to_dense()
        if key in first:
            if dense.size() != first[key].size():
                raise ValueError(
                    f"state '{key}' of parameter {store.label(index)} has shape {list(dense.size())}, "
                    + f"but should have shape {list(first[key].size())}"
                )
            state[key] = torch.empty_like(first[key]).copy_(dense)
        else:
            state[key] = dense.to(store.params[index].device, dense.dtype, False, True)
    # What a rule has with every option off, it always has.
    for key in first_state(store, rule, index, {name: 0.0 for name in options.keys()}).keys():
        if key not in given and key != "master_param":
            raise ValueError(
                f"the state of parameter {store.label(index)} has no '{key}': it is not {store.traits.name}'s"
            )
    return state


def copied(
    store: Store, rule: Rule, given: list[dict[str, Tensor]], options: list[dict[str, float]], pool: bool
) -> list[dict[str, Tensor]]:
    """Checked copies of a saved state, each in its parameter's dtype, device and strides."""
    indices = list(range(len(store.params)))
    states = [_copy(store, rule, index, given[index], options[store.groups[index]]) for index in indices]
    if pool:
        pool_small(store, indices, states)
    return states
