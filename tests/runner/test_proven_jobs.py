"""`so.save(..., example=batch)` gives a job that is its eager model, or says why there can be none."""

import copy
import dataclasses
import math
import random
from typing import NamedTuple

import job_models
import pytest
import torch
from runner_support import report, run, save_data, traced
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import scriptoptim as so
from scriptoptim.scripted import jit


class Net(nn.Module):
    """Its forward is any function, so it never scripts."""

    def __init__(self, forward):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
        self.register_buffer("average", torch.zeros(4))
        self.function, self.calls = forward, 0

    def forward(self, x, **unused):
        return self.function(self, x)


def batch(rows=6):
    return [torch.randn(rows, 4), torch.randn(rows, 2)]


@pytest.fixture
def save(tmp_path):
    def save(model, example=None, loss=nn.functional.mse_loss):
        opt = so.SGD(model.parameters(), lr=0.1, kernel="portable")
        so.save(opt, tmp_path / "job.pt", model=model, loss=loss, example=example)
        return jit.load(tmp_path / "job.pt")

    return save


def frozen_body(net, x):
    with torch.no_grad():
        x = net.norm(net.body(x))
    return net.head(x)


def stochastic_depth(net, x):
    keep = torch.empty(x.size(0), 1).bernoulli_(0.5) * 2 if net.training else 1
    return net.head(x + net.body(x) * keep)


def moving_average(net, x):
    x = net.body(x)
    if net.training:
        net.average = 0.9 * net.average + 0.1 * x.detach().mean(0)
    return net.head(x - net.average)


def clamped_through_data(net, x):
    net.body.weight.data.clamp_(-0.3, 0.3)
    return net.head(net.body(x))


def assigned_through_data(net, x):
    net.body.weight.data = net.body.weight.data.renorm(2, 0, 0.7)
    return net.head(net.body(x))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(context, grad):
        return -context.scale * grad, None


class RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(x, weight):
        return x @ weight.sign().t()

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, grad):
        x, weight = context.saved_tensors
        return grad @ weight.sign(), (grad.t() @ x) * (weight.abs() < 0.3)


KEPT = {
    "no_grad": frozen_body,
    "stochastic depth": stochastic_depth,
    "a buffer that is replaced": moving_average,
    "a write through .data": clamped_through_data,
    "an assignment to .data": assigned_through_data,
    "len": lambda net, x: net.head(x + torch.arange(len(x)).view(len(x), 1)),
    "a pool over all rows": lambda net, x: net.head(x - nn.functional.max_pool1d(x.t(), x.size(0)).t()),
    "a branch that every batch takes": lambda net, x: net.head(x if x.isfinite().all() else x * 0),
    "a reversed gradient": lambda net, x: net.head(Reversed.apply(net.body(x), 0.5)),
    "a straight-through estimate": lambda net, x: RoundedProduct.apply(net.body(x), net.head.weight),
}


def check_equals_eager(job, model, loss, make_batch):
    reference = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, rows in enumerate([5, 3, 5, 5, 8]):
        x, y = make_batch(rows)
        torch.manual_seed(step)
        found = job.train_step([x, y])
        torch.manual_seed(step)
        reference.zero_grad()
        (expected := loss(model(x), y)).backward()
        reference.step()
        torch.testing.assert_close(found, expected.detach())
    torch.testing.assert_close(dict(job.model.state_dict()), dict(model.state_dict()))
    torch.testing.assert_close(job.eval().loss([x, y]), loss(model.eval()(x), y))


@pytest.mark.parametrize("case", KEPT)
def test_a_job_keeps(case, save):
    model = Net(KEPT[case])
    check_equals_eager(save(model, batch()), model, nn.functional.mse_loss, batch)


