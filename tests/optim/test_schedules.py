"""Every schedule against its namesake in torch.optim.lr_scheduler."""

import copy
import dataclasses
import functools
import inspect
import json
import math
import pickle

import numpy as np
import pytest
import torch
from reference import assert_ran, params_of
from schedule_cases import CASES, TorchSchedulers, typed
from torch.optim import lr_scheduler

import scriptoptim as so
from scriptoptim.scripted import jit

S = so.schedules
NAMES = sorted(set(lr_scheduler.__all__) - {"LRScheduler"})


def groups(**extra):
    return [
        {"params": [torch.ones(3, dtype=torch.float64, requires_grad=True)], "lr": lr, **extra}
        for lr in (0.1, 0.03)
    ]


def step(opt):
    for param in params_of(opt):
        param.grad = param.detach().cos()
    opt.step()


def options_of(opt):
    flat = {}
    for index, group in enumerate(opt.param_groups):
        for name in ("lr", "initial_lr", "max_lr", "min_lr", "momentum", "base_momentum", "max_momentum"):
            flat[index, name] = group.get(name)
        flat[index, "beta1"], flat[index, "beta2"] = group.get("betas", (None, None))
    return {key: value for key, value in flat.items() if value is not None}


def close(expected):
    return pytest.approx(expected, rel=1e-12, abs=1e-16)


class Pair:
    """One of our optimizers with a schedule, beside torch's with the scheduler."""

    def __init__(self, make, name="SGD", kernel="portable", **extra):
        options = {"momentum": 0.5} if name == "SGD" else {}
        self.build = lambda: getattr(so, name)(groups(**extra), **options, schedule=make(S), kernel=kernel)
        self.ours = self.build()
        self.theirs = getattr(torch.optim, name)(groups(**extra), **options)
        self.scheduler = make(TorchSchedulers(self.theirs))

    def step_theirs(self):
        step(self.theirs)
        self.scheduler.step()

    def run(self, steps):
        assert options_of(self.ours) == close(options_of(self.theirs))
        for count in range(steps):
            step(self.ours)
            assert_ran(self.ours, self.ours.kernel, [param.grad for param in params_of(self.ours)])
            self.step_theirs()
            assert options_of(self.ours) == close(options_of(self.theirs)), count
        torch.testing.assert_close(params_of(self.ours), params_of(self.theirs))


def reloaded(opt, tmp_path):
    so.save(opt, tmp_path / "opt.pt")
    return jit.load(tmp_path / "opt.pt")


def rates(schedule, steps):
    opt = so.SGD(groups()[:1], schedule=schedule, kernel="portable")
    found = []
    for _ in range(steps):
        found.append(opt.param_groups[0]["lr"])
        step(opt)
    return found


@pytest.mark.parametrize("case", CASES)
def test_equals_torch_across_save_and_load(case, tmp_path):
    pair = Pair(CASES[case])
    pair.run(100)
    module = reloaded(pair.ours, tmp_path)
    for count in range(100):
        # Optimising a loaded engine takes a second. One case has every curve, and pays for all.
        with jit.optimized_execution(case == "sequence-of-all"):
            module.step([param.detach().cos() for param in module.params()])
        pair.step_theirs()
        for index, group in enumerate(pair.theirs.param_groups):
            for name in ("lr", "momentum"):
                assert module.get_option(index, name) == close(group[name]), count
    torch.testing.assert_close(module.params(), params_of(pair.theirs))


@pytest.mark.parametrize("kernel", ["portable", "native"])
@pytest.mark.parametrize("case", ["cyclic", "onecycle", "sequence-of-all"])
def test_adam_resumes_from_a_state_dict_with_beta1_cycling(case, kernel):
    pair = Pair(CASES[case], "Adam", kernel)
    pair.run(100)
    resumed = pair.build()
    resumed.load_state_dict(pickle.loads(pickle.dumps(pair.ours.state_dict())))
    for new, old in zip(params_of(resumed), params_of(pair.ours), strict=True):
        new.detach().copy_(old.detach())
    pair.ours = resumed
    pair.run(100)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda opt: pickle.loads(pickle.dumps(opt))])
def test_a_copied_optimizer_carries_on_alone(duplicate):
    pair = Pair(lambda s: s.SequentialLR([s.LambdaLR(typed), s.CosineAnnealingLR(20)], [8]))
    pair.run(5)
    original, pair.ours = pair.ours, duplicate(pair.ours)
    step(original)
    pair.run(10)


