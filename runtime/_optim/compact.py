"""Widens the compact state of a state dict, for torch.optim to load."""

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


def _widened(param: Tensor, values: Tensor, scales: Tensor | None = None, *, dtype: torch.dtype) -> Tensor:
    return expanded(stream_of("", values, scales, False), param.detach(), dtype)


def _expand_entry(entry: dict[str, Any], param: Tensor, states: States, narrowed: bool) -> dict[str, Any]:
    tensors = states.translator.tensors(entry)
    # bfloat16 holds any 8-bit value, but float16 lacks the range.
    wider = param.dtype == torch.float16 or "master_param" in tensors
    dtype = torch.float32 if wider else param.dtype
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
        if value.is_floating_point() and value.shape == param.shape and value.itemsize < dtype.itemsize:
            entry[name] = widen(param, value)
    return entry


def expand(state_dict: dict[str, Any], groups: list[Group], states: States) -> None:
    """Widens, and never rounds: float32 state of a half stays, as torch.optim casts what it loads."""
    state = state_dict["state"]
    for key, param, group in _listed(state_dict, groups):
        if key in state:
            state[key] = _expand_entry(state[key], param, states, bool(group.get("state_dtype")))
    for saved in state_dict["param_groups"]:
        for name in FORMATS:
            saved.pop(name, None)
