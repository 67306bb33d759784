"""Runs that are interrupted, go wrong midway, or are large."""

import functools
import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from runner_support import (
    HANGING_UP,
    TIMEOUT,
    assert_identical,
    classifier,
    command,
    examples,
    interrupt,
    python_loop,
    run,
    save_data,
    save_job,
    started,
    train,
    wait_for_epoch,
    weights,
)
from serving import counter
from torch import nn

import scriptoptim as so
from scriptoptim.distributed import connect
from scriptoptim.scripted import jit

# 7 batches an epoch. The run prints more than a pipe holds, so it cannot end before a test reads on.
EPOCHS = 150
FLAGS = ["--epochs", EPOCHS, "--batch-size", 8, "--seed", 3]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("long")


@pytest.fixture(scope="module")
def job(folder):
    model = classifier(nn.BatchNorm1d(16), nn.Dropout(0.3))
    return save_job(folder / "job.pt", model, native=True, schedule=so.schedules.StepLR(100, 0.9))


@pytest.fixture(scope="module")
def data(folder):
    return save_data(folder / "data.pt", examples())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.pt"


def assert_same_job(path, expected):
    assert_identical(weights(path), weights(expected))
    assert_identical(jit.load(str(path)).get_state(), jit.load(str(expected)).get_state())
    assert jit.load(str(path)).host_state == {}


@pytest.fixture(scope="module")
def unbroken(runner, job, data, folder):
    """For a kernel, the job and the last line of a run that nothing has stopped."""

    @functools.cache
    def on(kernel):
        path = folder / f"{kernel}.pt"
        return path, train(runner, job, data, path, *FLAGS, "--kernel", kernel, "--eval", data)[-1]

    return on


@pytest.mark.parametrize("kernel", ["native", "portable"])
def test_resumes_exactly_after_sigkill(runner, job, data, unbroken, out, tmp_path, kernel):
    whole, last = unbroken(kernel)
    flags = [*FLAGS, "--kernel", kernel, "--eval", data, "--checkpoint-every", 97]
    shutil.copy(job, out)
    for epoch, delay in [(15, 0.0), (50, 0.01), (83, 0.03)]:
        with started(command(runner, out, data, out, *flags)) as process:
            wait_for_epoch(process, epoch)
            time.sleep(delay)
        assert process.returncode == -signal.SIGKILL
        assert jit.load(str(out)).host_state["train.batches_done"] % 97 == 0
    resumed = train(runner, out, data, out, *flags)[-1]
    assert_same_job(out, whole)
    assert resumed | {"seconds": 0} == last | {"seconds": 0}
    assert list(tmp_path.iterdir()) == [out]


def test_a_signal_to_stop_writes_a_checkpoint(runner, job, data, unbroken, out):
    shutil.copy(job, out)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        status, last = interrupt([*HANGING_UP, *command(runner, out, data, out, *FLAGS)], number)
        assert (status, last["finished"]) == (128 + number, False)
        assert json.loads(jit.load(str(out)).describe())["steps"] == last["steps"] < 7 * EPOCHS
    train(runner, out, data, out, *FLAGS)
    assert_same_job(out, unbroken("native")[0])


def test_under_nohup_a_run_outlives_its_terminal(runner, job, data, out):
    status, last = interrupt([shutil.which("nohup"), *command(runner, job, data, out, *FLAGS)], signal.SIGHUP)
    assert (status, last["finished"]) == (0, True)


def test_the_server_writes_a_checkpoint_on_those_signals_too(processes, out):
    server = processes.serve(processes.save(counter(2)), "--checkpoint", out)
    with connect(server.address) as cluster:
        cluster.push([torch.ones(2)])
    server.process.send_signal(signal.SIGQUIT)
    assert server.process.wait(TIMEOUT) == 0
    assert_identical(jit.load(str(out)).params(), [-torch.ones(2)])


def cut_short(path):
    os.truncate(path, 0)


def cut_within_its_last_page(path):
    os.truncate(path, path.stat().st_size - 16)


def written_over(path):
    with open(path, "r+b") as file:
        file.seek(1000)
        file.write(bytes(8))


def test_data_that_changes_ends_the_run_with_a_checkpoint(runner, job, data, unbroken, out, tmp_path):
    shutil.copy(job, out)
    for flag, harm in [("--data", cut_within_its_last_page), ("--data", written_over), ("--eval", cut_short)]:
        files = {"--data": data, "--eval": data, flag: shutil.copy(data, tmp_path / "harmed.pt")}
        with started(
            command(runner, out, files["--data"], out, *FLAGS, "--eval", files["--eval"])
        ) as process:
            wait_for_epoch(process, 1)
            harm(files[flag])
            errors = process.communicate(timeout=TIMEOUT)[1].decode()
        assert process.returncode == 1 and "harmed.pt was" in errors and "to finish the run" in errors
    # The epoch whose evaluation was lost is evaluated first.
    epoch = jit.load(str(out)).host_state["train.batches_done"] // 7
    assert train(runner, out, data, out, *FLAGS, "--eval", data)[0]["epoch"] == epoch
    assert_same_job(out, unbroken("native")[0])