def test_set_state_rewinds_the_schedule():
    module = so.SGD(groups(), schedule=S.CosineAnnealingWarmRestarts(7), kernel="portable").module

    def run():
        for _ in range(4):
            module.step([None, None])
        return module.get_option(0, "lr")

    run()
    state = module.get_state()
    expected = run()
    for key, value in [("steps", [math.nan]), ("steps", [-1.0]), ("base_lrs", [0.1])]:
        with pytest.raises(jit.Error, match=f"the schedule's '{key}'"):
            module.set_state({**state, f"schedule.{key}": torch.tensor(value)})
        assert module.get_option(0, "lr") == expected
    module.set_state(state)
    assert run() == expected


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 3},
        {
            "mode": "max",
            "factor": 0.7,
            "patience": 1,
            "cooldown": 4,
            "min_lr": [0.01, 0.0],
            "threshold": 0.05,
        },
        {"factor": 0.8, "patience": 0, "threshold_mode": "abs", "threshold": 0.02, "eps": 1e-4},
        {"mode": "max", "factor": 0.5, "threshold_mode": "abs", "threshold": 0.1, "min_lr": 1e-3},
    ],
)
def test_plateau_equals_torch_across_save_and_load(options, tmp_path):
    pair = Pair(lambda s: s.ReduceLROnPlateau(**options))
    module = pair.ours.module
    trend = 1 if options.get("mode") == "max" else -1
    for count in range(200):
        metric = math.nan if count % 41 == 0 else 3 + trend * count / 100 + 0.3 * math.sin(count / 5)
        module.step([None, None])
        module.report(metric)
        pair.scheduler.step(metric)
        assert [module.get_option(index, "lr") for index in (0, 1)] == pair.scheduler.get_last_lr(), count
        if count == 99:
            assert options_of(pair.ours) == options_of(pair.theirs)
            module = reloaded(pair.ours, tmp_path)
        module.set_state(module.get_state())
    assert module.get_option(0, "lr") < 0.1


def test_plateau_heeds_every_nth_report():
    opt = so.SGD(groups(), schedule=S.ReduceLROnPlateau(factor=0.5, patience=0, every=2), kernel="portable")
    found = []
    for metric in [0.0, 2.0, 3.0, 1.0, 0.0, 1.0]:
        opt.module.report(metric)
        found.append(opt.param_groups[0]["lr"])
    assert found == [0.1] * 5 + [0.05]


@pytest.mark.parametrize("case", ["step", "cosine", "lambda", "onecycle", "warmup-cosine", "chained"])
def test_an_edited_rate_acts_as_in_torch(case):
    pair = Pair(CASES[case])
    pair.run(10)
    pair.ours.param_groups[1]["lr"] = pair.theirs.param_groups[1]["lr"] = 0.007
    pair.run(40)


@pytest.mark.parametrize("case", ["cyclic", "warmup-cosine", "chained"])
def test_every_equals_stepping_torch_once_an_epoch(case):
    pair = Pair(lambda s: dataclasses.replace(CASES[case](s), every=3) if s is S else CASES[case](s))
    for count in range(1, 100):
        step(pair.ours)
        step(pair.theirs)
        if count % 3 == 0:
            pair.scheduler.step()
        assert options_of(pair.ours) == close(options_of(pair.theirs)), count


def test_nested_schedules_start_from_their_own_epoch_zero():
    chain = S.ChainedScheduler([S.ConstantLR(0.5, 1), S.ExponentialLR(0.1, every=2)])
    sequence = S.SequentialLR([S.LinearLR(0.5, total_iters=1), S.ConstantLR(0.2, 99)], [2])
    expected = [0.05, 0.1, 0.01, 0.05, 0.1, 0.02, 0.02, 0.05, 0.1, 0.01, 0.01, 0.001]
    assert rates(S.SequentialLR([chain, sequence, chain], [3, 7]), 12) == close(expected)


def test_a_milestone_at_zero_passes_over_the_first_schedule():
    # By hand, since torch 2.11 applies the first schedule's opening move all the same.
    schedule = S.SequentialLR([S.ConstantLR(0.1), S.LinearLR(0.2, total_iters=2)], [0])
    assert rates(schedule, 4) == close([0.02, 0.06, 0.1, 0.1])


def test_a_skipped_step_does_not_advance():
    opt = so.SGD(groups(), schedule=S.ExponentialLR(0.5), skip_nonfinite=True, kernel="portable")
    for value in (1.0, math.inf, 1.0):
        opt.step(grads=[torch.full((3,), value, dtype=torch.float64), None])
    assert opt.param_groups[0]["lr"] == 0.025
    assert json.loads(opt.module.describe())["schedule"] == "ExponentialLR"


