"""`opt.step()` on a GPU beside torch.optim, `torch.compile` and Apex, with the queue drained."""

import contextlib
import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import scriptoptim as so
from benchmarks.steps import CHECKED_STEPS, ELEMENTWISE, FUSED, bandwidth, bytes_moved, check_native, streams
from benchmarks.timing import Row, medians, row
from benchmarks.workloads import dcgan, shapes

Call = Callable[[], object]


@dataclass
class Case:
    workload: str
    rule: str = "AdamW"
    # One of "", "clipped", "bf16", "master" and "graph".
    way: str = ""

    @property
    def name(self) -> str:
        return f"{self.workload} {self.rule} {self.way}".strip()

    @property
    def options(self) -> dict[str, Any]:
        return {"momentum": 0.9} if self.rule == "SGD" else {}


def _cases(quick: bool) -> Iterator[Case]:
    yield from (Case(workload) for workload in ("tiny", "mlp", "lora", "dcgan"))
    yield from (Case(workload, way="graph") for workload in ("mlp", "lora", "dcgan"))
    yield from (Case("dcgan", way=way) for way in ("clipped", "bf16"))
    yield from (Case("gpt2", way=way) for way in ("clipped", "master"))
    for rule in ["AdamW", "RMSprop"] if quick else ELEMENTWISE:
        yield from (Case("gpt2", rule, way) for way in ("", "bf16"))


@functools.cache
def _apex() -> Any:
    """Apex's FusedAdam, or DeepSpeed's copy of it, if either is installed."""
    for module in ("apex.optimizers", "deepspeed.ops.adam"):
        with contextlib.suppress(ImportError):
            return importlib.import_module(module).FusedAdam
    return None


def _modes(case: Case, compiled: bool) -> list[str]:
    fused = ["fused"] * (case.rule in FUSED and case.rule != "Adagrad")  # That one is fused on the CPU only.
    if case.way == "graph":
        return ["native", "foreach", *fused]
    apex = ["apex"] * (case.rule in ("Adam", "AdamW") and _apex() is not None and not case.way)
    return ["native", "portable", "foreach", *fused, *apex, *["compiled"] * (compiled and not case.way)]


def _optimizer(case: Case, mode: str, params: list[Tensor]) -> torch.optim.Optimizer:
    options = case.options | ({"capturable": True} if case.way == "graph" else {})
    if mode in ("native", "portable"):
        own = {
            "max_grad_norm": 1.0 if case.way == "clipped" else None,
            "master_weights": case.way == "master",
        }
        return getattr(so, case.rule)(params, kernel=mode, **own, **options)
    if mode == "apex":
        return _apex()(params, weight_decay=0.01 * (case.rule == "AdamW"))
    kind = getattr(torch.optim, case.rule)
    return kind(params, **options, **({mode: True} if mode in inspect.signature(kind).parameters else {}))


def _replaying(call: Call) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return lambda kept=call: graph.replay()  # The graph writes to the memory of the call's optimizer.


def _stepper(case: Case, mode: str, params: list[Tensor]) -> tuple[torch.optim.Optimizer, Call]:
    ours = mode in ("native", "portable")
    if case.way == "master" and not ours:  # What a program does for master weights with torch alone.
        masters = [param.detach().float() for param in params]
        for master in masters:
            master.grad = torch.empty_like(master)
        opt = _optimizer(case, mode, masters)
        grads, wide = [param.grad for param in params], [master.grad for master in masters]
        halves = [param.detach() for param in params]
        return opt, lambda: (
            torch._foreach_copy_(wide, grads),
            opt.step(),
            torch._foreach_copy_(halves, masters),
        )
    opt = _optimizer(case, mode, params)
    if case.way == "clipped" and not ours:
        return opt, lambda: (nn.utils.clip_grad_norm_(params, 1.0, foreach=True), opt.step())
    if mode == "compiled":
        torch.compiler.reset()
        return opt, torch.compile(lambda: opt.step())
    return opt, opt.step


