"""Saves a training job, trains it in the C++ runner, and loads the result back."""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

import scriptoptim as so

EPOCHS, BATCH_SIZE, RATE = 20, 32, 3e-3


def digits() -> tuple[tuple[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]:
    """Four fifths of scikit-learn's 8x8 digits to train on, and a fifth held out."""
    pixels, classes = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(classes)
    held_out, training = torch.randperm(len(labels)).tensor_split([len(labels) // 5])
    return (images[training], labels[training]), (images[held_out], labels[held_out])


def classifier() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


def run(*command: object) -> list[str]:
    """The lines that a command prints."""
    result = subprocess.run([str(part) for part in command], stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        sys.exit(result.returncode)
    return result.stdout.splitlines()


def runner_step_seconds(epochs: list[dict[str, float]]) -> float:
    """The time of a training step in the runner's median epoch."""
    pairs = itertools.pairwise(epochs)
    return statistics.median((b["seconds"] - a["seconds"]) / (b["steps"] - a["steps"]) for a, b in pairs)


def python_step_seconds(images: torch.Tensor, labels: torch.Tensor) -> float:
    """The same in a Python loop with torch.optim's fused Adam, its fastest."""
    model = classifier()
    opt = torch.optim.Adam(model.parameters(), lr=RATE, fused=True)
    times = []
    for _ in range(EPOCHS):
        start = time.perf_counter()
        batches = torch.randperm(len(labels)).split(BATCH_SIZE)
        for rows in batches:
            opt.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            opt.step()
        times.append((time.perf_counter() - start) / len(batches))
    return statistics.median(times)


def main(folder: Path) -> None:
    torch.manual_seed(0)
    # Both sides get one thread: a model this small gains nothing from more, and on a busy machine loses much.
    torch.set_num_threads(1)
    training, (images, labels) = digits()
    job, data, trained = folder / "job.pt", folder / "digits.pt", folder / "trained.pt"

    model = classifier()
    # The job is stepped elsewhere, so this process needs no kernel.
    opt = so.Adam(model.parameters(), lr=RATE, kernel="portable")
    so.save(opt, job, model=model, loss=nn.CrossEntropyLoss())
    torch.save(training, data)

    print("Building the runner and Adam's kernel. The first time, this takes about a minute.", flush=True)
    runner = run(sys.executable, "-m", "scriptoptim", "build", job)[-1]
    print("Training in C++, with no Python.", flush=True)
    flags = ["--epochs", EPOCHS, "--batch-size", BATCH_SIZE, "--threads", 1]
    *epochs, result = map(json.loads, run(runner, "train", job, "--data", data, "--out", trained, *flags))

    guesses = so.load(trained, kernel="portable").eval()(images).argmax(dim=1)
    ours, theirs = runner_step_seconds(epochs), python_step_seconds(*training)
    print(f"\nheld-out accuracy  {(guesses == labels).float().mean():.1%} of {len(labels)} digits")
    print(f"training step      {ours * 1e6:.0f} us in the runner")
    print(f"                   {theirs * 1e6:.0f} us in Python with torch.optim's fused Adam")
    counts = "{native} tensors stepped natively, {portable} portably".format_map(result["last_step"])
    print(f"kernel             {result['kernel']}: in the last step, {counts}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
