"""Saves and loads one optimizer's state: as a state dict in torch.optim's format, and for pickle."""

import copy
import json
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from scriptoptim._optim import compact, foreign, wrappers
from scriptoptim._optim.settings import FORMATS, STORAGE
from scriptoptim._optim.state_dicts import StateDict, check_fits, flat
from scriptoptim._optim.sync import counts
from scriptoptim._optim.sync.aliases import has_shards
from scriptoptim._optim.sync.groups import PROGRESS, Progress, parse_progress
from scriptoptim._optim.sync.interrupts import to_the_end
from scriptoptim._optim.sync.mirror import Mirror
from scriptoptim._optim.values import Group


def _holds_average(entries: Iterable[Any]) -> bool:
    return any(isinstance(entry, dict) and "training_param" in entry for entry in entries)


def finish(mirror: Mirror, state_dict: StateDict, expand: bool) -> None:
    """Completes what torch has packed.

    The entries become plain copies, whose tensors are still the live ones.
    """
    with mirror.hub.lock:
        state = state_dict["state"]
        state.update({key: dict(entry) for key, entry in state.items() if isinstance(entry, dict)})
        if _holds_average(state.values()) and (
            has_shards(flat(mirror.groups.live)) or any(wrappers.callers("torch.distributed.checkpoint"))
        ):
            raise RuntimeError(
                "the parameters hold their moving average, and torch.distributed.checkpoint would not load "
                "the weights that training goes on from: call use_average(False) first"
            )
        if expand:
            compact.expand(state_dict, mirror.groups.live, mirror.states)
        if mirror.groups.schedule is not None or mirror.settings()["skip_nonfinite"]:
            state_dict["param_groups"][0][PROGRESS] = json.dumps(mirror.editor.get_progress())


def _progress(mirror: Mirror, text: str | None, scalars: list[list[float]]) -> Progress:
    progress: Progress = mirror.editor.get_progress()
    progress.update(steps=[max((row[0] for row in scalars), default=0.0)], skipped=[0.0])
    saved = parse_progress(text or "{}")
    if mirror.groups.schedule is None:
        saved = {key: values for key, values in saved.items() if key in progress}
    return progress | saved


def _preserves_dtypes() -> bool:
    """Whether this is within `torch.optim.preserve_state_dtype_on_load()`, which torch 2.16 has."""
    switch = getattr(sys.modules.get("torch.optim._utils"), "_preserve_state_dtype_on_load", None)
    return switch is not None and bool(switch.get())


def _take_formats(mirror: Mirror, group: Group, saved: Group, state: dict[Any, Any]) -> None:
    """Gives a group with no `state_dtype` of its own the one that keeps the saved state as it is."""
    if saved.get("state_dtype") is not None:
        group.update((name, saved[name]) for name in FORMATS if name in saved)
        return
    translator, options = mirror.states.translator, mirror.groups.encode(group)
    narrowable = translator.keys - {*translator.traits.weights, "master_param"}
    of_params = {param.dtype for param in group["params"]}
    usual = {dtype: translator.initial_dtypes((1, 1), dtype, options) for dtype in of_params}
    pairs = [
        (value.dtype, usual[param.dtype].get(name, param.dtype))
        for key, param in zip(saved["params"], group["params"], strict=True)
        for name, value in state.get(key, {}).items()
        if name in narrowable and compact.is_float_per_element(value, param)
    ]
    dtypes = {dtype for dtype, _ in pairs}
    if dtypes in ({torch.float32}, {torch.bfloat16}) and any(dtype != own for dtype, own in pairs):
        group["state_dtype"] = dtypes.pop()
        if group.get("stochastic_rounding") is None:
            group["stochastic_rounding"] = mirror.spec.codec.rounds_at_random


def _notes(entry: dict[str, Any], param: Tensor) -> dict[str, Any]:
    """A copy of the keys that are not the rule's, with tensors converted as torch.optim converts them."""
    dtype = param.dtype if param.is_floating_point() and not _preserves_dtypes() else None
    return {
        key: value if key == "step" else tree_map_only(Tensor, lambda t: t.to(param.device, dtype), value)
        for key, value in copy.deepcopy(entry).items()
    }


