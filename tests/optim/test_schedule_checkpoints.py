"""A schedule keeps its place through torch's ways of saving and loading."""

import copy

import pytest
import torch
from reference import KERNELS, assert_ran
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import scriptoptim as so

S = so.schedules
pytestmark = pytest.mark.parametrize("kernel", KERNELS)


def rates(opt, steps, before_step=lambda step: None):
    found = []
    for step in range(steps):
        before_step(step)
        found.append(float(opt.param_groups[0]["lr"]))
        grads = [torch.ones_like(param) for group in opt.param_groups for param in group["params"]]
        opt.step(grads=grads)
        assert_ran(opt, opt.kernel, grads)
    return found


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(
    ("schedule", "wanted"),
    [
        (lambda: S.LinearLR(0.01, total_iters=5), [0.01, 0.208, 0.406, 0.604, 0.802, 1, 1]),
        (lambda: S.LambdaLR(lambda epoch: epoch / 4), [0, 0.25, 0.5, 0.75, 1, 1.25, 1.5]),
    ],
)
def test_torchs_step_to_make_state_does_not_move_it(kernel, schedule, wanted, as_tensor):
    model = nn.Linear(2, 2)
    opt = so.AdamW(
        model.parameters(), torch.tensor(1.0) if as_tensor else 1.0, schedule=schedule(), kernel=kernel
    )
    assert len(get_optimizer_state_dict(model, opt)["state"]) == 2
    assert rates(opt, 7) == pytest.approx(wanted)


def test_nor_does_it_when_there_is_never_any_state(kernel):
    model = nn.Linear(2, 2)
    opt = so.SGD(model.parameters(), lr=1.0, schedule=S.StepLR(4), kernel=kernel)
    found = rates(opt, 12, lambda step: step % 3 or get_optimizer_state_dict(model, opt))
    assert found == pytest.approx([1] * 4 + [0.1] * 4 + [0.01] * 4)


def test_a_step_at_rate_zero_that_has_gradients_counts(kernel):
    opt = so.SGD([param := torch.ones(1)], lr=1.0, schedule=S.LambdaLR(lambda epoch: epoch), kernel=kernel)
    param.grad = torch.zeros(1)
    opt.step()
    param.grad, opt.param_groups[0]["lr"] = torch.ones(1), 0.0
    opt.step()
    assert rates(opt, 2) == [2, 3]


@pytest.mark.parametrize("flat", [False, True])
def test_it_resumes_through_set_optimizer_state_dict(kernel, flat):
    model, options = nn.Linear(2, 2), StateDictOptions(flatten_optimizer_state_dict=flat)
    opt, resumed = (so.AdamW(model.parameters(), schedule=S.OneCycleLR(1.0, 20), kernel=kernel) for _ in "ab")
    rates(opt, 12)
    saved = copy.deepcopy(get_optimizer_state_dict(model, opt, options=options))
    set_optimizer_state_dict(model, resumed, saved, options=options)
    assert rates(resumed, 5) == rates(opt, 5)


def test_it_resumes_from_the_keys_of_the_live_groups(kernel):
    opt, resumed = (so.SGD([torch.ones(1)], schedule=S.OneCycleLR(1.0, 20), kernel=kernel) for _ in "ab")
    rates(opt, 12)
    resumed.param_groups[0].update({k: v for k, v in opt.param_groups[0].items() if k != "params"})
    assert rates(resumed, 5) == rates(opt, 5)
    resumed.param_groups[0]["scriptoptim_progress"] = "soon"
    with pytest.raises(ValueError, match="'scriptoptim_progress' is 'soon'"):
        resumed.step()


def test_it_follows_an_edit_of_the_initial_rate(kernel):
    opt = so.SGD([torch.ones(1)], lr=1.0, schedule=S.LambdaLR(lambda epoch: 1 / (epoch + 1)), kernel=kernel)
    rates(opt, 3)
    opt.param_groups[0].update(initial_lr=6, lr=1.5)
    assert rates(opt, 3) == pytest.approx([1.5, 1.2, 1.0])


def test_it_follows_groups_that_change_places(kernel):
    groups = [{"params": [torch.ones(1)], "lr": lr} for lr in (1.0, 6.0)]
    opt = so.SGD(groups, schedule=S.LambdaLR(lambda epoch: 1 / (epoch + 1)), kernel=kernel)
    rates(opt, 1)
    opt.param_groups.reverse()
    assert rates(opt, 2) == pytest.approx([3, 2])
    opt.param_groups.reverse()
    del opt.param_groups[1]
    assert rates(opt, 3) == pytest.approx([1 / 4, 1 / 5, 1 / 6])
