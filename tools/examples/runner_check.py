"""What the fine-tuning examples share: train in the C++ runner and in plain PyTorch, and compare."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch


def runner_losses(save_job, data, batch_size, epochs):
    """Each epoch's mean loss in `scriptoptim-run`, for the job that `save_job(path)` writes."""
    with tempfile.TemporaryDirectory() as folder:
        job, data_file = Path(folder, "job.pt"), Path(folder, "data.pt")
        save_job(job)
        torch.save(data, data_file)
        runner = _output_of(sys.executable, "-m", "scriptoptim", "build", job)[-1]
        flags = ["--epochs", epochs, "--batch-size", batch_size, "--no-shuffle"]
        lines = _output_of(runner, "train", job, "--data", data_file, "--out", job, *flags)
    *reports, summary = map(json.loads, lines)
    print(f"the runner took {summary['steps']} steps on the {summary['kernel']} kernel")
    return [report["loss"] for report in reports]


def python_losses(loss_of, step, data, batch_size, epochs):
    """The same from an ordinary loop, which calls `step()` after each backward pass."""
    means = []
    for _ in range(epochs):
        total = 0.0
        for batch in zip(*(tensor.split(batch_size) for tensor in data), strict=True):
            loss = loss_of(*batch)
            loss.backward()
            step()
            total += loss.item() * len(batch[0])
        means.append(total / len(data[0]))
    return means


def compare(runner, python):
    print("epoch  C++ runner  torch.optim")
    for epoch, (ours, theirs) in enumerate(zip(runner, python, strict=True), 1):
        print(f"{epoch:5}  {ours:10.6f}  {theirs:11.6f}")
    torch.testing.assert_close(runner, python, rtol=1e-4, atol=0)


def _output_of(*command):
    return subprocess.check_output(list(map(str, command)), text=True).splitlines()
