"""`eval`, `predict` and `export`, against the eager model."""

from pathlib import Path

import pytest
import stored
import torch
from runner_support import (
    assert_identical,
    classifier,
    examples,
    report,
    run,
    save_data,
    save_job,
    traced,
    train,
    weights,
)
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import scriptoptim as so


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


def test_trainable_is_what_the_optimizer_steps(runner, out, tmp_path):
    model = classifier(nn.BatchNorm1d(16))
    model[0].weight.requires_grad_(False)
    opt = so.SGD([*model[0].parameters(), model[3].weight], kernel="portable")
    so.save(opt, job := tmp_path / "job.pt", model=model, loss=nn.CrossEntropyLoss())
    assert report(runner, "export", job, "--out", out, "--trainable") == {
        "tensors": 2,
        "bytes": out.stat().st_size,
    }
    assert_identical(load_file(out), {"0.bias": model[0].bias, "3.weight": model[3].weight})


@pytest.mark.parametrize("trainer", ["the runner", "Python"])
def test_trainable_has_the_buffers_that_have_moved(runner, out, tmp_path, trainer):
    def pretrained():
        model = classifier(nn.BatchNorm1d(16))
        model.register_buffer("constant", torch.arange(6.0).view(2, 3).T)
        return model

    model, job, (inputs, labels) = pretrained(), tmp_path / "job.pt", examples()
    opt = so.SGD(model[-1].parameters(), lr=0.1, kernel="portable")
    if trainer == "Python":
        nn.functional.cross_entropy(model(inputs), labels).backward()
        opt.step()
    so.save(opt, job, model=model, loss=nn.CrossEntropyLoss())
    if trainer == "the runner":
        train(runner, job, save_data(tmp_path / "data.pt", (inputs, labels)), job)
    report(runner, "export", job, "--out", out, "--trainable")
    assert_identical(dict(pretrained().state_dict()) | load_file(out), weights(job))
    assert "0.weight" not in load_file(out) and ("constant" in load_file(out)) == (trainer == "Python")


def test_a_job_of_format_1(runner, out):
    folder, model = Path(__file__).parents[1] / "fixtures" / "format1", stored.model()
    report(runner, "export", folder / "job.pt", "--out", out)
    model.load_state_dict(load_file(out))
    report(runner, "predict", folder / "job.pt", "--data", folder / "data.pt", "--out", out)
    torch.testing.assert_close(load_file(out)["output"], model(stored.data()[0]))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = classifier()

    def forward(self, x: Tensor, shift: Tensor | None = None):
        logits = self.body(x if shift is None else x + shift)
        return {"logits": logits, "class": logits.argmax(1), "penalty": logits.square().mean()}


def loss_of_heads(output: dict[str, Tensor], target: Tensor):
    return nn.functional.cross_entropy(output["logits"], target) + output["penalty"]


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    return save_job(tmp_path_factory.mktemp("heads") / "job.pt", Heads(), loss_of_heads)


X, Y = examples()
FILES = {
    "a tuple with its target": ((X, Y), [], False),
    "names with a target that is no tensor": ({"y": ["a"] * 50, "shift": X, "x": X}, [], True),
    "names with no target": ({"shift": X, "x": X.double()}, [], True),
    "one column of any name": ({"pixels": X}, [], False),
    "the flag of training, and no target": ({"a": X, "b": X}, ["--columns", "a,b,y"], True),
}


@pytest.mark.parametrize("case", FILES)
def test_predict_ignores_a_target(runner, heads, out, tmp_path, case):
    (contents, flags, shifted), data = FILES[case], tmp_path / "data"
    save_file(contents, data) if len(contents) == 1 else save_data(data, contents)
    result = run([runner, "predict", heads, "--data", data, "--out", out, *flags])
    assert result.returncode == 0 and "no row for each example: 'penalty'" in result.stderr, result.stderr
    assert ("taking column 1 for the target" in result.stderr) == isinstance(contents, tuple)
    wanted = Heads()(X, X if shifted else None)
    torch.testing.assert_close(load_file(out), {name: wanted[name] for name in ("logits", "class")})


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = classifier()

    def forward(self, x: Tensor, labels: Tensor | None = None):
        return self.body(x) if labels is None else nn.functional.cross_entropy(self.body(x), labels)


def test_a_model_with_its_own_loss_predicts_if_it_can(runner, out, tmp_path):
    model, job, data = (
        OwnLoss(),
        tmp_path / "job.pt",
        save_data(tmp_path / "data.pt", {"x": X, "labels": Y.int()}),
    )
    so.save(so.SGD(model.parameters(), kernel="portable"), job, model=model)
    report(runner, "predict", job, "--data", data, "--out", out)
    torch.testing.assert_close(load_file(out), {"output": model(X)})

    so.save(so.SGD(model.parameters(), kernel="portable"), job, model=traced(model, X, Y))
    result = run([runner, "predict", job, "--data", data, "--out", out])
    assert result.returncode == 2 and "no output of the model has a row for each example" in result.stderr
    torch.testing.assert_close(load_file(out), {"output": model(X)})


class TimeFirst(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.linear, self.rows = nn.Linear(2, 3), rows

    def forward(self, x):
        states = self.linear(x.view(self.rows, 4, 2)).transpose(0, 1)
        return states, states[-1], torch.arange(4)


@pytest.mark.parametrize("rows", [-1, 4], ids=["any size", "one size"])
def test_predict_finds_the_rows_among_axes_of_one_length(runner, out, tmp_path, rows):
    model, job, data = TimeFirst(rows), tmp_path / "job.pt", save_data(tmp_path / "data.pt", X[:12])
    so.save(so.SGD(model.parameters(), kernel="portable"), job, model=model)
    report(runner, "predict", job, "--data", data, "--out", out, "--batch-size", 4)
    model.rows = -1
    torch.testing.assert_close(load_file(out), {"output.0": model(X[:12])[0], "output.1": model(X[:12])[1]})


@pytest.mark.parametrize(
    ("contents", "flags"),
    [((X, -X / 2), []), ({"x": X, "b": -X / 2}, []), ({"a": X, "b": -X / 2}, ["--columns", "a,b"])],
)
def test_a_last_column_that_can_be_no_target_is_an_optional_input(
    runner, heads, out, tmp_path, contents, flags
):
    report(runner, "predict", heads, "--data", save_data(tmp_path / "d.pt", contents), "--out", out, *flags)
    torch.testing.assert_close(load_file(out)["logits"], Heads()(X, -X / 2)["logits"])


def test_a_last_column_that_can_be_either_is_refused(runner, heads, out, tmp_path):
    # Eight labels are also a shift for eight features.
    result = run(
        [runner, "predict", heads, "--data", save_data(tmp_path / "d.pt", (X[:8], Y[:8])), "--out", out]
    )
    assert result.returncode == 2 and "column 1 would do both as an optional argument and" in result.stderr
    assert not out.exists()


def test_a_result_that_cannot_be_printed_is_a_failure(runner, tmp_path):
    job, data = save_job(tmp_path / "job.pt", classifier()), save_data(tmp_path / "data.pt", examples())
    result = run(["/bin/sh", "-c", 'exec "$@" >/dev/full', "sh", runner, "eval", job, "--data", data])
    assert result.returncode == 1 and "cannot write to stdout: No space left" in result.stderr
