"""What the runner does with batches that it cannot learn from, and with jobs that it must not write."""

import shutil

import pytest
import torch
from runner_support import (
    assert_identical,
    classifier,
    command,
    examples,
    python_loop,
    run,
    save_data,
    save_job,
    train,
    weights,
)
from torch import nn

import scriptoptim as so
from scriptoptim.scripted import jit

IN_ORDER = ["--no-shuffle", "--batch-size", 5, "--kernel", "portable"]


def with_a_norm():
    model = classifier(nn.BatchNorm1d(16))
    model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
    return model


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    path = tmp_path_factory.mktemp("job") / "job.pt"
    return save_job(path, with_a_norm(), rule=so.SGD, momentum=0.9, skip_nonfinite=True)


@pytest.fixture
def out(job, tmp_path):
    """A copy of the job, to train in place."""
    return shutil.copy(job, tmp_path / "out.pt")


def test_a_step_that_is_not_taken_leaves_no_trace_and_is_reported(runner, out, tmp_path):
    inputs, labels = examples()
    inputs[37, 2], labels[10:15] = torch.nan, -100
    result = run(command(runner, out, save_data(tmp_path / "data.pt", (inputs, labels)), out, *IN_ORDER))
    assert result.returncode == 0 and '"steps": 8, "skipped": 1' in result.stdout
    assert "skipped 1 of the steps" in result.stderr and "passed over 1 of the steps" in result.stderr

    model, others = with_a_norm(), [*range(10), *range(15, 35), *range(40, 50)]
    opt = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    python_loop(model, opt, (inputs[others], labels[others]), 1, 5)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))


def test_ignored_labels_are_passed_over_without_skip_nonfinite(runner, out, tmp_path):
    model, (inputs, labels) = classifier(), examples()
    job = save_job(tmp_path / "job.pt", model)
    labels[:10] = -100
    data = save_data(tmp_path / "data.pt", (inputs, labels))
    assert train(runner, job, data, out, *IN_ORDER, "--accumulate", 2)[-1]["steps"] == 4
    python_loop(model, torch.optim.Adam(model.parameters(), lr=0.01), (inputs[10:], labels[10:]), 1, 10)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))

    result = run(command(runner, job, save_data(data, (inputs[:10], labels[:10])), out, *IN_ORDER))
    assert result.returncode == 1 and "labels were all ignored in every batch of epoch 1" in result.stderr


def test_statistics_that_overflow_under_a_finite_loss_are_never_saved(runner, job, out, tmp_path):
    inputs, labels = examples()
    inputs[37, 2] = 1e25
    result = run(command(runner, out, save_data(tmp_path / "data.pt", (inputs, labels)), out, *IN_ORDER))
    assert result.returncode == 1 and "the buffer 1.running_var is NaN or infinite" in result.stderr
    assert out.read_bytes() == job.read_bytes()


def test_state_that_overflows_under_finite_weights_is_never_saved(runner, tmp_path):
    job, out = save_job(tmp_path / "job.pt", nn.Linear(1, 1), nn.L1Loss()), tmp_path / "out.pt"
    data = save_data(tmp_path / "data.pt", (torch.full((5, 1), 1e25), torch.zeros(5, 1)))
    result = run(command(runner, job, data, out, *IN_ORDER))
    assert result.returncode == 1 and "the state 'exp_avg_sq' of parameter 0" in result.stderr
    assert not out.exists()


def test_a_nan_in_the_job_is_refused_if_it_reaches_the_predictions(runner, out, tmp_path):
    data, module = save_data(tmp_path / "data.pt", examples()), jit.load(str(out))
    module.model.mask[0] = torch.nan
    jit.save(module, str(out))
    assert train(runner, out, data, out, *IN_ORDER)[-1]["steps"] == 10

    module = jit.load(str(out))
    module.model.state_dict()["1.running_mean"][0] = torch.nan
    jit.save(module, str(out))
    before = out.read_bytes()
    result = run(command(runner, out, data, out, *IN_ORDER))
    assert result.returncode == 2 and "the buffer 1.running_mean holds NaN" in result.stderr
    assert out.read_bytes() == before


def test_keep_best_replaces_only_a_worse_job(runner, job, out, tmp_path):
    data, best = save_data(tmp_path / "data.pt", examples()), tmp_path / "best.pt"

    def attempt(*flags):
        return run(command(runner, job, data, out, *IN_ORDER, "--eval", data, "--keep-best", best, *flags))

    best.write_text("someone's notes")
    result = attempt()
    assert result.returncode == 2 and "best.pt is there already, and cannot be compared" in result.stderr
    assert best.read_text() == "someone's notes"

    shutil.copy(job, best)
    assert attempt().returncode == 0
    assert_identical(weights(best), weights(out))

    good, result = best.read_bytes(), attempt("--set", "maximize=true")
    assert result.returncode == 0 and "best.pt keeps a better job" in result.stderr
    assert best.read_bytes() == good
