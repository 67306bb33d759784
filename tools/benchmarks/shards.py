"""A shuffled epoch of the runner over a folder of shards, against the same rows in one file, all warm."""

import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import scriptoptim as so
from benchmarks.timing import Row
from scriptoptim._runner.build import build_runner

# Narrow rows and a linear model, so that finding and copying rows is as much of a step as it can be.
ROWS, WIDTH, BATCH = 1_024_000, 32, 256
SHARDS = (16, 1000)
LIMIT = 1.2


def _write(folder: Path, columns: dict[str, torch.Tensor], shards: int) -> Path:
    folder.mkdir()
    for index, parts in enumerate(zip(*(tensor.chunk(shards) for tensor in columns.values()), strict=True)):
        save_file(dict(zip(columns, parts, strict=True)), folder / f"{index:04}.safetensors")
    return folder


def _seconds(job: Path, data: Path) -> tuple[float, float]:
    """Of the epoch, and of the whole process, which also opens and checks every file."""
    flags = ["--data", str(data), "--out", str(job.with_name("out.pt")), "--batch-size", str(BATCH)]
    command = [str(build_runner()), "train", str(job), *flags, "--threads", "1", "--kernel", "native"]
    start = time.perf_counter()
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    return json.loads(lines[0])["seconds"], time.perf_counter() - start


def run(quick: bool) -> Iterator[Row]:
    inputs, model = torch.randn(ROWS, WIDTH), nn.Linear(WIDTH, 4)
    columns = {"input": inputs, "label": inputs[:, :4].argmax(1)}
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.pt")
        so.save(so.SGD(model.parameters(), kernel="native"), job, model=model, loss=nn.CrossEntropyLoss())
        data = {count: _write(Path(folder, str(count)), columns, count) for count in (1, *SHARDS)}
        rounds = [{n: _seconds(job, path) for n, path in data.items()} for _ in range(3 if quick else 7)]
    for part, what in enumerate(("epoch", "whole process")):
        one = statistics.median(times[1][part] for times in rounds)
        yield {"case": f"{what}, one file", "value": one, "unit": "s", "limit": None}
        for count in SHARDS:
            ratio = statistics.median(times[count][part] / times[1][part] for times in rounds)
            limit = LIMIT if what == "epoch" else None
            yield {"case": f"{what}, {count} shards", "value": ratio, "unit": "x", "limit": limit}