@pytest.mark.parametrize("fused", [None, True])
def test_a_step_that_the_scaler_skips_does_not_advance(fused):
    param, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu")
    opt = so.SGD([param], lr=0.5, fused=fused, schedule=S.ExponentialLR(0.5), kernel="portable")
    # Lightning refuses to clip gradients for an optimizer that claims this.
    assert opt._step_supports_amp_scaling == bool(fused)
    for slope in (1.0, math.inf, 1.0):
        opt.zero_grad()
        scaler.scale(param * slope).backward()
        scaler.step(opt)
        scaler.update()
    assert (param.item(), opt.param_groups[0]["lr"]) == (0.25, 0.125)


@pytest.mark.parametrize("strategy", ["cos", "linear"])
def test_one_cycle_holds_its_last_value(strategy):
    found = rates(S.OneCycleLR(1.0, 10, anneal_strategy=strategy), 15)
    assert found[11:] == [found[9]] * 4 == close([1 / 25 / 1e4] * 4)


def test_what_divides_by_zero_in_torch_is_finite():
    assert rates(S.ConstantLR(0.0, 2), 4) == [0.0, 0.0, 0.1, 0.1]
    assert rates(S.OneCycleLR(1.0, 10, pct_start=0.1), 1) == [1.0]


@pytest.mark.parametrize(
    "make",
    [
        lambda s: s.StepLR(4, last_epoch=11),
        lambda s: s.LinearLR(total_iters=20, last_epoch=11),
        lambda s: s.ExponentialLR(0.9, last_epoch=11),
        lambda s: s.CosineAnnealingLR(20, last_epoch=11),
        lambda s: s.CosineAnnealingWarmRestarts(5, 2, last_epoch=21),
        lambda s: s.LambdaLR(typed, last_epoch=11),
        lambda s: s.MultiplicativeLR(typed, last_epoch=11),
        lambda s: s.CyclicLR(0.2, 0.4, 5, last_epoch=11),
        lambda s: s.OneCycleLR(0.5, 60, last_epoch=11),
    ],
)
def test_last_epoch_resumes_as_in_torch(make):
    Pair(make, initial_lr=0.2, max_lr=0.4, min_lr=1e-4, base_momentum=0.7, max_momentum=0.8).run(30)
    with pytest.raises(KeyError, match="group 0 has no"):
        so.SGD(groups(), schedule=make(S))


def test_a_sequence_resumes_at_last_epoch():
    whole = S.SequentialLR([S.LinearLR(0.1, total_iters=6), S.CosineAnnealingLR(9)], [6])
    expected = rates(whole, 12)
    resumed = dataclasses.replace(whole, last_epoch=2)
    opt = so.SGD([{**groups()[0], "lr": expected[3], "initial_lr": 0.1}], schedule=resumed, kernel="portable")
    for lr in expected[3:]:
        assert opt.param_groups[0]["lr"] == close(lr)
        step(opt)
    with pytest.raises(KeyError, match="initial_lr"):
        so.SGD(groups(), schedule=resumed)


@pytest.mark.parametrize("case", ["step", "linear", "polynomial", "chained"])
def test_a_late_group_is_scaled_as_in_torch(case):
    pair = Pair(CASES[case])
    pair.run(10)
    pair.ours.add_param_group(groups()[1])
    pair.theirs.add_param_group(groups(initial_lr=0.03)[1])
    pair.run(70)


@pytest.mark.parametrize(
    ("case", "start"), [("lambda", 10), ("restarts", 10), ("onecycle-linear", 10), ("warmup-cosine", 0)]
)
def test_a_late_group_joins_at_the_present_epoch(case, start):
    opt = so.SGD(groups()[:1], schedule=CASES[case](S), kernel="portable")
    for _ in range(start):
        step(opt)
    opt.add_param_group(groups()[0])
    for _ in range(30):
        first, late = ({**group, "params": None, "scriptoptim_progress": None} for group in opt.param_groups)
        assert late == first
        step(opt)


@pytest.mark.parametrize("case", ["lambda-closures", "onecycle"])
def test_a_late_group_that_has_no_value_is_refused(case):
    pair = Pair(CASES[case])
    with pytest.raises(ValueError, match="values for 2 groups"):
        pair.ours.add_param_group(groups()[0])
    pair.run(3)


