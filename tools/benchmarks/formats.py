"""AdamW in bf16 and with 8-bit state, beside our float32 step and the peers that are installed."""

import importlib
import importlib.util
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

import scriptoptim as so
from benchmarks.rules import copies
from benchmarks.steps import check_native
from benchmarks.timing import Row, medians, row
from benchmarks.workloads import shapes

OURS: dict[str, dict[str, Any]] = {
    "bf16": {"stochastic_rounding": False},
    "bf16, stochastic rounding": {"stochastic_rounding": True},
    "bf16, master weights": {"master_weights": True},
    "bf16, 8-bit state": {"state_dtype": "8bit", "stochastic_rounding": True},
}
# The case that each is a peer of, its module and class, and its options.
PEERS: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "DeepSpeed": ("bf16", "deepspeed.ops.adam", "DeepSpeedCPUAdam", {"fp32_optimizer_states": False}),
    "bitsandbytes": ("bf16, 8-bit state", "bitsandbytes.optim", "AdamW8bit", {}),
    "torchao": ("bf16, 8-bit state", "torchao.optim", "AdamW8bit", {"bf16_stochastic_round": True}),
}
# Over float32, and over the peers.
TARGETS = {"bf16": (1.3, 1.0), "bf16, master weights": (0.85, None), "bf16, 8-bit state": (0.65, 2.0)}


def _race(workload: str) -> Iterator[Row]:
    wide = [torch.randn(shape) * 0.02 for shape in shapes(workload)]
    start, grads = [p.bfloat16() for p in wide], [torch.randn_like(p, dtype=torch.bfloat16) for p in wide]
    calls: dict[str, Callable[[], object]] = {}
    results = {}

    def enter(name: str, kind: Any, params: list[torch.Tensor], **options: Any) -> None:
        opt = kind(params, lr=1e-2, weight_decay=0.01, **options)
        for _ in range(3):
            opt.step()
        check_native(name, options.get("kernel", ""), opt)
        calls[name], results[name] = opt.step, params[-3].detach().float()
        moved = results["float32"] - wide[-3]
        if (results[name] - results["float32"]).norm() > 0.1 * moved.norm():
            raise AssertionError(f"{workload}: {name} reaches other weights than float32")

    enter("float32", so.AdamW, copies(wide, [grad.float() for grad in grads]), kernel="native")
    for name, options in OURS.items():
        enter(name, so.AdamW, copies(start, grads), kernel="native", **options)
    for name, (_, module, kind, options) in PEERS.items():
        if importlib.util.find_spec(module.partition(".")[0]):
            enter(name, getattr(importlib.import_module(module), kind), copies(start, grads), **options)
    times = medians(calls)
    at_random = "bf16, stochastic rounding"
    yield row(f"{workload} {at_random}, against plain", times[at_random], {"our bf16": times["bf16"]}, 0.85)
    for name in OURS:
        over_float32, over_peers = TARGETS.get(name, (None, None))
        yield row(f"{workload} {name}", times[name], {"our float32": times["float32"]}, over_float32)
        if peers := {
            peer: times[peer] for peer, (case, *_) in PEERS.items() if case == name and peer in times
        }:
            yield row(f"{workload} {name}, against peers", times[name], peers, over_peers, times=peers)


def run(quick: bool, only: str = "") -> Iterator[Row]:
    for workload in ["dcgan"] if quick else ["gpt2"]:
        if re.search(only, workload):
            torch.manual_seed(0)
            yield from _race(workload)
