"""Compact state through checkpoints, artifacts and edits, and the memory that it takes on the way."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from narrow import KERNELS, expanded, state_bytes
from reference import (
    RULES,
    assert_ran,
    assert_same,
    build,
    cases,
    gradient,
    params_of,
    reloaded,
    sparse_gradient,
)

import scriptoptim as so

kernels = pytest.mark.parametrize("kernel", KERNELS)
BF16 = torch.bfloat16
COMPACT = {"state_dtype": "8bit", "stochastic_rounding": True}
FORMATS = [None, torch.float32, BF16, "8bit"]


def weights(dtype=BF16):
    torch.manual_seed(1)
    return [torch.randn(shape).to(dtype) for shape in [(100, 50), (7, 3)]]


def fit(opt, steps):
    params = params_of(opt) if isinstance(opt, so.Optimizer) else opt.params()
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        opt.step(grads=[torch.randn(param.shape, generator=generator).to(param.dtype) for param in params])
    return params


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@kernels
@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {}), ("SGD", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5}), ("Muon", {})],
)
def test_a_resumed_run_draws_the_same_bits(kernel, name, options):
    """SGD and Muon show no count, and plain SGD no state."""
    kernel = "portable" if name == "Muon" else kernel
    opt = build(name, weights(), lr=1e-3, **options, **COMPACT, kernel=kernel)
    fit(opt, range(3))
    later = build(name, [param.clone() for param in params_of(opt)], **COMPACT, kernel=kernel)
    later.load_state_dict(through_a_file(opt.state_dict()))
    assert [entry.keys() for entry in later.state.values()] == [entry.keys() for entry in opt.state.values()]
    rewound = reloaded(opt, kernel)
    rewound.bind([param.clone() for param in params_of(opt)])
    state = rewound.get_state()
    fit(rewound, [9])
    rewound.set_state(state)
    rewound.bind([param.clone() for param in params_of(opt)])
    copies = [later, copy.deepcopy(opt), pickle.loads(pickle.dumps(opt)), reloaded(opt, kernel), rewound]
    wanted = fit(opt, range(3, 6))
    for other in copies:
        assert_same(fit(other, range(3, 6)), wanted)
        assert_ran(other, kernel, wanted)


def test_replacing_sgds_momentum_does_not_repeat_the_bits():
    opts = [so.SGD(weights(), momentum=0.9, stochastic_rounding=True, kernel="portable") for _ in range(2)]
    for step in range(3):
        assert_same(*(fit(opt, [step]) for opt in opts))
        for entry in opts[0].state.values():
            entry["momentum_buffer"] = entry["momentum_buffer"].clone()


def test_checkpoints_and_artifacts_stay_compact():
    opt = so.AdamW([param := torch.zeros(500, 400, dtype=BF16)], **COMPACT, kernel="portable")
    fit(opt, [0])
    torch.save(opt.state_dict(), saved := io.BytesIO())
    assert saved.tell() < 2 * 1.13 * param.numel()
    assert len(pickle.dumps(opt)) < (2 + 2 * 1.13) * param.numel()
    state = reloaded(opt, "portable").get_state()
    assert state_bytes(state) < 2 * 1.13 * param.numel()


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("old", FORMATS, ids=str)
def test_any_form_loads_into_any_other(dtype, old):
    source = so.AdamW(weights(dtype), lr=0.5, state_dtype=old, kernel="portable")
    fit(source, range(3))
    wanted = expanded(source)
    for new in FORMATS:
        native, loaded, artifact = (
            so.AdamW(weights(dtype), state_dtype=new, kernel="portable") for _ in "abc"
        )
        fit(native, [0])
        loaded.load_state_dict(through_a_file(source.state_dict()))
        artifact.module.set_state(source.module.get_state())
        for opt in loaded, artifact:
            assert (opt.param_groups[0].get("state_dtype"), opt.param_groups[0]["lr"]) == (new, 0.5)
            for found, own in zip(opt.state.values(), native.state.values(), strict=True):
                assert {key: value.dtype for key, value in found.items()} == {
                    k: v.dtype for k, v in own.items()
                }
            error = 0.0 if new == old else 2**-3 if new == "8bit" else 2**-8
            for key, value in expanded(opt).items():
                floor = error * 2**-13 * wanted[key].abs().max().item()
                torch.testing.assert_close(value.double(), wanted[key].double(), rtol=error, atol=floor)
            fit(opt, [3])


@pytest.mark.parametrize(
    ("dtype", "wide"), [(torch.float32,) * 2, (BF16, BF16), (torch.float16, torch.float32)]
)
@pytest.mark.parametrize("state_dtype", [BF16, "8bit"])
def test_the_expanded_form_is_torchs(dtype, wide, state_dtype):
    ours = so.AdamW(weights(dtype), state_dtype=state_dtype, stochastic_rounding=True, kernel="portable")
    fit(ours, range(3))
    saved, theirs = ours.state_dict(expand=True), torch.optim.AdamW([p.float() for p in params_of(ours)])
    assert saved["param_groups"] == theirs.state_dict()["param_groups"]
    assert list(saved["state"][0]) == ["step", "exp_avg", "exp_avg_sq"]
    assert saved["state"][0]["exp_avg_sq"].dtype == wide
    theirs.load_state_dict(copy.deepcopy(saved))
    for param, other in zip(params_of(ours), params_of(theirs), strict=True):
        param.grad, other.grad = torch.ones_like(param), torch.ones_like(other)
    ours.step()
    theirs.step()
    for param, other in zip(params_of(ours), params_of(theirs), strict=True):
        torch.testing.assert_close(param.float(), other, rtol=2 * torch.finfo(dtype).eps, atol=1e-6)


def test_torch_cannot_take_codes_for_values():
    ours, theirs = so.Adam(weights(), **COMPACT, kernel="portable"), torch.optim.Adam(weights())
    fit(ours, [0])
    theirs.load_state_dict(ours.state_dict())
    for param in params_of(theirs):
        param.grad = torch.ones_like(param)
    with pytest.raises(KeyError, match="exp_avg"):
        theirs.step()
    with pytest.raises(ValueError, match=r"'exp_avg_codes' has dtype torch.bfloat16, but must be int8"):
        ours.load_state_dict(theirs.state_dict())


def test_the_defaults_add_no_keys():
    ours = so.AdamW(weights(), state_dtype=None, stochastic_rounding=None, kernel="portable")
    assert ours.state_dict() == ours.state_dict(expand=True) == torch.optim.AdamW(weights()).state_dict()
    fit(ours, [0])
    assert ours.state_dict(expand=True)["state"][0]["exp_avg"] is ours.state[params_of(ours)[0]]["exp_avg"]


@kernels
def test_a_group_changes_its_format_between_steps(kernel):
    opt, reference = (so.Adam(weights(torch.float32), kernel=kernel) for _ in range(2))
    group, param = opt.param_groups[0], params_of(opt)[0]
    forms = [("8bit", torch.int8), (BF16, BF16), ("8bit", torch.int8), (None, torch.float32), (BF16, BF16)]
    for step, (state_dtype, stored) in enumerate([(None, torch.float32), *forms, ("gone", torch.float32)]):
        group["state_dtype"] = state_dtype
        if state_dtype == "gone":
            del group["state_dtype"]
        torch.testing.assert_close(fit(opt, [step]), fit(reference, [step]), rtol=0, atol=2e-3)
        assert_ran(opt, kernel, params_of(opt))
        assert len(opt.state[param]) == (5 if state_dtype == "8bit" else 3)
        assert opt.state[param]["exp_avg_codes" if state_dtype == "8bit" else "exp_avg"].dtype == stored
    opt.module.set_option(0, "state_dtype", 8.0)
    assert opt.param_groups[0]["state_dtype"] == "8bit"
    with pytest.raises(torch.jit.Error, match="must be 8, 16 or 32 bits"):
        opt.module.set_option(0, "state_dtype", 4.0)


@kernels
def test_a_program_resets_compact_state(kernel):
    opts = [so.Adam(weights(), **COMPACT, kernel=kernel) for _ in range(2)]
    entries = [opt.state[fit(opt, range(2))[0]] for opt in opts]
    entries[0]["exp_avg"] = torch.zeros(100, 50)
    entries[1]["exp_avg_codes"].zero_()
    assert_same(*(fit(opt, range(2, 4)) for opt in opts))
    assert_same(*(dict(sorted(entry.items())) for entry in entries))


@kernels
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda entry: entry.pop("exp_avg_scale"), "holds 8-bit codes, but there is no 'exp_avg_scale'"),
        (lambda entry: entry.update(exp_avg_scale=entry["exp_avg_scale"][1:]), r"has shape \[99, 4\]"),
        (lambda entry: entry.update(exp_avg_scale=entry["exp_avg_scale"].float()), "has dtype float32"),
        (lambda entry: entry.update(exp_avg_codes=entry["exp_avg_codes"][1:]), r"has shape \[99, 50\]"),
    ],
)
def test_damaged_codes_are_refused(kernel, damage, words):
    opt = so.Adam(weights(), **COMPACT, kernel=kernel)
    before = copy.deepcopy([fit(opt, [0]), opt.state_dict()["state"]])
    damage((saved := opt.state_dict())["state"][0])
    with pytest.raises(ValueError, match=f"state 'exp_avg' of parameter 0 .*{words}"):
        opt.load_state_dict(saved)
    assert_same(opt.state_dict()["state"], before[1])
    damage(opt.state[params_of(opt)[0]])
    with pytest.raises(RuntimeError, match=f"state 'exp_avg' of parameter 0 .*{words}"):
        fit(opt, [1])
    assert_same(params_of(opt), before[0])


def test_an_average_comes_from_weights_that_stay_wide():
    ours = build("ScheduleFreeAdamW", weights(torch.float32), **COMPACT, kernel="portable")
    wide = build("ScheduleFreeAdamW", weights(torch.float32), kernel="portable")
    for opt in ours, wide:
        fit(opt, range(3))
        opt.eval()
    torch.testing.assert_close(params_of(ours), params_of(wide), rtol=0, atol=5e-4)
    assert ours.state[params_of(ours)[0]]["z"].dtype == torch.float32


def allocations(action):
    """In bytes and in order. What is freed counts as negative."""
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return [0] + [event.nbytes() for event in events]


def largest_allocation(action):
    return max(allocations(action))


@pytest.mark.parametrize("name", RULES)
def test_no_rule_widens_the_whole_state_at_once(name):
    params = [torch.ones(128, 256, dtype=BF16) for _ in range(48)]
    grads, one_wide_entry = [gradient(name, param) for param in params], 48 * 4 * params[0].numel()
    opt = build(name, params, **cases(name)[-1], **COMPACT, kernel="portable")
    for _ in range(2):
        held = list(itertools.accumulate(allocations(lambda: opt.step(grads=grads))))
        assert 0 < max(held) - held[-1] < one_wide_entry


@kernels
@pytest.mark.parametrize("shape", [(2048, 1024), (2, 2**20 + 1)])
def test_no_step_save_or_load_makes_a_wide_copy(kernel, shape, tmp_path):
    """Of even one entry of one tensor: nothing is larger than the codes."""
    param = torch.zeros(shape, dtype=BF16)
    param.grad, limit = torch.ones_like(param), param.numel()
    opt = so.AdamW([param], **COMPACT, max_grad_norm=1.0, kernel=kernel)
    assert largest_allocation(opt.step) == limit
    assert largest_allocation(opt.step) < limit / 2
    assert largest_allocation(lambda: opt.load_state_dict(opt.state_dict())) == limit
    assert largest_allocation(lambda: opt.module.set_state(opt.module.get_state())) == limit
    assert largest_allocation(lambda: so.save(opt, tmp_path / "opt.pt")) <= limit
    wide = opt.state_dict(expand=True)
    assert largest_allocation(lambda: opt.load_state_dict(wide)) == limit


@kernels
@pytest.mark.parametrize("width", [3, 40])
def test_a_sparse_step_costs_by_the_row(kernel, width):
    table = torch.zeros(2**21 // width, width, dtype=BF16)
    opt = so.Adagrad([table], **COMPACT, kernel=kernel)
    grad = sparse_gradient(table, 10)
    assert largest_allocation(lambda: opt.step(grads=[grad])) < 10000
    assert torch.equal(expanded(opt)["sum"] != 0, grad.to_dense() != 0)
