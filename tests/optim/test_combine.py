"""`so.combine` against its parts' namesakes in torch.optim, stepped one after the other."""

import copy
import io
import pickle
import threading

import pytest
import torch
from reference import KERNELS, assert_close, assert_same, described, params_of, reloaded, sparse_gradient
from torch import nn
from torch.optim import lr_scheduler

import scriptoptim as so
from scriptoptim import schedules
from scriptoptim.scripted import jit

SHAPES = [(4, 3), (5,), (3, 3), (2,)]


def tensors(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in SHAPES]


def parts(kind, params, **common):
    """Three groups, in two parts."""
    return [
        kind.SGD(params[:2], lr=0.1, momentum=0.9, **common),
        kind.AdamW([{"params": params[2:3]}, {"params": params[3:], "lr": 0.3}], lr=0.05, **common),
    ]


def combined(params=None, kernel="portable", **settings):
    return so.combine(parts(so, params or tensors(), kernel=kernel), **settings)


def step_torchs(theirs, grads, limit=None):
    params = [param for opt in theirs for param in params_of(opt)]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.clone()
    norm = limit and nn.utils.clip_grad_norm_(params, limit)
    for opt in theirs:
        opt.step()
    return norm


def snapshot(opt):
    return [param.clone() for param in params_of(opt)], opt.module.get_state()


def stepped(**settings):
    opt = combined(**settings)
    for seed in (1, 2):
        opt.step(grads=tensors(seed))
    return opt


@pytest.mark.parametrize("kernel", KERNELS)
def test_it_clips_and_schedules_over_all_parts_and_again_from_a_file(kernel):
    params, copies, peaks = tensors(), tensors(), [0.2, 0.1, 0.4]
    opt = combined(params, kernel, schedule=schedules.OneCycleLR(peaks, total_steps=10), max_grad_norm=1.5)
    theirs = parts(torch.optim, copies)
    cycles = [
        lr_scheduler.OneCycleLR(o, own, total_steps=10)
        for o, own in zip(theirs, (peaks[:1], peaks[1:]), strict=True)
    ]
    assert isinstance(opt, torch.optim.Optimizer) and opt.grad_norm is None
    for seed in range(1, 9):
        if seed == 5:
            module = reloaded(opt, kernel)
            params = module.params()
        if seed < 5:
            for param, grad in zip(params, tensors(seed), strict=True):
                param.grad = grad
            opt.step()
        else:
            assert module.step(tensors(seed))
        norm = step_torchs(theirs, tensors(seed), 1.5)
        for cycle in cycles:
            cycle.step()
        assert_close(opt.grad_norm if seed < 5 else module.grad_norm(), norm)
        torch.testing.assert_close(params, copies)
    said = described(module)
    assert (said["rule"], said["schedule"], said["steps"]) == ("SGD+AdamW", "OneCycleLR", 8)
    assert said["last_step"] == {"native": 0, "portable": 0} | {kernel: 4}
    assert [group["params"] for group in said["groups"]] == [2, 1, 1]
    assert module.get_option(2, "lr") == pytest.approx(theirs[1].param_groups[1]["lr"])
    assert module.get_option(0, "momentum") == pytest.approx(theirs[0].param_groups[0]["momentum"])


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_step_is_whole(kernel):
    opt = stepped(kernel=kernel, skip_nonfinite=True, schedule=schedules.StepLR(1))
    before, grads = snapshot(opt), tensors(3)
    with pytest.raises(ValueError, match=r"gradient 3 has shape \[7\], but the parameter has shape \[2\]"):
        opt.step(grads=[*grads[:3], torch.ones(7)])
    with pytest.raises(ValueError, match="got 3 gradients, but the optimizer has 4"):
        opt.step(grads=grads[:3])
    with pytest.raises(TypeError, match="gradient 3 is a float"):
        opt.step(grads=[*grads[:3], 1.0])
    assert_same(snapshot(opt), before)
    grads[3][0] = torch.inf
    opt.step(grads=grads)
    before[1]["skipped"] += 1
    assert_same(snapshot(opt), before)


