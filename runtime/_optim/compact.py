"""Widens compact state: one entry, or a state dict for torch.optim to load."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from scriptoptim._optim.settings import FORMATS
from scriptoptim._optim.sync import coded
from scriptoptim._optim.sync.aliases import has_shards
from scriptoptim._optim.sync.state import States
from scriptoptim._optim.values import Group
from scriptoptim.scripted.state.codes import scale_key
from scriptoptim.scripted.state.streams import expanded, stream_of


def _listed(state_dict: dict[str, Any], groups: list[Group]) -> Iterator[tuple[Any, Tensor, Group]]:
    for saved, group in zip(state_dict["param_groups"], groups, strict=True):
        for key, param in zip(saved["params"], group["params"], strict=True):
            yield key, param, group


def is_float_per_element(value: Any, param: Tensor) -> bool:
    """Only such state follows `state_dtype`."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.shape == param.shape


def _widened(param: Tensor, values: Tensor, scales: Tensor | None = None, *, dtype: torch.dtype) -> Tensor:
    return expanded(stream_of("", values, scales, False), param.detach(), dtype)


def _wide_dtype(param: Tensor, entry: dict[str, Any]) -> torch.dtype:
    """bfloat16 holds any 8-bit value, but float16 lacks the range."""
    return torch.float32 if param.dtype == torch.float16 or "master_param" in entry else param.dtype


def _expand_entry(entry: dict[str, Any], param: Tensor, states: States, narrowed: bool) -> dict[str, Any]:
    tensors, dtype = states.translator.tensors(entry), _wide_dtype(param, entry)
    widen = functools.partial(_widened, dtype=dtype)
    if has_shards([param]):
        from scriptoptim._optim.shards.layout import on_shards

        widen = functools.partial(on_shards, widen)
    entry, names = entry.copy(), coded.coded_names(tensors)
    hides_counts = states.translator.hides_counts and "ema_param" not in entry
    for name in states.translator.counts if hides_counts else ():
        entry.pop(name, None)
    for name in names:
        for key in coded.keys_for(name):
            entry.pop(key, None)
        entry[name] = widen(param, tensors[name], tensors[scale_key(name)])
    for name, value in tensors.items() if narrowed else ():
        if is_float_per_element(value, param) and value.itemsize < dtype.itemsize:
            entry[name] = widen(param, value)
    return entry


def value_of(name: str, param: Tensor, group: Group, states: States) -> Any:
    entry = states.state.get(param, {})
    if not (own := {key: entry[key] for key in coded.keys_for(name) if key in entry}):
        names = ", ".join(key.removesuffix("_codes") for key in entry if not key.endswith("_scale"))
        raise KeyError(f"the parameter has no state '{name}': it has {names or 'none before its first step'}")
    if "master_param" in entry:
        own["master_param"] = entry["master_param"]
    value = (own | _expand_entry(own, param, states, bool(group.get("state_dtype"))))[name]
    is_live = value is own.get(name)
    return value.clone() if is_live and isinstance(value, Tensor) else value


def _as_if_coded(entry: dict[str, Any], param: Tensor, states: States) -> None:
    """Under "8bit", a small tensor's state is wide only since that costs little. It goes as a large one's."""
    traits = states.translator.traits
    for name in states.translator.keys & entry.keys() - {*traits.weights, *traits.cancelling}:
        if is_float_per_element(entry[name], param):
            entry[name] = entry[name].to(param.dtype)


def expand(state_dict: dict[str, Any], groups: list[Group], states: States) -> None:
    """State that was meant to be wider than its parameter stays so."""
    state = state_dict["state"]
    for key, param, group in _listed(state_dict, groups):
        if key in state:
            state[key] = entry = _expand_entry(state[key], param, states, bool(group.get("state_dtype")))
            if group.get("state_dtype") == "8bit" and _wide_dtype(param, entry) == torch.bfloat16:
                _as_if_coded(entry, param, states)
    for saved in state_dict["param_groups"]:
        for name in FORMATS:
            saved.pop(name, None)
