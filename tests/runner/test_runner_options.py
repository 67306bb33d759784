"""The flags of `train` that shape its steps and its end, and Schedule-Free and combined jobs."""

import functools
import shutil

import pytest
import schedulefree
import torch
from runner_support import (
    assert_identical,
    classifier,
    command,
    examples,
    interrupt,
    python_loop,
    report,
    run,
    save_data,
    save_job,
    train,
    weights,
)
from safetensors.torch import load_file
from torch import nn

import scriptoptim as so
from scriptoptim.scripted import jit


@pytest.fixture
def data(tmp_path):
    return save_data(tmp_path / "data.pt", examples())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.pt"


def with_a_table():
    torch.manual_seed(0)
    return nn.Sequential(nn.EmbeddingBag(9, 8, sparse=True), classifier())


LOSSES = {
    "labels that count": nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2])),
    "a function that sums": functools.partial(nn.functional.cross_entropy, reduction="sum"),
    "a mean over rows": lambda output, target: (output[:, 0] - target.clamp(min=0)).square().mean(),
}


@pytest.mark.parametrize("case", LOSSES)
def test_accumulating_equals_one_batch(runner, out, tmp_path, case):
    model, loss = with_a_table(), LOSSES[case]
    tensors = torch.randint(9, (50, 2)), examples()[1]
    # A whole batch, and most of the next.
    tensors[1][:11] = -100
    job, data = save_job(tmp_path / "job.pt", model, loss, so.SGD), save_data(tmp_path / "data.pt", tensors)
    last = train(runner, job, data, out, "--no-shuffle", "--epochs", 2, "--batch-size", 6, "--accumulate", 3)[
        -1
    ]
    mean = python_loop(model, torch.optim.SGD(model.parameters(), lr=0.01), tensors, 2, 18, loss)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))
    assert (last["steps"], last["loss"]) == (6, pytest.approx(mean, rel=1e-5))


def test_drop_last_leaves_out_only_the_short_batch(runner, data, out, tmp_path):
    model = classifier()
    flags = ["--no-shuffle", "--epochs", 2, "--batch-size", 7, "--accumulate", 3, "--drop-last"]
    last = train(runner, save_job(tmp_path / "job.pt", model, max_grad_norm=0.1), data, out, *flags)[-1]

    opt, norms = torch.optim.Adam(model.parameters(), lr=0.01), []
    opt.register_step_pre_hook(lambda *_: norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
    python_loop(model, opt, [tensor[:49] for tensor in examples()], 2, 21)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))
    assert (last["steps"], last["grad_norm"]) == (6, pytest.approx(norms[-1].item(), rel=1e-5))


def two_groups(model, **options):
    return [{"params": model[0].parameters()}, {"params": model[-1].parameters(), **options}]


def test_set_equals_an_optimizer_built_so(runner, data, out, tmp_path):
    model, job = classifier(), tmp_path / "job.pt"
    schedule = so.schedules.LinearLR(0.1, total_iters=4)
    opt = so.SGD(two_groups(model), lr=1.0, schedule=schedule, kernel="portable")
    so.save(opt, job, model=model, loss=nn.CrossEntropyLoss())
    settings = ["--set", "lr=0.2", "--set", "1.lr=5e-2", "--set=momentum=0.9", "--set", "1.nesterov=true"]
    assert "grad_norm" not in train(runner, job, data, out, "--no-shuffle", "--epochs", 3, *settings)[-1]

    reference = torch.optim.SGD(two_groups(model, lr=0.05, nesterov=True), lr=0.2, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LinearLR(reference, 0.1, total_iters=4)
    reference.register_step_post_hook(lambda *_: scheduler.step())
    python_loop(model, reference, examples(), 3, 32)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))


def test_set_refuses_what_the_schedule_would_overwrite(runner, data, out, tmp_path):
    job = save_job(tmp_path / "job.pt", classifier(), schedule=so.schedules.OneCycleLR(0.1, total_steps=9))
    result = run(command(runner, job, data, out, "--set", "lr=0.5"))
    assert result.returncode == 2 and "the job's schedule sets lr by itself" in result.stderr


@pytest.fixture(scope="module")
def many_rules(tmp_path_factory):
    model = classifier(nn.Linear(16, 16))
    params, options = list(model.parameters()), {"kernel": "portable"}
    parts = [
        so.Lion(params[:3], lr=1e-4, weight_decay=0.1, decouple_lr=True, **options),
        so.Prodigy(params[3:4], **options),
        so.Adagrad(params[4:5], **options),
        so.SGD(params[5:], **options),
    ]
    path = tmp_path_factory.mktemp("rules") / "job.pt"
    so.save(so.combine(parts), path, model=model, loss=nn.CrossEntropyLoss())
    return path


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("0.lr=1e-2", "Lion's max_lr may have been worked out from lr; give --set max_lr=VALUE too"),
        ("d0=1e-3", "--set d0: Prodigy settles it when it is built"),
        ("initial_accumulator_value=1", "Adagrad only starts its state from it"),
        ("nesterov=true", "nesterov needs a momentum"),
    ],
)
def test_set_refuses_what_would_not_be_as_built(runner, many_rules, data, out, setting, message):
    result = run(command(runner, many_rules, data, out, "--set", setting, "--kernel", "portable"))
    assert (result.returncode, out.exists()) == (2, False) and message in result.stderr


def test_set_with_max_lr_equals_a_lion_built_so(runner, data, out, tmp_path):
    model, options = classifier(), {"weight_decay": 0.1, "decouple_lr": True}
    job = save_job(tmp_path / "job.pt", model, rule=so.Lion, lr=1e-4, **options)
    train(runner, job, data, out, "--no-shuffle", "--set", "lr=1e-2", "--set", "max_lr=1e-2")
    python_loop(model, so.Lion(model.parameters(), lr=1e-2, kernel="portable", **options), examples(), 1, 32)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))