def test_a_sparse_table_beside_a_dense_network():
    ours, copies = tensors()[:2], tensors()[:2]
    opt = so.combine([so.SparseAdam(ours[:1], kernel="native"), so.Adam(ours[1:], kernel="portable")])
    theirs = [torch.optim.SparseAdam(copies[:1]), torch.optim.Adam(copies[1:])]
    for _ in range(3):
        grads = [sparse_gradient(ours[0], 3), torch.randn(5)]
        opt.step(grads=grads)
        with torch.sparse.check_sparse_tensor_invariants():
            step_torchs(theirs, grads)
    torch.testing.assert_close(ours, copies)
    assert (opt.kernel, described(opt.module)["last_step"]) == ("native", {"native": 1, "portable": 1})


def test_torchs_scheduler_and_grad_scaler():
    params, copies = tensors(), tensors()
    for param in params:
        param.requires_grad_()
    for fused in (False, True):
        opt, theirs = so.combine(parts(so, params, fused=fused)), parts(torch.optim, copies)
        all_decays = [lr_scheduler.ExponentialLR(each, 0.5) for each in (opt, *theirs)]
        scaler = torch.amp.GradScaler("cpu")
        assert opt._step_supports_amp_scaling == fused
        for seed, poison in ((1, 1.0), (2, torch.inf), (3, 1.0)):
            opt.zero_grad()
            loss = sum((param * grad).sum() for param, grad in zip(params, tensors(seed), strict=True))
            scaler.scale(loss + (poison - 1) * params[3].sum()).backward()
            scaler.step(opt)
            scaler.update()
            if poison == 1:
                step_torchs(theirs, tensors(seed))
            for decay in all_decays:
                decay.step()
        torch.testing.assert_close(params, copies)
    with pytest.raises(ValueError, match=r"would lack the \w+ that drives it"):
        so.save(opt, io.BytesIO())


@pytest.mark.parametrize("how", ["state_dict", "pickle", "deepcopy", "get_state"])
def test_a_copy_goes_on_as_the_original(how):
    settings = {"schedule": schedules.CosineAnnealingLR(6), "max_grad_norm": 2.0}
    opt = stepped(**settings)
    if how in ("pickle", "deepcopy"):
        other = pickle.loads(pickle.dumps(opt)) if how == "pickle" else copy.deepcopy(opt)
    else:
        other = combined([param.clone() for param in params_of(opt)], **settings)
        if how == "state_dict":
            other.load_state_dict(opt.state_dict())
        else:
            other.module.set_state(opt.module.get_state())
    for each in (opt, other):
        each.step(grads=tensors(3))
    assert_same(params_of(other), params_of(opt))
    assert_same(other.state_dict()["state"], opt.state_dict()["state"])
    assert other.state_dict()["param_groups"] == opt.state_dict()["param_groups"]


def test_the_state_is_that_of_one_optimizer_and_live():
    opt = stepped()
    params, saved = params_of(opt), opt.state_dict()
    assert [group["params"] for group in saved["param_groups"]] == [[0, 1], [2], [3]]
    assert list(opt.state) == params and list(saved["state"]) == [0, 1, 2, 3]
    assert saved["state"][3]["exp_avg"] is opt.state[params[3]]["exp_avg"]
    assert opt.state.get(torch.ones(1)) is None and len(opt.state) == 4
    del opt.state[params[3]]
    opt.param_groups[0]["lr"] = 0.0
    first = params[0].clone()
    opt.step(grads=tensors(3))
    assert [opt.state[param]["step"] for param in params[2:]] == [3, 1] and params[0].equal(first)
    opt.state = {}
    assert not opt.state and not opt.state_dict()["state"]


