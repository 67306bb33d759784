"""What an optimizer shows of itself, and the spellings that other tools use."""

import pydoc

import pytest
import torch
from narrow import KERNELS
from notebook import define
from reference import assert_same, params_of
from targets import assert_stepped

import scriptoptim as so
from scriptoptim._optim import BUILT_IN, settings

BF16 = torch.bfloat16
needs_the_switch = pytest.mark.skipif(
    not hasattr(torch.optim, "preserve_state_dtype_on_load"), reason="torch has it from 2.16"
)


def weights(dtype=torch.float32):
    """Large enough for codes, and too small."""
    return [torch.ones(64, 64, dtype=dtype), torch.ones(5, dtype=dtype)]


def stepped(opt, steps=2):
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        for param in params_of(opt):
            param.grad = torch.randn(param.shape, generator=generator).to(param.dtype)
        opt.step()
    return opt


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("state_dtype", "error"), [(None, 1e-6), ("bfloat16", 2**-7), ("8bit", 2**-3)])
def test_state_value_gives_values_however_they_are_stored(kernel, state_dtype, error):
    ours = stepped(so.AdamW(weights(), state_dtype=state_dtype, kernel=kernel), 1)
    theirs = stepped(torch.optim.AdamW(weights()), 1)
    for param, other in zip(params_of(ours), params_of(theirs), strict=True):
        assert ours.state_value(param, "step") == 1
        for name in ("exp_avg", "exp_avg_sq"):
            ours.state_value(param, name).zero_()  # A copy.
            wanted = theirs.state[other][name]
            torch.testing.assert_close(ours.state_value(param, name), wanted, rtol=error, atol=1e-6)


def test_state_value_finds_the_part_and_names_what_is_wrong():
    matrix, vector = weights()
    opt = so.combine([so.SGD([vector], momentum=0.9), so.Adam([matrix], state_dtype="8bit")])
    with pytest.raises(KeyError, match="none before its first step"):
        opt.state_value(matrix, "exp_avg")
    assert not opt.state
    stepped(opt, 1)
    assert torch.equal(opt.state_value(vector, "momentum_buffer"), vector.grad)
    assert torch.equal(opt.state_value(matrix, "exp_avg"), opt.state_dict(expand=True)["state"][1]["exp_avg"])
    with pytest.raises(KeyError, match="no state 'momentum': it has step, exp_avg, exp_avg_sq"):
        opt.state_value(matrix, "momentum")
    with pytest.raises(ValueError, match="none of this optimizer's parameters"):
        opt.state_value(matrix.clone(), "exp_avg")


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_a_dtype_s_name_is_that_dtype(name, tmp_path):
    named, typed = (
        stepped(so.Adam(weights(torch.float16), state_dtype=d)) for d in (name, getattr(torch, name))
    )
    assert_same(named.state_dict()["state"], typed.state_dict()["state"])
    assert named.state[params_of(named)[0]]["exp_avg"].dtype == getattr(torch, name)
    so.save(named, tmp_path / "opt.pt")
    assert so.load(tmp_path / "opt.pt").get_option(0, "state_dtype") == getattr(torch, name).itemsize * 8
    with pytest.raises(ValueError, match=r"state_dtype is 'float16', but must be .*'bfloat16'"):
        so.Adam(weights(), state_dtype="float16")


def test_caution_is_cautious():
    wanted = stepped(so.AdamW(weights(), cautious=True))
    assert not torch.equal(params_of(wanted)[0], params_of(stepped(so.AdamW(weights())))[0])
    for opt in (so.AdamW(weights(), caution=True), so.AdamW([{"params": weights(), "caution": True}])):
        assert_same(params_of(stepped(opt)), params_of(wanted))
        assert opt.state_dict()["param_groups"] == wanted.state_dict()["param_groups"]
    plain = so.AdamW(weights(), caution=False)
    assert plain.defaults == so.AdamW(weights()).defaults
    with pytest.raises(ValueError, match="cautious=True, but the optimizer was built without"):
        plain.add_param_group({"params": weights(), "caution": True})


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_other_spellings_step_alike_and_resume(kernel, tmp_path):
    wanted = stepped(so.AdamW(weights(), cautious=True, state_dtype=BF16, kernel=kernel), 3)
    first, second = (
        so.AdamW(weights(), caution=True, state_dtype="bfloat16", kernel=kernel) for _ in range(2)
    )
    torch.save(stepped(first, 3).state_dict(), tmp_path / "state.pt")
    second.load_state_dict(torch.load(tmp_path / "state.pt"))
    torch._foreach_copy_(params_of(second), params_of(first))
    stepped(wanted, 3)
    for opt in (first, second):
        assert_stepped(stepped(opt, 3), kernel, 2)
        assert_same(params_of(opt), params_of(wanted))
        for param, other in zip(params_of(opt), params_of(wanted), strict=True):
            assert_same(opt.state_value(param, "exp_avg"), wanted.state[other]["exp_avg"].float())


