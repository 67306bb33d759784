"""Whole iterations of a transformer, beside a loop with torch's fused AdamW: their time, and their memory."""

import multiprocessing
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import scriptoptim as so
from benchmarks.cpp import build, epoch_seconds
from benchmarks.steps import check_native
from benchmarks.timing import Row, row

WIDTH, LAYERS = 512, 12
PEER = "torch, fused"
OURS: dict[str, dict[str, Any]] = {
    "after backward": {},
    "in_backward": {"in_backward": True},
    "in_backward, bf16, 8-bit state": {"in_backward": True, "state_dtype": "8bit"},
}
TARGETS = {16: 1.35, 128: 1.15}
_WARM_UP, _TIMED = 4, 12


def _built(name: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if "bf16" in name else torch.float32
    model = nn.Sequential(
        *(
            nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, 0.0, batch_first=True, dtype=dtype)
            for _ in range(LAYERS)
        )
    )
    if name == PEER:
        return model, torch.optim.AdamW(model.parameters(), fused=True)
    opt = so.AdamW(model.parameters(), kernel="native", **OURS[name])
    return model, opt


def _data(rows: int, tokens: int, like: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.randn(rows, tokens, WIDTH, dtype=like.dtype) for _ in range(2))


def _train(name: str, tokens: int, iterations: int) -> tuple[list[float], float, float]:
    """Each iteration's seconds, the bytes a parameter in tensors after backward, and the peak in MiB."""
    model, opt = _built(name)
    params, seconds, held = list(model.parameters()), [], 0
    inputs, target = _data(1, tokens, params[0])
    for iteration in range(iterations):
        start = time.perf_counter()
        opt.zero_grad()
        nn.functional.mse_loss(model(inputs), target).backward()
        if iteration == 1:
            held = sum(t.nbytes for p in params for t in (p, p.grad, *opt.state[p].values()) if t is not None)
        opt.step()
        seconds.append(time.perf_counter() - start)
    check_native(name, "" if name == PEER else "native", opt)
    return seconds, held / sum(map(torch.numel, params)), _peak(Path("/proc/self/status"))


def _peak(status: Path) -> float:
    return sum(int(line.split()[1]) for line in status.read_text().splitlines() if "VmHWM" in line) / 1024


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own: one contestant's freed memory would spare the next its page faults."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def _job(name: str, folder: Path, steps: int) -> list[Any]:
    model, opt = _built(name)
    assert isinstance(opt, so.Optimizer)
    job, data = folder / "job.pt", folder / "data.pt"
    torch.save(_data(steps, 16, next(model.parameters())), data)
    so.save(opt, job, model=model, loss=nn.MSELoss())
    return [build(job), "train", job, "--data", data, "--out", job, "--batch-size", 1, "--kernel", "native"]


def _runner_peak(command: list[Any]) -> float:
    peak = 0.0
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            peak = max(peak, _peak(Path(f"/proc/{process.pid}/status")))
            time.sleep(0.005)
    if process.returncode != 0:
        raise RuntimeError("the runner has failed")
    return peak


def _figure(case: str, value: float, unit: str, limit: float | None = None) -> Row:
    return {"case": case, "value": value, "unit": unit, "limit": limit}


def run(quick: bool) -> Iterator[Row]:
    names, figures = [PEER, "after backward", "in_backward"], {}
    with tempfile.TemporaryDirectory() as folder:
        command = _job("in_backward", Path(folder), _WARM_UP)
        for tokens, target in TARGETS.items():
            seconds: dict[str, list[float]] = {name: [] for name in [*names, "runner"]}
            for _ in range(1 if quick else 3):
                for name in names:
                    times, *memory = _apart(_train, name, tokens, _WARM_UP + _TIMED)
                    seconds[name] += times[_WARM_UP:]
                    figures.setdefault(name, memory)
                if tokens == 16:
                    seconds["runner"] += [
                        each / _WARM_UP for each in epoch_seconds(*command, "--epochs", 5)[1:]
                    ]
            peer = {PEER: statistics.median(seconds[PEER])}
            for name, wanted in {"after backward": None, "in_backward": target, "runner": 1.5}.items():
                if seconds[name]:
                    yield row(f"{tokens} tokens, {name}", statistics.median(seconds[name]), peer, wanted)
        lean = list(OURS)[-1]
        figures[lean] = _apart(_train, lean, 16, 2)[1:]
        for name, (held, peak) in figures.items():
            yield _figure(f"tensors, {name}", held, "bytes a parameter", 4.3 if name == lean else None)
            yield _figure(f"peak, {name}", peak, "MiB")
        for name in list(OURS)[1:]:
            yield _figure(f"the runner's peak, {name}", _runner_peak(_job(name, Path(folder), 2)), "MiB")
