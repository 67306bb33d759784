"""What training scripts do with a torch.optim.Optimizer, done to ours and to torch's side by side."""

import copy
import pickle

import pytest
import torch
from reference import KERNELS, Twins, assert_close, assert_same, described, reloaded
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import scriptoptim as so
from scriptoptim._optim import BUILT_IN


@pytest.fixture(params=KERNELS)
def kernel(request):
    return request.param


def small():
    return [torch.randn(3, 2) for _ in range(5)]


SCHEDULERS = {
    "step": lambda opt: lr_scheduler.StepLR(opt, 2, 0.5),
    "lambda": lambda opt: lr_scheduler.LambdaLR(opt, lambda epoch: epoch / 5),
    "one cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.1, total_steps=20),
    "cyclic": lambda opt: lr_scheduler.CyclicLR(opt, 0.01, 0.1, step_size_up=3),
    "sequential": lambda opt: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LinearLR(opt), lr_scheduler.CosineAnnealingLR(opt, 5)], [3]
    ),
    "swa": lambda opt: torch.optim.swa_utils.SWALR(opt, 0.05, anneal_epochs=4),
}


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_torchs_schedulers(kernel, name, scheduler):
    twins = Twins(name, [{"params": small()}, {"params": small(), "lr": 0.03}], kernel, lr=0.1)
    schedulers = [SCHEDULERS[scheduler](opt) for opt in (twins.ours, twins.theirs)]
    for _ in range(10):
        twins.step()
        for each in schedulers:
            each.step()
    twins.check()


def test_a_tensor_as_rate_may_change_in_place(kernel):
    rate, betas = torch.tensor(0.125), (torch.tensor(0.5), torch.tensor(0.75))
    twins = Twins("Adam", small(), kernel, lr=rate, betas=betas)
    for _ in range(4):
        twins.step()
        rate /= 2
        betas[0].add_(0.0625)
    twins.check()
    twins.ours.module.set_option(0, "lr", 0.25)
    assert twins.ours.param_groups[0]["lr"] is rate
    assert rate == 0.25


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_may_skip_the_first_step(kernel, fused, unscale_first):
    params = [param.requires_grad_() for param in small()]
    own = {"fused": fused}
    twins = Twins("SGD", params, kernel, own=own, lr=0.1, momentum=0.9, dampening=0.5)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(6):
        grads = twins.gradients()
        if step in (0, 3):
            grads[-1][0, 0] = torch.inf
        else:
            twins.step_theirs(grads)
        twins.ours.zero_grad()
        scaler.scale(sum((p * g).sum() for p, g in zip(params, grads, strict=True))).backward()
        if unscale_first:
            scaler.unscale_(twins.ours)
        scaler.step(twins.ours)
        scaler.update()
    twins.check()
    assert scaler.get_scale() == 256


def test_hooks_see_unscaled_gradients_and_no_skipped_step(kernel):
    param, seen = torch.ones((), requires_grad=True), []
    opt, scaler = so.SGD([param], kernel=kernel), torch.amp.GradScaler("cpu")
    opt.register_step_pre_hook(lambda *_: seen.append(param.grad.item()))
    for factor in (3.0, torch.inf, 5.0):
        opt.zero_grad()
        scaler.scale(param * factor).backward()
        scaler.step(opt)
        scaler.update()
    assert seen == [3.0, 5.0]


def test_grad_scaler_with_float16_master_weights_and_clipping(kernel):
    param = torch.zeros(4, dtype=torch.float16, requires_grad=True)
    opt = so.SGD([param], lr=1.0, master_weights=True, max_grad_norm=1.0, kernel=kernel)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for size in (2.0, 0.25, 1000.0):  # Clipped to 0.5; left as it is; overflows.
        opt.zero_grad()
        scaler.scale((param.float() * size).sum()).backward()
        scaler.step(opt)
        scaler.update()
    assert param.tolist() == [-0.75] * 4


@pytest.mark.parametrize("name", ["Adam", "Adagrad"])
def test_add_param_group_mid_run(kernel, name):
    twins = Twins(name, small(), kernel)
    twins.run()
    param = torch.randn(4)
    twins.params.append(param)
    twins.copies.append(param.clone())
    twins.ours.add_param_group({"params": param, "lr": 0.5, "note": "late"})
    twins.theirs.add_param_group({"params": twins.copies[-1], "lr": 0.5})
    if name == "Adagrad":  # torch 2.11 makes its state in the constructor only.
        twins.theirs.state.update(torch.optim.Adagrad(twins.copies[-1:]).state)
    twins.run()
    assert [group["params"] for group in described(twins.ours.module)["groups"]] == [5, 1]


def test_a_refused_group_leaves_no_trace(kernel):
    twins = Twins("Adam", small(), kernel)
    twins.run()
    param = torch.ones(2)
    for group in (
        {"params": twins.params[0]},
        {"params": param, "lr": "high"},
        {"params": param, "betas": 1},
    ):
        with pytest.raises(ValueError):
            twins.ours.add_param_group(group)
    assert len(twins.ours.param_groups) == 1
    twins.run()


