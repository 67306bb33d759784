"""What we offer beyond torch.optim: clipping, skipping, master weights and Adagrad's extra options."""

import copy
import math

import pytest
import torch
from reference import (
    KERNELS,
    Twins,
    assert_close,
    assert_ran,
    assert_same,
    described,
    reloaded,
    sparse_gradient,
    widened,
)

import scriptoptim as so

pytestmark = pytest.mark.parametrize("kernel", KERNELS)


def test_warmup_counts_each_parameters_own_steps(kernel):
    a, b, one = torch.zeros(()), torch.zeros(()), torch.ones(())
    opt = so.Adagrad([a, b], lr=0.1, warmup_lr_multiplier=0.25, warmup_num_iters=2, kernel=kernel)
    opt.step(grads=[one, None])
    module = reloaded(opt, kernel)
    for _ in range(3):
        module.step([one, one])
        assert_ran(module, kernel, [one, one])
    moves = [0.025, 0.025 / math.sqrt(2), 0.1 / math.sqrt(3), 0.1 / 2]
    assert [param.item() for param in module.params()] == pytest.approx([-sum(moves), -sum(moves[:3])])


def test_uncoalesced_gradients_on_the_callers_word(kernel):
    twins = Twins("Adagrad", [torch.randn(50, 3)], kernel, own={"coalesce_grad": False}, lr=0.1)
    for _ in range(3):
        rows = torch.randperm(50)[None, :20]
        twins.step([torch.sparse_coo_tensor(rows, torch.randn(20, 3), (50, 3), check_invariants=True)])
    twins.check()


def test_repeats_are_not_summed_on_the_callers_word(kernel):
    param = torch.zeros(2)
    opt = so.Adagrad([param], coalesce_grad=False, kernel=kernel)
    opt.step(grads=[torch.sparse_coo_tensor([[0, 1, 0]], [1.0] * 3, (2,), check_invariants=True)])
    assert opt.state[param]["sum"][0] < 4


def clipped(grads, limit):
    holders = [torch.zeros_like(widened(grad).to_dense()) for grad in grads]
    for holder, grad in zip(holders, grads, strict=True):
        holder.grad = widened(grad).to_dense().clone()
    torch.nn.utils.clip_grad_norm_(holders, limit, foreach=False)
    return [holder.grad for holder in holders]


@pytest.mark.parametrize("limit", [0.5, 1e4])
def test_clipping_is_clip_grad_norm_over_all_groups(kernel, limit):
    first = [torch.randn(5) for _ in range(4)] + [torch.randn(3, 4).t(), torch.randn(560_000)]
    second = [torch.randn(6, 2), torch.randn(4).double(), torch.randn(3, dtype=torch.complex64)]
    groups = [{"params": first, "momentum": 0.9, "weight_decay": 0.01}, {"params": second, "maximize": True}]
    twins = Twins("SGD", groups, kernel, own={"max_grad_norm": limit}, lr=0.5)
    module = twins.ours.module
    for step in range(6):
        module = reloaded(module, kernel) if step == 3 else module
        grads = twins.gradients()
        grads[5] /= 100
        grads[6] = sparse_gradient(second[0], 9)
        before = [grad.clone() for grad in grads]
        twins.step_theirs(clipped(grads, limit))
        module.step(grads)
        assert_same(grads, before)
        assert_ran(module, kernel, grads)
    for param, wanted in zip(module.params(), twins.copies, strict=True):
        torch.testing.assert_close(param, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "recipe", [{"max_grad_norm": 1.0}, {"max_grad_norm": math.inf}, {"skip_nonfinite": True}]
)
def test_grad_norm_is_the_last_steps_before_clipping(kernel, recipe):
    params = [torch.zeros(2), torch.zeros(1, dtype=torch.bfloat16), torch.zeros(3, 1), torch.zeros(1)]
    opt = so.SGD([{"params": params[:2]}, {"params": params[2:], "maximize": True}], kernel=kernel, **recipe)
    assert opt.grad_norm is None
    repeats = torch.sparse_coo_tensor([[1, 1]], [[80.0], [4.0]], (3, 1), check_invariants=True)
    grads, norms = [torch.tensor([3.0, -4.0]), torch.tensor([12.0]).bfloat16(), repeats, None], []
    for count in (1, 2, 3):
        opt.step(grads=grads[:count] + [None] * (4 - count))
        norms.append(opt.grad_norm)
    assert_same(norms, [torch.tensor(norm) for norm in (5.0, 13.0, 85.0)])
    module = reloaded(opt, kernel)
    assert module.grad_norm() is None
    module.step(grads)
    assert_ran(module, kernel, grads)
    assert_same(module.grad_norm(), torch.tensor(85.0))


def test_grad_norm_of_steps_that_are_skipped_refused_scaled_or_unmeasured(kernel):
    opt = so.SGD([param := torch.zeros(2)], fused=True, skip_nonfinite=True, kernel=kernel)
    opt.step(grads=[torch.tensor([math.inf, 0.0])])
    assert not opt.grad_norm.isfinite()
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    param.grad = scaler.scale(torch.tensor([3.0, 4.0]))
    scaler.step(opt)
    assert opt.grad_norm == 5
    with pytest.raises(ValueError, match="has shape"):
        opt.step(grads=[torch.ones(3)])
    assert opt.grad_norm == 5
    opt.skip_nonfinite = False
    opt.step()
    assert opt.grad_norm is None


def test_the_norm_of_halves_does_not_overflow(kernel):
    param = torch.zeros(100, dtype=torch.float16)
    opt = so.SGD([param], lr=1.0, max_grad_norm=10.0, skip_nonfinite=True, kernel=kernel)
    opt.step(grads=[torch.full_like(param, 60000.0)])
    assert (param == -1).all()
    assert_ran(opt, kernel, [param])


