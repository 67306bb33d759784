"""`capturable=True`: counts on the device, skips that the host never hears of, and CUDA graphs."""

import math

import pytest
import torch
from reference import NATIVE, Twins, assert_close, assert_same, cases, described, reloaded, varied
from targets import assert_stepped, captured, no_waiting

import scriptoptim as so

pytestmark = pytest.mark.gpu

NEED_THE_HOST = ("SparseAdam", "ScheduleFreeAdamW", "Prodigy")


def with_gradients():
    params = [torch.randn(size, device="cuda") for size in (3, 2049, 67)]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


@pytest.mark.parametrize("name", varied([name for name in NATIVE if name not in NEED_THE_HOST]))
def test_replays_advance_the_counts_and_read_the_rate_anew(name):
    params, options = with_gradients(), cases(name)[-1]
    groups = [{"params": params[:2]}, {"params": params[2:]}]
    twins = Twins(name, groups, "native", own={"capturable": True}, **options)
    rate = torch.tensor(options["lr"], dtype=torch.float64, device="cuda")
    twins.ours.param_groups[1]["lr"] = rate
    grads = [param.grad for param in params]
    twins.step(grads)
    replay = captured(twins.ours.step)
    for _ in range(7):
        rate.mul_(0.5)
        twins.theirs.param_groups[1]["lr"] *= 0.5
        twins.step_theirs([grad.normal_() for grad in grads])
        replay()
    twins.step(grads)
    twins.check()
    assert_stepped(twins.ours, "native", 3)
    assert described(twins.ours.module)["steps"] == 9

    module = reloaded(twins.ours, "native")
    for _ in range(3):
        twins.step_theirs(grads)
        module.step(grads)
    assert described(module)["steps"] == 12
    for param, copy in zip(module.params(), twins.copies, strict=True):
        assert_close(param, copy)


def test_a_replay_clips_and_skips():
    params = with_gradients()
    own = {"capturable": True, "max_grad_norm": 2.0, "skip_nonfinite": True}
    twins, grads = Twins("AdamW", params, "native", own=own, lr=0.1, eps=0.1), [p.grad for p in params]
    replay = None
    for fault in (None, math.inf, None, math.nan, None, -math.inf):
        for grad in grads:
            grad.normal_()
        if fault is None:
            twins.step_theirs([grad * 2.0 / (torch.cat(grads).norm() + 1e-6) for grad in grads])
        else:
            grads[1][2048] = fault
        if replay is None:
            twins.ours.step()
            replay = captured(twins.ours.step)
        else:
            replay()
    twins.check()
    facts = described(twins.ours.module)
    assert (facts["steps"], facts["skipped"], facts["last_step"]) == (3, 3, {"native": 0, "portable": 0})


def test_grad_norm_follows_replays_and_eager_steps_in_any_order():
    param = torch.zeros(4, device="cuda")
    param.grad = torch.ones_like(param)
    opt = so.SGD([param], capturable=True, max_grad_norm=1.0)
    opt.step()
    replay = captured(opt.step)
    for size, step in [(2.0, replay), (3.0, opt.step), (30.0, replay), (4.0, opt.step)]:
        param.grad.fill_(size)
        step()
        assert opt.grad_norm.item() == 2 * size


def test_finite_gradients_whose_squares_overflow_are_not_skipped():
    param = torch.zeros(3, device="cuda")
    opt = so.SGD([param], lr=1.0, kernel="native", capturable=True, skip_nonfinite=True)
    opt.step(grads=[torch.full_like(param, 2.0**100)])
    assert param.tolist() == [-(2.0**100)] * 3


def test_a_schedule_follows_the_steps_that_were_applied():
    param = torch.zeros(3, device="cuda")
    schedule = so.schedules.ExponentialLR(0.5)
    opt = so.SGD([param], lr=1.0, kernel="native", capturable=True, skip_nonfinite=True, schedule=schedule)
    for value in (1.0, math.nan, 1.0, math.inf, 1.0):
        opt.step(grads=[torch.full_like(param, value)])
    assert (param.tolist(), opt.param_groups[0]["lr"]) == ([-1.75] * 3, 0.125)


