"""Copies one rank's optimizer to the others."""

import contextlib
import io
import json
import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from scriptoptim._optim.base import Optimizer
from scriptoptim._optim.combined import Combined
from scriptoptim._optim.settings import STORAGE
from scriptoptim._optim.sync.groups import PROGRESS
from scriptoptim.distributed._ranks import agreement, groups
from scriptoptim.distributed._ranks.broadcast import broadcast_coalesced


def sync(opt: Optimizer, src: int = 0, group: dist.ProcessGroup | None = None) -> None:
    """Gives every rank of the group the parameters, state, options and schedule of rank `src`.

    Every rank calls it, with an optimizer of the same rule over parameters of the same shapes and dtypes.
    Otherwise every rank raises and nothing changes. The receivers need no state beforehand.

    Args:
        opt: A scriptoptim optimizer.
        src: A global rank, as in `torch.distributed.broadcast`.
        group: The process group; the world by default.
    """
    group = groups.resolve(group)
    sending = dist.get_rank() == src
    parts = opt.parts if isinstance(opt, Combined) else [opt]
    tensors: list[Tensor] = []
    outline: list[Any] = [None]
    with agreement.together(group):
        agreement.check_src(src, group)
        if not isinstance(opt, Optimizer):
            raise TypeError(f"opt is a {torch.typename(opt)}, but must be a scriptoptim optimizer")
        if sending:
            outline = [_take_apart([_contents(part) for part in parts], tensors)]
    sizes = [len(entry["params"]) for entry in opt.param_groups]
    counts = [len(part.param_groups) for part in parts]
    rule = "+".join(part._spec.name for part in parts)
    facts = {"the rule": rule, "the sizes of the groups": sizes, "the parts' numbers of groups": counts}
    agreement.compare({"src": src, **facts}, group)

    dist.broadcast_object_list(outline, src, group)
    params = [param for entry in opt.param_groups for param in entry["params"]]
    received = []
    with agreement.together(group):
        if not sending:
            for part, contents in zip(parts, _put_together(outline[0], tensors, params), strict=True):
                state_dict, schedule, settings = contents
                received.append((part, state_dict, _receive_schedule(part, *schedule), settings))
    broadcast_coalesced([*params, *tensors], src, group)
    for part, state_dict, schedule, settings in received:
        _take_over(part, state_dict, schedule, settings)


def _take_over(opt: Optimizer, state_dict: dict[str, Any], schedule: Any, settings: dict[str, Any]) -> None:
    """A load alone would leave the settings, the schedule and the groups' storage options as they are."""
    mirror = opt._mirror
    mirror.configure(settings)
    is_new = schedule != mirror.groups.schedule
    for group, saved in zip(opt.param_groups, state_dict["param_groups"], strict=True):
        group.update({key: None for key in STORAGE if key in group})
        group.update(
            {key: value for key, value in saved.items() if key in STORAGE or (is_new and key != "params")}
        )
    if is_new:
        mirror.start_schedule(schedule)
    opt.load_state_dict(state_dict)


def _contents(opt: Optimizer) -> Any:
    state_dict = opt.state_dict()
    # Without a schedule, a state dict leaves out the counts of steps taken and skipped.
    with opt._mirror.hub.lock:
        state_dict["param_groups"][0][PROGRESS] = json.dumps(opt._mirror.editor.get_progress())
    settings = opt._mirror.settings()
    schedule = settings.pop("schedule")
    pickled = None
    with contextlib.suppress(Exception):  # It may hold a lambda.
        pickled = pickle.dumps(schedule)
    return state_dict, (type(schedule).__name__, pickled), settings


def _receive_schedule(opt: Optimizer, name: str, pickled: bytes | None) -> Any:
    if pickled is not None:
        return pickle.loads(pickled)
    own = opt._mirror.groups.schedule
    if type(own).__name__ != name:
        raise ValueError(
            f"the optimizer must be built with the source's {name}, whose function cannot be sent"
        )
    return own


def _take_apart(value: Any, tensors: list[Tensor]) -> bytes:
    """Pickles `value` with a description in place of each tensor, and appends those to `tensors`."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if not isinstance(part, Tensor):
                return None
            tensors.append(part)
            return part.shape, part.dtype, str(part.layout), part.device.type

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _put_together(outline: bytes, tensors: list[Tensor], params: list[Tensor]) -> Any:
    """The value that `_take_apart` had, with empty tensors, which it appends to `tensors`."""
    devices = {param.device.type: param.device for param in params}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, description: Any) -> Tensor:
            shape, dtype, layout, kind = description
            layout = getattr(torch, layout.removeprefix("torch."))
            tensors.append(torch.empty(shape, dtype=dtype, layout=layout, device=devices.get(kind, kind)))
            return tensors[-1]

    return Unpickler(io.BytesIO(outline)).load()
