"""What programs do to parameters, counts and settings, beyond editing the optimizer's dicts."""

import contextlib
import copy
import pickle

import pytest
import torch
from reference import KERNELS, Twins, assert_close, assert_ran, assert_same, plain_loop, reloaded
from torch import nn

import scriptoptim as so


@pytest.fixture(params=KERNELS)
def kernel(request):
    return request.param


def small(count=6):
    return [torch.randn(4) for _ in range(count)]


def both(twins):
    return (twins.ours, twins.params), (twins.theirs, twins.copies)


def test_a_count_moved_through_data_goes_on_counting(kernel):
    param, ones = torch.zeros(2), [torch.ones(2)]
    opt = so.Adam([param], lr=0.1, kernel=kernel)
    opt.step(grads=ones)
    count = opt.state[param]["step"]
    count.data = count.data.clone()
    for _ in range(2):
        opt.step(grads=ones)
    opt.state[param]["exp_avg"] = opt.state[param]["exp_avg"].clone()
    opt.step(grads=ones)
    assert count == opt.state[param]["step"] == 4
    assert_close(param, torch.full([2], -0.4))


def test_the_tensors_of_a_state_dict_are_live(kernel):
    twins = Twins("Adam", small(), kernel)
    for _ in range(3):
        twins.step()
    saved = [opt.state_dict()["state"][1] for opt, _ in both(twins)]
    twins.step()
    for value in (value for entry in saved for value in entry.values()):
        value.data = torch.zeros_like(value)
    twins.run()


@pytest.mark.parametrize("kept", ["nothing", "entry", "values", "count", "state dict"])
def test_a_count_is_followed_however_long_ago_it_was_fetched(kernel, kept):
    opt = so.Adam([param := torch.zeros(2)], kernel=kernel)
    opt.step(grads=[param])
    fetch = {
        "nothing": lambda: opt.state[param]["step"].item(),
        "entry": lambda: opt.state[param].get("step") and opt.state[param],
        "values": lambda: opt.state[param].values(),
        "count": lambda: opt.state[param]["step"],
        "state dict": opt.state_dict,
    }
    held = fetch[kept]()
    for _ in range(40):
        opt.step(grads=[param])
    count = {
        "nothing": fetch["count"],
        "entry": lambda: held["step"],
        "values": lambda: next(iter(held)),
        "count": lambda: held,
        "state dict": lambda: held["state"][0]["step"],
    }[kept]()
    count.data = torch.zeros(())
    for _ in range(3):
        opt.step(grads=[param])
    assert count == opt.module.get_state()["scalars"] == 3


COUNTS = {
    "its own": lambda: torch.tensor(7.0),
    "one of a vector": lambda: torch.tensor([0.0, 7.0])[1],
    "shared with other processes": lambda: torch.tensor(7.0).share_memory_(),
    "an integer": lambda: torch.tensor(7),
}


@pytest.mark.parametrize("kind", COUNTS)
def test_a_programs_count_is_the_count_from_then_on(kernel, kind):
    twins = Twins("Adam", small(), kernel)
    twins.run()
    counts = [COUNTS[kind]() for _ in "ab"]
    storage = None if kind == "its own" else counts[0].untyped_storage()
    for (opt, params), count in zip(both(twins), counts, strict=True):
        opt.state[params[1]]["step"] = count
    for later in range(3):
        for _ in range(3):
            twins.step()
        assert counts[0] == counts[1] == (10, 5, 5)[later]
        for (opt, params), count in zip(both(twins), counts, strict=True):
            assert opt.state[params[1]]["step"] is count
            count.fill_(2)
            opt.add_param_group({"params": [torch.ones(1)]})
    assert storage is None or counts[0].untyped_storage() is storage
    for param, wanted in zip(twins.params, twins.copies, strict=True):
        assert_close(param, wanted)


