"""The rules that torch.optim lacks or has no kernel for, beside their reference packages.

FBGEMM takes part where `fbgemm-gpu-cpu` is installed.
"""

import importlib.util
import itertools
import math
import re
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peers import from_package, peer
from torch import Tensor
from torch.optim import swa_utils

import scriptoptim as so
from benchmarks.steps import bandwidth, check_native, streams
from benchmarks.timing import Row, medians, row
from benchmarks.workloads import shapes

# How many times the parameters' bytes a step must move: each reduction has to read its inputs beforehand.
PASSES = {
    "Lion": 5,
    "LAMB": 10,
    "LARS": 7,
    "StableAdamW": 9,
    "AdEMAMix": 9,
    "ScheduleFreeAdamW": 7,
    "Prodigy": 13,
    "CautiousAdamW": 9,
    "Adafactor": 6,
}
OPTIONS: dict[str, dict[str, Any]] = {"LARS": {"momentum": 0.9}, "Prodigy": {"lr": 1.0}}


def copies(start: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    params = [param.clone().requires_grad_() for param in start]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.clone()  # Some of the references write it.
    return params


def _build(rule: str, mode: str, params: list[Tensor]) -> Any:
    options = {"lr": 1e-3, "weight_decay": 0.01, **OPTIONS.get(rule, {})}
    if mode == "native":
        kind, more = ("AdamW", {"cautious": True}) if rule == "CautiousAdamW" else (rule, {})
        opt = getattr(so, kind)(params, kernel=mode, **options, **more)
        getattr(opt, "train", int)()
        return opt
    if rule == "Adafactor":
        return torch.optim.Adafactor(params, foreach=mode == "foreach", **options)
    return peer(rule, [{"params": params}], foreach=mode == "foreach", **options)


def _check(case: str, ours: list[Tensor], theirs: list[Tensor], tolerance: float = 1e-4) -> None:
    """A sign or a mask can flip for an element whose input is within rounding of zero."""
    differ = sum(
        int((~torch.isclose(a, b, tolerance, tolerance)).sum()) for a, b in zip(ours, theirs, strict=True)
    )
    if differ > 1e-5 * sum(param.numel() for param in ours):
        raise AssertionError(f"{case}: the peer reaches other weights than scriptoptim")


def _dense(case: str, workload: str, rule: str) -> Row:
    start = [torch.randn(shape) for shape in shapes(workload)]
    grads = [torch.randn_like(param) for param in start]
    calls, reference = {}, None
    for mode in ["native", "loop", *["foreach"] * (rule != "Prodigy")]:
        params = copies(start, grads)
        opt = _build(rule, mode, params)
        calls[mode] = opt.step
        for _ in range(3):
            opt.step()
            for param, grad in zip(params, grads, strict=True):
                param.grad.copy_(grad)
        check_native(case, mode, opt)
        _check(case, reference := reference or params, params)
    moved = PASSES[rule] * sum(param.nbytes for param in start)
    del start, grads
    peers = list(calls)[1:]
    times = medians(calls | (streams() if workload != "tiny" else {}))
    more = bandwidth(times, moved) if "add" in times else {}
    return row(case, times["native"], {mode: times[mode] for mode in peers}, 1.5 if more else 10, **more)


def _muon(case: str, matrices: list[tuple[int, ...]]) -> Row:
    start = [torch.randn(shape) for shape in matrices]
    grads = [torch.randn_like(param) for param in start]
    ours, theirs = copies(start, grads), copies(start, grads)
    calls = {"ours": so.Muon(ours).step, "torch": torch.optim.Muon(theirs).step}
    for call in calls.values():
        call()
    _check(case, ours, theirs)
    times = medians(calls)
    return row(case, times.pop("ours"), times, 1)


def _muon_on_gpt2(case: str) -> Row:
    """On as many of the 48 block matrices as torch steps in about 20 s: it may have to emulate bf16."""
    blocks = [shape for shape in shapes("gpt2")[2:] if len(shape) == 2]
    blocks[:4] = sorted(blocks[:4], key=math.prod)
    first = [torch.randn(blocks[0])]
    step = torch.optim.Muon(copies(first, first)).step
    affordable = 20 / timeit.timeit(step, number=1) * first[0].numel()
    count = max(1, sum(total <= affordable for total in itertools.accumulate(map(math.prod, blocks))))
    return _muon(f"{case}, {count} of its 48 matrices", blocks[:count])


def _matrices(case: str, rule: str, matrices: list[tuple[int, ...]], target: float) -> Row:
    """SOAP finds new eigenvectors at every tenth step, so ten are timed together."""
    start, count = [torch.randn(shape) for shape in matrices], 10 if rule == "SOAP" else 1
    grads = [torch.randn_like(param) for param in start]
    ours, theirs = copies(start, grads), copies(start, grads)
    groups = [{"params": theirs, "use_muon": True}]
    opts = {
        "ours": getattr(so, rule)(ours),
        "pytorch-optimizer": from_package("pytorch_optimizer", rule)(groups),
    }
    first = {name: timeit.timeit(opt.step, number=1) for name, opt in opts.items()}
    _check(case, ours, theirs, 1e-3)
    # NorMuon's reference multiplies in bf16. Where torch emulates that, one step of a minute is timed.
    times = {name: seconds for name, seconds in first.items() if seconds > 20 and count == 1}
    calls = {
        name: lambda o=opt: [o.step() for _ in range(count)]
        for name, opt in opts.items()
        if name not in times
    }
    times |= {name: seconds / count for name, seconds in medians(calls).items()}
    return row(case, times.pop("ours"), times, target)


def _averaged(case: str, workload: str, target: float) -> Row:
    start = [torch.randn(shape) for shape in shapes(workload)]
    grads = [torch.randn_like(param) for param in start]
    opt = so.AdamW(copies(start, grads), ema_decay=0.999, kernel="native")
    model = torch.nn.ParameterList(start)
    for param, grad in zip(model, grads, strict=True):
        param.grad = grad
    fused = torch.optim.AdamW(model.parameters(), fused=True)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999))
    calls = {
        "native": opt.step,
        "fused, AveragedModel": lambda: (fused.step(), average.update_parameters(model)),
    }
    for call in [*calls.values()] * 3:
        call()
    check_native(case, "native", opt)
    _check(case, opt.eval_params(), list(average.module))
    times = medians(calls)
    return row(case, times.pop("native"), times, target)


