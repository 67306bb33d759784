"""State dicts pass between torch.optim and scriptoptim in both directions."""

import copy
import io

import pytest
import torch
from reference import (
    CASTS_OUR_SCALARS,
    KERNELS,
    TORCHS,
    Twins,
    assert_same,
    cases,
    exact_scalars,
    kernels_of,
    plain_loop,
)

import scriptoptim as so


def matrices(count=5):
    return [torch.randn(3, 2) for _ in range(count)]


def through_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.load(file, weights_only=True)


@pytest.mark.filterwarnings(f"ignore:{CASTS_OUR_SCALARS}")
@pytest.mark.parametrize("name", TORCHS)
def test_both_directions(name):
    kernel = kernels_of(name)[-1]
    first = Twins(name, [{"params": matrices(2)}, {"params": matrices(2)}], kernel, **cases(name)[-1])
    for _ in range(3):
        first.step([*first.gradients()[:3], None])
    ours, theirs = through_file(first.ours.state_dict()), through_file(first.theirs.state_dict())
    assert ours.keys() == theirs.keys()
    for found, wanted in zip(ours["param_groups"], theirs["param_groups"], strict=True):
        assert {key: found[key] for key in wanted if key != "foreach"}.items() <= wanted.items()

    params = copy.deepcopy(first.params)
    second = Twins(name, [{"params": params[:2]}, {"params": params[2:]}], kernel)
    second.ours.load_state_dict(theirs)
    second.theirs.load_state_dict(ours)
    for _ in range(3):
        second.step(grads := first.gradients())
        first.step_theirs(grads)
    for params in (second.params, second.copies):
        torch.testing.assert_close(params, first.copies, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("mode", ["foreach", "fused"])
def test_torchs_other_modes_take_and_give_ours(mode):
    twins = Twins("Adam", matrices(), "portable", own={mode: True})
    twins.run()
    twins.theirs.load_state_dict(through_file(twins.ours.state_dict()))
    assert twins.theirs.param_groups[0][mode]
    for _ in range(2):
        twins.step()
        twins.ours.load_state_dict(twins.theirs.state_dict())
    twins.run()


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("name", "options", "entry"),
    [
        (
            "AdamW",
            {"lr": 0.1, "betas": [0.9, 0.99], "eps": 1e-8, "weight_decay": 0.1},
            {"step": 7, "exp_avg": torch.ones(3, 2), "exp_avg_sq": torch.ones(3, 2)},
        ),
        (
            "NAdam",
            {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0, "momentum_decay": 4e-3},
            {"step": 7, "mu_product": 0.25, "exp_avg": torch.ones(3, 2), "exp_avg_sq": torch.ones(3, 2)},
        ),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0}, {"momentum_buffer": None}),
    ],
)
def test_old_checkpoints(kernel, name, options, entry):
    """They have Python numbers as counts, addresses as keys, and none of the later options."""
    old = {"state": {140234: entry}, "param_groups": [{**options, "params": [140234, 140567]}]}
    twins = Twins(name, matrices(2), kernel)
    twins.ours.load_state_dict(old)
    with exact_scalars():
        twins.theirs.load_state_dict(copy.deepcopy(old))
    twins.run()


def test_sparse_momentum_from_torch():
    twins = Twins("SGD", matrices(1), "portable", momentum=0.9)
    twins.step([torch.randn(3, 2).to_sparse(1)])
    twins.ours.load_state_dict(twins.theirs.state_dict())
    twins.step([torch.randn(3, 2).to_sparse(1)])
    twins.check()


def test_loading_copies_and_casts():
    twins = Twins("Adam", matrices(), "portable")
    twins.run()
    given = twins.theirs.state_dict()
    before = copy.deepcopy(given)
    params = [param.double() for param in twins.params]
    opt = so.Adam(params, kernel="portable")
    opt.load_state_dict(given)
    opt.step(grads=params)
    assert opt.state[params[0]]["exp_avg"].dtype == torch.float64
    assert_same(given["state"], before["state"])
    assert given["param_groups"] == before["param_groups"]


