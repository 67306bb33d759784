"""A checkpoint resumes with the next step of whoever wrote it, or is refused."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peers import from_package, peer
from reference import (
    FACES,
    KERNELS,
    REQUIRED,
    RULES,
    assert_close,
    assert_ran,
    assert_same,
    build,
    gradient,
    params_of,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import scriptoptim as so

BETAS = {"lr": 0.01, "betas": (0.7, 0.8)}
# Our class, theirs, and options that only the checkpoint tells ours of.
WRITERS = [
    ("Lion", "optimi.Lion", {**BETAS, "weight_decay": 1e-5, "decouple_lr": True}),
    ("StableAdamW", "optimi.StableAdamW", {**BETAS, "triton": False}),
    ("LAMB", "timm.optim.lamb.Lamb", {**BETAS, "max_grad_norm": None}),
    (
        "LAMB",
        "timm.optim.lamb.Lamb",
        {**BETAS, "max_grad_norm": None, "decoupled_decay": True, "corrected_weight_decay": True},
    ),
    ("LARS", "timm.optim.lars.Lars", {"momentum": 0.9, "weight_decay": 0.1}),
    ("CautiousAdamW", "timm.optim.adamw.AdamWLegacy", {**BETAS, "caution": True}),
    ("CautiousAdamW", "timm.optim.adamw.AdamWLegacy", BETAS),
    ("AdEMAMix", "pytorch_optimizer.AdEMAMix", {"lr": 0.01, "t_alpha_beta3": 10, "weight_decay": 0.1}),
    ("ScheduleFreeAdamW", "schedulefree.AdamWScheduleFree", {**BETAS, "warmup_steps": 6}),
    ("Prodigy", "prodigyopt.Prodigy", {"d0": 0.01}),
]


def tensors():
    return [torch.randn(3, 4).double(), torch.zeros(2, 3).double(), torch.randn(5).double()]


def step(*opts):
    grads = [torch.randn_like(param) for param in params_of(opts[0])]
    for opt in opts:
        for param, grad in zip(params_of(opt), grads, strict=True):
            param.grad = grad.clone()
        opt.step()
    return grads


def written_by(path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = from_package(*path.rsplit(".", 1))(tensors(), **options)
    getattr(theirs, "train", lambda: None)()
    for _ in range(4):
        step(theirs)
    return theirs


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("name", "path", "options"), WRITERS)
def test_a_packages_checkpoint_takes_that_packages_next_steps(name, path, options, kernel):
    theirs = written_by(path, **options)
    ours, saved = build(name, copy.deepcopy(params_of(theirs)), kernel=kernel), theirs.state_dict()
    keys = [set(group) for group in saved["param_groups"]], [set(entry) for entry in saved["state"].values()]
    ours.load_state_dict(saved)
    assert keys == (list(map(set, saved["param_groups"])), list(map(set, saved["state"].values())))
    for _ in range(3):
        grads = step(ours, theirs)
        ours.load_state_dict(ours.state_dict())
    assert_ran(ours, kernel, grads)
    for found, wanted in zip(params_of(ours), params_of(theirs), strict=True):
        torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "path", "options", "cause"),
    [
        ("AdEMAMix", "pytorch_optimizer.AdEMAMix", {"stable_adamw": True}, "stable_adamw=True"),
        ("AdEMAMix", "pytorch_optimizer.AdEMAMix", {"cautious": True}, "cautious=True"),
        ("ScheduleFreeAdamW", "schedulefree.RAdamScheduleFree", {}, "silent_sgd_phase"),
        ("Lion", "optimi.SGD", {"lr": 0.1, "momentum": 0.9}, "option momentum"),
        ("Adam", "torch.optim.SGD", {}, "option momentum"),
        ("StableAdamW", "torch.optim.AdamW", {}, "option amsgrad"),
        ("LAMB", "timm.optim.lamb.Lamb", {}, r"build the optimizer with max_grad_norm=1\.0"),
    ],
)
def test_options_that_show_another_rule_are_refused(name, path, options, cause):
    theirs = written_by(path, **options)
    with pytest.raises(ValueError, match=cause):
        build(name, params_of(theirs), kernel="portable").load_state_dict(theirs.state_dict())


@pytest.mark.parametrize(("name", "options"), [("SOAP", {"precondition_frequency": 3}), ("NorMuon", {})])
def test_a_checkpoint_of_a_matrix_rule(name, options):
    theirs = peer(name, [{"params": [torch.randn(4, 4), torch.randn(3, 5)]}], **options)
    for _ in range(4):
        step(theirs)
    ours = build(name, copy.deepcopy(params_of(theirs)))
    ours.load_state_dict(theirs.state_dict())
    for _ in range(4):
        step(ours, theirs)
    torch.testing.assert_close(params_of(ours), params_of(theirs))


def test_a_sliced_checkpoint_of_prodigyopt():
    theirs = written_by("prodigyopt.Prodigy", d0=0.01, slice_p=5)
    ours = so.Prodigy(copy.deepcopy(params_of(theirs)), slice_p=5)
    ours.load_state_dict(theirs.state_dict())
    step(ours, theirs)
    assert_close(params_of(ours)[0], params_of(theirs)[0])


def as_apex_writes(saved, **options):
    """FusedAdam is torch's AdamW with one count in each group."""
    saved = copy.deepcopy(saved)
    (count,) = {int(entry.pop("step")) for entry in saved["state"].values()}
    for group in saved["param_groups"]:
        kept = {key: group[key] for key in ("params", "lr", "betas", "eps", "weight_decay")}
        group.clear()
        group.update({**kept, "bias_correction": True, "step": count, **options})
    return saved


