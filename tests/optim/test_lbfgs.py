"""LBFGS against torch.optim.LBFGS. The rounding is torch's, so most comparisons are exact."""

import copy
import json
import math
import pickle

import pytest
import torch
from torch import nn

import scriptoptim as so
from scriptoptim.scripted import jit

both_searches = pytest.mark.parametrize("search", [None, "strong_wolfe"])


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def bumpy(x):
    return (x.square() + 3 * (4 * x).sin() + 0.1 * x.abs()).sum()


def shallow(x):
    """So flat that a line search must extend its step many times."""
    return 1e-3 * (1 + (x - 300).square()).sqrt().sum()


def negated_mse(output, target):
    return -nn.functional.mse_loss(output, target)


def start(dtype=torch.float64):
    return [torch.randn(6, dtype=dtype, generator=torch.Generator().manual_seed(0))]


class Run:
    def __init__(self, optimizer, loss=rosenbrock, params=None, **options):
        self.params = [param.detach().clone().requires_grad_() for param in params or start()]
        self.opt, self.loss, self.losses = optimizer(self.params, **options), loss, []

    def closure(self):
        self.opt.zero_grad()
        loss = self.loss(*self.params)
        loss.backward()
        self.losses.append(loss.item())
        return loss

    @property
    def state(self):
        return self.opt.state[self.params[0]]


def pair(**options):
    return Run(so.LBFGS, **options), Run(torch.optim.LBFGS, **options)


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def step_both(ours, theirs, steps=3):
    for _ in range(steps):
        ours.losses, theirs.losses = [], []
        same(ours.opt.step(ours.closure), theirs.opt.step(theirs.closure))
        assert ours.losses == theirs.losses
        same(ours.params, theirs.params)


@both_searches
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("loss", [rosenbrock, bumpy, shallow])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.1, "max_iter": 7, "history_size": 3},
        {"lr": 7.0, "max_iter": 4, "max_eval": 30},
        {"max_iter": 1},
        {"max_eval": 3},
        {"tolerance_grad": 1.0, "tolerance_change": 1e-2},
    ],
)
def test_evaluates_where_torch_does(options, loss, dtype, search):
    if search is None:  # Longer fixed steps diverge.
        options = {**options, "lr": min(options.get("lr", 1), 0.1)}
    ours, theirs = pair(loss=loss, params=start(dtype), line_search_fn=search, **options)
    step_both(ours, theirs, 4)
    assert ours.state.keys() == theirs.state.keys() - {"al"}
    for key, value in ours.state.items():
        if isinstance(value, list) or key in ("d", "prev_flat_grad"):
            same(value, theirs.state[key])
        else:
            assert float(value) == float(theirs.state[key]), key


@both_searches
def test_tensors_as_they_come(search):
    def loss(z, table, unused, scalar, empty, narrow):
        rows = nn.functional.embedding(torch.tensor([0, 2, 2]), table, sparse=True)
        return (z - 2j).abs().pow(3).sum() + rows.cosh().sum() + (scalar - 3) ** 4 + narrow.exp().sum()

    torch.manual_seed(0)
    params = [torch.randn(shape, dtype=torch.float64) for shape in [(4, 2), (2,), (), (0, 3)]]
    params = [torch.randn(3, dtype=torch.complex128), *params, torch.randn(2)]
    step_both(*pair(loss=loss, params=params, lr=0.5, max_iter=4, line_search_fn=search))


@both_searches
def test_maximizing_is_minimizing_the_negative(search):
    options = {"lr": 0.1, "max_iter": 5, "line_search_fn": search}
    ours = Run(so.LBFGS, lambda x: -rosenbrock(x), **options, maximize=True)
    theirs = Run(torch.optim.LBFGS, **options)
    for _ in range(3):
        same(ours.opt.step(ours.closure), -theirs.opt.step(theirs.closure))
        same(ours.params, theirs.params)
    same(ours.params[0].grad, -theirs.params[0].grad)
    assert ours.state["prev_loss"] == theirs.state["prev_loss"]


