"""`opt.step()` beside every mode of torch.optim."""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import scriptoptim as so
from benchmarks.timing import Row, medians, row
from benchmarks.workloads import shapes

FUSED = ["Adam", "AdamW", "Adagrad", "SGD"]
ELEMENTWISE = [*FUSED, "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
LARGE = ("dcgan", "gpt2")
# RAdam takes its usual path from the sixth step on.
CHECKED_STEPS = {"RAdam": 7}


@dataclass
class Case:
    workload: str
    rule: str
    clip: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.workload} {self.rule}" + " clipped" * self.clip


def cases(quick: bool) -> Iterator[Case]:
    table = {
        "mlp": ["Adam"],
        "tiny": ELEMENTWISE,
        "odd": FUSED[:3],
        "tiny10k": ["Adam"],
        "sparse": ["Adagrad", "SparseAdam"],
        "dcgan": [*ELEMENTWISE, "LBFGS"],
        "gpt2": [*ELEMENTWISE, "LBFGS"],
    }
    if quick:
        table = {"mlp": ["Adam"], "tiny": ["Adam", "RMSprop"], "dcgan": ["Adam", "RMSprop"]}
    options: dict[str, dict[str, Any]] = {
        "SGD": {"momentum": 0.9},
        "LBFGS": {"max_iter": 2, "history_size": 3, "lr": 0.01},
    }
    for workload, rules in table.items():
        yield from (Case(workload, rule, options=options.get(rule, {})) for rule in rules)
        if workload in LARGE and not quick:
            yield Case(workload, "AdamW", clip=True)


def _gradient(workload: str, param: Tensor) -> Tensor:
    if workload != "sparse":
        return torch.randn_like(param)
    rows = torch.randint(len(param), (1, 8192))
    values = torch.randn(8192, param.size(1))
    return torch.sparse_coo_tensor(rows, values, param.shape, check_invariants=True)


def _modes(case: Case, compiled: bool) -> list[str]:
    arguments = inspect.signature(getattr(torch.optim, case.rule)).parameters
    ours = ["native"] * (case.rule in [*ELEMENTWISE, "SparseAdam"]) + ["portable"]
    if case.clip:
        return [*ours, "fused"]
    if case.workload == "sparse":
        return [*ours, "loop"]
    theirs = ["loop", *(mode for mode in ("foreach", "fused") if mode in arguments)]
    return ours + theirs + ["compiled"] * (compiled and case.rule in ELEMENTWISE)


def _stepper(
    case: Case, mode: str, params: list[Tensor]
) -> tuple[torch.optim.Optimizer, Callable[[], object]]:
    if mode in ("native", "portable"):
        opt = getattr(so, case.rule)(
            params, **case.options, kernel=mode, max_grad_norm=1.0 if case.clip else None
        )
    else:
        cls = getattr(torch.optim, case.rule)
        loop = {"foreach": False} if "foreach" in inspect.signature(cls).parameters else {}
        opt = cls(params, **case.options, **{"loop": loop, "compiled": {}}.get(mode, {mode: True}))

    def clipped() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        opt.step()

    def quartic() -> float:
        for param in params:
            param.grad = param.detach() ** 3
        return sum(float(torch.linalg.vector_norm(param.grad, 2)) for param in params)

    if case.rule == "LBFGS":
        return opt, lambda: opt.step(quartic)
    if mode == "compiled":
        torch.compiler.reset()
        return opt, torch.compile(lambda: opt.step())
    return opt, clipped if case.clip and mode == "fused" else opt.step


def _target(case: Case, kernel: str) -> float | None:
    if case.clip:
        return 1.15 if kernel == "native" else None
    if kernel == "portable":
        return {"tiny": 1.2, "dcgan": 0.9, "gpt2": 0.9}.get(case.workload)
    if case.workload == "tiny":
        return 3.0 if case.rule == "SGD" else 5.0 if case.rule in FUSED else 10.0
    return {"odd": 4.0, "mlp": 2.5, "sparse": 4.0, "dcgan": 0.95, "gpt2": 0.95}.get(case.workload)


