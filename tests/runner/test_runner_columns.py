"""How the runner matches a file's columns to the model's arguments, and reads several files as one."""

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
from torch import Tensor, nn

import scriptoptim as so

IN_ORDER = ["--no-shuffle", "--batch-size", 16]


class Encoder(nn.Module):
    """Its inputs have one shape and dtype, so that a mix-up raises nothing."""

    def __init__(self):
        super().__init__()
        self.body = classifier()

    def forward(self, ids: Tensor, mask: Tensor, types: Tensor | None = None, shift: Tensor | None = None):
        inputs = ids + 0.1 * mask
        if types is not None:
            inputs = inputs * types
        return self.body(inputs if shift is None else inputs - shift)


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()

    def forward(self, ids: Tensor, mask: Tensor, labels: Tensor):
        return nn.functional.cross_entropy(self.encoder(ids, mask), labels)


def columns(*names):
    ids, labels = examples()
    known = {"ids": ids, "mask": examples(seed=2)[0], "shift": examples(seed=3)[0], "labels": labels}
    return {name: known[name] for name in names}


def renamed(data, **names):
    return {names.get(name, name): tensor for name, tensor in data.items()}


def expected(*names):
    """The weights after an epoch in Python, with these arguments by keyword."""
    model = Encoder()

    def by_keyword(*inputs):
        return model(**dict(zip(names, inputs, strict=True)))

    python_loop(
        by_keyword,
        torch.optim.Adam(model.parameters(), lr=0.01),
        list(columns(*names, "labels").values()),
        1,
        16,
    )
    return dict(model.state_dict())


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return save_job(tmp_path_factory.mktemp("job") / "job.pt", Encoder())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.pt"


@pytest.fixture
def saved(tmp_path):
    return lambda name, data: save_data(tmp_path / name, data)


FILES = {
    "by name": (columns("labels", "mask", "ids"), []),
    "in its own order": (renamed(columns("ids", "mask", "labels"), mask="m", labels="y"), []),
    "by name, beside what cannot be a column": (
        {"version": 3, 7: "seven", "words": {"a"}} | columns("labels", "mask", "ids") | {"old": nn.ReLU()},
        [],
    ),
    "by the flag": (
        renamed(columns("labels", "shift", "mask", "ids"), ids="a", mask="b") | {"text": ["no", "tensor"]},
        ["--columns", "a,b,labels"],
    ),
    "by the flag against the names": (
        renamed(columns("labels", "mask", "ids"), ids="mask", mask="ids"),
        ["--columns", "mask,ids,labels"],
    ),
}


@pytest.mark.parametrize("case", FILES)
def test_columns_reach_their_arguments(runner, job, saved, out, case):
    data, flags = FILES[case]
    train(runner, job, saved("data.pt", data), out, *IN_ORDER, *flags)
    torch.testing.assert_close(weights(out), expected("ids", "mask"))


@pytest.mark.parametrize("flags", [[], ["--columns", "ids,mask,shift,labels"]])
def test_names_may_skip_an_optional_argument(runner, job, saved, out, flags):
    data = saved("data.pt", columns("shift", "labels", "mask", "ids"))
    last = train(runner, job, data, out, *IN_ORDER, "--eval", data, *flags)[-1]
    torch.testing.assert_close(weights(out), expected("ids", "mask", "shift"))
    logits = so.load(out, kernel="portable")(**columns("ids", "mask", "shift"))
    assert last["eval_loss"] == pytest.approx(nn.functional.cross_entropy(logits, examples()[1]).item())


def test_an_array_that_no_argument_could_take_is_left_beside_the_columns(runner, saved, out, tmp_path):
    model, (inputs, labels) = classifier(), examples()
    data = saved("data.pt", {"mean": inputs.mean(0).numpy(), "x": inputs, 7: inputs, "y": labels})
    train(runner, save_job(tmp_path / "job.pt", model), data, out, *IN_ORDER)
    python_loop(model, torch.optim.Adam(model.parameters(), lr=0.01), (inputs, labels), 1, 16)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))


