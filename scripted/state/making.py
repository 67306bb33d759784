"""Makes and checks the parameters' state."""

import torch
from torch import Tensor

from scriptoptim.scripted.jit import interface
from scriptoptim.scripted.protocols import Protocol, Rule
from scriptoptim.scripted.state.codes import codes_fault, is_code, scale_key, scales_of
from scriptoptim.scripted.state.converting import convert, narrowed_first_state, stored
from scriptoptim.scripted.state.schema import Entry, Schemas, dtype_of, first_state, shape_of, state_bits
from scriptoptim.scripted.state.store import Layout, Store
from scriptoptim.scripted.tensors import difference, in_inference_mode, is_expanded


def no_state(count: int) -> list[dict[str, Tensor]]:
    states: list[dict[str, Tensor]] = []
    for _ in range(count):
        state: dict[str, Tensor] = {}
        state.clear()  # Unless it is written here, the compiler makes it a constant that all of them share.
        states.append(state)
    return states


def _is_frozen(value: Tensor) -> bool:
    return value.is_inference() and not in_inference_mode(value)


def _has_ready_codes(state: dict[str, Tensor], key: str, param: Tensor) -> bool:
    codes, scales = state[key], scales_of(state, key)
    if scales is None or codes_fault(codes, scales, key) != "" or not codes.is_same_size(param):
        return False
    return codes.is_contiguous() and scales.is_contiguous() and not _is_frozen(scales)


def is_ready(store: Store, index: int) -> bool:
    """Whether the state is complete and still fits, whatever `.data` has been assigned since."""
    layout, param = store.layouts[index], store.params[index]
    if layout is None:
        return False
    if list(param.size()) != layout.shape or param.dtype != layout.dtype or param.device != layout.device:
        return False
    state = store.state[index]
    for key, dtype, shape in zip(layout.keys, layout.dtypes, layout.shapes):
        value = state[key]
        if value.dtype != dtype or value.device != layout.device or _is_frozen(value) or is_expanded(value):
            return False
        if list(value.size()) != shape:
            return False
        coded = is_code(dtype) and scale_key(key) in state and scale_key(key) not in layout.keys
        if coded and not _has_ready_codes(state, key, param):
            return False
    return True


def layout_of(param: Tensor, state: dict[str, Tensor], keys: list[str]) -> Layout:
    dtypes, shapes = [state[key].dtype for key in keys], [list(state[key].size()) for key in keys]
    return Layout(list(param.size()), param.dtype, param.device, keys, dtypes, shapes)


def _is_kept_as_it_is(store: Store, index: int, entry: Entry, value: Tensor) -> bool:
    dtype = dtype_of(entry, store, index)
    if value.dtype == torch.float32 and (dtype == torch.bfloat16 or dtype == torch.float16):
        return state_bits(store.options[store.groups[index]]) == 0  # A half may keep its state in float32.
    return value.dtype == dtype


def check_state(store: Store, rule: Rule, schemas: Schemas, index: int) -> None:
    param, state = store.params[index], store.state[store.firsts[index]]
    if len(state) == 0:
        return
    options = store.options[store.groups[index]]
    for entry in schemas.of(store, rule, index, options):
        if entry.name in state:
            value, shape, dtype = state[entry.name], shape_of(entry, param), entry.dtype
            coded = entry.convertible and is_code(value.dtype)
            # The option is there, as 0, once a group has had a `state_dtype`.
            converted = entry.convertible and value.is_floating_point() and "state_dtype" in options
            converted = converted or (
                entry.name in store.traits.cancelling and "stochastic_rounding" in options
            )
            if coded or converted or _is_kept_as_it_is(store, index, entry, value):
                dtype = value.dtype
            found = ""
            if value.layout != torch.strided:
                found = "is not a dense tensor"
            elif is_expanded(value):
                found = "is expanded: its elements share memory"
            elif list(value.size()) != shape or value.dtype != dtype or value.device != entry.device:
                wanted = torch.empty([], dtype=dtype, device=entry.device).expand(shape)
                found = difference(value, wanted, "the parameter")
            if found != "":
                raise RuntimeError(
                    f"state '{entry.name}' of parameter {store.label(index)} {found}; "
                    + "after converting a model, call load_state_dict(state_dict()) or build a new optimizer"
                )
            found = codes_fault(value, scales_of(state, entry.name), entry.name) if coded else ""
            if found != "":
                raise RuntimeError(f"state '{entry.name}' of parameter {store.label(index)} {found}")


def _reformat(store: Store, index: int, schema: list[Entry]) -> None:
    """Replaces the entries that are in another format than their group's, one at a time."""
    param, state = store.params[index], store.state[index]
    for entry in schema:
        if entry.name in state:
            source = stored(entry, state)
            coded = source.scales is not None
            if not _is_kept_as_it_is(store, index, entry, source.values) or (
                coded and not _has_ready_codes(state, entry.name, param)
            ):
                converted = no_state(1)[0]
                with torch.no_grad():
                    convert(store, index, entry, source, converted)
                if coded:
                    state.pop(scale_key(entry.name))
                state.update(converted)
                store.touch(index)


def _lacking(store: Store, rule: Rule, index: int, schema: list[Entry]) -> dict[str, Tensor]:
    param, options = store.params[index], store.options[store.groups[index]]
    entries: list[Entry] = []
    for entry in schema:
        if entry.name not in store.state[index]:
            entries.append(entry)
    if len(entries) == 0:
        return no_state(1)[0]
    if state_bits(options) != 0:
        return narrowed_first_state(store, rule, index, entries)
    state = first_state(store, rule, param, options)
    return {entry.name: state[entry.name] for entry in entries}


@interface
class Mender(Protocol):
    """`BySchema`. Most optimizers never call it, and inlined it would be most of their first step's time."""

    def check(self, store: Store, rule: Rule, schemas: Schemas, index: int) -> None:
        pass

    def mend(self, store: Store, rule: Rule, index: int, schema: list[Entry]) -> dict[str, Tensor]:
        pass


class BySchema:
    def __init__(self) -> None:
        pass

    def check(self, store: Store, rule: Rule, schemas: Schemas, index: int) -> None:
        check_state(store, rule, schemas, index)

    def mend(self, store: Store, rule: Rule, index: int, schema: list[Entry]) -> dict[str, Tensor]:
        """Converts the entries that there are, and returns those that are lacking."""
        _reformat(store, index, schema)
        return _lacking(store, rule, index, schema)


def new_mender() -> Mender:
    return BySchema()


def complete(store: Store, rule: Rule, schemas: Schemas, mender: Mender, indices: list[int]) -> None:
    """Gives these parameters, whose state has been checked, the entries that they lack."""
    store.revision += 1
    for index in indices:
        param, state, options = (
            store.params[index],
            store.state[store.firsts[index]],
            store.options[store.groups[index]],
        )
        store.state[index] = state
        if (
            len(state) == 0 and state_bits(options) == 0 and index not in store.shards
        ):  # Spares asking for the schema too.
            lacking = first_state(store, rule, param, options)
            keys = list(lacking.keys())
        else:
            schema = schemas.of(store, rule, index, options)
            lacking, keys = mender.mend(store, rule, index, schema), [entry.name for entry in schema]
        if len(lacking) > 0 or len(state) == 0:
            state.update(lacking)
            store.touch(index)
        store.layouts[index] = layout_of(param, state, keys)
        for key in keys:
            if _is_frozen(state[key]):
                state[key] = state[key].clone()
                store.touch(index)