NAMESAKES = [name for name in BUILT_IN if hasattr(torch.optim, name)]


@pytest.mark.parametrize("name", NAMESAKES)
def test_each_is_an_instance_of_its_namesake(name):
    namesakes = [
        other for other in NAMESAKES if issubclass(getattr(torch.optim, name), getattr(torch.optim, other))
    ]
    assert [
        other for other in NAMESAKES if issubclass(BUILT_IN[name], getattr(torch.optim, other))
    ] == namesakes


def test_named_parameters():
    model = torch.nn.Linear(2, 2)
    opt = so.SGD(model.named_parameters(), kernel="portable")
    opt.add_param_group({"params": [('a "b"\\\n\x01é', torch.ones(1))]})
    assert opt.state_dict()["param_groups"][0]["param_names"] == ["weight", "bias"]
    assert described(opt.module)["names"] == ["weight", "bias", 'a "b"\\  é']
    with pytest.raises(ValueError, match=r"^gradient 1 \(bias\) has shape \[3\], but the parameter"):
        opt.step(grads=[None, torch.ones(3), None])


def test_a_closure_runs_with_gradients_on_and_its_loss_is_returned(kernel):
    param = torch.ones((), requires_grad=True)
    opt = so.SGD([param], lr=0.25, kernel=kernel)

    def closure():
        opt.zero_grad()
        (loss := param * param).backward()
        return loss

    with torch.no_grad():
        assert [opt.step(closure).item(), opt.step(closure=closure).item()] == [1.0, 0.25]
    assert opt.step() is None


def test_functional_steps_ignore_grad(kernel):
    param = torch.zeros(())
    param.grad = torch.tensor(100.0)
    opt = so.SGD([param], lr=1.0, kernel=kernel)
    opt.step(grads=(torch.ones(()),))
    for wrong in (torch.ones(1), [1.0], {param: param.grad}):
        with pytest.raises(TypeError, match="must be a"):
            opt.step(grads=wrong)
    assert (param.item(), param.grad.item()) == (-1.0, 100.0)


def step_events(base, subclassing):
    events, param = [], torch.zeros(())
    param.grad = torch.ones(())

    class Inheriting(base):
        pass

    class Overriding(base):
        @torch.no_grad()
        def step(self, closure=None):
            events.append("override")
            return super().step(closure)

    opt = {"none": base, "inherits": Inheriting, "overrides": Overriding}[subclassing]([param], lr=1.0)

    def note(name):
        return lambda hooked, args, kwargs: events.append((name, hooked is opt, len(args), param.item()))

    with (
        register_optimizer_step_pre_hook(note("global pre")),
        register_optimizer_step_post_hook(note("global post")),
        opt.register_step_pre_hook(note("pre")),
        opt.register_step_post_hook(note("post")),
    ):
        opt.step()
        opt.step(lambda: events.append("closure"))
    with opt.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": lambda: "swapped"})):
        events.append(opt.step())
    opt.step()
    return events


@pytest.mark.parametrize("subclassing", ["none", "inherits", "overrides"])
def test_step_hooks_run_once_and_in_torchs_order(subclassing):
    # A class of torch's that has never been instantiated has no hooks of its own to run a second time.
    unhooked = getattr(torch.optim.SGD.step, "hooked", False) and torch.optim.SGD.step.__wrapped__
    theirs = type("SGD", (torch.optim.SGD,), {"step": unhooked or torch.optim.SGD.step})
    assert step_events(so.SGD, subclassing) == step_events(theirs, subclassing)


def state_dict_events(kind):
    events, opt = [], kind([torch.ones(1)], lr=1.0)

    def edit(_, state_dict):
        events.append(sorted(state_dict))
        return {**state_dict, "param_groups": [{**state_dict["param_groups"][0], "lr": 0.5}]}

    opt.register_state_dict_pre_hook(lambda opt: opt.param_groups[0].update(lr=2.0))
    opt.register_state_dict_post_hook(lambda _, state_dict: {**state_dict, "extra": 1})
    opt.register_load_state_dict_pre_hook(edit)
    opt.register_load_state_dict_post_hook(lambda opt: events.append(opt.param_groups[0]["lr"]))
    opt.register_load_state_dict_post_hook(lambda _: events.append("first"), prepend=True)
    saved = opt.state_dict()
    opt.load_state_dict(saved)
    return events, saved


def test_state_dict_hooks():
    assert state_dict_events(so.SGD) == state_dict_events(torch.optim.SGD)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_profiler_sees_torchs_labels(kernel):
    opt = so.Adam(small(), kernel=kernel)
    with torch.autograd.profiler.profile() as profile:
        opt.zero_grad()
        opt.step()
    names = {event.name for event in profile.function_events}
    assert {"Optimizer.step#Adam.step", "Optimizer.zero_grad#Adam.zero_grad"} <= names


def test_zero_grad():
    used, unused = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    opt = so.SGD([used, unused], kernel="portable")
    used.sum().backward()
    grad = used.grad
    opt.zero_grad(set_to_none=False)
    assert used.grad is grad
    assert (grad.tolist(), unused.grad) == ([0.0, 0.0], None)
    opt.zero_grad()
    assert used.grad is None


