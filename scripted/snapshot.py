"""An engine's state as one flat dict of tensors, and loading a saved state.

Parameters and groups are numbered through all parts: `state.3.exp_avg`, `options.1.lr`. With several parts,
each one's scalars and schedule are under `parts.N`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from scriptoptim.scripted.control import Control
from scriptoptim.scripted.part import Part
from scriptoptim.scripted.state.loading import copied
from scriptoptim.scripted.state.making import no_state
from scriptoptim.scripted.tensors import number, vector


class Saved(NamedTuple):
    """One part's."""

    state: list[dict[str, Tensor]]
    scalars: Tensor
    options: list[dict[str, float]]
    # The counts of steps, and the schedule's state.
    progress: dict[str, list[float]]


def get_progress(control: Control, part: Part) -> dict[str, list[float]]:
    progress, schedule = {"steps": [float(control.steps)], "skipped": [float(control.skipped)]}, part.schedule
    if schedule is not None:
        for key, values in schedule.get_state().items():
            progress["schedule." + key] = values
    return progress


def set_progress(control: Control, part: Part, progress: dict[str, list[float]]) -> None:
    own, schedule = get_progress(control, part), part.schedule
    for key in own.keys():
        if key not in progress:
            raise ValueError(f"the state has no '{key}'")
    for key in progress.keys():
        if key not in own:
            raise ValueError(f"the state has '{key}', which this optimizer does not")
    for key in ["steps", "skipped"]:
        if len(progress[key]) != 1 or not (progress[key][0] >= 0.0 and progress[key][0] < 1e18):
            raise ValueError(f"the state's '{key}' is {progress[key]}, but must be one count")
    if schedule is not None:
        schedule.set_state({key: progress["schedule." + key] for key in schedule.get_state().keys()})
    control.steps, control.skipped = int(progress["steps"][0]), int(progress["skipped"][0])


def load(control: Control, parts: list[Part], all_saved: list[Saved]) -> None:
    """Copies all of it in, or raises and changes nothing."""
    tables: list[Tensor] = []
    for part, saved in zip(parts, all_saved):
        if saved.scalars.size() != part.store.scalars.size():
            raise ValueError(
                f"the state's scalars have shape {list(saved.scalars.size())}, but {part.store.traits.name} "
                + f"over {len(part.store.params)} parameters has {list(part.store.scalars.size())}"
            )
        tables.append(saved.scalars.detach().to(torch.device("cpu"), torch.float64, False, True).contiguous())
        # Only a schedule can tell whether a state fits it, so it is given that and then its own again.
        own = get_progress(control, part)
        set_progress(control, part, saved.progress)
        set_progress(control, part, own)
    copies = [
        copied(part.store, part.rule, part.kernels.schemas, saved.state, saved.options)
        for part, saved in zip(parts, all_saved)
    ]
    for place, part in enumerate(parts):
        set_progress(control, part, all_saved[place].progress)
        store, part.kernels.early = part.store, None
        store.state, store.layouts = copies[place]
        store.scalars, store.options = tables[place], all_saved[place].options
        store.revision += 1
        store.stamps = [store.revision] * len(store.state)
        store.options_revision += 1


def get_state(control: Control, parts: list[Part]) -> dict[str, Tensor]:
    flat = no_state(1)[0]
    index, group = 0, 0
    for place, part in enumerate(parts):
        prefix = "" if len(parts) == 1 else f"parts.{place}."
        flat[prefix + "scalars"] = part.store.scalars.clone()
        for key, values in get_progress(control, part).items():
            flat[prefix + key if key.startswith("schedule.") else key] = vector(values)
        for options in part.store.options:
            for name, value in options.items():
                flat[f"options.{group}.{name}"] = number(value)
            group += 1
        for state in part.store.state:
            for key, tensor in state.items():
                flat[f"state.{index}.{key}"] = tensor.clone()
            index += 1
    return flat


def _share(part: Part, left: dict[str, Tensor], place: int, firsts: dict[str, int]) -> Saved:
    """Takes a part's keys out of `left`.

    `firsts` has the numbers of its first parameter and its first group.
    """
    store, prefix = part.store, f"parts.{place}."
    if prefix + "scalars" not in left:
        prefix = ""
    if prefix + "scalars" not in left:
        raise ValueError("the state has no 'scalars': pass what get_state() returned")
    scalars, state = left.pop(prefix + "scalars"), no_state(len(store.params))
    options = [group.copy() for group in store.options]
    progress: dict[str, list[float]] = {}
    for key, value in left.copy().items():
        words = key.split(".", 2)
        own = (
            int(words[1]) - firsts[words[0]]
            if len(words) == 3 and words[0] in firsts and words[1].isdigit()
            else -1
        )
        if words[0] == "state" and own >= 0 and own < len(state):
            state[own][words[2]] = left.pop(key)
        elif words[0] == "options" and own >= 0 and own < len(options):
            left.pop(key)
            if words[2] not in store.storage_options:
                store.option(own, words[2])
                if value.numel() != 1:
                    raise ValueError(
                        f"the state's '{key}' has shape {list(value.size())}, but must be one number"
                    )
                options[own][words[2]] = float(value)
        elif key == "steps" or key == "skipped" or key.startswith(prefix + "schedule."):
            values: list[float] = value.detach().cpu().double().reshape(-1).tolist()
            progress[key[len(prefix) :] if "." in key else key] = values
            if "." in key:
                left.pop(key)
    return Saved(state, scalars, options, progress)


def set_state(control: Control, parts: list[Part], flat: dict[str, Tensor]) -> None:
    left, firsts = flat.copy(), {"state": 0, "options": 0}
    all_saved: list[Saved] = []
    for place, part in enumerate(parts):
        all_saved.append(_share(part, left, place, firsts))
        firsts["state"] += len(part.store.params)
        firsts["options"] += len(part.store.options)
    for key in left.keys():
        if key != "steps" and key != "skipped":
            raise ValueError(f"the state has '{key}', which this optimizer does not")
    load(control, parts, all_saved)
