"""`DistributedOptimizer` as a `torch.optim.Optimizer`: schedulers, groups, checkpoints and hooks."""

import copy
import io
import math
from pathlib import Path

import pytest
import torch
import torch.distributed.autograd as dist_autograd
from rpc_pool import OWNERS, on_trainer
from rpc_twins import (
    SHAPES,
    assert_same_state,
    dense,
    distribute,
    fetch,
    grouped,
    kernels,
    paths,
    place,
    run_both,
    sparse,
    step,
    step_both,
    step_locally,
    twins,
)
from torch.optim import lr_scheduler
from torch.testing import assert_close

import scriptoptim as so
from scriptoptim.distributed import DistributedOptimizer


@paths
@pytest.mark.parametrize("scheduler", ["StepLR", "OneCycleLR"])
@on_trainer
def test_torchs_schedulers(scheduler, kernel):
    params, rrefs = twins()
    pair = distribute("Adam", kernel, grouped(rrefs), lr=0.1), torch.optim.Adam(grouped(params), lr=0.1)
    args = {"StepLR": (2, 0.5), "OneCycleLR": ([0.1, 0.3], 8)}[scheduler]
    schedulers = [getattr(lr_scheduler, scheduler)(optimizer, *args) for optimizer in pair]
    for _ in range(6):
        step_both(*pair, dense())
        for each in schedulers:
            each.step()
    assert_same_state(pair[0].state_dict(), pair[1].state_dict())


@paths
@on_trainer
def test_a_tensor_rate_changed_in_place(kernel):
    params, rrefs = twins()
    lr = torch.tensor(0.5)
    pair = distribute("SGD", kernel, rrefs, lr=lr), torch.optim.SGD(params, lr=lr)
    for _ in range(3):
        step_both(*pair, dense())
        lr.mul_(0.5)


@kernels
@on_trainer
def test_a_schedule_runs_alike_on_all_owners(kernel):
    params, rrefs = twins()
    schedule = so.schedules.OneCycleLR([0.1, 0.3], 8)
    optimizer = distribute("Adam", kernel, grouped(rrefs), schedule=schedule, skip_nonfinite=True)
    reference = torch.optim.Adam(grouped(params))
    scheduler = lr_scheduler.OneCycleLR(reference, [0.1, 0.3], 8)
    for unused in [(), (1, 3), (), (0, 2), ()]:
        assert not step(optimizer, rrefs, [torch.full(SHAPES[0], math.nan), None, None, None])
        step_both(optimizer, reference, dense(unused))
        scheduler.step()
        for ours, theirs in zip(optimizer.param_groups, reference.param_groups, strict=True):
            assert (ours["lr"], *ours["betas"]) == pytest.approx((theirs["lr"], *theirs["betas"]))


@on_trainer
def test_a_reported_metric_reaches_all_owners():
    params, rrefs = twins()
    optimizer = DistributedOptimizer(so.SGD, rrefs, 0.1, schedule=so.schedules.ReduceLROnPlateau(patience=0))
    reference = torch.optim.SGD(params, 0.1)
    scheduler = lr_scheduler.ReduceLROnPlateau(reference, patience=0)
    for metric in (1.0, 2.0, 0.5):
        optimizer.report(metric)
        scheduler.step(metric)
        step_both(optimizer, reference, dense())
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01)


@paths
@on_trainer
def test_a_group_added_on_a_new_owner(kernel):
    params, rrefs = twins()
    schedule = {} if kernel == "python" else {"schedule": so.schedules.StepLR(2, 0.5)}
    optimizer = distribute("Adam", kernel, rrefs[:1], lr=0.1, **schedule)
    reference = torch.optim.Adam(params[:1], lr=0.1)
    scheduler = lr_scheduler.StepLR(reference, 2, 1.0 if kernel == "python" else 0.5)
    for count in (1, 1, 1, 4, 4, 4, 4):
        if count == 4 and len(reference.param_groups) == 1:
            optimizer.add_param_group({"params": rrefs[1:], "lr": 0.2})
            reference.add_param_group({"params": params[1:], "lr": 0.2})
        step_both(optimizer, reference, dense()[:count])
        scheduler.step()
    assert list(optimizer.kernels) == OWNERS


@on_trainer
def test_a_group_that_one_owner_refuses_is_added_on_none():
    params, rrefs = twins()
    optimizer = DistributedOptimizer(so.Adam, rrefs[:2])
    with pytest.raises(ValueError, match="on right: parameter 3 is listed twice"):
        optimizer.add_param_group({"params": [rrefs[2], rrefs[1]]})
    optimizer.add_param_group({"params": rrefs[2:]})
    run_both(optimizer, torch.optim.Adam([{"params": params[:2]}, {"params": params[2:]}]))