@pytest.mark.parametrize("name", ["SGD", "NAdam", "Adagrad", "SparseAdam"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_goes_on_alone(kernel, name, clone):
    options = {"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {}
    twins = Twins(name, small(), kernel, own={"max_grad_norm": 1e6}, **options)
    twins.run()
    original = twins.ours
    before = copy.deepcopy((original.param_groups[0]["params"], original.state_dict()["state"]))
    twins.params, twins.ours = clone((twins.params, original))
    twins.run()
    assert_same((original.param_groups[0]["params"], original.state_dict()["state"]), before)
    assert type(twins.ours) is type(original)
    facts = described(twins.ours.module)
    assert (facts["kernel"], facts["steps"], facts["max_grad_norm"]) == (kernel, 6, 1e6)


def test_a_copy_keeps_its_place_in_the_schedule(kernel):
    opt = so.SGD([torch.ones(1)], lr=1.0, schedule=so.schedules.StepLR(2, 0.5), kernel=kernel)
    for _ in range(3):
        opt.step()
    other = copy.deepcopy(opt)
    rates = [other.param_groups[0]["lr"]]
    other.step()
    assert [*rates, other.param_groups[0]["lr"], opt.param_groups[0]["lr"]] == [0.5, 0.25, 0.5]


def test_built_in_inference_mode_and_stepped_outside(kernel):
    params = small()
    with torch.inference_mode():
        opt = so.Adagrad(params, kernel=kernel)
    for _ in range(3):
        opt.step(grads=[torch.ones(3, 2)] * 5)
    assert opt.state[params[0]]["step"] == 3


def test_some_steps_in_inference_mode(kernel):
    twins = Twins("Adam", small(), kernel)
    for inference in (False, True, True, False, True, False):
        grads = twins.gradients()
        twins.ours.module.bind(twins.ours.module.params())  # So that some plans are made in that mode.
        with torch.inference_mode(inference):
            twins.ours.step(grads=grads)
        twins.ours.step(grads=grads)
        for _ in range(2):
            twins.step_theirs(grads)
    twins.check()

    module = reloaded(twins.ours, kernel)
    for inference in (True, False, True, False):
        twins.step_theirs(grads := twins.gradients())
        with torch.inference_mode(inference):
            module.step(grads)
    for param, wanted in zip(module.params(), twins.copies, strict=True):
        assert_close(param, wanted)


def test_another_default_device(kernel):
    params, grads = small(), small()
    wanted = [param - 0.3 * grad.sign() for param, grad in zip(params, grads, strict=True)]
    with torch.device("meta"):
        opt = so.Adam(params, lr=0.1, kernel=kernel)
        for _ in range(3):
            opt.step(grads=grads)
            opt.load_state_dict(opt.state_dict())
    torch.testing.assert_close(params, wanted)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch")
def test_a_compiled_training_step():
    twins = Twins("Adam", small(), "portable")
    step = torch.compile(lambda grads: twins.ours.step(grads=grads), backend="eager")
    for _ in range(3):
        twins.step_theirs(grads := twins.gradients())
        step(grads)
    twins.check()


def step_three_times(opts):
    for opt in opts:
        for _ in range(3):
            opt.step(grads=[torch.ones(3, 2)] * 5)


def test_share_memory_across_processes():
    all_twins = [Twins("Adagrad", [p.share_memory_() for p in small()], k, lr_decay=0.5) for k in KERNELS]
    opts = [twins.ours for twins in all_twins]
    step_three_times(opts)
    for opt in opts:
        opt.share_memory()
    child = torch.multiprocessing.get_context("spawn").Process(target=step_three_times, args=(opts,))
    child.start()
    child.join(200)
    child.kill()
    assert child.exitcode == 0
    assert [opt.state[opt.param_groups[0]["params"][4]]["step"] for opt in opts] == [6, 6]
    step_three_times(opts)
    for twins in all_twins:
        for _ in range(9):
            twins.step_theirs([torch.ones(3, 2)] * 5)
        twins.check()


def test_the_module_and_the_optimizer_share_both_ways(kernel):
    twins = Twins("Adam", small(), kernel)
    opt, module = twins.ours, twins.ours.module
    assert all(a is b for a, b in zip(module.params(), twins.params, strict=True))

    def step_module():
        twins.step_theirs(grads := twins.gradients())
        module.step(grads)

    step_module()
    twins.check()
    module.set_option(0, "beta1", 0.5)
    twins.theirs.param_groups[0]["betas"] = (0.5, 0.999)
    assert opt.param_groups[0]["betas"] == (0.5, 0.999)
    twins.run()

    for each in (opt, twins.theirs):
        each.param_groups[0]["lr"] = 0.25
    assert opt.module.get_option(0, "lr") == 0.25
    saved, theirs = module.get_state(), copy.deepcopy(twins.theirs.state_dict())
    step_module()
    module.set_state(saved)
    twins.theirs.load_state_dict(theirs)
    twins.check()
    twins.run()
    assert_close(module.get_state()["state.0.exp_avg"], twins.theirs.state[twins.copies[0]]["exp_avg"])