def test_a_strided_parameter_steps_like_a_contiguous_one():
    options = {"loss": lambda x: rosenbrock(x.flatten()), "max_iter": 5, "line_search_fn": "strong_wolfe"}
    matrix = start()[0].view(2, 3).t()
    step_both(
        Run(so.LBFGS, params=[matrix], **options),
        Run(torch.optim.LBFGS, params=[matrix.contiguous()], **options),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_the_float32_step_rounded_once(dtype):
    options = {"loss": lambda x: x.square().sum(), "lr": 0.3, "max_iter": 1}
    ours = Run(so.LBFGS, params=start(dtype), **options)
    theirs = Run(torch.optim.LBFGS, params=[ours.params[0].float()], **options)
    for _ in range(4):
        ours.opt.step(ours.closure)
        theirs.opt.step(theirs.closure)
        theirs.params[0].data = theirs.params[0].data.to(dtype).float()
        same(ours.params[0].float(), theirs.params[0])


@both_searches
@pytest.mark.parametrize("steps", [0, 1, 3])
def test_state_dicts_pass_both_ways(search, steps):
    options = {"lr": 0.5, "max_iter": 1 if steps == 1 else 4, "line_search_fn": search}
    ours, theirs = pair(**options)
    step_both(ours, theirs, steps)
    new_ours, new_theirs = pair(params=ours.params)
    new_ours.opt.load_state_dict(theirs.opt.state_dict())
    new_theirs.opt.load_state_dict(pickle.loads(pickle.dumps(ours.opt.state_dict())))
    step_both(new_ours, theirs)
    step_both(ours, new_theirs)


def test_a_copy_carries_on():
    ours, theirs = pair(max_iter=4, line_search_fn="strong_wolfe")
    step_both(ours, theirs)
    duplicate = copy.deepcopy(ours)
    ours.opt.step(ours.closure)
    step_both(duplicate, theirs)


def forget_history(run):
    for name in ("old_dirs", "old_stps", "ro"):
        del run.state[name][1:]


@pytest.mark.parametrize(
    "edit",
    [
        forget_history,
        lambda run: run.opt.state.clear(),
        lambda run: run.state.update(n_iter=0),
        lambda run: run.state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1),
        lambda run: run.state["d"].mul_(0.5),
        lambda run: run.opt.param_groups[0].update(lr=0.2, max_iter=2, line_search_fn=None),
    ],
)
def test_edits_between_steps_act_as_in_torch(edit):
    ours, theirs = pair(max_iter=4, line_search_fn="strong_wolfe")
    step_both(ours, theirs)
    edit(ours)
    edit(theirs)
    step_both(ours, theirs)


