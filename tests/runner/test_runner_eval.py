"""The runner's `--eval`, against the eager model on all the rows at once."""

import functools
import warnings

import pytest
import torch
from runner_support import (
    assert_identical,
    classifier,
    command,
    examples,
    report,
    run,
    save_data,
    save_job,
    train,
    weights,
)
from torch import nn

import scriptoptim as so
from scriptoptim.scripted import jit


@pytest.fixture
def evaluated(runner, tmp_path):
    """Trains a job, puts the result into `model` in evaluation mode, and returns the last line."""

    def evaluate(job, model, held_out):
        data, other = save_data(tmp_path / "data.pt", examples()), save_data(tmp_path / "eval.pt", held_out)
        last = train(runner, job, data, tmp_path / "out.pt", "--eval", other, "--batch-size", 10)[-1]
        model.eval().load_state_dict(weights(tmp_path / "out.pt"))
        return last

    return evaluate


def mostly_ignored(label=-100):
    inputs, labels = examples(41, seed=2)
    labels[10:28] = label
    return inputs, labels


LOSSES = {
    "module": (nn.CrossEntropyLoss(), -100),
    "class weights": (nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]), label_smoothing=0.1), -100),
    "a class is ignored": (functools.partial(nn.functional.cross_entropy, ignore_index=0), 0),
}


@pytest.mark.parametrize("case", LOSSES)
def test_the_mean_is_over_the_labels_that_count(evaluated, tmp_path, case):
    (loss, ignored), model = LOSSES[case], classifier()
    inputs, labels = mostly_ignored(ignored)
    last = evaluated(save_job(tmp_path / "job.pt", model, loss), model, (inputs, labels))
    assert last["eval_loss"] == pytest.approx(loss(model(inputs), labels).item(), rel=1e-5)
    right = (model(inputs).argmax(1) == labels)[labels != ignored]
    assert last["eval_accuracy"] == right.sum().item() / len(right)


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = classifier()

    def forward(self, inputs, labels):
        return nn.functional.cross_entropy(self.body(inputs)[:, :, None], labels[:, None])


def test_so_is_that_of_a_loss_inside_the_model(evaluated, tmp_path):
    model = OwnLoss()
    so.save(so.Adam(model.parameters(), kernel="portable"), tmp_path / "job.pt", model=model)
    last = evaluated(tmp_path / "job.pt", model, mostly_ignored())
    assert last["eval_loss"] == pytest.approx(model(*mostly_ignored()).item(), rel=1e-5)


def test_a_model_traced_in_training_mode(evaluated, runner, tmp_path):
    model = classifier(nn.BatchNorm1d(16), nn.Dropout())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = jit.trace(model, examples()[0], check_trace=False)
    job = save_job(tmp_path / "job.pt", traced)
    # Far from the training data, and with a last batch of one row, which training mode would refuse.
    inputs, labels = examples(41, seed=2)
    last = evaluated(job, model, (inputs + 2, labels))
    logits = model(inputs + 2)
    assert last["eval_loss"] == pytest.approx(nn.functional.cross_entropy(logits, labels).item(), rel=1e-5)
    assert last["eval_accuracy"] == (logits.argmax(1) == labels).sum().item() / 41
    train(runner, job, tmp_path / "data.pt", tmp_path / "plain.pt", "--batch-size", 10)
    assert_identical(weights(tmp_path / "out.pt"), weights(tmp_path / "plain.pt"))


class AlwaysDrops(nn.Module):
    def forward(self, inputs):
        return nn.functional.dropout(inputs, 1.0, training=True)


def test_a_script_s_constant_mode_is_its_author_s_choice(evaluated, tmp_path):
    model, (inputs, labels) = classifier(AlwaysDrops()), examples(41, seed=2)
    last = evaluated(save_job(tmp_path / "job.pt", model), model, (inputs, labels))
    assert last["eval_loss"] == pytest.approx(
        nn.functional.cross_entropy(model(inputs), labels).item(), rel=1e-5
    )


class Talkative(nn.Module):
    def forward(self, inputs):
        if not self.training:
            print("evaluating")
        return inputs


def test_an_epoch_runs_the_model_once_for_each_batch(runner, tmp_path):
    job, data = (
        save_job(tmp_path / "job.pt", classifier(Talkative())),
        save_data(tmp_path / "d.pt", examples()),
    )
    arguments = command(runner, job, data, tmp_path / "out.pt", "--eval", data, "--batch-size", 10)
    one, two = (run([*arguments, "--epochs", epochs]).stdout.count("evaluating") for epochs in (1, 2))
    assert two - one == 5


class EvenBatches(nn.Module):
    def forward(self, x):
        return x.view(2, -1, 16).flatten(0, 1)


def test_drop_last_is_not_advised_for_held_out_data_which_it_does_not_apply_to(runner, tmp_path):
    job, data = save_job(tmp_path / "job.pt", classifier(EvenBatches())), tmp_path / "data.pt"
    flags = [save_data(data, examples(41)), tmp_path / "out.pt", "--batch-size", 10]
    advice = "That is the last batch, of size 1; try another --batch-size"
    assert f"{advice}, or --drop-last." in run(command(runner, job, *flags)).stderr
    assert f"{advice}." in run(command(runner, job, *flags, "--drop-last", "--eval", data)).stderr


class Lookup(nn.Module):
    """Always gives its input as the class, with 4 classes in the last dimension."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(3 * torch.eye(4), freeze=False)

    def forward(self, tokens):
        return self.table(tokens)


TOKENS = torch.randint(4, (12, 4), generator=torch.Generator().manual_seed(0))
SEQUENCES = {
    "flattened": (lambda out, y: nn.functional.cross_entropy(out.flatten(0, 1), y.flatten()), TOKENS),
    "shifted": (lambda out, y: nn.functional.cross_entropy(out[:, :-1].mT, y[:, 1:]), TOKENS.roll(1, 1)),
    "by hand": (lambda out, y: -out.log_softmax(2).gather(2, y.unsqueeze(2)).mean(), TOKENS),
}


@pytest.mark.parametrize("case", SEQUENCES)
def test_accuracy_finds_the_classes_among_axes_of_one_length(runner, tmp_path, case):
    loss, labels = SEQUENCES[case]
    job, data = save_job(tmp_path / "job.pt", Lookup(), loss), save_data(tmp_path / "d.pt", (TOKENS, labels))
    assert report(runner, "eval", job, "--data", data, "--batch-size", 4)["eval_accuracy"] == 1


class Squeezed(nn.Module):
    def __init__(self):
        super().__init__()
        self.binary = nn.BCEWithLogitsLoss()

    def forward(self, output, target):
        return self.binary(output.squeeze(1), target)


def test_a_column_of_scores_is_not_broadcast_against_its_targets(runner, tmp_path):
    model, inputs = nn.Linear(8, 1), examples()[0]
    data = save_data(tmp_path / "data.pt", (inputs, (model(inputs)[:, 0] > 0).float()))
    job = save_job(tmp_path / "job.pt", model, Squeezed())
    assert report(runner, "eval", job, "--data", data)["eval_accuracy"] == 1
