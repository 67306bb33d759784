"""What the tests of the runner and the command line share."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import warnings

import torch
from reference import source_of
from torch import nn

import scriptoptim as so
from scriptoptim._native import kernels
from scriptoptim.scripted import jit

TIMEOUT = 120
# Before a command that is to get SIGHUP, since the tests may run under nohup.
HANGING_UP = [shutil.which("env"), "--default-signal=HUP"]


def classifier(*extra):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), *extra, nn.Tanh(), nn.Linear(16, 3))


def examples(rows=50, seed=1):
    inputs = torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :3].argmax(dim=1)


def save_job(path, model, loss=None, rule=so.Adam, native=False, **options):
    """With `native`, the kernel is built too, as `scriptoptim build` would."""
    opt = rule(model.parameters(), kernel="portable", **{"lr": 0.01, **options})
    so.save(opt, path, model=model, loss=loss or nn.CrossEntropyLoss())
    if native:
        kernels.build_kernel(source_of(opt))
    return path


def save_data(path, data, **options):
    torch.save(data, path, **options)
    return path


def command(runner, job, data, out, *flags):
    return [
        str(part) for part in (runner, "train", job, "--data", data, "--out", out, "--threads", 1, *flags)
    ]


# A GPU's driver may lie there.
FOR_A_DRIVER = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}


def run(arguments, env=None, **options):
    """Runs with an empty environment, unless given one."""
    return subprocess.run(
        [str(part) for part in arguments],
        env=FOR_A_DRIVER | (env or {}),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        **options,
    )


def unprivileged(*arguments):
    """A command that cannot write to what is read-only. Root can, until it gives that capability up."""
    if os.geteuid() != 0:
        return arguments
    return shutil.which("setpriv"), "--bounding-set=-dac_override", "--inh-caps=-all", *arguments


def train(*arguments, **options):
    """The JSON lines of a run that must succeed."""
    result = run(command(*arguments), **options)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def report(runner, *arguments, **options):
    """The JSON line of `eval`, `predict` or `export`, which must succeed."""
    result = run([runner, *arguments, "--threads", 1], **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def save_shards(folder, columns, sizes):
    """Cuts named columns into safetensors files with these numbers of rows."""
    from safetensors.torch import save_file  # tools/gpu runs without it.

    folder.mkdir()
    for index, parts in enumerate(zip(*(tensor.split(sizes) for tensor in columns.values()), strict=True)):
        shard = {name: part.contiguous() for name, part in zip(columns, parts, strict=True)}
        save_file(shard, folder / f"part-{index:03}.safetensors")
    return folder


def traced(model, *inputs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return jit.trace(model, inputs, check_trace=False)


@contextlib.contextmanager
def started(arguments):
    """A run that cannot print more than 4 kB until its output is read."""
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env={}, bufsize=0, pipesize=4096
    ) as process:
        fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 1 << 20)
        try:
            yield process
        finally:
            process.kill()


def wait_for_epoch(process, epoch):
    while json.loads(process.stdout.readline())["epoch"] < epoch:
        pass


def interrupt(arguments, number=signal.SIGTERM, epoch=1):
    """The status and the last line of a run that gets this signal soon after that epoch."""
    with started(arguments) as process:
        wait_for_epoch(process, epoch)
        process.send_signal(number)
        last = process.communicate(timeout=TIMEOUT)[0].splitlines()[-1]
    return process.returncode, json.loads(last)


def python_loop(model, opt, data, epochs, batch_size, loss=None):
    """The reference: trains `model` in the data's order, and returns the last epoch's mean loss."""
    loss = loss or nn.CrossEntropyLoss()
    for _ in range(epochs):
        total = 0.0
        for *inputs, target in zip(*(tensor.split(batch_size) for tensor in data), strict=True):
            opt.zero_grad()
            value = loss(model(*inputs), target)
            value.backward()
            opt.step()
            total += value.item() * len(target)
    return total / len(data[0])


def weights(path):
    """The model's parameters and buffers."""
    return dict(jit.load(str(path)).model.state_dict())


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