@pytest.mark.parametrize("name", NAMES)
def test_signature_is_torchs(name):
    def defaults(cls):
        return [
            (p.name, p.default) for p in inspect.signature(cls).parameters.values() if p.name != "optimizer"
        ]

    assert defaults(getattr(S, name)) == [*defaults(getattr(lr_scheduler, name)), ("every", 1)]


@pytest.mark.parametrize(
    "make",
    [
        lambda s: s.LambdaLR([typed]),
        lambda s: s.MultiplicativeLR(0.9),
        lambda s: s.ConstantLR(1.5),
        lambda s: s.LinearLR(0.0),
        lambda s: s.LinearLR(end_factor=2),
        lambda s: s.CosineAnnealingWarmRestarts(2.5),
        lambda s: s.CosineAnnealingWarmRestarts(5, 0),
        lambda s: s.CosineAnnealingWarmRestarts(5, eta_min="0"),
        lambda s: s.CyclicLR([0.1] * 3, 1.0, cycle_momentum=False),
        lambda s: s.CyclicLR(0.1, 1.0, mode="square"),
        lambda s: s.CyclicLR(0.1, 1.0),
        lambda s: s.OneCycleLR(0.1, 10),
        lambda s: s.OneCycleLR(0.1, epochs=3),
        lambda s: s.OneCycleLR(0.1, 0),
        lambda s: s.OneCycleLR(0.1, 10, pct_start=1, cycle_momentum=False),
        lambda s: s.OneCycleLR(0.1, 10, anneal_strategy="step", cycle_momentum=False),
        lambda s: s.ReduceLROnPlateau(factor=1.0),
        lambda s: s.ReduceLROnPlateau("best"),
        lambda s: s.ReduceLROnPlateau(min_lr=[0]),
        lambda s: s.SequentialLR([], []),
        lambda s: s.SequentialLR([s.ConstantLR()], [3]),
        lambda s: s.SequentialLR([s.ConstantLR(), "cosine"], [3]),
        lambda s: s.ChainedScheduler([s.ConstantLR(), s.ReduceLROnPlateau()]),
    ],
)
def test_bad_arguments_raise_what_torch_raises(make):
    with pytest.raises((TypeError, ValueError)) as expected:
        make(TorchSchedulers(torch.optim.Adagrad(groups())))
    with pytest.raises(expected.type):
        so.Adagrad(groups(), schedule=make(S), kernel="portable")


def asserting(epoch):
    assert epoch < 5
    return 1.0


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: S.StepLR(0), ValueError, "step_size must be positive, but got 0"),
        (lambda: S.StepLR(1, every=0), ValueError, "every must be an integer of at least 1"),
        (lambda: S.SequentialLR([S.StepLR(1)] * 3, [5, 2]), ValueError, "rising order"),
        (lambda: S.StepLR(torch.optim.SGD(groups()), 30), TypeError, "as schedule="),
        (lambda: S.LambdaLR(torch.optim.SGD(groups()), typed), TypeError, "as schedule="),
        (lambda: S.LambdaLR(lambda epoch: np.cos(epoch)), TypeError, "lr_lambda cannot be compiled"),
        (lambda: S.LambdaLR(lambda epoch, other: 1.0), TypeError, "need no others"),
        (lambda: S.LambdaLR(math.sqrt), TypeError, "not a function written in Python"),
        (lambda: S.LambdaLR(eval("lambda epoch: 1.0")), TypeError, "source cannot be found"),
        (lambda: S.LambdaLR(asserting), TypeError, "may raise"),
    ],
)
def test_a_mistake_is_named_at_once(make, error, message):
    with pytest.raises(error, match=message):
        make()


class Recipe:
    table = (1, 0.5, np.float32(0.25))

    def factor(self, epoch):
        return self.table[min(epoch, 2)] * typed(epoch)


def scaled(scale, epoch):
    return scale / (epoch + 1)


@pytest.mark.parametrize(
    "make", [lambda: Recipe().factor, lambda: functools.partial(scaled, 3), lambda: jit.script(typed)]
)
def test_kinds_of_function(make):
    function = make()
    assert rates(S.LambdaLR(function), 4) == pytest.approx([0.1 * function(epoch) for epoch in range(4)])


def test_a_description_is_immutable_and_reusable():
    milestones = [1]
    schedule = S.MultiStepLR(milestones, torch.tensor(0.5))
    milestones.append(2)
    with pytest.raises(AttributeError):
        schedule.gamma = 0.1
    assert pickle.loads(pickle.dumps(schedule)) == schedule
    assert rates(schedule, 3) == rates(schedule, 3) == [0.1, 0.05, 0.05]
