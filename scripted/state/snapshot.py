"""An optimizer's state as one flat dict of tensors, and as JSON."""

import math

import torch
from torch import Tensor

from scriptoptim.scripted.protocols import Rule, Schedule
from scriptoptim.scripted.state.loading import copied
from scriptoptim.scripted.state.making import no_state
from scriptoptim.scripted.state.schema import Schemas
from scriptoptim.scripted.state.store import Store, is_storage_option
from scriptoptim.scripted.tensors import number, vector


def get_progress(store: Store, schedule: Schedule | None) -> dict[str, list[float]]:
    progress = {"steps": [float(store.steps)], "skipped": [float(store.skipped)]}
    if schedule is not None:
        for key, values in schedule.get_state().items():
            progress["schedule." + key] = values
    return progress


def set_progress(store: Store, schedule: Schedule | None, progress: dict[str, list[float]]) -> None:
    own = get_progress(store, schedule)
    for key in own.keys():
        if key not in progress:
            raise ValueError(f"the state has no '{key}'")
    for key in progress.keys():
        if key not in own:
            raise ValueError(f"the state has '{key}', which this optimizer does not")
    for key in ["steps", "skipped"]:
        if len(progress[key]) != 1 or not (progress[key][0] >= 0.0 and progress[key][0] < 1e18):
            raise ValueError(f"the state's '{key}' is {progress[key]}, but must be one count")
    steps, skipped = int(progress["steps"][0]), int(progress["skipped"][0])
    if schedule is not None:
        schedule.set_state({key: progress["schedule." + key] for key in schedule.get_state().keys()})
    store.steps, store.skipped = steps, skipped


def load(
    store: Store,
    rule: Rule,
    schemas: Schemas,
    schedule: Schedule | None,
    state: list[dict[str, Tensor]],
    scalars: Tensor,
    options: list[dict[str, float]],
    progress: dict[str, list[float]],
    pool: bool,
) -> None:
    """Copies all of it in, or raises and changes nothing."""
    if scalars.size() != store.scalars.size():
        raise ValueError(
            f"the state's scalars have shape {list(scalars.size())}, but {store.traits.name} "
            + f"over {len(store.params)} parameters has {list(store.scalars.size())}"
        )
    copies, layouts = copied(store, rule, schemas, state, options, pool)
    table = scalars.detach().to(torch.device("cpu"), torch.float64, False, True).contiguous()
    set_progress(store, schedule, progress)
    store.state, store.scalars, store.options = copies, table, options
    store.layouts = layouts
    store.revision += 1
    store.stamps = [store.revision] * len(copies)
    store.options_revision += 1


def get_state(store: Store, schedule: Schedule | None) -> dict[str, Tensor]:
    flat = {"scalars": store.scalars.clone()}
    for key, values in get_progress(store, schedule).items():
        flat[key] = vector(values)
    for group, options in enumerate(store.options):
        for name, value in options.items():
            flat[f"options.{group}.{name}"] = number(value)
    for index, state in enumerate(store.state):
        for key, tensor in state.items():
            flat[f"state.{index}.{key}"] = tensor.clone()
    return flat


def set_state(
    store: Store, rule: Rule, schemas: Schemas, schedule: Schedule | None, flat: dict[str, Tensor], pool: bool
) -> None:
    if "scalars" not in flat:
        raise ValueError("the state has no 'scalars': pass what get_state() returned")
    state = no_state(len(store.params))
    options = [group.copy() for group in store.options]
    progress: dict[str, list[float]] = {}
    for key, value in flat.items():
        parts = key.split(".", 2)
        if len(parts) == 3 and parts[0] == "state" and parts[1].isdigit() and int(parts[1]) < len(state):
            state[int(parts[1])][parts[2]] = value
        elif len(parts) == 3 and parts[0] == "options" and parts[1].isdigit():
            if is_storage_option(parts[2]):
                continue
            store.option(int(parts[1]), parts[2])
            if value.numel() != 1:
                raise ValueError(
                    f"the state's '{key}' has shape {list(value.size())}, but must be one number"
                )
            options[int(parts[1])][parts[2]] = float(value)
        elif key != "scalars":
            values: list[float] = value.detach().cpu().double().reshape(-1).tolist()
            progress[key] = values
    load(store, rule, schemas, schedule, state, flat["scalars"], options, progress, pool)


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "null"
    text = str(value)
    return text + "0" if text.endswith(".") else text


def _string(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _object(fields: dict[str, str]) -> str:
    return "{" + ", ".join([_string(key) + ": " + value for key, value in fields.items()]) + "}"


def describe(
    store: Store,
    rule: str,
    schedule: str,
    format: int,
    torch_version: str,
    kernel: str,
    last_step: tuple[int, int],
) -> str:
    """`schedule` is a name, or empty if there is none."""
    groups: list[str] = []
    for group, options in enumerate(store.options):
        numbers = _object({name: _number(value) for name, value in options.items()})
        groups.append(_object({"params": str(store.groups.count(group)), "options": numbers}))
    limit = store.recipe.max_grad_norm
    return _object(
        {
            "format": str(format),
            "torch": _string(torch_version),
            "rule": _string(rule),
            "kernel": _string(kernel),
            "last_step": _object({"native": str(last_step[0]), "portable": str(last_step[1])}),
            "steps": str(store.steps),
            "skipped": str(store.skipped),
            "schedule": "null" if schedule == "" else _string(schedule),
            "max_grad_norm": "null" if limit is None else _number(limit),
            "skip_nonfinite": "true" if store.recipe.skip_nonfinite else "false",
            "master_weights": "true" if store.recipe.master_weights else "false",
            "groups": "[" + ", ".join(groups) + "]",
            "names": "[" + ", ".join([_string(name) for name in store.names]) + "]",
        }
    )