def test_repr_is_torchs_with_the_settings_first():
    opt = so.AdamW(weights(), kernel="native", max_grad_norm=2.0, schedule=so.schedules.StepLR(3))
    opt.skip_nonfinite = True
    assert repr(opt).splitlines()[:6] == [
        "AdamW (",
        "kernel: native",
        f"schedule: {so.schedules.StepLR(3)}",
        "max_grad_norm: 2.0",
        "skip_nonfinite: True",
        "Parameter Group 0",
    ]
    plain = repr(so.Adam(weights(), kernel="portable"))
    assert plain.replace("kernel: portable\n", "") == repr(torch.optim.Adam(weights()))


def test_repr_names_a_combination_s_rules():
    groups = [{"params": [param]} for param in weights()]
    opt = so.combine([so.Muon(weights()[:1]), so.AdamW(groups, kernel="native")], max_grad_norm=1)
    assert repr(opt).splitlines()[2:5] == [
        "max_grad_norm: 1.0",
        "part 0: Muon, portable kernel, groups 0",
        "part 1: AdamW, native kernel, groups 1, 2",
    ]


def test_help_shows_every_common_argument():
    for kind in (*BUILT_IN.values(), define("torch._foreach_sub_(p, g)")):
        text = pydoc.render_doc(kind, renderer=pydoc.plaintext)
        assert [name for name in settings.Common.__annotations__ if f"- {name}=" not in text] == [], kind


@pytest.mark.filterwarnings("error")
def test_torch_need_not_cast_expanded_8_bit_state():
    ours, theirs = stepped(so.AdamW(weights(BF16), state_dtype="8bit")), torch.optim.AdamW(weights(BF16))
    theirs.load_state_dict(saved := ours.state_dict(expand=True))
    assert {entry[name].dtype for entry in saved["state"].values() for name in ("exp_avg", "exp_avg_sq")} == {
        BF16
    }
    assert ours.state[params_of(ours)[1]]["exp_avg"].dtype == torch.float32


@needs_the_switch
@pytest.mark.parametrize("preserve", [True, False])
def test_torchs_switch_keeps_the_saved_dtypes(preserve):
    theirs, ours = stepped(torch.optim.AdamW(weights())), so.AdamW(weights(BF16))
    saved = theirs.state_dict()
    saved["state"][0]["note"] = torch.ones(1, dtype=torch.float64)
    with torch.optim.preserve_state_dtype_on_load(preserve):
        ours.load_state_dict(saved)
    entry, wanted = ours.state[params_of(ours)[0]], torch.float32 if preserve else BF16
    assert_same(entry["exp_avg"], saved["state"][0]["exp_avg"].to(wanted))
    assert entry["note"].dtype == (torch.float64 if preserve else BF16)
    assert stepped(ours).state[params_of(ours)[0]]["exp_avg"].dtype == wanted
    assert not ours.param_groups[0].get("stochastic_rounding")


@needs_the_switch
@pytest.mark.parametrize("own", [None, "bfloat16"])
def test_under_the_switch_only_an_own_state_dtype_converts(own):
    first, second = stepped(so.Adam(weights(), state_dtype="8bit")), so.Adam(weights(), state_dtype=own)
    with torch.optim.preserve_state_dtype_on_load():
        second.load_state_dict(first.state_dict())
    if own is None:
        assert_same(second.state_dict()["state"], first.state_dict()["state"])
        assert_same(stepped(second).state_dict()["state"], stepped(first).state_dict()["state"])
    else:
        assert second.state[params_of(second)[0]]["exp_avg"].dtype == BF16


@needs_the_switch
@pytest.mark.parametrize("name", ["ScheduleFreeAdamW", "Prodigy", "LAMB", "AdamW"])
def test_under_the_switch_an_optimizer_s_own_state_loads_unchanged(name):
    first, second = (BUILT_IN[name](weights(torch.float16), kernel="portable") for _ in range(2))
    getattr(first, "train", lambda: None)()
    with torch.optim.preserve_state_dtype_on_load():
        second.load_state_dict(stepped(first).state_dict())
    assert "state_dtype" not in second.param_groups[0]
    assert_same(second.state_dict()["state"], first.state_dict()["state"])


@needs_the_switch
@pytest.mark.parametrize("steps", [0, 2])
def test_under_the_switch_a_refused_load_leaves_a_combination_s_formats(steps):
    def pair(length, **options):
        return so.combine([so.AdamW(weights(BF16), **options), so.AdamW([torch.ones(length)], **options)])

    opt, twin = stepped(pair(3), steps), stepped(pair(3), steps)
    with torch.optim.preserve_state_dtype_on_load(), pytest.raises(ValueError, match="has shape"):
        opt.load_state_dict(stepped(pair(4, state_dtype="8bit")).state_dict())
    assert opt.state_dict()["param_groups"] == twin.state_dict()["param_groups"]
    assert_same(stepped(opt).state_dict()["state"], stepped(twin).state_dict()["state"])
