"""What `so.rule` makes of a class's options, ranges and other methods."""

import copy
import io
import math
import pickle

import pytest
import torch
from reference import KERNELS, assert_ran, described, reloaded

import scriptoptim as so


@so.rule(lr=1.0, betas=(0.5, 0.25), limit=None, band=(None, 1.0))
class Limited:
    """Keeps a sum only while it has a limit."""

    ranges = {"lr": (0.0, None), "betas": (0.0, 1.0), "beta2": (None, 0.5), "limit": (1, 9)}  # noqa: RUF012
    kernel = "a namesake of the optimizer's property"

    def init(self, param: torch.Tensor, options: dict[str, float]) -> dict[str, torch.Tensor]:
        state = {"last": torch.zeros_like(param)}
        if not math.isnan(options["limit"]):
            state["sum"] = torch.zeros_like(param)
        return state

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        torch._foreach_copy_(batch.state["last"], batch.grads)
        if not math.isnan(options["limit"]):
            torch._foreach_clamp_max_(batch.state["last"], options["limit"])
            torch._foreach_add_(batch.state["sum"], batch.grads)
        self._step(batch, options["lr"] * batch.step)

    def _step(self, batch: so.Batch, rate: float) -> None:
        """Has the name of one of the optimizer's own."""
        torch._foreach_add_(batch.params, batch.state["last"], alpha=-rate)

    def rates(self, **names):
        return {names.get("name", i): group["lr"] for i, group in enumerate(self.param_groups)}

    @property
    def size(self):
        return sum(param.numel() for group in self.param_groups for param in group["params"])

    @classmethod
    def gentle(cls, params):
        return cls(params, lr=0.125, kernel="portable")

    def zero_grad(self, set_to_none=False):
        super().zero_grad(set_to_none)


def test_other_methods_are_the_optimizers_and_need_not_script():
    opt = Limited.gentle([param := torch.zeros(3)])
    param.grad = torch.ones(3)
    opt.step()
    opt.zero_grad()
    assert (param.tolist(), param.grad.tolist()) == ([-0.125] * 3, [0] * 3)
    for other in opt, pickle.loads(pickle.dumps(opt)):
        assert (other.rates(name="a"), other.size, other.kernel) == ({"a": 0.125}, 3, "portable")


@so.rule(lr=0.5, limit=None)
class Counting(Limited):
    ranges = {}  # noqa: RUF012
    calls = 0

    def step(self, closure=None):
        self.calls += 1
        return super().step(closure)


def test_a_rule_may_derive_from_another_and_override_step():
    opt, hooked = Counting([param := torch.zeros(1)], kernel="portable"), []
    opt.register_step_post_hook(lambda *_: hooked.append(param.item()))
    param.grad = torch.ones(1)
    for _ in range(3):
        opt.step()
    assert (opt.calls, hooked, opt.size) == (3, [-0.5, -1.5, -3], 1)
    with pytest.raises(ValueError, match="the step that overrides"):
        so.save(opt, io.BytesIO())


@pytest.mark.parametrize("kernel", KERNELS)
def test_none_is_nan_to_the_rule_and_none_everywhere_else(kernel):
    opt, grads = Limited([param := torch.zeros(1)], kernel=kernel), [torch.full([1], 8.0)]
    group, moves = opt.param_groups[0], []
    for limit in (None, 2.0, None):
        group["limit"] = limit
        opt.step(grads=grads)
        assert_ran(opt, kernel, grads)
        moves.append(param.item())
    assert (moves, opt.state[param]["sum"].item()) == ([-8, -12, -36], 8)
    assert described(reloaded(opt, kernel))["groups"][0]["options"]["limit"] is None

    state, saved = opt.module.get_state(), copy.deepcopy(opt.state_dict())
    for rewind in lambda: opt.module.set_state(state), lambda: opt.load_state_dict(saved):
        opt.module.set_option(0, "limit", 3.0)
        opt.module.set_option(0, "band1", 0.5)
        assert (opt.param_groups[0]["limit"], opt.param_groups[0]["band"]) == (3, (0.5, 1))
        rewind()
        assert (opt.param_groups[0]["limit"], opt.param_groups[0]["band"]) == (None, (None, 1))