def _merged(mirror: Mirror, saved: list[Group]) -> list[Group]:
    """As in torch, a group keeps none of its keys. But options that an old checkpoint lacks stay."""
    staying, merged = {*mirror.groups.keys, "param_names"}, []
    for group, other in zip(
        mirror.groups.live, copy.deepcopy([{**g, "params": None} for g in saved]), strict=True
    ):
        for key in (PROGRESS, *(FORMATS if mirror.spec.keeps_average else STORAGE)):
            other.pop(key, None)
        kept = {key: value for key, value in group.items() if key in staying or key in other}
        merged.append({**kept, **other, **mirror.spec.fixed, "params": group["params"]})
    return merged


def load(mirror: Mirror, state_dict: StateDict) -> None:
    """Copies all of it in, or raises and changes nothing."""
    groups, states, translator = mirror.groups, mirror.states, mirror.states.translator
    check_fits(state_dict, groups.live)
    mirror.push(with_state=False)
    state_dict = foreign.as_ours(mirror, state_dict)
    saved, listing = state_dict["param_groups"], states.view.listing
    merged = _merged(mirror, saved)
    if _preserves_dtypes() and not mirror.settings()["master_weights"] and mirror.spec.search is None:
        for group, theirs in zip(merged, saved, strict=True):
            if group.get("state_dtype") is None:
                _take_formats(mirror, group, theirs, state_dict["state"])
    options = [seen.options | groups.encode(group) for seen, group in zip(groups.seen, merged, strict=True)]

    translator.learn_keys(options)
    ids = flat(saved)
    entries = [state_dict["state"].get(key, {}) for key in ids]
    if _holds_average(entries) and not mirror.spec.keeps_average:
        raise ValueError(
            "the state dict was taken while the parameters held their moving average: build the optimizer "
            "with ema_decay, and call use_average(False) after loading"
        )
    tensors = list(map(translator.tensors, entries))
    rows = [translator.row(entry, own, 0.0) for entry, own in zip(entries, tensors, strict=True)]
    shows_counts = not translator.hides_counts or any(map(mirror.spec.codec.storage, saved))
    own_keys = translator.keys.union(translator.traits.scalar_names if shows_counts else ())
    notes = [{key: value for key, value in entry.items() if key not in own_keys} for entry in entries]
    foreign.check_entries(mirror, entries, tensors, notes, options[0])
    notes = [other and _notes(other, param) for other, param in zip(notes, listing.params, strict=True)]
    known = set(ids)
    others = {key: value for key, value in state_dict["state"].items() if key not in known}
    # A wrapper's own state may name parameters, of any part.
    params = (param for part in mirror.hub.mirrors for param in flat(part.groups.live)) if others else ()
    loose = copy.deepcopy(others, {id(param): param for param in params})
    table = torch.tensor(rows, dtype=torch.float64, device="cpu").reshape(len(ids), states.view.table.size(1))
    progress = _progress(mirror, saved[0].get(PROGRESS), rows)
    tensors = list(map(listing.aliases.into_engine, range(len(ids)), listing.params, tensors))

    def swap_in() -> None:
        mirror.editor.load(tensors, table, options, progress)
        for group, seen, values, own in zip(groups.live, groups.seen, merged, options, strict=True):
            for key in group.keys() - values.keys():
                del group[key]
            group.update(values)
            seen.options = own
            groups.note(seen, group)
        groups.zeroed = False
        states.start_over(notes, loose)
        mirror.pull()

    to_the_end(swap_in)


def for_pickle(mirror: Mirror) -> dict[str, Any]:
    """A stored format: what a pickle holds beside `defaults`, `param_groups` and `state`."""
    with mirror.hub.lock:
        mirror.rebuild()
        progress = mirror.editor.get_progress()
        return {
            "kernel": mirror.kernel,
            **mirror.settings(),
            "scalars": mirror.states.view.table,
            "progress": progress,
        }


def unpickle(mirror: Mirror, own: dict[str, Any]) -> None:
    """Takes the very table of scalars and tensors of state, which other processes may share."""
    states, table = mirror.states, own["scalars"]
    entries = dict(states.state)
    states.state.clear()
    mirror.rebuild()
    mirror.editor.resume(own["progress"], table)
    mirror.pull()
    places = states.view.places
    states.start_over(
        [{} for _ in states.view.shown],
        {
            key: states.state.new_entry(entry) if id(key) in places else entry
            for key, entry in entries.items()
        },
    )
    # Plain pickle gives each count a copy of the whole table.
    for count in counts.counts_of(
        states.translator.counts, enumerate(entries[key] for key in entries if id(key) in places)
    ).values():
        if count.dtype is torch.float64 and not counts.lies_in(table, count):
            count.data = count.clone()
    mirror.rebuild()