@pytest.mark.parametrize("whole", [False, True])
def test_one_count_for_two_parameters_is_refused(kernel, whole):
    twins = Twins("Adam", small(), kernel)
    twins.run()
    state, (first, second, *_) = twins.ours.state, twins.params
    old = state[second]
    state[second] = state[first] if whole else {**old, "step": state[first]["step"]}
    for _ in range(2):
        with pytest.raises(ValueError, match=r"parameter 1 .*give (it|each) a (copy|clone)"):
            twins.ours.step()
    state[second] = old
    twins.run()


def tie_parameters(opt, params):
    params[1].data = params[4].data


def tie_halves_of_parameters(opt, params):
    flat = torch.ones(6)
    params[1].data, params[4].data = flat[:4], flat[2:]


def tie_state(opt, params):
    opt.state[params[1]]["exp_avg"] = opt.state[params[4]]["exp_avg"]


def tie_state_through_data(opt, params):
    opt.state[params[1]]["exp_avg"].data = opt.state[params[4]]["exp_avg"].data


@pytest.mark.parametrize("tie", [tie_parameters, tie_halves_of_parameters, tie_state, tie_state_through_data])
@pytest.mark.parametrize("name", ["Adam", "NAdam"])
def test_tensors_that_come_to_share_memory_are_stepped_in_turn(kernel, name, tie):
    twins = Twins(name, small(), kernel, lr=0.1, weight_decay=0.5)
    twins.run()
    twins.step()
    for opt, params in both(twins):
        tie(opt, params)
    twins.overlapping = 2
    twins.run()
    twins.params, twins.ours = copy.deepcopy((twins.params, twins.ours))
    twins.run()
    module = reloaded(twins.ours, "portable")
    for _ in range(3):
        twins.step_theirs(grads := twins.gradients())
        module.step(grads)
    for param, wanted in zip(module.params(), twins.copies, strict=True):
        assert_close(param, wanted)


def test_binding_one_tensor_twice(kernel):
    module, params = reloaded(so.SGD(small(), lr=1.0, kernel=kernel), kernel), list(torch.zeros(6, 4))
    params[4] = params[1].detach()
    module.bind(params)
    for _ in range(3):
        module.step([torch.ones(4)] * 6)
    assert [param[0] for param in params] == [-3, -6, -3, -3, -6, -3]


@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9, "dampening": 0.5}), ("NAdam", {})])
def test_a_parameter_listed_twice_is_stepped_twice(kernel, name, options):
    twins = Twins(name, small(), kernel, lr=0.1, **options)
    with pytest.warns(UserWarning, match="duplicate"):
        twins.ours = type(twins.ours)([*twins.params, twins.params[1]], lr=0.1, kernel=kernel, **options)
    twins.theirs.param_groups[0]["params"].append(twins.copies[1])
    twins.overlapping = 2
    if name == "SGD":  # torch starts the momentum twice, having looked the buffers up beforehand.
        for opt, params in both(twins):
            opt.state[params[1]]["momentum_buffer"] = torch.ones(4)
    twins.run()
    twins.ours.load_state_dict(twins.theirs.state_dict())
    twins.run()
    twins.params, twins.ours = pickle.loads(pickle.dumps((twins.params, twins.ours)))
    twins.run()
    module = reloaded(twins.ours, kernel)
    for _ in range(3):
        twins.step_theirs(grads := twins.gradients())
        module.step([*grads, grads[1]])
        module.set_state(module.get_state())
    assert_close(module.params()[1], twins.copies[1])


def test_a_parameter_listed_twice_counts_once_in_the_norm(kernel):
    param = torch.zeros(())
    with pytest.warns(UserWarning, match="duplicate"):
        opt = so.SGD([param, param], lr=1.0, max_grad_norm=1.0, kernel=kernel)
    for _ in range(3):
        opt.step(grads=[torch.tensor(2.0)] * 2)
    assert param.item() == pytest.approx(-6, rel=1e-5)