def test_saving_changes_neither_the_model_nor_a_generator(save):
    model = Net(lambda net, x: stochastic_depth(net, net.norm(x)) + moving_average(net, x)).eval()
    model.head.weight.grad = torch.ones(2, 4)
    example, before, average = batch(), copy.deepcopy(model), model.average
    generator = torch.get_rng_state()
    job = save(model, example)
    assert torch.equal(generator, torch.get_rng_state()) and model.average is average
    assert not any(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [param.grad is not None for param in model.parameters()] == [False] * 4 + [True, False]
    assert job.training  # As from_pretrained returns it, it is still meant to train.


def test_a_frozen_batch_norm_stays_frozen(save):
    model = Net(lambda net, x: net.head(net.norm(net.body(x))))
    model.norm.eval()
    check_equals_eager(save(model, batch()), model, nn.functional.mse_loss, batch)
    assert model.norm.num_batches_tracked == 0


@pytest.mark.parametrize("case", job_models.CASES)
def test_a_model_that_scripts_is_proven_and_keeps_its_branches(case, save):
    model, loss, example = job_models.CASES[case]()
    job = save(model, example, loss)
    assert not job.model._c._has_method("_in_training")
    torch.testing.assert_close(dict(job.model.state_dict()), dict(model.state_dict()), rtol=0, atol=0)


class Fields(NamedTuple):
    scores: Tensor
    loss: Tensor


class WithFields(nn.Linear):
    def forward(self, x, y):
        scores = nn.functional.linear(x, self.weight, self.bias)
        return Fields(scores, (scores - y).square().mean())


@dataclasses.dataclass
class Result:
    scores: Tensor
    loss: Tensor | None = None


class WithKeywords(nn.Linear):
    def forward(self, x, unused=None, *, y=None):
        scores = super().forward(x)
        return Result(scores, None if y is None else (scores - y).square().mean())


@pytest.mark.parametrize("kind", [WithFields, WithKeywords])
def test_an_output_s_loss_is_the_loss_and_the_rest_is_predicted(kind, save, runner, tmp_path):
    model, (x, y) = kind(4, 2), batch()
    job, expected = save(model, {"y": y, "x": x}, None), model(x, y=y)
    torch.testing.assert_close(job.train_step([x, y]), expected.loss.detach())
    data = ["--data", save_data(tmp_path / "data.pt", {"y": y, "x": x})]
    assert report(runner, "eval", tmp_path / "job.pt", *data)["eval_loss"] == pytest.approx(
        expected.loss.item()
    )
    report(runner, "predict", tmp_path / "job.pt", *data, "--out", tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out"), {"scores": expected.scores})


class NamesItsLabels(nn.Linear):
    def forward(self, x, mask=None, labels=None, twice=False, **unused):
        return super().forward(x) * mask * (1 + twice)


def test_a_dict_s_target_goes_by_its_name_and_a_constant_is_built_in(save):
    model, (x, y), mask = NamesItsLabels(4, 2), batch(), torch.rand(6, 2)
    job = save(model, {"x": x, "labels": y, "twice": True, "mask": mask})
    torch.testing.assert_close(job.loss([x, mask, y]), nn.functional.mse_loss(model(x, mask, twice=True), y))
    with pytest.raises(ValueError, match="one of the example's x, mask as its target"):
        save(model, {"x": x, "mask": mask})


def test_a_branch_that_was_frozen_fails_with_its_line(save):
    def signed(net, x):
        return net.head(x) if x[0, 0] > 0 else net.head(-x)

    x, y = batch()
    job = save(Net(signed), [x.abs(), y])
    with pytest.raises(jit.Error, match=r"another branch.*test_proven_jobs.py, line \d+: .*x\[0, 0\] > 0"):
        job.train_step([-x.abs(), y])


def test_a_function_under_another_name_is_kept_or_refused_with_the_remedy(save):
    reverse, (x, y) = Reversed.apply, batch()
    model = Net(lambda net, x: net.head(reverse(net.body(x), 0.5)))
    if not isinstance(vars(torch.autograd.Function)["apply"], classmethod):
        with pytest.raises(ValueError, match=r"write Reversed.apply\(...\) where it is called"):
            save(model, [x, y])
        return
    _, grads = save(model, [x, y]).gradients([x, y])
    nn.functional.mse_loss(model(x), y).backward()
    torch.testing.assert_close(grads, [param.grad for param in model.parameters()])


def counting(net, x):
    net.calls += 1
    return net.head(x) * net.calls


def set_up_once(net, x):
    if not net.calls:
        net.average.add_(x.mean(0))
        net.calls = 1
    return net.head(x - net.average)


def warming_up(net, x):
    return net.head(x) * min(1.0, net.average.add_(0.1)[0].item())


REFUSED = {
    r"one more row.*another number.*math.sqrt": lambda net, x: net.head(x) / math.sqrt(x.size(0)),
    r"another number.*new_tensor": lambda net, x: net.head(x) / x.new_tensor([x.size(0), 1]),
    "a hook on a gradient": lambda net, x: (
        (y := net.head(x)).requires_grad and y.register_hook(torch.tanh),
        y,
    )[1],
    "a second time.*call it once before you save": set_up_once,
    "a second time.*another number": warming_up,
    r"cannot trace the model .*fill_": lambda net, x: net.head(x) * (x > 0).fill_(True)[0, 0],
    "branches on a random number": lambda net, x: net.head(x if torch.rand(()) < 0.95 else net.body(x)),
    "Python's or numpy's generator": lambda net, x: net.head(x) * random.random(),
    "attribute calls.*make it a buffer": counting,
    "activation checkpointing.*--accumulate": lambda net, x: net.head(
        checkpoint(net.body, x, use_reentrant=False)
    ),
    "activation checkpointing": lambda net, x: checkpoint(net.head, net.body(x), use_reentrant=True),
    "backward of Clipped.*not linear": lambda net, x: net.head(job_models.Clipped.apply(net.body(x))),
    "differs from the model in the output": lambda net, x: (
        net.head(x) + (torch._C._get_tracing_state() is None)
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_a_job_cannot_keep_is_refused(cause, save, tmp_path):
    with pytest.raises(ValueError, match=cause):
        save(Net(REFUSED[cause]), batch())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("example", "cause"),
    [
        ("x", "example is a str"),
        ([torch.ones(2, 4), 3], r"example\[1\] is a int"),
        ([], "needs an input and a"),
    ],
)
def test_a_bad_example_is_named(example, cause, save):
    with pytest.raises((TypeError, ValueError), match=cause):
        save(Net(frozen_body), example)


def test_a_script_that_can_never_run_is_refused(save):
    with pytest.raises(ValueError, match=r"can never run.*example=batch"):
        save(nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)))


def test_a_trace_of_the_user_s_that_would_train_otherwise_is_refused(save, tmp_path):
    x, plain = batch()[0], Net(lambda net, x: net.head(net.norm(net.body(x))))
    jit.save(traced(copy.deepcopy(plain).eval(), x), tmp_path / "trace.pt")
    for model, cause in [
        (traced(Net(frozen_body), x), "aten::linear in body ran under no_grad"),
        (traced(copy.deepcopy(plain).eval(), x).train(), "traced in evaluation mode"),
        (jit.load(tmp_path / "trace.pt"), "traced in evaluation mode"),
        (traced(Net(REFUSED["activation checkpointing.*--accumulate"]), x), "activation checkpointing"),
    ]:
        with pytest.raises(ValueError, match=cause):
            save(model)
    with torch.no_grad():
        trace = traced(plain, x)
    assert save(trace).train_step(batch()).isfinite()


def test_a_trace_of_the_user_s_with_random_depth_trains_but_does_not_predict(save, runner, tmp_path):
    job = save(traced(Net(stochastic_depth), batch()[0]))
    with pytest.raises(jit.Error, match="example=batch"):
        job.eval()(batch()[0])
    common = [tmp_path / "job.pt", "--data", data := save_data(tmp_path / "data.pt", batch())]
    train, out = ["train", *common, "--out", tmp_path / "trained.pt"], ["--out", tmp_path / "out"]
    for command in (["eval", *common], ["predict", *common, *out], [*train, "--eval", data]):
        result = run([runner, *command])
        assert result.returncode == 2 and "aten::bernoulli_" in result.stderr and "example=" in result.stderr
    assert run([runner, *train]).returncode == 0
