"""Holds every rule in `BUILT_IN` to torch.optim's plain loop, or to its own reference."""

import inspect

import pytest
import torch
from reference import (
    DEVICES,
    HINTS,
    NATIVE,
    RULES,
    TORCHS,
    VARIED,
    Twins,
    assert_close,
    assert_ran,
    assert_same,
    cases,
    described,
    flat_state,
    pairs,
    plain_loop,
    reloaded,
)
from targets import no_waiting

from scriptoptim._optim import BUILT_IN

STEPS = 22
# The portable kernel packs small tensors, but only four or more that step together.
SMALL = [(3, 4), (7,), (2, 3, 5), (67,), (1,), (), (5, 1), (16, 8)]
# One that is too large for a pack, and one that is shared among threads.
LARGE = [(1001, 5), (44001, 3)]
# Our own, held to values worked by hand in test_recipe.py, or tested in test_new_rules.py.
EXTRA = {
    "Adagrad": {"warmup_lr_multiplier", "warmup_num_iters", "coalesce_grad", "capturable"},
    "SGD": {"capturable"},
    "Adafactor": {"capturable"},
    "AdamW": {"cautious", "caution", "cautious_weight_decay"},
    "Muon": {"stacked", "cautious_weight_decay"},
    "NorMuon": {"cautious_weight_decay"},
    "Lion": {"cautious_weight_decay"},
    "SOAP": {"merge_dims", "precondition_1d"},
    "Prodigy": {"slice_p", "fsdp_in_use"},
}
if "maximize" not in inspect.signature(torch.optim.LBFGS).parameters:
    EXTRA["LBFGS"] = {"maximize"}
# torch 2.16 refuses these, which 2.13 takes. Programs that pass them to us keep working.
STILL_TAKEN = {
    "SGD": [{"dampening": -1.0}, {"dampening": 2.0}],
    "RMSprop": [{"alpha": 2.0}],
    "Rprop": [{"step_sizes": sizes} for sizes in [(-1.0, 50), (1e-6, -1.0), (1e-6, 0.0)]],
    "ASGD": [{"lambd": -1.0}, {"alpha": -1.0}],
}


def make_params(name, shapes, device="cpu", dtypes=(torch.float32, torch.float64)):
    if name in ("Muon", "NorMuon", "SOAP"):
        shapes = [shape for shape in shapes if len(shape) == 2 and shape[0] < 2000]  # bf16 products are slow.
    if name == "SparseAdam":
        shapes = [shape for shape in shapes if shape]
    return [torch.randn(shape, dtype=dtype, device=device) for dtype in dtypes for shape in shapes]


def with_gaps(grads, step):
    """Some parameters start late or miss a step, and in one step all do."""
    missing = {0: [0], 1: [0], 5: [1, -1], 6: [1], 9: range(len(grads)), 14: [-1]}.get(step % STEPS, [])
    for index in missing:
        grads[index] = None
    return grads


def on_devices(name, *values, label="", main=True):
    """The stand-in GPU is slow, so it takes only the main cases of some rules."""
    title = "-".join([name, *(value for value in values if isinstance(value, str)), label]).strip("-")
    marks = [pytest.mark.gpu] + [pytest.mark.slow] * (not main or name not in (*VARIED, "SGD", "Muon"))
    yield pytest.param(name, *values, "cpu", id=f"{title}-cpu")
    yield pytest.param(name, *values, "cuda", id=f"{title}-cuda", marks=marks)


@pytest.mark.parametrize(
    ("name", "kernel", "options", "device"),
    [
        case
        for name, kernel in pairs(RULES)
        for options in cases(name)
        for case in on_devices(
            name, kernel, options, label=",".join(options) or "defaults", main=options == cases(name)[-1]
        )
    ],
)
def test_options(name, kernel, options, device):
    twins = Twins(name, make_params(name, SMALL, device), kernel, **options)
    # A late parameter's first step of SOAP is in its own gradient's eigenvectors, where all but the diagonal
    # is rounding noise. With a tiny eps, the last bit of that gradient then decides the reference's own step.
    may_start_late = name != "SOAP" or "eps" in options
    for step in range(STEPS):
        grads = with_gaps(twins.gradients(), step) if may_start_late or step > 1 else twins.gradients()
        before = [None if grad is None else grad.clone() for grad in grads]
        twins.step(grads)
        assert_same(grads, before)
        if step in (0, 2, STEPS - 1):
            twins.check()
    assert described(twins.ours.module)["steps"] == STEPS


