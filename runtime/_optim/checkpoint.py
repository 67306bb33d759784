"""Loads a state dict in torch.optim's format into the engine."""

import copy
import json
from typing import Any

import torch

from scriptoptim._optim.mirror import Mirror
from scriptoptim._optim.options import Group

# In the first group, as JSON: torch.optim and its wrappers carry unknown keys there, and nowhere else.
PROGRESS = "scriptoptim_progress"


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


def _progress(mirror: Mirror, text: str | None, scalars: list[list[float]]) -> dict[str, list[float]]:
    progress: dict[str, list[float]] = mirror.engine._get_progress()
    progress.update(steps=[max((row[0] for row in scalars), default=0.0)], skipped=[0.0])
    saved: dict[str, list[float]] = json.loads(text or "{}")
    if not any(key.startswith("schedule.") for key in progress):  # This optimizer has no schedule to resume.
        saved = {key: values for key, values in saved.items() if key in progress}
    return progress | saved


def load(mirror: Mirror, groups: list[Group], state_dict: dict[str, Any], fixed: Group) -> None:
    """Copies all of it in, or raises and changes nothing. `fixed` options keep their values."""
    for part in ("state", "param_groups"):
        if part not in state_dict:
            raise KeyError(f"the state dict has no '{part}': it is not an optimizer's")
    saved = copy.deepcopy(state_dict["param_groups"])
    match(groups, saved)
    ids = [key for group in saved for key in group.pop("params")]
    text = saved[0].pop(PROGRESS, None)
    # Options that an old checkpoint lacks keep their present values.
    merged = [{**group, **other, **fixed} for group, other in zip(groups, saved, strict=True)]
    options = [seen.options | mirror.encode(group) for seen, group in zip(mirror.seen, merged, strict=True)]
    mirror.learn_state_keys(options)
    entries = [state_dict["state"].get(key, {}) for key in ids]
    tensors = [mirror.entries.tensors(entry, mirror.state_keys) for entry in entries]
    scalars = [mirror.entries.scalars(mirror.traits, entry) for entry in entries]
    own_keys = mirror.state_keys | set(mirror.traits.scalar_names)
    others = [{key: value for key, value in entry.items() if key not in own_keys} for entry in entries]
    for index, (own, other) in enumerate(zip(tensors, others, strict=True)):
        # Other keys alone may be a program's notes on a parameter that has not been stepped yet.
        stepped = "step" in entries[index] or "momentum_buffer" in other
        if other and stepped and not own and mirror.rule.init(torch.ones(1, 1), options[0]):
            raise ValueError(
                f"the state of parameter {index} has {', '.join(other)}: it is not {mirror.traits.name}'s"
            )
    others = copy.deepcopy(others)
    known = set(ids)
    loose = copy.deepcopy({key: value for key, value in state_dict["state"].items() if key not in known})
    table = torch.tensor(scalars, dtype=torch.float64, device="cpu")
    table = table.reshape(len(ids), len(mirror.traits.scalar_names))

    mirror.engine._load(tensors, table, options, _progress(mirror, text, scalars))

    for group, seen, values, numbers in zip(groups, mirror.seen, merged, options, strict=True):
        group.update(values)
        seen.options = numbers
        seen.note(group)
    mirror.state.clear()
    mirror.state.update(loose)
    for index, (param, other) in enumerate(zip(mirror.params, others, strict=True)):
        mirror.shown[index] = other
        if other:
            mirror.state[param].update(other)
    mirror.pull(groups)