def test_torchs_hints_are_taken():
    hints = {"foreach": True, "fused": None, "capturable": False, "differentiable": False}
    opt = Limited([param := torch.zeros(1)], **hints, kernel="portable")
    opt.step(grads=[torch.ones(1)])
    assert param == -1
    assert hints.items() <= opt.param_groups[0].items()
    with pytest.raises(RuntimeError, match="differentiable=True is not supported"):
        Limited([param], differentiable=True)


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"lr": -1}, "lr is -1.0, but must be at least 0.0$"),
        ({"lr": math.nan}, "lr is nan, but must be at least 0.0$"),
        ({"lr": None}, "lr is None, but must be one number"),
        ({"betas": (1.5, 0.0)}, "beta1 is 1.5, but must be at least 0.0 and at most 1.0"),
        ({"betas": (1.0, torch.tensor(0.75))}, "beta2 is 0.75, but must be at least 0.0 and at most 0.5"),
        ({"limit": 0}, "limit is 0.0, but must be at least 1 and at most 9"),
        ({"band": (1.0, None)}, "band2 is None, but must be one number"),
    ],
)
def test_options_outside_their_ranges_are_refused(option, words):
    opt = Limited([torch.zeros(1)], lr=0.0, betas=(1.0, 0.0), kernel="portable")
    for action in (
        lambda: Limited([torch.zeros(1)], **option),
        lambda: Limited([{"params": [torch.zeros(1)], **option}]),
        lambda: opt.add_param_group({"params": [torch.zeros(1)], **option}),
    ):
        with pytest.raises(ValueError, match=words):
            action()
    assert len(opt.param_groups) == 1


@pytest.mark.parametrize(
    ("attributes", "kind", "words"),
    [
        ({"ranges": {"rate": (0, 1)}}, ValueError, "has 'rate', which is none of its options: lr"),
        ({"ranges": {"lr": 1.0}}, TypeError, r"is 1.0, but must be \(least, greatest\)"),
        ({"ranges": {"lr": (2, 3)}}, ValueError, "lr is 1.0, but must be at least 2"),
        ({"weights": "z"}, TypeError, "weights is 'z', but must be a tuple of names"),
    ],
)
def test_faulty_attributes(attributes, kind, words):
    with pytest.raises(kind, match=words):
        so.rule(lr=1.0)(type("Faulty", (Counting,), attributes))


def test_two_options_of_one_name_are_refused():
    with pytest.raises(ValueError, match="two of its options as 'beta1'"):
        so.rule(betas=(0.9, 0.99), beta1=0.5)


def test_a_misspelt_mark_is_refused():
    kind = so.rule(lr=1.0, limit=None)(type("Typo", (Counting,), {"weights": ("sum", "lats")}))
    with pytest.raises(
        ValueError, match="marks 'lats', but its init makes no such state; it makes last, sum"
    ):
        kind([torch.zeros(1)], kernel="portable")


class Undecorated(so.Rule):
    def init(self, param: torch.Tensor, options: dict[str, float]) -> dict[str, torch.Tensor]:
        return {}

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        torch._foreach_sub_(batch.params, batch.grads, alpha=options["lr"])


def test_a_class_may_derive_from_rule_but_still_needs_the_decorator():
    opt = so.rule(lr=1.0)(Undecorated)([param := torch.zeros(1)], 0.5, kernel="portable")
    opt.step(grads=[torch.ones(1)])
    assert (param.item(), isinstance(opt, so.Rule)) == (-0.5, True)
    with pytest.raises(TypeError, match=r"Undecorated has no options: decorate it with @scriptoptim.rule"):
        Undecorated([param])


@pytest.mark.parametrize("member", [{"update": Undecorated.update}, {"sparse": True}])
def test_a_subclass_that_changes_the_rule_needs_the_decorator_too(member):
    with pytest.raises(TypeError, match=f"Changed overrides '{min(member)}' of the rule Limited"):
        type("Changed", (Limited,), member)([torch.zeros(1)])
    assert type("Longer", (Limited,), {"rates": None})([torch.zeros(1)], kernel="portable").size == 1