def test_schedule_and_clipping():
    options = {"lr": 0.5, "max_iter": 3}
    ours = Run(so.LBFGS, **options, schedule=so.schedules.ExponentialLR(0.7), max_grad_norm=50.0)
    theirs = Run(torch.optim.LBFGS, **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(theirs.opt, 0.7)

    def clipped():
        loss = theirs.closure()
        nn.utils.clip_grad_norm_(theirs.params, 50.0)
        return loss

    for _ in range(4):
        ours.opt.step(ours.closure)
        theirs.opt.step(clipped)
        scheduler.step()
    torch.testing.assert_close(ours.params, theirs.params)
    assert ours.opt.param_groups[0]["lr"] == scheduler.get_last_lr()[0]


@both_searches
@pytest.mark.parametrize("bad", [0, 2])
def test_a_nonfinite_evaluation_undoes_the_whole_step(search, bad):
    options = {"lr": 0.5, "max_iter": 5, "line_search_fn": search}
    ours, theirs = Run(so.LBFGS, **options, skip_nonfinite=True), Run(torch.optim.LBFGS, **options)
    step_both(ours, theirs, 1)
    ours.losses, ours.loss = [], lambda x: rosenbrock(x) * (math.inf if len(ours.losses) == bad else 1)
    ours.opt.step(ours.closure)
    ours.loss = rosenbrock
    step_both(ours, theirs)
    description = json.loads(ours.opt.module.describe())
    assert (description["steps"], description["skipped"]) == (4, 1)


def test_the_search_backs_out_of_an_undefined_loss():
    def loss(x):
        return (x - x.log()).sum()

    run = Run(so.LBFGS, loss, [torch.tensor([5.0, 3.0])], lr=30, max_eval=99, line_search_fn="strong_wolfe")
    run.opt.step(run.closure)
    assert any(map(math.isnan, run.losses))
    torch.testing.assert_close(run.params[0], torch.ones(2), rtol=0, atol=1e-2)


def test_a_closure_that_raises_leaves_the_state_as_it_was():
    ours, theirs = pair(max_iter=5, line_search_fn="strong_wolfe")
    step_both(ours, theirs, 1)
    ours.losses, ours.loss = [], lambda x: rosenbrock(x) + 0 / (3 - len(ours.losses))
    with pytest.raises(ZeroDivisionError):
        ours.opt.step(ours.closure)
    ours.loss = rosenbrock
    ours.params[0].detach().copy_(theirs.params[0].detach())
    step_both(ours, theirs)


@both_searches
@pytest.mark.parametrize("load", [jit.load, so.load])
@pytest.mark.parametrize("maximize", [False, True])
def test_a_job_equals_torch_across_save_and_load(search, load, maximize, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    model[0].bias.requires_grad_(False)
    x, y = torch.randn(20, 3).double(), torch.randn(20, 1).double()
    options = {"lr": 0.5, "max_iter": 4, "history_size": 5, "line_search_fn": search}
    path = tmp_path / "job.pt"
    criterion, sign = (negated_mse, -1) if maximize else (nn.MSELoss(), 1)
    so.save(so.LBFGS(model.parameters(), **options, maximize=maximize), path, model=model, loss=criterion)
    reference = torch.optim.LBFGS(model.parameters(), **options)

    def closure():
        reference.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        return loss

    for _ in range(2):
        job = load(path)
        for _ in range(3):
            torch.testing.assert_close(sign * job.train_step([x, y]), reference.step(closure))
            job.set_state(job.get_state())
        so.save(job, path)
    torch.testing.assert_close(job.params(), list(model.parameters()))
    with pytest.raises(jit.Error, match="evaluates the loss itself"):
        job.step([None] * 4)


def test_hooks_see_one_step():
    run, calls = Run(so.LBFGS, max_iter=3), []
    run.opt.register_step_pre_hook(lambda *_: calls.append(len(run.losses)))
    run.opt.register_step_post_hook(lambda *_: calls.append(len(run.losses)))
    run.opt.step(run.closure)
    assert calls == [0, 3]


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda: so.LBFGS(start(), lr=-1), ValueError, "lr is -1"),
        (lambda: so.LBFGS(start(), line_search_fn="armijo"), RuntimeError, "'armijo'"),
        (lambda: so.LBFGS(start(), master_weights=True), ValueError, "master_weights"),
        (lambda: so.LBFGS(start(), kernel="native"), RuntimeError, "has no native kernel"),
        (lambda: so.LBFGS([{"params": start()}, {"params": start()}]), ValueError, "one parameter group"),
        (lambda: so.LBFGS(start()).add_param_group({"params": start()}), ValueError, "one parameter group"),
        (lambda: so.LBFGS(start()).step(), TypeError, r"step\(closure\)"),
        (lambda: so.LBFGS(start()).step(lambda: None), TypeError, "returned None"),
    ],
)
def test_misuse_is_named(act, error, message):
    with pytest.raises(error, match=message):
        act()


def test_the_state_of_another_model_moves_nothing():
    ours, other = Run(so.LBFGS), Run(torch.optim.LBFGS, params=[torch.zeros(4)], max_iter=2)
    other.opt.step(other.closure)
    ours.opt.load_state_dict(other.opt.state_dict())
    with pytest.raises(ValueError, match=r"'d' has shape \[4\], but the parameters have 6"):
        ours.opt.step(ours.closure)
    same(ours.params, start())
