"""The runs that the fixtures were stored from. Given a folder, it stores them in today's format."""

import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch
from runner_support import command
from serving import Processes
from stored_additions import store_additions
from stored_kinds import KINDS, wave
from torch import nn

import scriptoptim as so
from scriptoptim.distributed import connect

STORED_STEPS, SERVED_STEPS = 4, 2
# The run prints more than a pipe holds, so it cannot end before it is stopped.
RUNNER_FLAGS = ["--epochs", 150, "--batch-size", 5, "--seed", 3]


def data():
    return wave(12, 4), torch.arange(12) % 3


def model():
    layers = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    for index, param in enumerate(layers.parameters()):
        param.data = wave(*param.shape, phase=index)
    return layers


def groups(layers):
    return [{"params": layers[0].parameters()}, {"params": layers[2].parameters(), "lr": 0.02}]


def ours(layers, **options):
    schedule = so.schedules.StepLR(3, 0.5)
    return so.AdamW(groups(layers), lr=0.01, amsgrad=True, schedule=schedule, max_grad_norm=0.1, **options)


def backward(layers):
    inputs, labels = data()
    layers.zero_grad()
    nn.functional.cross_entropy(layers(inputs), labels).backward()


def _drop_source_locations(path):
    """They name the folders of the machine that wrote the file, and are most of its size."""
    with zipfile.ZipFile(path) as archive:
        kept = {name: archive.read(name) for name in archive.namelist() if not name.endswith(".debug_pkl")}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in kept.items():
            archive.writestr(name, content)


def search(kind, layers, steps):
    """Steps in float64, since a line search magnifies rounding."""
    opt = kind(layers.double().parameters(), max_iter=2, history_size=3, line_search_fn="strong_wolfe")
    inputs, labels = data()

    def closure():
        layers.zero_grad()
        loss = nn.functional.cross_entropy(layers(inputs.double()), labels)
        loss.backward()
        return loss

    for _ in range(steps):
        opt.step(closure)
    layers.zero_grad()
    return opt


def store_kinds(folder):
    for name, kind in KINDS.items():
        opt = kind.ours(kind.params())
        for step in range(STORED_STEPS):
            opt.step(grads=kind.grads(step))
        so.save(opt, folder / f"{name}.pt")
    layers = model()
    so.save(search(so.LBFGS, layers, 2), folder / "lbfgs.pt", model=layers, loss=nn.CrossEntropyLoss())
    for name in (*KINDS, "lbfgs"):
        _drop_source_locations(folder / f"{name}.pt")


def store_checkpoint(folder, runner):
    """What a server writes after `SERVED_STEPS` more steps of the stored job."""
    with tempfile.TemporaryDirectory() as logs, Processes(runner, Path(logs)) as processes:
        served = processes.serve(folder / "job.pt", "--checkpoint", Path(logs, "served.pt"))
        with connect(served.address) as server:
            push_gradients(server, SERVED_STEPS)
            server.checkpoint()
        shutil.copy(Path(logs, "served.pt"), folder)
    _drop_source_locations(folder / "served.pt")


def push_gradients(server, steps):
    layers = model()
    for _ in range(steps):
        for param, value in zip(layers.parameters(), server.pull(), strict=True):
            param.data = value
        backward(layers)
        assert server.push([param.grad for param in layers.parameters()])


def store(folder):
    from scriptoptim._runner.build import build_runner

    folder.mkdir(parents=True)
    store_kinds(folder)
    for path in store_additions(folder):
        _drop_source_locations(path)
    layers = model()
    opt = ours(layers)
    for _ in range(STORED_STEPS):
        backward(layers)
        opt.step()
    layers.zero_grad()
    so.save(opt, folder / "optimizer.pt")
    so.save(opt, folder / "job.pt", model=layers, loss=nn.CrossEntropyLoss())
    states = {"model": layers.state_dict(), "optimizer": opt.state_dict(), "module": opt.module.get_state()}
    torch.save(states, folder / "states.pt")
    (folder / "optimizer.pickle").write_bytes(pickle.dumps(opt))
    torch.save(data(), folder / "data.pt")

    run = command(
        build_runner(), folder / "job.pt", folder / "data.pt", folder / "interrupted.pt", *RUNNER_FLAGS
    )
    with subprocess.Popen(run, stdout=subprocess.PIPE, bufsize=0, pipesize=4096) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        process.communicate()
    assert process.returncode == 128 + signal.SIGTERM
    for name in ("optimizer.pt", "job.pt", "interrupted.pt"):
        _drop_source_locations(folder / name)
    store_checkpoint(folder, build_runner())


if __name__ == "__main__":
    store(Path(sys.argv[1]))