@pytest.mark.parametrize(
    ("name", "kernel", "device"),
    [case for name, kernel in pairs(RULES) for case in on_devices(name, kernel, main=kernel == "portable")],
)
def test_groups_before_and_after_save_and_load(name, kernel, device):
    groups = [{"params": make_params(name, SMALL, device, [torch.float32]), **case} for case in cases(name)]
    for group in (groups[0], groups[-1]):
        group["params"] += make_params(name, LARGE, device, [torch.float32])
    if name == "Adagrad":  # torch ignores a group's own first value.
        del groups[-1]["initial_accumulator_value"]
    twins = Twins(name, groups, kernel)
    for step in range(4):
        twins.step(with_gaps(twins.gradients(), step + STEPS - 3))
    twins.check()

    module = reloaded(twins.ours, kernel)
    for step in range(STEPS):
        grads = with_gaps(twins.gradients(), step)
        twins.step_theirs(grads)
        assert module.step(grads)
        assert_ran(module, kernel, grads)
    state = module.get_state()
    for index, (param, copy) in enumerate(zip(module.params(), twins.copies, strict=True)):
        assert_close(param, copy, f"parameter {index}")
        for key, value in flat_state(twins.theirs.state[copy]).items():
            if key not in ("step", "mu_product", "eta", "mu", "kahan_comp", "eps_sq", "mean_square"):
                assert_close(state[f"state.{index}.{key}"].view_as(value), value, f"{key} {index}")
    assert described(module)["steps"] == 4 + STEPS


@pytest.mark.parametrize(
    ("name", "device"),
    [case for name in NATIVE if name != "SparseAdam" for case in on_devices(name, main=name == "Adagrad")],
)
def test_tensors_that_are_cut_into_blocks(name, device):
    rows = 1601 if device == "cpu" else 101_401  # A little over one block.
    params = [torch.randn(rows, 331, device=device), torch.randn(rows, 333, device=device)[:, 1:-1]]
    Twins(name, params, "portable", **cases(name)[-1]).run()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", [name for name in RULES if name not in ("SparseAdam", "Prodigy")])
def test_a_plain_step_does_not_synchronise(name):
    """test_cuda_costs.py has Prodigy, which waits once for its step size."""
    twins = Twins(name, make_params(name, SMALL + LARGE, "cuda"), "portable", **cases(name)[-1])
    twins.run()
    with no_waiting():
        for _ in range(3):
            twins.ours.step()


def signature(kind):
    parameters = inspect.signature(kind).parameters.values()
    return {p.name: (p.kind, p.default) for p in parameters if p.kind != p.VAR_KEYWORD}


@pytest.mark.parametrize("name", [*TORCHS, "LBFGS"])
def test_signature_and_defaults_are_torchs(name):
    ours, theirs = signature(BUILT_IN[name]), signature(getattr(torch.optim, name))
    extra = EXTRA.get(name, set())
    assert [item for item in ours.items() if item[0] not in extra] == list(theirs.items())
    assert all(ours[key][0] == inspect.Parameter.KEYWORD_ONLY for key in extra)
    params = [torch.ones(2, 2)]
    defaults = BUILT_IN[name](params, kernel="portable").defaults
    assert {k: v for k, v in defaults.items() if k not in extra} == getattr(torch.optim, name)(
        params
    ).defaults


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_option_has_a_case(name):
    options = signature(BUILT_IN[name])
    tried = {key for case in cases(name) for key, value in case.items() if value != options[key][1]}
    tried |= {"maximize"} if name == "LBFGS" else set()  # In test_lbfgs.py, since older torches lack it.
    assert options.keys() - tried - HINTS - EXTRA.get(name, set()) == {"params"}


