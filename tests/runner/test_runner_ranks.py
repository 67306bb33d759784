"""`scriptoptim-run train` on several ranks, against one process."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time

import pytest
import torch
from rank_pool import free_port, torchrun
from runner_support import (
    TIMEOUT,
    assert_identical,
    classifier,
    command,
    examples,
    python_loop,
    run,
    save_data,
    save_job,
    save_shards,
    train,
    weights,
)
from torch import nn

import scriptoptim as so
from scriptoptim.scripted import jit


@contextlib.contextmanager
def started(commands, more=lambda rank: {}):
    """One rank for each command, with the environment set by hand. `more` adds to a rank's."""
    shared = {"WORLD_SIZE": str(len(commands)), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, arguments in enumerate(commands):
            process = stack.enter_context(
                subprocess.Popen(arguments, env={**shared, "RANK": str(rank), **more(rank)}, **pipes)
            )
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def outcomes(processes):
    return [(*process.communicate(timeout=TIMEOUT), process.returncode) for process in processes]


def train_on(size, runner, job, data, out, *flags):
    """Rank 0's JSON lines. The other ranks have no job, nowhere to write, and must say nothing."""
    others = [command(runner, "/absent/job.pt", data, "/absent/out.pt", *flags)] * (size - 1)
    with started([command(runner, job, data, out, *flags), *others]) as processes:
        (stdout, stderr, status), *rest = outcomes(processes)
    assert status == 0, stderr
    assert rest == [("", "", 0)] * (size - 1)
    return [json.loads(line) for line in stdout.splitlines()]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    schedule = so.schedules.ReduceLROnPlateau(factor=0.5, patience=0, threshold=0.5)
    path = tmp_path_factory.mktemp("job") / "job.pt"
    return save_job(path, classifier(), native=True, schedule=schedule, max_grad_norm=0.5)


@pytest.fixture
def data(tmp_path):
    """With batches of 16, the last has one row."""
    return save_data(tmp_path / "data.pt", examples(49))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.pt"


@pytest.mark.parametrize(("size", "kernel"), [(2, "portable"), (3, "native")])
def test_ranks_equal_one_process(runner, job, data, out, tmp_path, size, kernel):
    flags = ["--epochs", 3, "--batch-size", 16, "--seed", 5, "--eval", data, "--kernel", kernel]
    alone = train(runner, job, data, tmp_path / "alone.pt", *flags)
    together = train_on(size, runner, job, data, out, *flags)
    torch.testing.assert_close(weights(out), weights(tmp_path / "alone.pt"))
    for ours, theirs in zip(together, alone, strict=True):
        assert ours.keys() == theirs.keys() and ours.get("kernel", kernel) == kernel
        for key in ("steps", "loss", "eval_loss", "eval_accuracy"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-5)
    assert jit.load(str(out)).get_option(0, "lr") == 0.0025


class Patchwork(nn.Module):
    """Has a sparse gradient, one that only some ranks get, one that none gets, and one tensor for two."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(60, 3, sparse=True)
        self.rare, self.unused, self.left, self.right = (nn.Parameter(torch.randn(3)) for _ in range(4))
        self.wide = nn.Parameter(torch.randn(40_000, 3))

    def forward(self, rows):
        output = self.table(rows // 2) + (self.left + self.right) + self.wide[rows * 800]
        chosen = rows % 20 == 7
        return output + chosen.unsqueeze(1) * self.rare if bool(chosen.any()) else output


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_sparse_and_missing_gradients_equal_a_python_loop(runner, out, tmp_path, reduction):
    model, loss = Patchwork(), nn.CrossEntropyLoss(reduction=reduction)
    tensors = torch.arange(49), examples(49)[1]
    job = save_job(tmp_path / "job.pt", model, loss, so.Adagrad, lr_decay=0.5, initial_accumulator_value=1.0)
    data = save_data(tmp_path / "data.pt", tensors)
    train_on(
        3, runner, job, data, out, "--no-shuffle", "--epochs", 2, "--batch-size", 16, "--kernel", "portable"
    )

    reference = torch.optim.Adagrad(model.parameters(), lr=0.01, lr_decay=0.5, initial_accumulator_value=1.0)
    with torch.sparse.check_sparse_tensor_invariants():
        python_loop(model, reference, tensors, 2, 16, loss)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))


def test_lbfgs_equals_a_python_loop(runner, out, tmp_path):
    model, (inputs, labels) = classifier().double(), examples(49)
    options = {"lr": 1.0, "max_iter": 3, "line_search_fn": "strong_wolfe"}
    job = save_job(tmp_path / "job.pt", model, rule=so.LBFGS, **options)
    data = save_data(tmp_path / "data.pt", (inputs.double(), labels))
    train_on(2, runner, job, data, out, "--epochs", 3, "--batch-size", 49)

    def closure():
        reference.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs.double()), labels)
        loss.backward()
        return loss

    reference = torch.optim.LBFGS(model.parameters(), **options)
    for _ in range(3):
        reference.step(closure)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))


def test_shards_accumulated_over_ignored_labels_equal_one_batch(runner, out, tmp_path):
    inputs, labels = examples(49)
    labels[torch.arange(49) % 3 != 0] = -100
    job = save_job(
        tmp_path / "job.pt", classifier(), nn.CrossEntropyLoss(torch.tensor([1.0, 4.0, 0.5])), so.SGD
    )
    shards = save_shards(tmp_path / "shards", {"input": inputs.double(), "y": labels.short()}, [20, 1, 28])
    whole = save_data(tmp_path / "data.pt", (inputs, labels))
    flags = ["--epochs", 50, "--eval", whole, "--patience", 1, "--set", "lr=2", "--kernel", "portable"]
    alone = train(runner, job, whole, tmp_path / "alone.pt", *flags, "--batch-size", 28)[-1]
    together = train_on(2, runner, job, shards, out, *flags, "--batch-size", 4, "--accumulate", 7)[-1]
    torch.testing.assert_close(weights(out), weights(tmp_path / "alone.pt"))
    assert together["stopped_early"] and together["steps"] == alone["steps"]
    assert together["loss"] == pytest.approx(alone["loss"], rel=1e-5)


def test_ranks_skip_and_pass_over_together_and_find_a_count_of_labels(runner, out, tmp_path):
    def loss(output, target):
        return nn.functional.cross_entropy(output, target, reduction="sum") / (target != -100).sum()

    model, (inputs, labels) = classifier(), examples(40)
    labels[3:16], inputs[31, 0] = -100, torch.nan
    job = save_job(tmp_path / "job.pt", model, loss, so.SGD, lr=1, momentum=0.5, skip_nonfinite=True)
    data = save_data(tmp_path / "data.pt", (inputs, labels))
    last = train_on(2, runner, job, data, out, "--no-shuffle", "--batch-size", 8, "--kernel", "portable")[-1]
    others = [*range(8), *range(16, 24), *range(32, 40)]
    opt = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    python_loop(model, opt, (inputs[others], labels[others]), 1, 8, loss)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))
    assert (last["steps"], last["skipped"]) == (3, 1)


def test_rank_0_writes_a_checkpoint_when_another_loses_its_data(runner, job, data, out, tmp_path):
    copy = shutil.copy(data, tmp_path / "copy.pt")
    with started([command(runner, job, own, out, "--epochs", 10**6) for own in (data, copy)]) as processes:
        processes[0].stdout.readline()
        os.truncate(copy, 0)
        (_, stderr, status), other = outcomes(processes)
    assert (status, other) == (1, ("", "", 1)) and f"on rank 1: {copy} was cut short" in stderr
    assert jit.load(str(out)).host_state["train.batches_done"] >= 2


def test_under_torchrun(runner, job, data, out, tmp_path):
    stdout = torchrun("--no-python", *command(runner, job, data, out))
    assert [json.loads(line)["steps"] for line in stdout.splitlines()] == [2, 2]
    train(runner, job, data, tmp_path / "alone.pt")
    torch.testing.assert_close(weights(out), weights(tmp_path / "alone.pt"))


@pytest.fixture(scope="module")
def with_dropout(tmp_path_factory):
    return save_job(tmp_path_factory.mktemp("dropout") / "job.pt", classifier(nn.Dropout(0.2)), native=True)


@pytest.mark.parametrize(("victim", "blow"), [(2, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGQUIT)])
def test_a_rank_that_ends_ends_all_and_the_run_resumes(runner, with_dropout, out, tmp_path, victim, blow):
    data = save_shards(tmp_path / "shards", dict(zip(["input", "y"], examples(49), strict=True)), [9, 30, 10])
    endless = command(runner, with_dropout, data, out, "--epochs", 10**6, "--checkpoint-every", 3)
    with started([endless] * 3) as processes:
        while not out.exists():
            assert processes[0].poll() is None, processes[0].stderr.read()
            time.sleep(0.005)
        processes[victim].send_signal(blow)
        results = outcomes(processes)
    if blow != signal.SIGKILL:
        assert [status for *_, status in results] == [128 + blow] * 3
    else:
        del results[victim]
        assert all(status == 1 and "has lost the other ranks" in stderr for _, stderr, status in results), (
            results
        )
    epochs = json.loads(jit.load(str(out)).describe())["steps"] // 2 + 3

    assert train_on(3, runner, out, data, out, "--epochs", epochs)[-1]["steps"] == 2 * epochs
    train_on(3, runner, with_dropout, data, tmp_path / "whole.pt", "--epochs", epochs)
    assert_identical(weights(out), weights(tmp_path / "whole.pt"))


def assert_refused(commands, out, message):
    with started(commands) as processes:
        (stdout, stderr, status), *rest = outcomes(processes)
    assert (stdout, status) == ("", 2) and message in stderr, stderr
    assert rest == [("", "", 2)] * len(rest) and not out.exists()


def test_rank_0_reports_any_ranks_bad_input(runner, job, data, out, tmp_path):
    good = command(runner, job, data, out)
    other = save_data(tmp_path / "other.pt", examples(49, seed=2))
    assert_refused([command(runner, "absent.pt", data, out), good], out, "cannot read absent.pt")
    assert_refused([good, command(runner, job, "absent.pt", out)], out, "on rank 1: cannot read absent.pt")
    assert_refused([good, command(runner, job, other, out)], out, "ranks disagree on the checksum of --data")
    assert_refused([good, good, [*good, "--seed=3"]], out, "on --seed: 0 on rank 0, but 3 on rank 2")


@pytest.mark.parametrize("agent_has_the_store", [False, True])
def test_ranks_meet_whatever_their_agents_count_as_restarts(runner, job, data, out, agent_has_the_store):
    port = free_port()
    with contextlib.ExitStack() as stack:
        if agent_has_the_store:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", port)))
            _store = torch.distributed.TCPStore(
                "127.0.0.1", port, is_master=True, master_listen_fd=os.dup(listener.fileno())
            )

        def more(rank):
            return {
                "MASTER_PORT": str(port),
                "TORCHELASTIC_USE_AGENT_STORE": str(agent_has_the_store),
                "TORCHELASTIC_RESTART_COUNT": str(rank),
            }

        # The second time, an agent's store still holds the keys of the first.
        for _ in range(2):
            with started([command(runner, job, data, out)] * 2, more) as processes:
                assert [status for *_, status in outcomes(processes)] == [0, 0]


class Squeamish(nn.Linear):
    def forward(self, inputs):
        if bool(inputs.isinf().any()):
            raise ValueError("an input is infinite")
        return nn.functional.linear(inputs, self.weight, self.bias)


def test_one_ranks_error_in_a_step_ends_all(runner, out, tmp_path):
    inputs, labels = examples(64)
    inputs[60, 0] = torch.inf
    job, data = (
        save_job(tmp_path / "job.pt", Squeamish(8, 3)),
        save_data(tmp_path / "data.pt", (inputs, labels)),
    )
    commands = [command(runner, job, data, out, "--no-shuffle")] * 2
    assert_refused(commands, out, f"on rank 1: step 2 on {data} failed: an input is infinite")


def test_a_share_that_the_model_cannot_take_is_found_before_the_first_step(runner, out, tmp_path):
    job = save_job(tmp_path / "job.pt", classifier(nn.BatchNorm1d(16)))
    data = save_data(tmp_path / "data.pt", examples(35))
    assert_refused([command(runner, job, data, out)] * 2, out, "That is the last batch, of size 3")


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "RANK is '2', but must be an integer from 0 to 1"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "MASTER_ADDR is not set"),
    ],
)
def test_a_bad_environment_is_named(runner, job, data, out, environment, message):
    result = run(command(runner, job, data, out), env=environment)
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.real_gpu
def test_ranks_on_a_gpu_equal_one_process(runner, job, data, out, tmp_path):
    train(runner, job, data, tmp_path / "alone.pt", "--device", "cuda")
    train_on(2, runner, job, data, out, "--device", "cuda")
    torch.testing.assert_close(weights(out), weights(tmp_path / "alone.pt"))
