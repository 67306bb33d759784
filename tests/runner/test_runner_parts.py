"""The trial by which `--accumulate` and ranks learn how a loss adds up over batches."""

import pytest
import torch
from runner_support import (
    classifier,
    command,
    examples,
    python_loop,
    run,
    save_data,
    save_job,
    traced,
    train,
    weights,
)
from torch import nn
from torch.nn.functional import cross_entropy

import scriptoptim as so

FLAGS = ["--no-shuffle", "--batch-size", 5, "--accumulate", 5, "--kernel", "portable"]
WEIGHTS = torch.tensor([1.0, 5.0, 0.2])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.pt"


def padded():
    inputs, labels = examples()
    labels[3:12] = -100
    return inputs, labels


class ByCount(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.summed = nn.CrossEntropyLoss(weight, reduction="sum")

    def forward(self, output, target):
        return self.summed(output, target) / (target != -100).sum()


ADDING_UP = {
    "a sum over the count of labels": ByCount(WEIGHTS),
    "a sum over the count of rows": lambda out, y: cross_entropy(out, y, reduction="none").mean(),
}


@pytest.mark.parametrize("case", ADDING_UP)
def test_a_loss_that_divides_by_itself_equals_one_batch(runner, out, tmp_path, case):
    model, loss, (inputs, labels) = classifier(), ADDING_UP[case], padded()
    # Every row then has the same loss, and only the gradients tell the weighings apart.
    nn.init.zeros_(model[-1].weight), nn.init.zeros_(model[-1].bias)
    job, data = (
        save_job(tmp_path / "job.pt", model, loss, so.SGD, lr=1),
        save_data(tmp_path / "data.pt", padded()),
    )
    last = train(runner, job, data, out, *FLAGS, "--eval", data)[-1]
    python_loop(model, torch.optim.SGD(model.parameters(), lr=1), padded(), 1, 25, loss)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))
    assert last["eval_loss"] == pytest.approx(loss(model(inputs), labels).item(), rel=1e-5)


class Balanced(nn.Module):
    """Only in training does it add a term that couples the rows, as a mixture of experts does."""

    def __init__(self):
        super().__init__()
        self.body = classifier(nn.Dropout())

    def forward(self, inputs, labels):
        logits = self.body(inputs)
        loss = cross_entropy(logits, labels.clamp(min=0))
        return loss + logits.softmax(1).mean(0).square().sum() if self.training else loss


NOT_ADDING_UP = {
    "a root": lambda out, y: (out[:, 0] - y.clamp(min=0)).square().mean().sqrt(),
    "a mask that one row has": lambda out, y: ((out[:, 0] - y).square() * (y >= 0)).sum() / (y >= 0).sum(),
    "a term of training mode": None,
}


@pytest.mark.parametrize("case", NOT_ADDING_UP)
def test_any_other_loss_is_refused(runner, out, tmp_path, case):
    loss, (inputs, labels) = NOT_ADDING_UP[case], examples(2000)
    model, job = classifier() if loss else Balanced(), tmp_path / "job.pt"
    so.save(so.SGD(model.parameters(), kernel="portable"), job, model=model, loss=loss)
    labels[1234] = -100
    result = run(command(runner, job, save_data(tmp_path / "data.pt", (inputs, labels)), out, *FLAGS))
    assert result.returncode == 2 and "--accumulate cannot make the step of one batch" in result.stderr
    assert not out.exists()


class Noisy(nn.Module):
    def forward(self, inputs):
        return inputs + torch.randn_like(inputs)


class FiveRows(nn.Module):
    def forward(self, inputs):
        return inputs.view(5, 16)


HARD_TO_TRY = {
    "norms, dropout and noise": lambda: classifier(nn.BatchNorm1d(16), nn.Dropout(), Noisy()),
    "halves": lambda: classifier(nn.BatchNorm1d(16, track_running_stats=False)).bfloat16(),
    "a trace of one size": lambda: traced(classifier(FiveRows(), nn.Dropout()), examples(5)[0]),
}


@pytest.mark.parametrize("case", HARD_TO_TRY)
def test_a_sum_is_found_in_a_model_whose_rows_do_not_repeat(runner, out, tmp_path, case):
    def loss(output, target):
        return cross_entropy(output, target, reduction="sum")

    job, data = (
        save_job(tmp_path / "job.pt", HARD_TO_TRY[case](), loss),
        save_data(tmp_path / "d.pt", examples()),
    )
    # An untrained model's loss is about log 3 a row. A mean of the five batches would be a fifth of this.
    assert 20 < train(runner, job, data, out, *FLAGS)[-1]["loss"] < 40