def fit(model, opt, kernel=None):
    for step in range(3):
        opt.zero_grad()
        model(torch.full([2, 3], step + 1.0, dtype=model[0].bias.dtype)).square().sum().backward()
        opt.step()
        if kernel:
            assert_ran(opt, kernel, [param.grad for param in opt.param_groups[0]["params"]])
    return list(model.parameters())


@pytest.mark.parametrize("name", ["Adam", "Adagrad"])
@pytest.mark.parametrize("early", [False, True])
def test_lazy_modules(kernel, name, early):
    model, unused = nn.Sequential(nn.LazyLinear(2)), nn.LazyLinear(1)
    opt = getattr(so, name)([*model.parameters(), *unused.parameters()], kernel=kernel)
    if early:
        assert not opt.state_dict()["state"]
    model(torch.ones(1, 3))
    other = copy.deepcopy(model)
    torch.testing.assert_close(fit(model, opt, kernel), fit(other, plain_loop(name, other.parameters())))


@contextlib.contextmanager
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def test_torch_may_swap_the_parameters(kernel):
    def run(make, kernel=None):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
        opt, start = make(model.parameters()), copy.deepcopy(model.state_dict())
        with swapping():
            model.load_state_dict(start)
            fit(model, opt, kernel)
            model.load_state_dict(start)
            fit(model, opt, kernel)
            if kernel:
                job = reloaded(opt, kernel, model=model, loss=nn.MSELoss())
                assert_same(job.params(), list(model.parameters()))
            fit(model, opt, kernel)
            model.double()
            opt.load_state_dict(opt.state_dict())
            return fit(model, opt, kernel)

    ours = run(lambda params: so.Adam(params, kernel=kernel), kernel)
    torch.testing.assert_close(ours, run(torch.optim.Adam), rtol=1e-5, atol=1e-6)


def test_parameters_may_leave_the_meta_device(kernel, monkeypatch):
    monkeypatch.setenv("SCRIPTOPTIM_KERNEL", "auto" if kernel == "native" else kernel)
    model, other = nn.Sequential(nn.Linear(3, 2, device="meta")), nn.Sequential(nn.Linear(3, 2))
    with swapping():
        opt = so.Adam(model.parameters())
        model.to_empty(device="cpu").load_state_dict(other.state_dict())
    torch.testing.assert_close(fit(model, opt, kernel), fit(other, torch.optim.Adam(other.parameters())))


@pytest.mark.parametrize("name", ["Adam", "Adagrad"])
@pytest.mark.parametrize("what", ["first step", "new group", "set_state", "loaded first step"])
def test_what_is_made_in_inference_mode_is_stepped_outside(kernel, name, what):
    twins = Twins(name, [{"params": small()}, {"params": small()}], kernel)
    grads, opt = twins.gradients(), twins.ours
    if what == "new group":
        late = opt.param_groups.pop()
        opt.step(grads=[None] * 6)
    module = reloaded(opt, kernel) if what == "loaded first step" else None
    with torch.inference_mode():
        if what == "new group":
            opt.add_param_group(late)
        module.step(grads) if module else opt.step(grads=grads)
        if what == "set_state":
            opt.module.set_state(opt.module.get_state())
    twins.step_theirs(grads)
    if module is None:
        opt.state[twins.params[-1]]["exp_avg" if name == "Adam" else "sum"].mul_(1)
        twins.run()
        return
    for _ in range(3):
        twins.step_theirs(grads := twins.gradients())
        module.step(grads)
    torch.testing.assert_close(module.params(), twins.copies)


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize(
    ("of_param", "of_grad"),
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.bfloat16, torch.float16)],
)
def test_a_gradient_may_have_another_precision(kernel, of_param, of_grad, limit):
    params = [torch.randn(size).to(of_param) for size in (4, 4, 4, 4, 4, 5000)]
    twins = Twins("Adam", params, kernel, own={"master_weights": True, "max_grad_norm": limit}, lr=0.1)
    module = twins.ours.module
    for step in range(6):
        module = reloaded(module, kernel) if step == 3 else module
        grads = [torch.randn(param.shape).to(of_param if step == 1 else of_grad) for param in params]
        norm = torch.cat(grads).float().norm()
        twins.step_theirs([grad.float() / (1 if limit is None else norm) for grad in grads])
        if step == 0:
            for param, grad in zip(params, grads, strict=True):
                param.grad_dtype, param.grad = of_grad, grad
            twins.ours.step()
        else:
            module.step(grads)
        assert_ran(module, kernel, grads)
    state = module.get_state()
    for index, (param, wanted) in enumerate(zip(module.params(), twins.copies, strict=True)):
        assert_close(state.get(f"state.{index}.master_param", param), wanted)


