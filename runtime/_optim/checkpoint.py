"""Loads a state dict in torch.optim's format into the engine."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from scriptoptim._optim.groups import PROGRESS, Options, Progress, parse_progress
from scriptoptim._optim.mirror import Mirror
from scriptoptim._optim.options import STORAGE, Group, rounds_at_random

__all__ = ["PROGRESS", "check_keys", "load", "match"]


def check_keys(state_dict: dict[str, Any]) -> None:
    for part in ("state", "param_groups"):
        if part not in state_dict:
            raise KeyError(f"the state dict has no '{part}': it is not an optimizer's")


def match(groups: list[Group], saved: list[Group]) -> None:
    if len(saved) != len(groups):
        raise ValueError(
            f"the state dict has {len(saved)} parameter groups, but the optimizer has {len(groups)}"
        )
    for index, (group, other) in enumerate(zip(groups, saved, strict=True)):
        if len(other["params"]) != len(group["params"]):
            raise ValueError(
                f"group {index} of the state dict has {len(other['params'])} parameters, "
                f"but the optimizer's has {len(group['params'])}"
            )


def _progress(mirror: Mirror, text: str | None, scalars: list[list[float]]) -> Progress:
    progress: Progress = mirror.engine._get_progress()
    progress.update(steps=[max((row[0] for row in scalars), default=0.0)], skipped=[0.0])
    saved = parse_progress(text or "{}")
    if mirror.groups.settings.schedule is None:
        saved = {key: values for key, values in saved.items() if key in progress}
    return progress | saved


def _notes(entry: dict[str, Any], param: Tensor) -> dict[str, Any]:
    """A copy of the keys that are not the rule's, with tensors converted as torch.optim converts them."""
    dtype = param.dtype if param.is_floating_point() else None
    return {
        key: value if key == "step" else tree_map_only(Tensor, lambda t: t.to(param.device, dtype), value)
        for key, value in copy.deepcopy(entry).items()
    }


def load(mirror: Mirror, groups: list[Group], state_dict: dict[str, Any], fixed: Group) -> None:
    """Copies all of it in, or raises and changes nothing. `fixed` options keep their values."""
    check_keys(state_dict)
    match(groups, state_dict["param_groups"])
    ids = [key for group in state_dict["param_groups"] for key in group["params"]]
    saved = copy.deepcopy([{**group, "params": None} for group in state_dict["param_groups"]])
    text = saved[0].get(PROGRESS)
    # As in torch, a group keeps none of its keys. But options that an old checkpoint lacks stay.
    staying = {*mirror.groups.keys, "param_names"}
    merged = []
    for group, other in zip(groups, saved, strict=True):
        for key in (PROGRESS, *STORAGE):
            other.pop(key, None)
        kept = {key: value for key, value in group.items() if key in staying or key in other}
        merged.append({**kept, **other, **fixed, "params": group["params"]})
    pairs = zip(mirror.groups.seen, merged, strict=True)
    options = [seen.options | mirror.groups.encode(group) for seen, group in pairs]

    mirror.learn_state_keys(options)
    states, traits = mirror.states, mirror.traits
    entries = [state_dict["state"].get(key, {}) for key in ids]
    tensors = list(map(states.tensors_of, entries))
    scalars = [states.scalars_of(entry, own, 0.0) for entry, own in zip(entries, tensors, strict=True)]
    counted = any(map(rounds_at_random, state_dict["param_groups"]))
    hidden = states.entries.shows_scalars_as == "hidden" and not counted
    own_keys = states.keys if hidden else states.keys | set(traits.scalar_names)
    notes = [{key: value for key, value in entry.items() if key not in own_keys} for entry in entries]
    for index, (own, other) in enumerate(zip(tensors, notes, strict=True)):
        if other:
            # Other keys alone may be a program's notes on a parameter that has not been stepped yet.
            stepped = "step" in entries[index] or "momentum_buffer" in other
            if stepped and not own and mirror.rule.init(torch.ones(1, 1, device="cpu"), options[0]):
                raise ValueError(
                    f"the state of parameter {index} has {', '.join(other)}: it is not {traits.name}'s"
                )
            notes[index] = _notes(other, states.params[index])
    known = set(ids)
    loose = copy.deepcopy({key: value for key, value in state_dict["state"].items() if key not in known})
    table = torch.tensor(scalars, dtype=torch.float64, device="cpu").reshape(
        len(ids), len(traits.scalar_names)
    )
    progress = _progress(mirror, text, scalars)

    old_table = mirror.module._get_tensors(2**62)[1]
    try:
        mirror.engine._load(tensors, table, options, progress)
        _show(mirror, groups, merged, options, notes, loose)
    except BaseException:
        # Once the engine has the new state, an interrupt must not leave the groups with the old.
        if mirror.module._get_tensors(2**62)[1] is not old_table:
            _show(mirror, groups, merged, options, notes, loose)
        raise


def _show(
    mirror: Mirror,
    groups: list[Group],
    merged: list[Group],
    all_options: list[Options],
    notes: list[dict[str, Any]],
    loose: dict[Any, Any],
) -> None:
    """May be run again from the start."""
    for group, seen, values, options in zip(groups, mirror.groups.seen, merged, all_options, strict=True):
        for key in group.keys() - values.keys():
            del group[key]
        group.update(values)
        seen.options = options
        mirror.groups.note(seen, group)
    mirror.groups.zeroed = False
    mirror.states.start_over(notes, loose)
    mirror.pull_changes(groups)
