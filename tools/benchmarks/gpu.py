"""`opt.step()` on a GPU beside torch.optim, `torch.compile` and the peers that are installed."""

import importlib
import importlib.util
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
    # One of "", "clipped", "bf16", "master", "8-bit" and "graph".
    way: str = ""

    @property
    def name(self) -> str:
        return f"{self.workload} {self.rule} {self.way}".strip()

    @property
    def options(self) -> dict[str, Any]:
        return {"momentum": 0.9} if self.rule == "SGD" else {}


# Each package's optimizer, the rule and the way that it is a peer for, and the options that make it ours.
PACKAGES: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "Apex": ("apex.optimizers.FusedAdam", "AdamW", "", {"weight_decay": 0.01}),
    "timm": ("timm.optim.Lamb", "LAMB", "", {"max_grad_norm": None}),
    "FlashOptim": ("flashoptim.FlashAdamW", "AdamW", "8-bit", {"master_weight_bits": None}),
    "bitsandbytes": ("bitsandbytes.optim.AdamW8bit", "AdamW", "8-bit", {}),
}


def _cases(quick: bool) -> Iterator[Case]:
    """The most telling first."""
    yield from (Case(workload) for workload in ("tiny", "lora", "dcgan", "mlp"))
    yield from (Case("gpt2", way=way) for way in ("", "bf16", "clipped", "8-bit", "master"))
    yield from (Case("gpt2", rule) for rule in ("LAMB", "Adafactor"))
    yield from (Case(workload, way="graph") for workload in ("mlp", "lora", "dcgan"))
    yield from (Case("dcgan", way=way) for way in ("clipped", "bf16"))
    for rule in ["RMSprop"] if quick else [rule for rule in ELEMENTWISE if rule != "AdamW"]:
        yield from (Case("gpt2", rule, way) for way in ("", "bf16"))


def _modes(case: Case, compiled: bool) -> list[str]:
    fused = ["fused"] * (case.rule in FUSED and case.rule != "Adagrad")  # That one is fused on the CPU only.
    if case.way == "graph":
        return ["native", "foreach", *fused]
    packages = [
        name
        for name, (path, rule, way, _) in PACKAGES.items()
        if (rule, way) == (case.rule, case.way) and importlib.util.find_spec(path.partition(".")[0])
    ]
    if case.way == "8-bit":
        return ["native", *(packages or fused)]
    if case.rule == "LAMB":
        return ["native", "portable", *packages]
    return [
        "native",
        "portable",
        "foreach",
        *fused,
        *packages,
        *["compiled"] * (compiled and case.way in ("", "bf16")),
    ]


def _optimizer(case: Case, mode: str, params: list[Tensor]) -> torch.optim.Optimizer:
    options = case.options | ({"capturable": True} if case.way == "graph" else {})
    if mode in ("native", "portable"):
        own = {
            "clipped": {"max_grad_norm": 1.0},
            "master": {"master_weights": True},
            "8-bit": {"state_dtype": "8bit", "stochastic_rounding": True},
        }
        return getattr(so, case.rule)(params, kernel=mode, **own.get(case.way, {}), **options)
    if mode in PACKAGES:
        path, _, _, options = PACKAGES[mode]
        module, _, name = path.rpartition(".")
        return getattr(importlib.import_module(module), name)(params, **options)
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
    return None if case.way else {"tiny": 4.0, "lora": 2.0, "dcgan": 1.2}.get(case.workload)


def _race(case: Case, device: str, compiled: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if case.way in ("bf16", "master", "8-bit") else torch.float32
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
    peers = [mode for mode in calls if mode not in ("native", "portable")] or ["portable"]
    if case.workload == "gpt2":
        calls.update(streams(device))
    times = medians(calls)
    more = bandwidth(times, moved) if case.workload == "gpt2" else {}
    # On the small workloads, the target is against the eager modes.
    eager = {mode: times[mode] for mode in peers if mode != "compiled"}
    rivals = {mode: times[mode] for mode in peers} if case.workload == "gpt2" else eager
    yield row(f"{case.name}, native", times["native"], rivals, _target(case), times=times, **more)
    if "compiled" in times and case.workload != "gpt2":
        yield row(
            f"{case.name}, native against compiled", times["native"], {"compiled": times["compiled"]}, None
        )
    if "portable" in times:
        yield row(f"{case.name}, portable", times["portable"], eager, None)


def _dcgan_iteration(mode: str, device: str) -> Call:
    """One iteration of PyTorch's DCGAN example, on a batch of 64."""
    torch.manual_seed(0)
    generator, critic = (network.to(device) for network in dcgan())
    opts = [_optimizer(Case("dcgan"), mode, list(net.parameters())) for net in (generator, critic)]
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
        modes = [mode for mode in _modes(Case("dcgan"), False) if mode != "portable"]
        times = medians({mode: _dcgan_iteration(mode, device) for mode in modes})
        yield row(f"{name}, native", times.pop("native"), times, None)
