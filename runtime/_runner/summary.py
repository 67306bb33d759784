"""What `scriptoptim inspect` tells about an artifact."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _interrupted_run(host_state: dict[str, Tensor]) -> dict[str, int] | None:
    """The position that the runner keeps in a checkpoint; see cpp/train/position.cpp."""
    if "train.version" not in host_state or int(host_state["train.version"]) != 1:
        return None
    run = {key: int(host_state[f"train.{key}"]) for key in ("batches_done", "rows", "batch_size", "seed")}
    return run | {
        "shuffle": bool(host_state["train.shuffle"]),
        "accumulate": int(host_state.get("train.accumulate", 1)),
        "drop_last": bool(host_state.get("train.drop_last", False)),
    }


def summarise(module: Any, path: Path) -> dict[str, Any]:
    """`describe()`, and what the file adds to it."""
    params = module.params()
    state = [tensor for key, tensor in module.get_state().items() if key.startswith("state.")]
    elements = sum(param.numel() for param in params)
    summary: dict[str, Any] = json.loads(module.describe())
    return summary | {
        "kind": "job" if hasattr(module, "train_step") else "optimizer",
        "shapes": [list(param.shape) for param in params],
        "dtypes": [str(param.dtype).removeprefix("torch.") for param in params],
        "sizes": {
            "tensors": len(params),
            "elements": elements,
            "param_bytes": _bytes(params),
            "state_bytes": _bytes(state),
            "file_bytes": path.stat().st_size,
        },
        # A dense gradient has its parameter's dtype.
        "bytes_per_parameter": {
            name: _bytes(tensors) / max(elements, 1)
            for name, tensors in (("weight", params), ("gradient", params), ("state", state))
        },
        "interrupted_run": _interrupted_run(module.host_state),
    }


def _size(count: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def _options(options: dict[str, float | None]) -> str:
    return ", ".join(
        f"{name}={'inf' if value is None else format(value, 'g')}" for name, value in options.items()
    )


def _tensors(count: int) -> str:
    return "1 tensor" if count == 1 else f"{count} tensors"


def readable(summary: dict[str, Any]) -> str:
    sizes = summary["sizes"]
    dtypes = ", ".join(dict.fromkeys(summary["dtypes"]))
    rows = {
        "kind": summary["kind"],
        "format": f"{summary['format']}, from torch {summary['torch']}",
        "rule": summary["rule"],
        "schedule": summary["schedule"] or "none",
        **{
            key: summary[key]
            for key in ("max_grad_norm", "skip_nonfinite", "master_weights", "in_backward")
            if summary.get(key)
        },
        "steps": f"{summary['steps']} applied, {summary['skipped']} skipped",
        "parameters": f"{_tensors(sizes['tensors'])}, {sizes['elements']:,} elements, {dtypes}",
        "sizes": ", ".join(
            f"{label} {_size(sizes[key])}"
            for label, key in (
                ("parameters", "param_bytes"),
                ("state", "state_bytes"),
                ("file", "file_bytes"),
            )
        ),
    }
    each = summary["bytes_per_parameter"]
    shares = " + ".join(f"{round(count, 3):g} {name}" for name, count in each.items())
    note = "" if summary["steps"] or each["state"] else ", before the first step has made any state"
    rows["bytes a parameter"] = f"{round(sum(each.values()), 3):g} = {shares}{note}"
    for index, group in enumerate(summary["groups"]):
        rows[f"group {index}"] = f"{_tensors(group['params'])}: {_options(group['options'])}"
    if run := summary["interrupted_run"]:
        unit = "steps" if run["accumulate"] > 1 else "batches"
        rows["interrupted"] = (
            f"after {run['batches_done']} {unit} of a run on {run['rows']} rows, "
            f"with --batch-size {run['batch_size']} "
            f"--seed {run['seed']}{'' if run['shuffle'] else ' --no-shuffle'}"
            + f" --accumulate {run['accumulate']}" * (run["accumulate"] > 1)
            + " --drop-last" * run["drop_last"]
        )
    width = max(map(len, rows))
    return "\n".join(f"{label:{width}}  {value}" for label, value in rows.items())