def _rows(case: Case, times: dict[str, float], moved: int) -> Iterator[Row]:
    peers = {
        mode: seconds for mode, seconds in times.items() if mode not in ("native", "portable", "add", "scale")
    }
    eager = {mode: seconds for mode, seconds in peers.items() if mode != "compiled"}
    if "native" in times:
        more = {"times": times, **(bandwidth(times, moved) if "add" in times else {})}
        yield row(f"{case.name}, native", times["native"], peers, _target(case, "native"), **more)
        if case.workload == "dcgan" and case.rule not in FUSED:
            yield row(f"{case.name}, native against eager", times["native"], eager, 3.0)
    yield row(f"{case.name}, portable", times["portable"], eager, _target(case, "portable"))


STREAM_BYTES = 2**29


def streams(device: str = "cpu") -> dict[str, Callable[[], object]]:
    """The two loops that stand for the memory's limit. Like a step, they write only what they have read."""
    a, b = torch.ones(STREAM_BYTES // 4, device=device), torch.zeros(STREAM_BYTES // 4, device=device)
    return {"add": lambda: a.add_(b), "scale": lambda: a.mul_(1.0)}


def bandwidth(times: dict[str, float], moved: int) -> Row:
    limit = max(3 * STREAM_BYTES / times["add"], 2 * STREAM_BYTES / times["scale"])
    return {"bandwidth": limit, "bandwidth_share": moved / times["native"] / limit}


def bytes_moved(opt: torch.optim.Optimizer, params: list[Tensor], clipped: bool) -> int:
    """Parameters and state are read and written. Gradients are read, and once more for a norm."""
    state = sum(
        value.nbytes for entry in opt.state.values() for value in entry.values() if torch.is_tensor(value)
    )
    size = sum(param.nbytes for param in params)
    # Until t0, ASGD's average is overwritten; the hardware reads it all the same.
    return 2 * state + (3 + clipped) * size


def check_native(case: str, mode: str, opt: Any) -> None:
    # Reading `opt.module` would tell the optimizer that it is shared, and add to the cost of its steps.
    if mode == "native" and json.loads(opt._driver.engine.describe())["last_step"]["portable"]:
        raise AssertionError(f"{case}: the native kernel left parameters to the portable one")


def _race(case: Case, compiled: bool, thread_counts: list[int]) -> Iterator[Row]:
    torch.manual_seed(0)
    torch.set_num_threads(thread_counts[0])
    start = [torch.randn(s) for s in shapes(case.workload)]
    grads = [_gradient(case.workload, param) for param in start]
    calls, moved, reference = {}, 0, None
    for mode in _modes(case, compiled):
        params = [param.clone().requires_grad_() for param in start]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.clone() if case.clip else grad
        opt, calls[mode] = _stepper(case, mode, params)
        for _ in range(CHECKED_STEPS.get(case.rule, 3)):
            calls[mode]()
        check_native(case.name, mode, opt)
        if reference is None:
            reference, moved = params, bytes_moved(opt, params, case.clip)
        for ours, theirs in zip(reference, params, strict=True):
            if not torch.allclose(ours, theirs, rtol=1e-4, atol=1e-5):
                raise AssertionError(f"{case.name}: {mode} reaches other weights than scriptoptim")
    if case.workload == "gpt2" and "native" in calls:
        calls.update(streams())
    for threads in thread_counts:
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
            if "compiled" in calls:  # It traces again for each thread count.
                calls["compiled"]()
        yield from _rows(case, medians(calls, 9 if case.workload == "gpt2" else 17), moved)


def run(quick: bool, only: str = "", compile_on: str = "mlp|dcgan|gpt2") -> Iterator[Row]:
    cores = torch.get_num_threads()
    for case in cases(quick):
        if re.search(only, case.name):
            compiled = not quick and re.search(compile_on, case.name) is not None
            yield from _race(case, compiled, sorted({1, cores}, reverse=True))