def doubtful_values(default):
    if isinstance(default, tuple):
        return [
            (*default[:i], value, *default[i + 1 :])
            for i in range(len(default))
            for value in (-1.0, 0.0, 1.0)
        ]
    return [True] if isinstance(default, bool) else [-1.0, 0.0, 0.5, 2.0]


def outcome(make):
    try:
        make()
    except Exception as error:
        return type(error)
    return None


@pytest.mark.parametrize("name", [*TORCHS, "LBFGS"])
def test_refuses_what_torch_refuses_with_the_same_type(name):
    def matrix():
        return [torch.ones(2, 2)]

    shared = matrix()
    trials = [
        (matrix, {"lr": torch.ones(2)}),
        (matrix, {"no_such_option": 1}),
        (list, {}),
        (lambda: torch.ones(2, 2), {}),
        (lambda: [1.0], {}),
        (lambda: [torch.ones(2, 2, requires_grad=True) * 2], {}),
        (lambda: [{"params": set(matrix())}], {}),
        (lambda: [{"params": shared}, {"params": shared}], {}),
        (lambda: [{"params": matrix()}, {"params": matrix()}], {}),
        (lambda: [torch.ones(2)], {}),
    ]
    for key, (_, default) in signature(getattr(torch.optim, name)).items():
        if isinstance(default, float | int | tuple) and key not in HINTS:
            trials += [(matrix, {key: value}) for value in doubtful_values(default)]
    for params, options in trials:
        wanted = outcome(lambda: plain_loop(name, params(), **options))  # noqa: B023
        found = outcome(lambda: BUILT_IN[name](params(), kernel="portable", **options))  # noqa: B023
        assert found is (None if options in STILL_TAKEN.get(name, []) else wanted), options or params()


@pytest.mark.parametrize("name", [name for name in RULES if name in BUILT_IN])
def test_hints_change_nothing_and_differentiable_is_refused(name):
    hints = HINTS & signature(BUILT_IN[name]).keys()
    for hint in hints - {"differentiable"}:
        twins = Twins(name, make_params(name, SMALL), "portable", own={hint: True})
        twins.run()
        assert twins.ours.param_groups[0][hint] is True
    if "differentiable" in hints:
        with pytest.raises(RuntimeError, match="differentiable=True is not supported"):
            BUILT_IN[name]([torch.ones(2)], differentiable=True)


class Bowl(torch.nn.Module):
    """A convex loss that is not quadratic, with a parameter that it leaves unused."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.ones(shape).double() for shape in SMALL[:4])
        self.unused = torch.nn.Parameter(torch.ones(3).double())

    def forward(self, target):
        flat = torch.cat([weight.reshape(-1) for weight in self.weights])
        return (
            torch.linspace(0.1, 2, flat.numel()).to(flat) * ((flat - target).square() + flat.cos() / 2)
        ).sum()


def step_with_closure(opt, model, target):
    def closure():
        opt.zero_grad()
        loss = model(target)
        loss.backward()
        return loss

    return opt.step(closure)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", cases("LBFGS"), ids=lambda options: ",".join(options) or "defaults")
def test_lbfgs_with_a_closure_and_in_a_loaded_job(options, device):
    model, copy = Bowl().to(device), Bowl().to(device)
    ours = BUILT_IN["LBFGS"](model.parameters(), **options)
    theirs = plain_loop("LBFGS", copy.parameters(), **options)
    assert ours.kernel == "portable"
    target, job = torch.ones(116, dtype=torch.float64, device=device), None
    for step in range(STEPS + 4):
        target = target + 0.05 * torch.randn_like(target)
        if step == STEPS:
            job = reloaded(ours, "portable", model=model)
        found = job.train_step([target]) if job else step_with_closure(ours, model, target)
        torch.testing.assert_close(found.detach(), step_with_closure(theirs, copy, target).detach())
        params = job.params() if job else list(model.parameters())
        torch.testing.assert_close(params, list(copy.parameters()), rtol=1e-6, atol=1e-6)