def test_a_state_dict_is_plain_and_carries_a_programs_notes():
    twins = Twins("Adam", matrices(1), "portable")
    twins.run()
    twins.ours.state[twins.params[0]]["slow"] = torch.ones(7)
    twins.ours.state["global"] = 3
    twins.ours.param_groups[0]["name"] = "body"
    saved = twins.ours.state_dict()
    assert type(saved["state"]) is type(saved["state"][0]) is dict
    opt = so.Adam(params := matrices(1), kernel="portable")
    opt.load_state_dict(through_file(saved))
    opt.step(grads=matrices(1))
    assert_same(opt.state[params[0]]["slow"], torch.ones(7))
    assert (opt.state["global"], opt.param_groups[0]["name"]) == (3, "body")


def test_an_empty_checkpoint_starts_over():
    twins = Twins("Adam", matrices(), "portable")
    empty = copy.deepcopy(twins.theirs.state_dict())
    twins.run()
    for opt in (twins.ours, twins.theirs):
        opt.load_state_dict(empty)
    assert not twins.ours.state
    twins.run()


def test_adamw_stays_adamw_with_adams_checkpoint():
    opt = so.AdamW(matrices(), kernel="portable")
    opt.load_state_dict(torch.optim.Adam(matrices()).state_dict())
    assert opt.module.get_option(0, "decoupled_weight_decay") == 1


def state_of(name, **options):
    opt = plain_loop(name, params := matrices(), **options)
    for param in params:
        param.grad = torch.ones(3, 2)
    opt.step()
    return opt.state_dict()["state"]


DAMAGE = {
    "has 2 parameter groups": lambda saved: saved["param_groups"].append({"params": []}),
    "has 4 parameters": lambda saved: saved["param_groups"][0]["params"].pop(),
    "lr is 'high'": lambda saved: saved["param_groups"][0].update(lr="high"),
    "'exp_avg' of parameter 4 has shape": lambda saved: saved["state"][4].update(exp_avg=torch.ones(2, 3)),
    "has no 'exp_avg_sq'": lambda saved: saved["state"][4].pop("exp_avg_sq"),
    "'step' is None": lambda saved: saved["state"][4].update(step=None),
    "has sum: it is not Adam's": lambda saved: saved.update(state=state_of("Adagrad")),
    "has momentum_buffer: it is not Adam's": lambda saved: saved.update(state=state_of("SGD", momentum=0.9)),
    "has no 'param_groups'": lambda saved: saved.pop("param_groups"),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("message", DAMAGE)
def test_a_failed_load_changes_nothing(kernel, message):
    twins = Twins("Adam", matrices(), kernel)
    twins.run()
    saved = copy.deepcopy(twins.theirs.state_dict())
    saved["param_groups"][0]["lr"] = 5.0
    twins.run()
    DAMAGE[message](saved)
    with pytest.raises((ValueError, KeyError), match=message):
        twins.ours.load_state_dict(saved)
    twins.run()


@pytest.mark.parametrize("kind", [so.SGD, torch.optim.SGD])
def test_a_load_drops_the_keys_that_the_checkpoint_lacks(kind):
    """As a rate finder does: it saves, runs a scheduler of its own, and loads."""
    opt = kind([("w", torch.ones(1))], lr=1e-7)
    saved = opt.state_dict()
    del saved["param_groups"][0]["param_names"]
    torch.optim.lr_scheduler.StepLR(opt, 1)
    opt.load_state_dict(saved)
    opt.param_groups[0]["lr"] = 0.1
    torch.optim.lr_scheduler.LambdaLR(opt, lambda _: 1)
    assert (opt.param_groups[0]["lr"], opt.param_groups[0]["param_names"]) == (0.1, ["w"])


def test_notes_are_converted_as_torch_converts_them():
    entry = {"momentum_buffer": torch.ones(2), "step": torch.tensor(3.0), "slow": [torch.ones(2)], "n": 1}
    states = []
    for kind in (so.SGD, torch.optim.SGD):
        opt = kind([torch.ones(2).double()], momentum=0.9)
        opt.load_state_dict({**opt.state_dict(), "state": {0: entry}})
        states.append(opt.state_dict()["state"])
    assert_same(*states)


def test_a_subclass_sees_a_load_in_setstate():
    class Updating(so.SGD):
        def __setstate__(self, state):
            super().__setstate__(state)
            for group in self.param_groups:
                group.setdefault("later", 1)

    opt = Updating([param := torch.zeros(())], lr=1.0, kernel="portable")
    opt.load_state_dict(opt.state_dict())
    opt.step(grads=[torch.ones(())])
    assert (opt.param_groups[0]["later"], param) == (1, -1)
