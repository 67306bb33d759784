"""What the contract suite does not cover of the rules that torch.optim lacks."""

import copy

import pytest
import torch
from reference import KERNELS, Twins, assert_close, assert_ran, assert_same, build, pairs, reloaded

import scriptoptim as so

kernels = pytest.mark.parametrize("kernel", KERNELS)
SHAPES = [(3, 4), (7,), (2, 3, 5), (67,), (1001, 5)]


def make_params():
    return [torch.randn(shape, dtype=torch.float64) for shape in SHAPES]


@kernels
@pytest.mark.parametrize("layout", [torch.Tensor.coalesce, torch.Tensor.to_dense, lambda grad: grad])
def test_row_wise_adagrad_gives_fbgemms_numbers(kernel, layout):
    """From EXACT_ROWWISE_ADAGRAD in fbgemm-gpu-cpu 1.8.0."""
    table, values = torch.arange(12.0).view(3, 4) / 4 - 1, torch.arange(12.0).view(3, 4) % 5 - 2
    opt = so.RowWiseAdagrad([table], lr=0.5, eps=0.01, kernel=kernel)
    for rows in ([0, 2, 0], [2, 2, 2]):
        grads = [layout(torch.sparse_coo_tensor([rows], values, (3, 4), check_invariants=True))]
        opt.step(grads=grads)
        assert_ran(opt, kernel, grads)
    wanted = [
        [-0.595058, -1.154942, 0.309884, -0.25],
        [0, 0.25, 0.5, 0.75],
        [0.115137, 2.134863, 2.49896, 1.75],
    ]
    assert_close(table, torch.tensor(wanted))
    assert_close(opt.state[table]["sum"], torch.tensor([1.5, 0, 5]))


@kernels
def test_schedule_free_goes_to_its_average_and_back(kernel):
    twins = Twins("ScheduleFreeAdamW", make_params(), kernel, lr=0.1, weight_decay=0.1, warmup_steps=2)
    for _ in range(2):
        twins.run()
        trained = copy.deepcopy(twins.params)
        for mode in ("eval", "eval", "train", "train"):
            getattr(twins.ours, mode)()
            getattr(twins.theirs, mode)()
            twins.check()
            assert torch.allclose(twins.params[0], trained[0]) == (mode == "train")


def test_schedule_free_does_not_step_from_its_average():
    params = make_params()
    opt, grads = so.ScheduleFreeAdamW(params), [torch.randn_like(param) for param in params]
    with pytest.raises(RuntimeError, match=r"call its train\(\)"):
        opt.step(grads=grads)
    opt.train()
    opt.step(grads=grads)
    opt.eval()
    before, module = copy.deepcopy(params), reloaded(opt, "portable")
    with pytest.raises(RuntimeError, match=r"call its train\(\)"):
        opt.step(grads=grads)
    with pytest.raises(torch.jit.Error, match=r"use_average\(False\)"):
        module.step(grads)
    assert_same([params, module.params()], [before, before])


@kernels
def test_a_schedule_free_checkpoint_taken_in_eval_mode_resumes(kernel):
    twins = Twins("ScheduleFreeAdamW", make_params(), kernel, lr=0.1)
    twins.run()
    twins.ours.eval()
    saved, twins.ours = twins.ours.state_dict(), so.ScheduleFreeAdamW(twins.params, kernel=kernel)
    twins.ours.load_state_dict(saved)
    twins.ours.train()
    twins.run()


@kernels
def test_prodigy_finds_one_step_size_from_all_groups(kernel):
    first, second = make_params(), make_params()
    twins = Twins("Prodigy", [{"params": first}, {"params": second, "weight_decay": 0.1}], kernel)
    grads = twins.gradients()
    for _ in range(12):
        twins.step([grad.clone() for grad in grads])
    twins.check()
    wanted = twins.theirs.param_groups[0]["d"]
    assert wanted > 1e-4
    assert [group["d"] for group in twins.ours.param_groups] == [pytest.approx(wanted, rel=1e-6)] * 2