def test_a_checkpoint_in_apexs_form():
    theirs = written_by("torch.optim.AdamW", **BETAS)
    ours = so.AdamW(copy.deepcopy(params_of(theirs)))
    with pytest.raises(ValueError, match="has bias_correction=False, which AdamW cannot do"):
        ours.load_state_dict(as_apex_writes(theirs.state_dict(), bias_correction=False))
    ours.load_state_dict(as_apex_writes(theirs.state_dict()))
    step(ours, theirs)
    assert_close(params_of(ours)[0], params_of(theirs)[0])


@pytest.mark.parametrize(
    ("name", "path", "options", "message"),
    [
        ("Lion", "torch.optim.Adam", {}, "has exp_avg_sq: it is not Lion's"),
        ("Adam", "torch.optim.NAdam", {}, "has mu_product: it is not Adam's"),
        ("NAdam", "torch.optim.Adam", {}, "has no 'mu_product', which NAdam needs"),
        ("RMSprop", "torch.optim.Adadelta", {}, "has acc_delta: it is not RMSprop's"),
        ("SGD", "torch.optim.Adam", {}, "it is not SGD's"),
        ("Adam", "pytorch_optimizer.AdEMAMix", {"weight_decouple": True}, "betas .* must be 2 numbers"),
        ("AdamW", "optimi.AdamW", {"lr": 0.1}, "is optimi's, whose state does not mean"),
        ("AdEMAMix", "pytorch_optimizer.AdEMAMix", {"fixed_decay": True}, "fixed_decay=True"),
        ("AdamW", "timm.optim.adamw.AdamWLegacy", {"caution": True}, "build one with cautious=True"),
        ("LAMB", "timm.optim.lamb.Lamb", {}, "max_grad_norm=1.0"),
    ],
)
def test_any_other_is_refused_and_changes_nothing(name, path, options, message):
    step(ours := build(name, tensors(), kernel="portable"))
    before = copy.deepcopy(ours.state_dict())
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(written_by(path, **options).state_dict())
    assert_same(ours.state_dict()["state"], before["state"])
    assert ours.state_dict()["param_groups"] == before["param_groups"]


def test_a_count_is_needed_only_by_a_rule_that_reads_it():
    for name in ("Lion", "Adam"):
        step(opt := build(name, tensors(), kernel="portable"))
        saved = opt.state_dict()
        for entry in saved["state"].values():
            del entry["step"]
            entry["sum"] = torch.ones(1)  # A note under the name of another rule's state.
        if name == "Adam":
            with pytest.raises(ValueError, match="parameter 0 has no 'step', which Adam needs"):
                opt.load_state_dict(saved)
        else:
            opt.load_state_dict(saved)
            assert opt.state[params_of(opt)[0]]["sum"] == 1


NARROW = {"stochastic_rounding": True}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flattened", [False, True], ids=["nested", "flattened"])
@pytest.mark.parametrize("combined", [False, True], ids=["alone", "combined"])
@pytest.mark.parametrize(
    ("name", "own"),
    [
        *((name, {}) for name in RULES),
        *((name, NARROW) for name in ("SGD", "Muon", "Lion")),
        ("LARS", {"momentum": 0.9, **NARROW}),
        ("AdamW", {"state_dtype": "8bit"}),
    ],
    ids=str,
)
def test_every_rule_resumes_through_distributed_checkpoint(name, own, combined, flattened, tmp_path):
    def fresh():
        torch.manual_seed(0)
        model = nn.ParameterList(torch.randn(shape) for shape in [(64, 64), (3, 2), (4,)][: 2 + combined])
        params = list(model.to(torch.bfloat16 if own else torch.float32))
        opt = FACES[name](params[:2], **REQUIRED.get(name, {}), **own, kernel="portable")
        return model, so.combine([opt, so.AdamW(params[2:], kernel="portable")]) if combined else opt

    def train(model, opt, seeds):
        getattr(opt, "train", lambda: None)()
        for seed in seeds:
            torch.manual_seed(seed)
            opt.step(grads=[gradient(name if p.dim() == 2 else "", p.detach()) for p in model])

    options = StateDictOptions(flatten_optimizer_state_dict=flattened)
    train(*(first := fresh()), range(3))
    saved = {"opt": get_optimizer_state_dict(*first, options=options), "model": first[0].state_dict()}
    dcp.save(saved, checkpoint_id=tmp_path, no_dist=True)

    second = fresh()
    read = {"opt": get_optimizer_state_dict(*second, options=options), "model": second[0].state_dict()}
    dcp.load(read, checkpoint_id=tmp_path, no_dist=True)
    set_optimizer_state_dict(*second, read["opt"], options=options)
    train(*second, range(3, 6))
    train(*(unbroken := fresh()), range(6))
    assert_same(list(second[0]), list(unbroken[0]))