def test_the_best_is_kept_and_patience_ends_the_run_across_a_resume(runner, data, out, tmp_path):
    schedule = so.schedules.ReduceLROnPlateau(factor=0.8, patience=5)
    job = save_job(tmp_path / "job.pt", classifier(nn.Dropout(0.1)), schedule=schedule)
    # Half of its labels are wrong, so its loss falls and then rises.
    inputs, labels = examples(40, seed=2)
    held_out = save_data(tmp_path / "eval.pt", (inputs, torch.where(torch.arange(40) < 28, labels, 0)))
    flags = ["--epochs", 10**6, "--batch-size", 8, "--accumulate", 2, "--drop-last", "--set", "lr=0.02"]
    flags += ["--eval", held_out, "--patience", 90, "--keep-best", best := tmp_path / "best.pt"]

    *epochs, last = train(runner, job, data, tmp_path / "whole.pt", *flags)
    least = min(epochs, key=lambda line: line["eval_loss"])
    assert 1 < least["epoch"] == len(epochs) - 90 == last["best_epoch"]
    assert last["stopped_early"] and last["finished"] and last["best_eval_loss"] == least["eval_loss"]
    assert (
        report(runner, "eval", best, "--data", held_out, "--batch-size", 8)["eval_loss"] == least["eval_loss"]
    )
    assert jit.load(str(best)).host_state == {}
    wanted = shutil.move(best, tmp_path / "wanted.pt")

    # By then the schedule has cut the rate, which --set must not put back.
    assert not interrupt(command(runner, job, data, out, *flags), epoch=least["epoch"] + 8)[1]["finished"]
    result = run(command(runner, out, data, out, *flags, "--eval", data))
    assert result.returncode == 2 and "on other --eval" in result.stderr
    assert train(runner, out, data, out, *flags)[-1] | {"seconds": 0} == last | {"seconds": 0}
    assert_identical(weights(out), weights(tmp_path / "whole.pt"))
    assert_identical(weights(best), weights(wanted))
    assert jit.load(str(out)).host_state == {}


def test_schedule_free_is_evaluated_and_exported_at_its_average(runner, data, out, tmp_path):
    model, (inputs, labels) = classifier(), examples()
    job = save_job(tmp_path / "job.pt", model, rule=so.ScheduleFreeAdamW, lr=0.05)
    flags = ["--no-shuffle", "--epochs", 3, "--batch-size", 10]
    last = train(runner, job, data, out, *flags, "--eval", data)[-1]
    train(runner, job, data, tmp_path / "unwatched.pt", *flags)
    assert_identical(weights(out), weights(tmp_path / "unwatched.pt"))

    reference = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.05)
    reference.train()
    python_loop(model, reference, (inputs, labels), 3, 10)
    reference.eval()
    assert not torch.allclose(weights(out)["0.weight"], model[0].weight, atol=1e-3)
    assert last["eval_loss"] == pytest.approx(
        nn.functional.cross_entropy(model(inputs), labels).item(), rel=1e-5
    )
    report(runner, "export", out, "--out", file := tmp_path / "out.safetensors")
    torch.testing.assert_close(load_file(file), dict(model.state_dict()))
    report(runner, "predict", out, "--data", data, "--out", file)
    torch.testing.assert_close(load_file(file)["output"], model(inputs))

    loaded = so.load(out, kernel="portable")
    at_training = loaded(inputs).detach()
    torch.testing.assert_close(loaded.eval()(inputs), load_file(file)["output"])
    assert loaded.loss([inputs, labels]).item() == pytest.approx(last["eval_loss"], rel=1e-5)
    torch.testing.assert_close(loaded.train()(inputs), at_training)
    so.save(loaded.eval(), tmp_path / "for evaluation.pt")
    report(runner, "predict", tmp_path / "for evaluation.pt", "--data", data, "--out", file)
    torch.testing.assert_close(load_file(file)["output"], model(inputs))

    # A job that was saved at its average trains on from where it was.
    averaged = jit.load(str(out))
    averaged.use_average(True)
    so.save(averaged, out)
    train(runner, out, data, out, "--no-shuffle", "--batch-size", 10, "--accumulate", 2)
    reference.train()
    python_loop(model, reference, (inputs, labels), 1, 20)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))


def test_muon_and_adamw_as_one_job(runner, data, out, tmp_path):
    def combined(model, lr, beta1, **options):
        matrices, rest = ([param for param in model.parameters() if param.dim() == dim] for dim in (2, 1))
        parts = [
            so.Muon(matrices, lr=lr, **options),
            so.AdamW(rest, lr=0.01, betas=(beta1, 0.999), **options),
        ]
        return so.combine(parts, schedule=so.schedules.StepLR(2, 0.5), max_grad_norm=0.3)

    model, job = classifier(), tmp_path / "job.pt"
    so.save(combined(model, 1.0, 0.9, kernel="portable"), job, model=model, loss=nn.CrossEntropyLoss())
    settings = ["--set", "0.lr=0.03125", "--set", "beta1=0.5", "--kernel", "portable"]
    first, *_, last = train(runner, job, data, out, "--no-shuffle", "--epochs", 3, "--eval", data, *settings)

    reference = combined(model, 0.03125, 0.5, kernel="portable")
    python_loop(model, reference, examples(), 3, 32)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))
    assert last["grad_norm"] == pytest.approx(reference.grad_norm.item(), rel=1e-5)
    assert last["eval_loss"] < first["eval_loss"] and last["last_step"]["portable"] == 4
