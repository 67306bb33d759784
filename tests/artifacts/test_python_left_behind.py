"""`so.save` carries one of torch's schedulers into the file, and refuses to drop Python in silence."""

import copy
import io
import os

import pytest
import torch
from reference import KERNELS, assert_close, reloaded
from schedule_cases import CASES, TorchSchedulers
from torch import nn
from torch.optim import lr_scheduler

import scriptoptim as so


class Logging(so.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Renamed(so.SGD):
    pass


AROUND = {
    "a warm-up": (so.SGD, lambda opt, _: lr_scheduler.LambdaLR(opt, lambda step: step / 10), "stay at lr 0 "),
    "a plateau": (so.SGD, lambda opt, _: lr_scheduler.ReduceLROnPlateau(opt), "the ReduceLROnPlateau that"),
    "another's scheduler": (
        so.SGD,
        lambda opt, _: opt.param_groups[0].update(initial_lr=1),
        "has put initial_lr",
    ),
    "a subclass": (Logging, print, "the step that overrides Logging's"),
    "a patch": (so.SGD, lambda opt, _: setattr(opt, "step", print), "the step that overrides SGD's"),
    "a hook": (so.SGD, lambda opt, _: opt.register_step_post_hook(print), "its step hooks"),
    "a mask": (so.SGD, lambda _, net: net.bias.register_hook(torch.zeros_like), "gradient hooks of bias"),
    "a late hook": (
        so.SGD,
        lambda _, net: net.bias.register_post_accumulate_grad_hook(print),
        "hooks of bias",
    ),
}


@pytest.mark.parametrize("case", AROUND)
def test_python_is_left_behind_only_on_request(tmp_path, case):
    kind, attach, message = AROUND[case]
    opt = kind((model := nn.Linear(1, 1)).parameters(), lr=0.25, kernel="portable")
    attach(opt, model)
    with pytest.raises(ValueError, match=f"{message}.*leave_python=True"):
        so.save(opt, tmp_path / "job.pt", model=model)
    assert not os.listdir(tmp_path)
    assert reloaded(opt, "portable", model=model, leave_python=True).params()[0] == model.weight


def test_a_save_that_lacks_nothing_is_taken():
    opt = Renamed([torch.ones(1)], lr=0.5, schedule=so.schedules.ReduceLROnPlateau(), kernel="portable")
    assert reloaded(opt, "portable").get_option(0, "lr") == 0.5


def two_groups(combined=False, kernel="portable"):
    groups = [{"params": [torch.ones(2).double()], "lr": lr} for lr in (0.1, 0.03)]
    if combined:
        return so.combine([so.Adam(groups[:1], kernel=kernel), so.AdamW(groups[1:], kernel=kernel)])
    return so.Adam(groups, kernel=kernel)


def run_beside(opt, scheduler, module, epochs):
    for epoch in range(epochs):
        grads = [torch.full([2], 1.0 + epoch % 3).double()] * 2
        opt.step(grads=grads)
        if module is not None:
            module.step(grads)
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step(metric := 1.0 + (epoch % 4) / 10)
            if module is not None:
                module.report(metric)
        else:
            scheduler.step()


PLATEAU = {"plateau": lambda s: s.ReduceLROnPlateau(patience=4, cooldown=3, factor=0.8, min_lr=[0, 0.02])}


@pytest.mark.parametrize("case", CASES | PLATEAU)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_goes_on_in_the_file(case):
    opt = two_groups(combined=case in ("lambda-closures", "onecycle", "warmup-cosine", "plateau"))
    scheduler = (CASES | PLATEAU)[case](TorchSchedulers(opt))
    run_beside(opt, scheduler, None, 17)
    before = copy.deepcopy(opt.state_dict()["param_groups"])
    module = reloaded(opt, "portable", scheduler=scheduler)
    assert (opt.state_dict()["param_groups"], opt.schedule) == (before, None)
    run_beside(opt, scheduler, module, 170)
    for index, group in enumerate(opt.param_groups):
        assert module.get_option(index, "lr") == pytest.approx(group["lr"])
        assert_close(module.params()[index], group["params"][0])


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_warm_up_from_zero_and_a_parts_own_scheduler(kernel):
    opt = two_groups(combined=True, kernel=kernel)
    scheduler = lr_scheduler.LambdaLR(opt.parts[1], lambda step: step / 10)
    run_beside(opt, scheduler, module := reloaded(opt, kernel, scheduler=scheduler), 5)
    assert [module.get_option(group, "lr") for group in (0, 1)] == pytest.approx([0.1, 0.015])
    torch.testing.assert_close(module.params(), [group["params"][0] for group in opt.param_groups])


class Own(lr_scheduler.StepLR):
    def get_lr(self):
        return [0.5] * 2


def test_a_scheduler_that_the_file_would_not_follow_is_refused():
    def save(opt, scheduler):
        so.save(opt, io.BytesIO(), scheduler=scheduler)

    with pytest.raises(TypeError, match="scheduler is a Own, but only torch's own"):
        save(opt := two_groups(), Own(opt, 1))
    with pytest.raises(ValueError, match="drives another optimizer"):
        save(two_groups(), lr_scheduler.StepLR(opt, 1))
    first, second = lr_scheduler.StepLR(opt := two_groups(), 1), lr_scheduler.ExponentialLR(opt, 0.5)
    with pytest.raises(ValueError, match="would lack the ExponentialLR"):
        save(opt, first)
    run_beside(opt, second, None, 3)
    with pytest.raises(ValueError, match=r"at epoch 0 after 3 steps.*every=N"):
        save(opt, first)
    late = lr_scheduler.ChainedScheduler([second, lr_scheduler.StepLR(opt, 5)])
    with pytest.raises(ValueError, match="at epoch 5 it would set lr to"):
        save(opt, late)
    assert reloaded(opt, "portable", leave_python=True).get_option(0, "lr") == 0.1 / 8