@pytest.fixture(scope="module")
def checkpoint(runner, job, data, folder):
    with started(
        command(runner, job, data, folder / "checkpoint.pt", *FLAGS, "--checkpoint-every", 10)
    ) as process:
        wait_for_epoch(process, 3)
    return folder / "checkpoint.pt"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch-size", 9], "with --batch-size 8"),
        (["--seed", 4], "with --seed 3"),
        (["--no-shuffle"], "without --no-shuffle"),
        (["--accumulate", 2], "with --accumulate 1"),
        (["--drop-last"], "without --drop-last"),
        (["--epochs", 1], "but --epochs is 1"),
        (["--data", "other.pt"], "on other --data, of 50 rows"),
    ],
)
def test_resuming_another_run_is_refused(runner, checkpoint, data, out, tmp_path, flags, message):
    save_data(tmp_path / "other.pt", examples(seed=2))
    result = run(command(runner, checkpoint, data, out, *FLAGS, *flags), cwd=tmp_path)
    assert (result.returncode, out.exists()) == (2, False)
    assert "checkpoint.pt is a checkpoint" in result.stderr and message in result.stderr


def test_resuming_on_other_data_of_the_same_size_is_refused(runner, checkpoint, out, tmp_path):
    result = run(command(runner, checkpoint, save_data(tmp_path / "other.pt", examples(seed=2)), out, *FLAGS))
    assert result.returncode == 2 and "of a run on other --data\n" in result.stderr


def test_the_position_is_versioned_and_others_keys_are_kept(runner, checkpoint, data, out):
    module = jit.load(str(checkpoint))
    module.host_state = module.host_state | {"train.version": torch.tensor(2)}
    jit.save(module, str(out))
    result = run(command(runner, out, data, out, *FLAGS))
    assert result.returncode == 2 and "version 2" in result.stderr

    module.host_state = {"mine": torch.tensor(5)}
    jit.save(module, str(out))
    train(runner, out, data, out)
    assert jit.load(str(out)).host_state == {"mine": torch.tensor(5)}


def poisoned(tmp_path):
    inputs, labels = examples()
    inputs[37] = torch.nan
    return save_data(tmp_path / "data.pt", (inputs, labels))


def test_a_nan_loss_keeps_the_last_good_checkpoint(runner, out, tmp_path):
    model = classifier()
    arguments = command(runner, save_job(tmp_path / "job.pt", model), poisoned(tmp_path), out)
    result = run([*arguments, "--no-shuffle", "--batch-size", 5, "--checkpoint-every", 2])
    assert result.returncode == 1
    assert f"the loss is NaN at step 8; {out} keeps the checkpoint of step 6" in result.stderr
    python_loop(model, torch.optim.Adam(model.parameters(), lr=0.01), [t[:30] for t in examples()], 1, 5)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))


class Root(nn.Module):
    """Its loss at 0 is finite, and its gradient is not."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return (self.weight * inputs).sqrt()


def test_nan_weights_are_never_saved(runner, out, tmp_path):
    job = save_job(tmp_path / "job.pt", Root(), nn.MSELoss())
    data = save_data(tmp_path / "data.pt", (torch.tensor([2.0, 3.0, 0.0]), torch.ones(3)))
    result = run(command(runner, job, data, out, "--no-shuffle", "--batch-size", 1, "--checkpoint-every", 1))
    assert result.returncode == 1 and "keeps the checkpoint of step 2" in result.stderr
    assert weights(out)["weight"].isfinite()


def test_skip_nonfinite_goes_on_past_a_nan_loss(runner, out, tmp_path):
    job = save_job(tmp_path / "job.pt", classifier(), skip_nonfinite=True)
    last = train(runner, job, poisoned(tmp_path), out, "--batch-size", 5, "--epochs", 2)[-1]
    assert last["steps"] == 18 and last["loss"] > 0
    result = run(command(runner, job, poisoned(tmp_path), out, "--batch-size", 50))
    assert result.returncode == 1 and "in every batch of epoch 1" in result.stderr


def test_a_failed_write_leaves_the_old_file(runner, job, data, out, tmp_path):
    shutil.copy(job, out)
    # A limit on the size of files stands in for a full disk.
    result = run(["/bin/sh", "-c", 'ulimit -f 8; exec "$@"', "sh", *command(runner, out, data, out)])
    assert result.returncode == 1 and f"cannot write {out}: File too large" in result.stderr
    assert out.read_bytes() == job.read_bytes()
    assert list(tmp_path.iterdir()) == [out]


def peaks(arguments, epochs):
    """By the end of each of these epochs: the most bytes that a run has had, and those that are no file's."""
    with started(arguments) as process:
        sizes = []
        for epoch in epochs:
            wait_for_epoch(process, epoch)
            status = Path(f"/proc/{process.pid}/status").read_text()
            sizes.append([1024 * int(status.partition(key)[2].split()[0]) for key in ("VmHWM:", "RssAnon:")])
    return sizes


def test_memory_is_flat_and_the_data_is_mapped(runner, out, tmp_path):
    job = save_job(tmp_path / "job.pt", nn.Linear(500, 500), nn.MSELoss(), native=True)
    # Inputs and targets are views of one storage.
    table = torch.rand(40_000, 1000)
    flags = ["--epochs", 10**6, "--batch-size", 100, "--checkpoint-every", 500]
    small = save_data(tmp_path / "small.pt", table[:1000].clone().chunk(2, dim=1))
    large = save_data(tmp_path / "large.pt", table.chunk(2, dim=1))
    (early, own), (late, _) = peaks(command(runner, job, small, out, *flags), [60, 260])
    ((with_large, own_with_large),) = peaks(command(runner, job, large, out, *flags), [2])
    assert late < early + 16e6
    assert with_large < early + table.nbytes + 16e6
    assert own_with_large < own + 16e6