@paths
@on_trainer
def test_a_checkpoint_moves_between_placements_and_to_one_process(kernel):
    params, rrefs = twins()
    reference = torch.optim.Adam(grouped(params), lr=0.1, amsgrad=True)
    step_locally(reference, dense((1,)))
    saved = reference.state_dict()
    for owners in (OWNERS, ["right", "right", "left"], ["left"]):
        optimizer = distribute("Adam", kernel, grouped(place(params, owners)), lr=7.0)
        optimizer.load_state_dict(saved)
        run_both(optimizer, reference)
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert_same_state(saved, reference.state_dict())
    for cls in (torch.optim.Adam, so.Adam):
        local = cls(grouped(copies := copy.deepcopy(params)))
        local.load_state_dict(copy.deepcopy(saved))
        optimizer.load_state_dict(saved)
        grads = dense()
        step_locally(local, grads)
        rrefs = [rref for group in optimizer.param_groups for rref in group["params"]]
        before = fetch(rrefs)
        step(optimizer, rrefs, grads)
        moves = [after - old for after, old in zip(fetch(rrefs), before, strict=True)]
        assert_close(moves, [new - old for new, old in zip(copies, params, strict=True)])


@on_trainer
def test_a_checkpoint_carries_the_schedule():
    params, rrefs = twins()
    options = {"lr": 0.1, "schedule": so.schedules.CosineAnnealingLR(9)}
    optimizer, reference = DistributedOptimizer(so.Adam, rrefs, **options), so.Adam(params, **options)
    run_both(optimizer, reference)
    resumed = DistributedOptimizer(so.Adam, place(params, OWNERS[::-1]), **options)
    resumed.load_state_dict(optimizer.state_dict())
    run_both(resumed, reference)
    assert_same_state(resumed.state_dict(), reference.state_dict())


@kernels
@on_trainer
def test_a_checkpoint_that_one_owner_refuses_is_loaded_on_none(kernel):
    params, rrefs = twins()
    pair = distribute("Adam", kernel, rrefs, lr=0.1), torch.optim.Adam(params, lr=0.1)
    step_both(*pair, dense())
    saved = pair[0].state_dict()
    step_both(*pair, dense())
    saved["param_groups"][0]["lr"] = 5.0
    saved["state"][3]["exp_avg"] = torch.zeros(2)
    with pytest.raises(ValueError, match=r"on right: state 'exp_avg' of parameter 3 .*nothing was loaded"):
        pair[0].load_state_dict(saved)
    saved["param_groups"][0]["params"].pop()
    with pytest.raises(ValueError, match="has 3 parameters, but the optimizer's has 4"):
        pair[0].load_state_dict(saved)
    run_both(*pair)


@on_trainer
def test_state_hooks_and_names():
    params, rrefs = twins()
    optimizer = DistributedOptimizer(so.Adam, zip("abcd", rrefs, strict=True))
    assert isinstance(optimizer, torch.optim.Optimizer)
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    optimizer.register_state_dict_pre_hook(lambda *_: calls.append("save"))
    optimizer.register_load_state_dict_post_hook(lambda *_: calls.append("load"))
    optimizer.zero_grad()
    step_both(optimizer, reference := torch.optim.Adam(zip("abcd", params, strict=True)), dense())
    optimizer.load_state_dict(saved := optimizer.state_dict())
    assert calls == ["step", "save", "load"]
    assert_same_state(saved, reference.state_dict())
    assert_close(optimizer.state[rrefs[3]]["exp_avg"], reference.state[params[3]]["exp_avg"])
    with pytest.raises(TypeError):
        optimizer.state[rrefs[3]]["exp_avg"] = None
    with pytest.raises(RuntimeError, match=r"on right: gradient 3 \(d\) is sparse"):
        step(optimizer, rrefs, sparse((0, 1, 2)))


@on_trainer
def test_a_step_shows_in_the_profiler():
    _, rrefs = twins()
    optimizer = DistributedOptimizer(so.SGD, rrefs)
    with dist_autograd.context() as context, torch.autograd.profiler.profile() as profile:
        optimizer.step(context)
    names = [event.name for event in profile.function_events]
    assert "Optimizer.step#DistributedOptimizer.step" in names
    assert any(name.startswith("rpc_async_jit") for name in names)


@on_trainer
def test_the_manuals_example():
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text()
    exec(page.split("```python")[1].split("```")[0], names := {})
    params = [torch.nn.Parameter(torch.ones(size)) for size in (3, 1)]
    reference = torch.optim.Adam(params, lr=0.1)
    for _ in range(10):
        step_locally(reference, torch.autograd.grad(sum(params).square().mean(), params), clip=1.0)
    assert_close(fetch([names["weight"], names["bias"]]), params)
    assert_same_state(names["checkpoint"], reference.state_dict())