def test_a_load_that_the_last_part_refuses_changes_nothing():
    opt, fresh = stepped(), combined()
    fresh.step(grads=tensors(5))
    before, saved, flat = snapshot(opt), fresh.state_dict(), fresh.module.get_state()
    saved["param_groups"][0]["lr"] = 7.0
    saved["state"][3]["exp_avg"] = flat["state.3.exp_avg"] = torch.ones(9)
    with pytest.raises(ValueError, match=r"'exp_avg' of parameter 3 has shape"):
        opt.load_state_dict(saved)
    assert_same(snapshot(opt), before)
    with pytest.raises(jit.Error, match=r"'exp_avg' of parameter 3 has shape"):
        opt.module.set_state(flat)
    with pytest.raises(jit.Error, match="tensor 3 has shape"):
        opt.module.bind([*tensors(9)[:3], torch.ones(9)])
    assert_same(snapshot(opt), before)
    twin = stepped()
    for each in (opt, twin):
        each.step(grads=tensors(3))
    assert_same(snapshot(opt), snapshot(twin))


def test_parts_keep_their_state_and_may_keep_their_schedules():
    params, copies = tensors(), tensors()
    ours, theirs = parts(so, params), parts(torch.optim, copies)
    ours[0].step(grads=tensors(1)[:2])
    ours[1].step(grads=tensors(1)[2:])
    opt = so.combine(ours, schedule=schedules.ReduceLROnPlateau(patience=0))
    opt.step(grads=tensors(2))
    for seed in (1, 2):
        step_torchs(theirs, tensors(seed))
    torch.testing.assert_close(params, copies)
    for metric in (1.0, 2.0):
        opt.module.report(metric)
    assert [group["lr"] for group in opt.param_groups] == pytest.approx([0.01, 0.005, 0.03])

    own = so.combine([so.SGD(params[:2], lr=1.0, schedule=schedules.StepLR(1)), so.AdamW(params[2:], lr=1.0)])
    own.step(grads=tensors(1))
    assert [group["lr"] for group in own.param_groups] == pytest.approx([0.1, 1.0])
    assert described(own.module)["schedule"] == "StepLR+None"


def test_groups_join_through_a_part_and_settings_through_the_whole():
    opt, extra = stepped(), torch.zeros(2)
    with pytest.raises(ValueError, match=r"opt.parts\[N\].add_param_group"):
        opt.add_param_group({"params": [extra]})
    opt.parts[0].add_param_group({"params": [extra], "lr": 1.0})
    opt.max_grad_norm = 1.0
    opt.step(grads=[None, None, torch.tensor([3.0, 0.0]), None, torch.tensor([0.0, 4.0])])
    assert_close(extra, torch.tensor([-0.6, 0.0]))
    assert opt.param_groups[1]["params"][0] is extra and opt.max_grad_norm == 1.0
    opt.parts[1].max_grad_norm = 2.0
    assert opt.max_grad_norm == opt.parts[0].max_grad_norm == 2.0
    opt.parts[1].add_param_group({"params": [extra]})
    with pytest.raises(ValueError, match="only one part"):
        opt.step()


def test_what_cannot_be_combined_is_refused_and_left_alone():
    a, b = tensors()[:2]
    first, cycle = so.SGD([a], lr=0.1), schedules.OneCycleLR(1.0, total_steps=5)
    for second, error, message in [
        (so.AdamW([b, a]), ValueError, r"parameter 1 of part 1 \(AdamW\) is in part 0 \(SGD\) too"),
        (first, ValueError, "only one part"),
        (so.LBFGS([b]), ValueError, "part 1 is LBFGS, which evaluates the loss itself"),
        (torch.optim.Adam([b]), TypeError, "part 1 is a torch.optim.adam.Adam"),
        (so.AdamW([b], max_grad_norm=0.5), ValueError, "has max_grad_norm=0.5.*pass it to combine"),
        (so.AdamW([b], skip_nonfinite=True), ValueError, "has skip_nonfinite=True"),
        (so.AdamW([b], schedule=schedules.StepLR(1)), ValueError, "has a schedule of its own"),
        (so.Adagrad([b]), ValueError, "neither momentum nor betas"),
    ]:
        with pytest.raises(error, match=message):
            so.combine([first, second], schedule=cycle, max_grad_norm=1.0)
    with pytest.raises(ValueError, match="one value or a list of 2"):
        so.combine([first, so.AdamW([b])], schedule=schedules.OneCycleLR([1.0], total_steps=5))
    with pytest.raises(ValueError, match="empty"):
        so.combine([])
    assert (first.max_grad_norm, first.param_groups[0]["lr"]) == (None, 0.1)
    assert not hasattr(so.combine([first]), "train")