@pytest.mark.parametrize("target", ["labels", "y"])
def test_a_model_with_its_own_loss_takes_every_column(runner, saved, out, tmp_path, target):
    model = OwnLoss()
    so.save(so.Adam(model.parameters(), lr=0.01, kernel="portable"), tmp_path / "job.pt", model=model)
    data = saved("data.pt", renamed(columns("mask", "labels", "ids"), labels=target))
    train(runner, tmp_path / "job.pt", data, out, *IN_ORDER)
    torch.testing.assert_close(list(weights(out).values()), list(expected("ids", "mask").values()))


def test_eval_follows_the_names_of_the_data(runner, job, saved, out):
    data = renamed(columns("ids", "mask", "labels"), ids="a", mask="b")
    forms = [
        data,
        dict(reversed(data.items())),
        tuple(data.values()),
        {f"{k}_val": v for k, v in data.items()},
    ]
    path = saved("data.pt", data)
    losses = {
        train(runner, job, path, out, "--eval", saved("eval.pt", form))[-1]["eval_loss"] for form in forms
    }
    logits = so.load(out, kernel="portable")(data["a"], data["b"])
    assert list(losses) == [pytest.approx(nn.functional.cross_entropy(logits, data["labels"]).item())]


def test_several_files_are_one_data_set(runner, job, saved, out, tmp_path):
    data = columns("ids", "mask", "labels")
    whole = saved("whole.pt", data)
    first = saved("first.pt", {name: tensor[:19] for name, tensor in data.items()})
    rest = saved("rest.pt", {name: tensor[19:] for name, tensor in reversed(data.items())})
    one = train(runner, job, whole, tmp_path / "one.pt", "--epochs", 2, "--eval", whole)[-1]
    two = train(runner, job, first, out, "--data", rest, "--epochs", 2, "--eval", first, "--eval", rest)[-1]
    assert_identical(weights(out), weights(tmp_path / "one.pt"))
    assert two["eval_loss"] == one["eval_loss"]


GOOD = columns("ids", "mask", "labels")
REFUSALS = {
    "column 'mask' would go to the model's argument 'ids'; give the order with --columns": (
        renamed(columns("mask", "ids", "labels"), ids="x"),
        None,
        [],
    ),
    "lacks the column 'y' of --columns; it has ids, mask, labels": (GOOD, None, ["--columns", "ids,mask,y"]),
    "in place of tensor 'other' it has a value of type NumPy": (
        columns("ids", "mask") | {"other": GOOD["mask"].numpy(), "y": GOOD["labels"]},
        None,
        [],
    ),
    "only a dict has names": (tuple(GOOD.values()), None, ["--columns", "ids,mask,labels"]),
    "must be names with commas between": (GOOD, None, ["--columns", "ids,,labels"]),
    "other.pt as data: it lacks the column 'mask' of the first --data": (
        GOOD,
        renamed(GOOD, mask="m"),
        ["--eval", "other.pt"],
    ),
    "other.pt: tensor 'mask' is int64 [50, 8], but in data.pt it is float32 [50, 8]": (
        GOOD,
        GOOD | {"mask": GOOD["mask"].long()},
        ["--data", "other.pt"],
    ),
    "other.pt has other columns than data.pt": (GOOD, examples(), ["--data", "other.pt"]),
    "would overwrite the file given as --data": (GOOD, GOOD, ["--data", "other.pt", "--out", "data.pt"]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_is_refused(runner, job, saved, out, tmp_path, message):
    data, other, flags = REFUSALS[message]
    saved("data.pt", data), saved("other.pt", other)
    result = run(command(runner, job, "data.pt", out, *flags), cwd=tmp_path)
    assert (result.returncode, out.exists()) == (2, False)
    assert message in result.stderr