def test_nonfinite_steps_are_skipped_and_counted(kernel):
    params = [torch.randn(5) for _ in range(4)] + [torch.randn(8, 2), torch.randn(70_000)]
    twins = Twins("Adagrad", params, kernel, own={"skip_nonfinite": True})
    module = twins.ours.module
    for step, bad in enumerate([math.inf, math.nan, -math.inf] * 2):
        module = reloaded(module, kernel) if step == 3 else module
        grads = twins.gradients()
        grads[step].view(-1)[-1] = bad
        grads[4] = grads[4].to_sparse(1)
        assert not module.step(grads)
        assert_ran(module, kernel, [None] * 6)
        grads = twins.gradients()
        twins.step_theirs(grads)
        assert module.step(grads)
        assert_ran(module, kernel, grads)
    for param, wanted in zip(module.params(), twins.copies, strict=True):
        assert_close(param, wanted)
    assert (described(module)["steps"], described(module)["skipped"]) == (6, 6)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_clipping_a_gradient_that_is_not_finite_does_what_torch_does(kernel, bad):
    ours, theirs = torch.ones(3), torch.ones(3)
    ours.grad, theirs.grad = torch.tensor([1.0, bad, 2.0]), torch.tensor([1.0, bad, 2.0])
    so.SGD([ours], max_grad_norm=1.0, kernel=kernel).step()
    torch.nn.utils.clip_grad_norm_([theirs], 1.0)
    torch.optim.SGD([theirs]).step()
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_large_finite_gradients_are_not_skipped(kernel):
    param = torch.zeros(70)
    assert so.SGD([param], lr=1.0, skip_nonfinite=True, kernel=kernel).module.step([torch.full([70], 1e30)])
    assert_same(param, torch.full([70], -1e30))


def test_a_skipped_first_step_makes_no_state_and_the_count_is_checkpointed(kernel):
    opt = so.Adam([torch.ones(2)], skip_nonfinite=True, kernel=kernel)
    opt.step(grads=[torch.tensor([1.0, math.nan])])
    assert not opt.state
    other = so.Adam([torch.ones(2)], skip_nonfinite=True, kernel=kernel)
    other.load_state_dict(opt.state_dict())
    assert described(other.module)["skipped"] == 1


def test_master_weights_keep_a_decay_too_small_for_bf16(kernel):
    param = torch.ones(20, dtype=torch.bfloat16)
    opt = so.AdamW([param], lr=1e-3, weight_decay=0.1, master_weights=True, kernel=kernel)
    module, grads = opt.module, [torch.zeros_like(param)]
    for step in range(1000):
        module = reloaded(module, kernel) if step == 500 else module
        module.step(grads)
    assert_ran(module, kernel, grads)
    assert_same(module.params(), [torch.full_like(param, 0.905)])


def through_state_dict(opt, kernel):
    params = [param.clone() for param in opt.param_groups[0]["params"]]
    other = so.Adam(params, master_weights=True, kernel=kernel)
    other.load_state_dict(opt.state_dict())
    return other.module


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("resume", [through_state_dict, reloaded, lambda opt, _: copy.deepcopy(opt).module])
def test_master_weights_follow_float32(kernel, dtype, resume):
    params = [torch.randn(size).to(dtype) for size in (3, 3, 3, 3, 300, 560_000)] + [torch.randn(3)]
    twins = Twins("Adam", params, kernel, own={"master_weights": True})
    module = twins.ours.module
    for step in range(6):
        module = resume(twins.ours, kernel) if step == 3 else module
        grads = [(torch.rand(param.shape).round() * 1e-4).to(param.dtype) for param in params]
        twins.step_theirs(grads)
        module.step(grads)
        assert_ran(module, kernel, grads)
    state = module.get_state()
    assert "state.6.master_param" not in state
    for index, (param, wanted) in enumerate(zip(module.params()[:6], twins.copies, strict=False)):
        master = state[f"state.{index}.master_param"]
        torch.testing.assert_close(master, wanted, rtol=1e-6, atol=1e-7)
        assert_same(param, master.to(dtype))
        assert state[f"state.{index}.exp_avg_sq"].dtype == torch.float32


def test_master_weights_with_sparse_gradients(kernel):
    twins = Twins("Adagrad", [torch.randn(9, 5).bfloat16()], kernel, own={"master_weights": True}, lr=1e-3)
    for _ in range(4):
        twins.step([sparse_gradient(twins.params[0], 6)])
    master = twins.ours.state[twins.params[0]]["master_param"]
    torch.testing.assert_close(master, twins.copies[0], rtol=1e-6, atol=1e-7)
    assert_same(twins.params[0], master.bfloat16())


def test_a_written_parameter_wins_over_its_master(kernel):
    param = torch.ones(2, dtype=torch.bfloat16)
    opt = so.SGD([param], lr=2**-12, master_weights=True, kernel=kernel)
    opt.step(grads=[torch.ones_like(param)])
    param[0] = 3.0
    opt.step(grads=[torch.ones_like(param)])
    assert_ran(opt, kernel, [param])
    assert opt.state[param]["master_param"].tolist() == [3 - 2**-12, 1 - 2**-11]


@pytest.mark.parametrize(
    ("argument", "kind"),
    [
        ({"max_grad_norm": -1}, ValueError),
        ({"max_grad_norm": math.nan}, ValueError),
        ({"max_grad_norm": "1"}, ValueError),
        ({"schedule": "cosine"}, TypeError),
    ],
)
def test_bad_arguments_are_named(kernel, argument, kind):
    with pytest.raises(kind, match=next(iter(argument))):
        so.SGD([torch.ones(1)], kernel=kernel, **argument)