@pytest.mark.parametrize(
    "setting",
    [
        {"max_grad_norm": 2.0},
        {"master_weights": True},
        {"skip_nonfinite": True},
        {"schedule": so.schedules.StepLR(1)},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_group_cannot_have_settings_of_its_own(setting):
    param, refusal = torch.zeros(()), f"{next(iter(setting))} holds for all groups together"
    with pytest.raises(ValueError, match=refusal):
        so.SGD([{"params": [param], **setting}], kernel="portable")
    so.SGD([{"params": [param], **setting}], kernel="portable", **setting)
    opt = so.SGD([{"params": [param], "schedule": "a note"}], kernel="portable")
    with pytest.raises(ValueError, match=refusal):
        opt.add_param_group({"params": [torch.ones(1)], **setting})
    opt.param_groups[0].update(setting)
    with pytest.raises(ValueError, match=refusal):
        opt.step(grads=[torch.ones(())])
    assert (param, len(opt.param_groups)) == (0, 1)


def test_settings_may_be_assigned_or_say_why_not(kernel):
    param, four = torch.zeros(()), [torch.tensor(4.0)]
    opt = so.SGD([param], lr=1.0, kernel=kernel)
    opt.step(grads=four)
    opt.max_grad_norm = 2.0
    opt.step(grads=four)
    opt.max_grad_norm /= 2
    opt.skip_nonfinite = True
    opt.step(grads=[torch.tensor(torch.nan)])
    for other in (reloaded(opt, kernel), copy.deepcopy(opt).module):
        other.step(four)
        assert other.params()[0].item() == pytest.approx(-7)
    with pytest.raises(ValueError, match="must be above 0"):
        opt.max_grad_norm = -1
    for name, value in [("master_weights", True), ("schedule", so.schedules.StepLR(1))]:
        with pytest.raises(AttributeError, match=f"{name} is fixed"):
            setattr(opt, name, value)
    assert (opt.max_grad_norm, opt.master_weights) == (1, False)


def test_muons_unclamped_rate():
    """By hand, since torch has it only from 2.14: the original's, times the root of a wide matrix's ratio."""
    grad, moves = torch.randn(2, 8), []
    for way in ("original", "spectral_unclamped"):
        opt = so.Muon([param := torch.zeros(2, 8)], lr=1.0, weight_decay=0.0, adjust_lr_fn=way)
        for _ in range(3):
            opt.step(grads=[grad])
        moves.append(param)
    assert_close(moves[1], moves[0] / 2)
    opt.module.set_option(0, "spectral_unclamped", 0.0)
    assert opt.param_groups[0]["adjust_lr_fn"] == "original"


def test_adafactor_on_bf16_is_torchs_given_the_epsilon_of_bf16():
    ours, theirs = torch.zeros(8, dtype=torch.bfloat16), torch.zeros(8, dtype=torch.bfloat16)
    opts = (
        so.Adafactor([ours], eps=(torch.finfo(torch.bfloat16).eps, 1e-3)),
        plain_loop("Adafactor", [theirs]),
    )
    ours.grad = theirs.grad = torch.full_like(ours, 1e-4)
    for opt in opts * 3:
        opt.step()
    torch.testing.assert_close(ours, theirs, rtol=2e-2, atol=0)