@pytest.mark.parametrize("limit", [None, 0.5])
def test_gradscaler_neither_unscales_nor_waits(limit):
    params = [param.requires_grad_() for param in with_gradients()]
    twins = Twins("Adam", params, "native", own={"capturable": True, "max_grad_norm": limit}, lr=0.1, eps=0.1)
    scaler = torch.amp.GradScaler("cuda", init_scale=1024.0)
    for step in range(5):
        grads = twins.gradients()
        twins.ours.zero_grad()
        loss = sum((param * grad).sum() for param, grad in zip(params, grads, strict=True))
        scaler.scale(loss * (math.inf if step == 2 else 1.0)).backward()
        if step == 0:
            scaler.step(twins.ours)
        else:
            with no_waiting():
                scaler.step(twins.ours)
        scaler.update()
        if step != 2:
            factor = 1 if limit is None else limit / (torch.cat(grads).norm() + 1e-6)
            twins.step_theirs([grad * factor for grad in grads])
    twins.check()
    assert (described(twins.ours.module)["steps"], scaler.get_scale()) == (4, 512.0)


def test_what_one_gpu_cannot_do_alone_is_stepped_the_usual_way():
    params = [torch.randn(4, 3, device="cuda") for _ in range(2)]
    twins = Twins("Adam", params, "native", own={"capturable": True})
    rate = twins.ours.param_groups[0]["lr"] = torch.tensor(1.0, dtype=torch.float64, device="cuda")
    for step in range(5):
        twins.theirs.param_groups[0]["lr"] = rate.mul_(0.5).item()
        grads = twins.gradients()
        grads[1] = grads[1].t().contiguous().t() if step % 2 else grads[1]
        twins.step(grads)
        assert described(twins.ours.module)["last_step"] == {"native": 2 - step % 2, "portable": step % 2}
    twins.check()


REFUSED = {
    "pass capturable=True": lambda: {"capturable": False},
    "the portable kernel keeps its counts": lambda: {"kernel": "portable"},
    "a schedule advances on the CPU": lambda: {"schedule": so.schedules.StepLR(2)},
    "lr is a tensor that a replay would not read": lambda: {"lr": torch.tensor(0.1)},
    "weight_decay is a tensor": lambda: {"weight_decay": torch.tensor(0.1, device="cuda")},
}


def assert_refused(action, params, cause):
    before = [param.clone() for param in params]
    with pytest.raises(Exception, match=f"cannot be captured in a CUDA graph, since .*{cause}"):
        captured(action)
    assert_same(params, before)


@pytest.mark.parametrize("cause", REFUSED)
def test_a_capture_that_would_replay_wrongly_is_refused(cause):
    params = with_gradients()
    opt = so.Adam(params, **{"kernel": "native", "capturable": True, **REFUSED[cause]()})
    opt.step()
    assert_refused(opt.step, params, cause)
    opt.step()
    assert [entry["step"].item() for entry in opt.state.values()] == [2, 2, 2]


def test_a_capture_is_refused_for_what_the_tensors_are():
    params = [torch.randn(4, 3, device="cuda") for _ in range(2)]
    dense = [torch.randn_like(param) for param in params]
    opt = so.SGD(params, momentum=0.9, kernel="native", capturable=True)
    assert_refused(lambda: opt.step(grads=dense), params, "take one step before")
    opt.step(grads=dense)
    sparse, transposed = dense[1].to_sparse(), dense[1].t().contiguous().t()
    assert_refused(lambda: opt.step(grads=[dense[0], transposed]), params, "their parameters' strides")
    assert_refused(lambda: opt.step(grads=[dense[0], sparse]), params, "gradient 1 is sparse")
    module = opt.module
    assert_refused(lambda: module.step(dense), params, "capture opt.step")