def _embedding(case: str) -> Row:
    """Look-up, backward and step for 8192 rows, each a bag of its own."""
    from fbgemm_gpu import split_embedding_configs as configs
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tables

    ((rows, width),) = shapes("sparse")
    table = torch.nn.Embedding(rows, width, sparse=True)
    opt = so.RowWiseAdagrad(table.parameters(), lr=0.01, eps=1e-8, kernel="native")
    theirs = tables.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU)],
        optimizer=configs.EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
        eps=1e-8,
    )
    (weights,) = theirs.split_embedding_weights()
    weights.copy_(table.weight.detach())
    batches, offsets, upstream = torch.randint(rows, (64, 8192)), torch.arange(8193), torch.randn(8192, width)

    def ours(indices: Tensor) -> None:
        opt.zero_grad()
        table(indices).backward(upstream)
        opt.step()

    def cycling(step: Callable[[Tensor], object]) -> Callable[[], object]:
        turns = iter(range(2**62))
        return lambda: step(batches[next(turns) % len(batches)])

    calls = {"native": cycling(ours), "FBGEMM": cycling(lambda i: theirs(i, offsets).backward(upstream))}
    for call in [*calls.values()] * 3:
        call()
    check_native(case, "native", opt)
    _check(case, [table.weight], [weights])
    times = medians(calls, 17)
    return row(case, times.pop("native"), times, 1.5)


def run(quick: bool, only: str = "") -> Iterator[Row]:
    races: dict[str, tuple[Any, ...]] = {
        **{f"{w} {rule}": (_dense, w, rule) for w in ("tiny", "dcgan", "gpt2") for rule in PASSES},
        "Muon, gpt2": (_muon_on_gpt2,),
        "Muon, lora": (_muon, shapes("lora")),
        "tiny AdamW with ema_decay": (_averaged, "tiny", 10),
        "gpt2 AdamW with ema_decay": (_averaged, "gpt2", 1.2),
    }
    block = [shape for shape in shapes("gpt2")[2:] if len(shape) == 2][:4]
    for rule in ("NorMuon", "SOAP"):
        races[f"{rule}, lora"] = (_matrices, rule, shapes("lora"), 2)
        races[f"{rule}, a block of gpt2"] = (_matrices, rule, block, 1)
    if importlib.util.find_spec("fbgemm_gpu"):
        races["sparse RowWiseAdagrad, with look-up and backward"] = (_embedding,)
    for case, (race, *arguments) in races.items():
        if re.search(only, case) and not (quick and not case.startswith("tiny")):
            torch.manual_seed(0)
            yield race(case, *arguments)