def test_torchs_step_to_make_state_does_not_move_the_schedule():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    def make():
        model = nn.ParameterList(tensors())
        return model, combined(list(model), schedule=schedules.LinearLR(0.01, total_iters=5))

    (model, opt), (other_model, other) = make(), make()
    get_optimizer_state_dict(model, opt)
    for seed in range(5):
        if seed == 2:
            set_optimizer_state_dict(other_model, other, get_optimizer_state_dict(model, opt))
        for each in (opt, other)[: 1 + (seed >= 2)]:
            each.step(grads=tensors(seed))
    for each in (opt, other):
        assert [group["lr"] for group in each.param_groups] == pytest.approx([0.1, 0.05, 0.3])


def test_threads_never_see_half_a_step():
    params = [torch.zeros(1), torch.zeros(1)]
    module = so.combine([so.SGD([param], lr=1.0, momentum=1.0, kernel="native") for param in params]).module
    threads = [
        threading.Thread(target=lambda: [module.step([torch.ones(1)] * 2) for _ in range(200)])
        for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    states = [module.get_state() for _ in range(200)]
    for thread in threads:
        thread.join()
    assert all(s.get("state.0.momentum_buffer") == s.get("state.1.momentum_buffer") for s in states)
    assert params == [-400 * 401 / 2] * 2


def test_a_part_that_keeps_an_average_and_one_that_refuses():
    params, copies = tensors(), tensors()
    opt = so.combine([so.SGD(params[:2], lr=0.1), so.ScheduleFreeAdamW(params[2:], lr=0.1)])
    apart = [so.SGD(copies[:2], lr=0.1), so.ScheduleFreeAdamW(copies[2:], lr=0.1)]
    opt.train()
    apart[1].train()
    for seed in (1, 2, 3):
        opt.step(grads=tensors(seed))
        step_torchs(apart, tensors(seed))
    apart[1].eval()
    assert_same(opt.module.eval_params(), copies)
    opt.eval()
    with pytest.raises(RuntimeError, match="hold their average"):
        opt.step(grads=tensors(4))
    assert_same(params, copies)


def test_parts_keep_their_own_compact_state():
    params = [torch.randn(64, 64) for _ in range(2)]
    opt = so.combine([so.Adam(params[:1], state_dtype="8bit"), so.Adam(params[1:])])
    opt.step(grads=[torch.ones(64, 64)] * 2)
    assert ["exp_avg_codes" in entry for entry in opt.state_dict()["state"].values()] == [True, False]
    theirs = torch.optim.Adam([{"params": [param]} for param in params])
    theirs.load_state_dict(opt.state_dict(expand=True))
    opt.load_state_dict(theirs.state_dict())
    assert "exp_avg_codes" in opt.state[params[0]]
    opt.module.set_state(opt.module.get_state())
    torch.testing.assert_close(*(theirs.state[param]["exp_avg"] for param in params), rtol=0.13, atol=0)


def test_what_a_combination_would_drop_is_refused():
    def parts():
        return [so.SGD([torch.ones(2)], kernel="portable"), so.AdamW([torch.ones(2)], kernel="portable")]

    opt = so.combine(parts())
    opt.param_groups.reverse()
    with pytest.raises(RuntimeError, match="a group of AdamW has moved to place 0"):
        opt.step()
    opt.param_groups.reverse()
    opt.register_step_post_hook(print)
    with pytest.raises(ValueError, match="part 0 is a combination with a scheduler or a step hook"):
        so.combine([opt, *parts()])
    patched = parts()
    patched[1].zero_grad = print
    with pytest.raises(ValueError, match="part 1, a AdamW, has a zero_grad of its own"):
        so.combine(patched)


def test_any_part_may_add_a_key_to_the_state_dict():
    parts = [so.SGD([torch.ones(2)], kernel="portable") for _ in range(2)]
    parts[1].register_state_dict_post_hook(lambda _, saved: saved.update(epoch=3))
    assert so.combine(parts).state_dict()["epoch"] == 3
