"""The calls around a step, in CPU time over that of torch's fused Adam."""

import copy
import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import scriptoptim as so
from benchmarks.timing import Row
from benchmarks.workloads import Shapes, shapes

Make = Callable[[Any], torch.optim.Optimizer]
# A case sets an optimizer up, and returns the call to time.
Case = Callable[[Make], Callable[[], object]]


def _params(sizes: Shapes) -> list[torch.Tensor]:
    params = [torch.ones(size, requires_grad=True) for size in sizes]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


def _stepped(make: Make, params: Any) -> torch.optim.Optimizer:
    opt = make(params)
    opt.step()
    return opt


def _build(make: Make) -> Callable[[], object]:
    params = _params(shapes("mlp"))

    def call() -> None:
        opt = make(params)
        for _ in range(5):
            opt.step()

    return call


def _scheduler(make: Make) -> Callable[[], object]:
    opt = make([{"params": [param]} for param in _params(shapes("tiny")[:400])])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.999)
    return lambda: (opt.step(), scheduler.step())


def _add_groups(make: Make) -> Callable[[], object]:
    first, *others = _params(shapes("tiny")[:101])

    def call() -> None:
        opt = make([first])
        for param in others:
            opt.add_param_group({"params": [param]})
        opt.step()  # Ours leaves part of the work to it.

    return call


def _state_dict(make: Make) -> Callable[[], object]:
    return _stepped(make, _params(shapes("tiny"))).state_dict


def _replace(make: Make) -> Callable[[], object]:
    opt = _stepped(make, _params(shapes("tiny")))

    def call() -> None:
        params = opt.param_groups[0]["params"]
        del opt.state[params[500]]
        (params[500],) = _params([tuple(params[500].shape)])
        opt.step()

    return call


def _load(make: Make) -> Callable[[], object]:
    opt = _stepped(make, _params(shapes("tiny")))
    saved = copy.deepcopy(opt.state_dict())
    return lambda: (opt.load_state_dict(saved), opt.step())


CASES: dict[str, Case] = {
    "build over 6 tensors and take 5 steps": _build,
    "a torch scheduler and a step, 400 groups": _scheduler,
    "100 calls of add_param_group, and a step": _add_groups,
    "state_dict() of 1000 tensors": _state_dict,
    "replace one of 1000 parameters and step": _replace,
    "load a state dict of 1000 tensors and step": _load,
}


def _cpu_seconds(call: Callable[[], object]) -> float:
    gc.collect(1)
    start = time.process_time()
    call()
    return time.process_time() - start


def run(quick: bool) -> Iterator[Row]:
    torch.set_num_threads(1)  # A thread that waits for work would count as CPU time.
    peer = functools.partial(torch.optim.Adam, fused=True)
    for name, case in CASES.items():
        for kernel in ("native",) if quick else ("native", "portable"):
            calls = case(functools.partial(so.Adam, kernel=kernel)), case(peer)
            turns = [[_cpu_seconds(call) for call in calls] for _ in range(10 if quick else 20)]
            # The first turns compile and optimise.
            ours, theirs = (statistics.median(times) for times in zip(*turns[5:], strict=True))
            yield {
                "case": f"{name}, {kernel}",
                "value": ours / theirs,
                "unit": "x",
                "ours": ours,
                "theirs": theirs,
                "limit": None,
            }
