"""What default settings must get right in narrow formats, and the settings that are refused."""

import copy

import pytest
import torch
from notebook import define
from peers import PEERS
from reference import KERNELS, assert_ran, assert_same, build, described, reloaded
from torch.optim import lr_scheduler

import scriptoptim as so
from scriptoptim import schedules

kernels = pytest.mark.parametrize("kernel", KERNELS)
BF16 = torch.bfloat16


def rounds_at_random(opt):
    return [group["options"].get("stochastic_rounding", 0) for group in described(opt.module)["groups"]]


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adafactor", "Muon", *PEERS])
def test_what_stochastic_rounding_none_means(name):
    changes = [{}, {"state_dtype": BF16}, {"stochastic_rounding": False, "state_dtype": BF16}]
    groups = [{"params": [torch.ones(2, 2)], **own} for own in changes]
    opt, by_default = build(name, groups, kernel="portable"), name in PEERS and name != "CautiousAdamW"
    assert rounds_at_random(opt) == [by_default, True, False]
    opt.param_groups[0]["state_dtype"] = BF16
    del opt.param_groups[1]["state_dtype"]
    assert rounds_at_random(opt) == [True, by_default, False]
    refusing = build(name, [torch.ones(2, 2)], kernel="portable", stochastic_rounding=False)
    assert rounds_at_random(refusing) == rounds_at_random(copy.deepcopy(refusing)) == [False]


@kernels
@pytest.mark.parametrize("name", ["Lion", "StableAdamW", "own"])
def test_small_steps_add_up_in_bf16_weights(name, kernel):
    rule = define("torch._foreach_add_(p, g, alpha=-1e-4)") if name == "own" else getattr(so, name)
    weight, grads = torch.full([1024], 0.25, dtype=BF16), [torch.ones(1024, dtype=BF16)]
    opt = rule([weight], kernel=kernel, **({} if name == "own" else {"lr": 1e-4, "weight_decay": 0}))
    for _ in range(500):
        opt.step(grads=grads)
    assert_ran(opt, kernel, grads)
    module = reloaded(opt, kernel)
    for _ in range(500):
        module.step(grads)
    assert module.params()[0].float().mean() == pytest.approx(0.15, abs=0.002)


@kernels
def test_a_second_moment_in_bf16_decays(kernel):
    opt = so.Adam([weight := torch.zeros(1024)], state_dtype=BF16, kernel=kernel)
    for step in range(501):
        opt.step(grads=(grads := [torch.full([1024], float(step == 0))]))
    assert_ran(opt, kernel, grads)
    assert opt.state[weight]["exp_avg_sq"].float().mean() == pytest.approx(0.001 * 0.999**500, rel=0.01)


@kernels
@pytest.mark.parametrize("name", ["Prodigy", "LAMB", "StableAdamW", "AdEMAMix", "ScheduleFreeAdamW"])
def test_float16_parameters_follow_float32_ones_under_small_gradients(name, kernel):
    ends = []
    for dtype in (torch.float32, torch.float16):
        weight, goal = torch.full([512], 0.01, dtype=dtype), torch.linspace(-1, 1, 512)
        opt = build(name, [weight], kernel=kernel, **({} if name == "Prodigy" else {"lr": 0.005}))
        for _ in range(150):
            opt.step(grads=(grads := [((weight - goal) * 1e-3).to(dtype)]))
        assert_ran(opt, kernel, grads)
        ends.append(weight.float())
    assert (ends[0] - ends[1]).abs().mean() < 0.02 * ends[0].abs().mean()


@kernels
def test_row_wise_adagrad_keeps_a_vectors_sums_wide(kernel):
    weight, grads = torch.zeros(4096), [torch.tensor([1, 0.001]).repeat(2048)]
    opt = so.RowWiseAdagrad([weight], lr=0.01, state_dtype="8bit", kernel=kernel)
    for _ in range(1000):
        opt.step(grads=grads)
    assert_ran(opt, kernel, grads)
    wanted = -0.01 * sum(step**-0.5 for step in range(1, 1001))
    torch.testing.assert_close(weight, torch.full([4096], wanted), rtol=1e-3, atol=0)


@kernels
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1}, {"betas": (0.0, 0.999)}], ids=str)
def test_a_prodigy_group_at_rate_zero_stays(kernel, options):
    params = [torch.ones(3), torch.ones(3)]
    opt = so.Prodigy([{"params": [param]} for param in params], kernel=kernel, **options)
    for step in range(20):
        if step == 8:
            opt.param_groups[1]["lr"], before = 0.0, copy.deepcopy(params)
        opt.step(grads=(grads := [param + 5e4 for param in params]))
    assert_ran(opt, kernel, grads)
    assert_same(params[1], before[1])
    assert not torch.equal(params[0], before[0])


def test_a_sliced_prodigy_is_loaded_copied_and_stopped():
    opt = so.Prodigy([torch.ones(5, 7)], slice_p=11)
    for _ in range(3):
        opt.step(grads=[torch.ones(5, 7)])
    others = [copy.deepcopy(opt), so.Prodigy([opt.param_groups[0]["params"][0].clone()], slice_p=11)]
    others[1].load_state_dict(opt.state_dict())
    for each in (opt, *others):
        for each.param_groups[0]["lr"] in (1.0, 0.0, 1.0):
            each.step(grads=[torch.ones(5, 7)])
        assert_same(each.param_groups[0]["params"], opt.param_groups[0]["params"])


def test_a_limit_of_zero_is_not_taken_for_no_clipping():
    opt, message = (
        so.SGD([torch.ones(1)]),
        "max_grad_norm is 0.*, but must be above 0, or None for no clipping",
    )
    for attempt in (
        lambda: so.SGD([torch.ones(1)], max_grad_norm=0),
        lambda: so.combine([opt], max_grad_norm=0.0),
        lambda: setattr(opt, "max_grad_norm", 0),
    ):
        with pytest.raises(ValueError, match=message):
            attempt()
    assert opt.max_grad_norm is None


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda opt: lr_scheduler.StepLR(opt, 2),
        lambda opt: lr_scheduler.OneCycleLR(opt, 5.0, 10),
        lr_scheduler.ReduceLROnPlateau,
    ],
)
def test_a_schedule_beside_one_of_torchs_schedulers_is_refused(scheduler):
    schedule = schedules.ExponentialLR(0.5)
    scheduled, plain = (so.Adam([torch.ones(1)], lr=1.0, schedule=own) for own in (schedule, None))
    before = copy.deepcopy(scheduled.state_dict())
    for opt in (scheduled, so.combine([so.Adam([torch.ones(1)]), scheduled])):
        with pytest.raises(ValueError, match=r"has a schedule=, and torch's .* would set its rate too"):
            scheduler(opt)
    assert scheduled.state_dict() == before
    scheduler(plain)
    with pytest.raises(ValueError, match=r"part 0 .* a schedule would set its rate too"):
        so.combine([plain], schedule=schedule)
