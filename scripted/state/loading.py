"""Copies a saved state into the form that the schema gives it."""

import torch
from torch import Tensor

from scriptoptim.scripted.protocols import Rule
from scriptoptim.scripted.state.codes import codes_fault, is_code, scale_key, scales_of
from scriptoptim.scripted.state.converting import convert
from scriptoptim.scripted.state.making import layout_of, no_state
from scriptoptim.scripted.state.schema import Entry, Schemas, dtype_of, shape_of
from scriptoptim.scripted.state.store import Layout, Store
from scriptoptim.scripted.state.streams import stream_of
from scriptoptim.scripted.step.checks import param_fault


def _copy(store: Store, index: int, entry: Entry, given: dict[str, Tensor], state: dict[str, Tensor]) -> None:
    """Takes the entry out of `given`."""
    param, name = store.params[index], entry.name
    scales = scales_of(given, name) if entry.convertible else None
    value = given.pop(name)
    dense = value if value.layout == torch.strided else value.to_dense()
    found = ""
    if list(dense.size()) != shape_of(entry, param):
        found = f"has shape {list(dense.size())}, but should have shape {shape_of(entry, param)}"
    elif entry.convertible and is_code(dense.dtype):
        found = codes_fault(dense, scales, name)
    if found != "":
        raise ValueError(f"state '{name}' of parameter {store.label(index)} {found}")
    if scales is not None:
        given.pop(scale_key(name))
    if scales is None and dense.dtype == dtype_of(entry, store, index):
        like = param if entry.shape is None else dense
        state[name] = torch.empty_like(like, dtype=dense.dtype, device=entry.device).copy_(dense)
    else:
        convert(store, index, entry, stream_of(name, dense, scales, False), state)


def _fill(
    store: Store, index: int, schema: list[Entry], given: dict[str, Tensor], state: dict[str, Tensor]
) -> Layout | None:
    """Returns the layout if the state is complete, so that the next step need not check it again."""
    param, left = store.params[index], given.copy()
    keys: list[str] = []
    for entry in schema:
        if entry.name in left:
            _copy(store, index, entry, left, state)
            keys.append(entry.name)
        elif entry.name in store.traits.required:
            raise ValueError(
                f"the state of parameter {store.label(index)} has no '{entry.name}': "
                + f"it is not {store.traits.name}'s"
            )
    for key, value in left.items():
        if key not in state:
            state[key] = value.to_dense().to(param.device, value.dtype, False, True)
    if len(keys) < len(schema) or param_fault(store.traits, param) != "":
        return None
    return layout_of(param, state, keys)


def _alike(store: Store, first: int, second: int) -> bool:
    """Whether two parameters have one schema, which is quicker to tell than to look it up."""
    a, b = store.params[first], store.params[second]
    same_group = store.groups[first] == store.groups[second] and len(store.shards) == 0
    return same_group and a.size() == b.size() and a.dtype == b.dtype and a.device == b.device


def copied(
    store: Store,
    rule: Rule,
    schemas: Schemas,
    given: list[dict[str, Tensor]],
    options: list[dict[str, float]],
) -> tuple[list[dict[str, Tensor]], list[Layout | None]]:
    """Checked copies of a saved state, each in its group's format and its parameter's device and strides."""
    states = no_state(len(store.params))
    layouts: list[Layout | None] = []
    schema: list[Entry] = []
    last = -1
    with torch.no_grad():
        for index, first in enumerate(store.firsts):
            layouts.append(None)
            if first == index and len(given[index]) > 0:
                if last < 0 or not _alike(store, last, index):
                    schema = schemas.of(store, rule, index, options[store.groups[index]])
                    last = index
                layouts[index] = _fill(store, index, schema, given[index], states[index])
    return states, layouts
