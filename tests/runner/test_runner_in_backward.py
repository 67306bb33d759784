"""A job that is `in_backward`, in the runner and with libtorch alone."""

import os
import subprocess

import pytest
import torch
from runner_support import (
    assert_identical,
    command,
    examples,
    python_loop,
    save_data,
    save_job,
    train,
    weights,
)
from torch import nn

import scriptoptim as so


def network(width=256, layers=2):
    torch.manual_seed(0)
    hidden = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(nn.Linear(8, width), *hidden, nn.Linear(width, 3))


@pytest.mark.parametrize("accumulate", [1, 2, 3])
@pytest.mark.parametrize("kernel", ["portable", "native"])
def test_it_gives_the_bits_of_a_step_after_backward(runner, tmp_path, kernel, accumulate):
    data, found = save_data(tmp_path / "data.pt", examples()), []
    for in_backward in (False, True):
        options = {"schedule": so.schedules.ExponentialLR(gamma=0.9), "in_backward": in_backward}
        job = save_job(tmp_path / "job.pt", network(), rule=so.AdamW, native=True, **options)
        flags = "--epochs", 2, "--batch-size", 8, "--accumulate", accumulate, "--kernel", kernel
        last = train(runner, job, data, job, *flags)[-1]
        assert last["last_step"][kernel] == 8
        found.append((weights(job), so.load(job).get_state()))
    assert_identical(*found)


def test_it_never_holds_all_the_gradients(runner, tmp_path):
    data, model, peaks = save_data(tmp_path / "data.pt", examples(8)), network(1024, 24), []
    for in_backward in (False, True):
        job = save_job(tmp_path / "job.pt", model, rule=so.SGD, native=True, in_backward=in_backward)
        flags = "--epochs", "2", "--batch-size", "4", "--kernel", "native"
        with subprocess.Popen(command(runner, job, data, job, *flags), stdout=subprocess.DEVNULL) as process:
            peak = 0
            while process.poll() is None:
                peak = max(peak, high_water(process.pid))
        assert process.returncode == 0
        peaks.append(peak)
    assert peaks[0] - peaks[1] > 0.6 * sum(param.nbytes for param in model.parameters())


def high_water(pid):
    os.sched_yield()
    with open(f"/proc/{pid}/status") as status:
        return sum(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def test_with_libtorch_alone_it_steps_afterwards(tmp_path):
    model, data = network(), examples()
    job = so.load(save_job(tmp_path / "job.pt", model, in_backward=True), kernel="portable")
    for _ in range(3):
        job.train_step(list(data))
    python_loop(model, so.Adam(model.parameters(), lr=0.01, kernel="portable", in_backward=True), data, 3, 50)
    torch.testing.assert_close(job.params(), list(model.parameters()))