def test_prodigy_with_slices():
    twins = Twins("Prodigy", make_params(), "portable", slice_p=3, d0=1e-2)
    twins.run(10)
    assert twins.ours.state[twins.params[0]]["s"].numel() == 4


def test_prodigy_refuses_two_rates_and_changes_nothing():
    first, second = torch.ones(2, 3)
    opt = so.Prodigy([{"params": [first]}, {"params": [second], "lr": 0.5}])
    with pytest.raises(RuntimeError, match="each lr must be the same, or 0"):
        opt.step(grads=[first.clone(), second.clone()])
    assert_same([first, second], [torch.ones(3)] * 2)


@kernels
def test_caution_is_a_groups_own(kernel):
    params, grads = [torch.ones(64) for _ in range(4)], [torch.randn(64) for _ in range(4)]
    groups = [{"params": [params[0]], "cautious": True}, {"params": [params[1]]}]
    together = so.AdamW(groups, kernel=kernel)
    apart = [
        build(name, [p], kernel=kernel)
        for name, p in zip(["CautiousAdamW", "AdamW"], params[2:], strict=True)
    ]
    for grad in grads:
        together.step(grads=[grad, grad])
        for opt in apart:
            opt.step(grads=[grad])
    assert_close(torch.cat(params[:2]), torch.cat(params[2:]))
    assert not torch.allclose(params[0], params[1])


def test_caution_cannot_be_switched_on_later():
    opt = so.AdamW([param := torch.ones(3)])
    opt.param_groups[0]["cautious"] = True
    with pytest.raises(ValueError, match="build one with cautious=True"):
        opt.step(grads=[torch.ones(3)])
    assert_same(param, torch.ones(3))


@pytest.mark.parametrize(("name", "kernel"), pairs(["AdamW", "CautiousAdamW", "Lion", "Muon", "NorMuon"]))
def test_cautious_decay_acts_only_where_the_step_shrinks_the_weight_too(name, kernel):
    param, options = torch.randn(8, 12), {"lr": 0.1, "kernel": kernel}
    undecayed = torch.zeros_like(param)  # Its steps are the updates, which do not depend on the weights.
    opt = build(name, [param], **options, weight_decay=0.5, cautious_weight_decay=True)
    plain, wanted = build(name, [undecayed], **options, weight_decay=0.0), param.clone()
    for step in range(6):
        opt = reloaded(opt, kernel) if step == 3 else opt
        grads = [torch.randn_like(param)]
        opt.step(grads=grads), plain.step(grads=grads)
        assert_ran(opt, kernel, grads)
        wanted = wanted * (1 - 0.05 * (-undecayed * wanted >= 0)) + undecayed
        undecayed.zero_()
    torch.testing.assert_close(opt.params()[0], wanted)


@pytest.mark.parametrize("data_format", ["channels_first", "channels_last"])
@pytest.mark.parametrize("merge_dims", [False, True])
def test_soap_on_tensors_of_any_dimensions(data_format, merge_dims):
    """The reference can merge only where more than one dimension is left."""
    shapes = [(4, 3, 2, 5), (2, 3, 9), (30, 3), *[(5,), ()] * (not merge_dims)]
    options = {"max_precondition_dim": 12, "precondition_frequency": 2, "precondition_1d": True}
    params = [torch.randn(shape) for shape in shapes]
    Twins("SOAP", params, "portable", **options, merge_dims=merge_dims, data_format=data_format).run(7)


def test_soap_ends_a_step_on_nan_and_spoils_no_other_tensor():
    opt = so.SOAP(params := [torch.ones(3, 3), torch.ones(3, 3)])
    for _ in range(2):
        opt.step(grads=[torch.full([3, 3], torch.nan), torch.randn(3, 3)])
    assert params[0].isnan().all() and params[1].isfinite().all()