def _target(case: Case) -> float | None:
    if case.workload == "gpt2":
        return {"clipped": 1.2, "master": None}.get(case.way, 1.0)
    return None if case.way else {"tiny": 4.0, "mlp": 2.0, "lora": 2.0, "dcgan": 1.2}[case.workload]


def _race(case: Case, device: str, compiled: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if case.way in ("bf16", "master") else torch.float32
    start = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes(case.workload)]
    grads = [torch.randn_like(param) for param in start]
    calls, moved, reference = {}, 0, None
    for mode in _modes(case, compiled):
        params = [param.clone().requires_grad_() for param in start]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.clone() if case.way == "clipped" else grad
        opt, calls[mode] = _stepper(case, mode, params)
        for step in range(CHECKED_STEPS.get(case.rule, 3)):
            calls[mode]()
            if case.way == "graph" and step == 0:
                calls[mode] = _replaying(calls[mode])
        check_native(case.name, mode, opt)
        if reference is None:
            reference, moved = params, bytes_moved(opt, params, case.way == "clipped")
        # torch's foreach mode rounds to bf16 after every operator.
        tolerance = (
            {"rtol": 2**-5, "atol": 2**-6} if dtype == torch.bfloat16 else {"rtol": 1e-4, "atol": 1e-5}
        )
        if not all(torch.allclose(*pair, **tolerance) for pair in zip(reference, params, strict=True)):
            raise AssertionError(f"{case.name}: {mode} reaches other weights than scriptoptim")
    peers = [mode for mode in calls if mode not in ("native", "portable")]
    if case.workload == "gpt2":
        calls.update(streams(device))
    times = medians(calls)
    more = bandwidth(times, moved) if case.workload == "gpt2" else {}
    # On the small workloads, the target is against the eager modes.
    rivals = {mode: times[mode] for mode in peers if mode != "compiled" or case.workload == "gpt2"}
    yield row(f"{case.name}, native", times["native"], rivals, _target(case), times=times, **more)
    if "compiled" in times and case.workload != "gpt2":
        yield row(
            f"{case.name}, native against compiled", times["native"], {"compiled": times["compiled"]}, None
        )
    foreach = {"foreach": times["foreach"]}
    if case.workload == "gpt2" and "fused" not in times:
        yield row(f"{case.name}, native against foreach", times["native"], foreach, 2.0)
    if "portable" in times:
        large = case.workload in ("dcgan", "gpt2")
        yield row(f"{case.name}, portable", times["portable"], foreach, 0.9 if large else None)


def _dcgan_iteration(mode: str, device: str) -> Call:
    """One iteration of PyTorch's DCGAN example, on a batch of 64."""
    torch.manual_seed(0)
    generator, critic = (network.to(device) for network in dcgan())
    opts = [_optimizer(Case("dcgan", "Adam"), mode, list(net.parameters())) for net in (generator, critic)]
    images, loss = torch.randn(64, 3, 64, 64, device=device), nn.BCEWithLogitsLoss()
    real, fake = torch.ones(64, device=device), torch.zeros(64, device=device)

    def iteration() -> None:
        critic.zero_grad()
        made = generator(torch.randn(64, 100, 1, 1, device=device))
        loss(critic(images), real).backward()
        loss(critic(made.detach()), fake).backward()
        opts[1].step()
        generator.zero_grad()
        loss(critic(made), real).backward()
        opts[0].step()

    for _ in range(3):
        iteration()
    return iteration


def run(quick: bool, only: str, device: str, compile_on: str) -> Iterator[Row]:
    for case in _cases(quick):
        if re.search(only, case.name):
            yield from _race(case, device, re.search(compile_on, case.name) is not None)
    if re.search(only, name := "dcgan training iteration"):
        modes = [mode for mode in _modes(Case("dcgan", "Adam"), False) if mode != "portable"]
        times = medians({mode: _dcgan_iteration(mode, device) for mode in modes})
        yield row(f"{name}, native", times.pop("native"), times, None)
