"""`in_backward`, beside the same optimizer stepping after backward."""

import copy
import pickle

import pytest
import torch
from notebook import define
from reference import DEVICES, RULES, assert_same, build, described, pairs, slow
from torch import nn
from torch.utils.checkpoint import checkpoint

import scriptoptim as so

POSSIBLE = [name for name in RULES if name not in ("LBFGS", "Prodigy", "SlicedProdigy", "SparseAdam")]
NATIVELY = ["AdamW", "SGD", "Adafactor", "LAMB", "ScheduleFreeAdamW"]
WIDTH = 192


class Net(nn.Module):
    """It has small and large parameters, tied ones, an unused one, and one that only some steps use."""

    def __init__(self, bias=True, sparse=False, width=WIDTH):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(200, width, sparse=sparse)
        self.small = nn.Sequential(*(nn.Linear(a, b, bias) for a, b in [(width, 8), (8, 8), (8, width)]))
        self.twice, self.sometimes, self.unused = (nn.Linear(width, width, bias) for _ in range(3))
        self.head = nn.Linear(width, 200, bias)
        if not sparse:
            self.head.weight = self.table.weight
        self.call = lambda layer, x: layer(x)

    def forward(self, step):
        x = self.table(torch.arange(step, step + 5, device=self.head.weight.device))
        for layer in [self.twice, self.small, *[self.sometimes] * (step % 3 == 1), self.twice]:
            x = self.call(layer, x).tanh()
        return self.head(x).float().square().mean()


def train(model, opt, steps):
    for step in steps:
        opt.zero_grad()
        model(step).backward()
        opt.step()


def outcome(model, opt):
    saved = opt.state_dict()
    groups = [{key: str(value) for key, value in group.items()} for group in saved["param_groups"]]
    return (list(model.parameters()), saved["state"], opt.eval_params()), groups


def assert_as_afterwards(make_model, make, loop=train, steps=5):
    outcomes = []
    for in_backward in (False, True):
        model = make_model()
        opt = make(model, in_backward)
        loop(model, opt, range(steps))
        description = described(opt._driver.module())
        assert description["in_backward"] == in_backward
        outcomes.append((*outcome(model, opt), description["steps"], description["last_step"]))
    assert_same(outcomes[1][0], outcomes[0][0])
    assert outcomes[1][1:] == outcomes[0][1:]


def making(name="AdamW", **options):
    options = {"kernel": "portable", **options}
    return lambda model, in_backward: build(name, model.parameters(), in_backward=in_backward, **options)


def watched(model, opt, step=0):
    """The parameters that have moved by the time that backward reaches the embedding."""
    before, moved = copy.deepcopy(model.state_dict()), set()

    def look(_):
        moved.update(name for name, p in model.named_parameters() if not p.equal(before[name]))
        assert all(p.grad is None for name, p in model.named_parameters() if name in moved)

    with model.table.register_forward_hook(lambda _, __, output: output.register_hook(look) and None):
        model(step).backward()
    assert all(param.grad is None for param in model.parameters())
    assert not model.head.bias.equal(before["head.bias"])
    opt.step()
    return moved


@pytest.mark.parametrize(
    ("name", "kernel"),
    [pair if pair[1] == "portable" or pair[0] in NATIVELY else slow(*pair) for pair in pairs(POSSIBLE)],
)
def test_each_rule_gives_the_bits_of_a_step_after_backward(name, kernel):
    by_matrix = "Muon" in name
    schedule = so.schedules.ExponentialLR(gamma=0.9)
    assert_as_afterwards(
        lambda: Net(bias=not by_matrix, width=520 if by_matrix else WIDTH),
        making(name, kernel=kernel, schedule=schedule),
        steps=3 if by_matrix else 5,
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernel", ["portable", "native"])
@pytest.mark.parametrize("options", [{"state_dtype": "8bit"}, {"master_weights": True}, {"ema_decay": 0.9}])
def test_narrow_formats_and_the_average(kernel, options, device):
    assert_as_afterwards(lambda: Net().to(device, torch.bfloat16), making(kernel=kernel, **options))


@pytest.mark.parametrize("kernel", ["portable", "native"])
def test_sparse_gradients_in_a_combination(kernel):
    def make(model, in_backward):
        table, *rest = model.parameters()
        parts = [so.SparseAdam([table], kernel=kernel), so.AdamW(rest, kernel=kernel)]
        return so.combine(parts, so.schedules.ExponentialLR(gamma=0.9), in_backward=in_backward)

    assert_as_afterwards(lambda: Net(sparse=True), make)


def test_a_rule_of_the_user_s():
    rule = define("for a, b in zip(p, g):", "    a.sub_(b / b.norm())")
    assert_as_afterwards(Net, lambda m, on: rule(m.parameters(), kernel="portable", in_backward=on))


def test_a_large_parameter_is_stepped_and_its_gradient_freed_at_once():
    model = Net()
    assert watched(model, making()(model, True), step=1) == {"twice.weight", "sometimes.weight"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    def make_model():
        model = Net()
        model.call = lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant)
        return model

    assert_as_afterwards(make_model, making())
    model = make_model()
    opt = making()(model, True)
    watched(model, opt, step=1)
    assert watched(model, opt, step=1) == {"sometimes.weight", *["twice.weight"] * (not reentrant)}


def test_a_backward_that_is_all_nested_ends_with_no_gradient():
    layer = nn.Linear(WIDTH, WIDTH)
    opt, before = making()(layer, True), layer.weight.detach().clone()
    checkpoint(layer, torch.ones(WIDTH, requires_grad=True), use_reentrant=True).sum().backward()
    assert layer.weight.grad is None and not layer.weight.equal(before)
    opt.step()


@pytest.mark.parametrize("kernel", ["portable", "native"])
def test_parameters_that_come_to_share_memory_wait_for_the_end(kernel):
    def loop(model, opt, steps):
        train(model, opt, steps[:4])
        model.sometimes.weight.data = model.twice.weight.data
        train(model, opt, steps[4:])

    assert_as_afterwards(Net, making(kernel=kernel), loop)


def test_accumulating():
    def loop(model, opt, steps):
        for step in steps:
            with opt.accumulating():
                model(step).backward()
                model(step + 1).backward()
            if step != 2:
                model(step + 2).backward()
            opt.step()
            if not opt.in_backward:
                opt.zero_grad()

    assert_as_afterwards(Net, making("LAMB"), loop)


def test_torch_s_scheduler_a_closure_and_parameters_that_come_later():
    def make(model, in_backward):
        model.twice.requires_grad_(False)
        params = [p for name, p in model.named_parameters() if "small" not in name]
        return so.AdamW(params, kernel="portable", in_backward=in_backward)

    def loop(model, opt, steps):
        scheduler = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
        for step in steps:
            if step == 2:
                model.zero_grad()
                opt.add_param_group({"params": model.small.parameters()})
                model.twice.requires_grad_(True)
            opt.step(lambda step=step: (opt.zero_grad(), model(step).backward()))
            if step < 2:
                scheduler.step()

    assert_as_afterwards(Net, make, loop)


def test_it_resumes_from_a_state_dict_and_a_pickle():
    model = Net()
    model.call = nn.Module.__call__
    opt = making("LAMB")(model, True)
    train(model, opt, range(1))
    loaded = copy.deepcopy(model)
    resumed = making("LAMB")(loaded, True)
    resumed.load_state_dict(opt.state_dict())
    twins = [(model, opt), (loaded, resumed), pickle.loads(pickle.dumps((model, opt)))]
    for twin in twins:
        assert watched(*twin, step=1) == {"twice.weight", "sometimes.weight"}
        assert_same(list(twin[0].parameters()), list(model.parameters()))


def test_a_second_backward_raises_and_changes_nothing():
    def loop(model, opt, steps):
        for step in steps:
            opt.zero_grad()
            model(step).backward()
            if opt.in_backward:
                with pytest.raises(RuntimeError, match=r"call opt.step\(\) before the next"):
                    model(step).backward()
            opt.step()

    assert_as_afterwards(Net, making(), loop)


@pytest.mark.parametrize("recover", ["step", "load"])
def test_after_an_error_in_backward_some_have_stepped(recover):
    model = Net()
    opt = making()(model, True)
    start = opt.state_dict()
    with model.table.register_forward_hook(lambda _, __, x: x.register_hook(lambda _: 1 / 0) and None):
        loss = model(0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    assert [id(param) for param in opt.state] == [id(model.twice.weight)]
    opt.zero_grad()
    opt.step() if recover == "step" else opt.load_state_dict(start)
    train(model, opt, range(1))
    counts = [opt.state[param]["step"].item() for param in (model.twice.weight, model.table.weight)]
    assert counts == [2 if recover == "step" else 1, 1]


def test_an_option_that_is_set_after_backward_raises():
    model = Net()
    opt = making()(model, True)
    model(0).backward()
    opt.param_groups[0]["lr"] = 0.5
    with pytest.raises(RuntimeError, match="lr was changed after backward"):
        opt.step()
    train(model, opt, range(2))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("AdamW", {"max_grad_norm": 1.0}, "max_grad_norm needs all the gradients first"),
        ("AdamW", {"skip_nonfinite": True}, "skip_nonfinite needs all the gradients first"),
        ("AdamW", {"capturable": True}, "cannot be capturable"),
        ("Prodigy", {}, "Prodigy reads across tensors"),
        ("LBFGS", {}, "LBFGS evaluates the loss itself"),
    ],
)
def test_what_needs_all_gradients_is_refused(name, options, cause):
    with pytest.raises(ValueError, match=cause):
        making(name, **options)(Net(), True)
    opt = making(name, **options)(Net(), False)
    with pytest.raises(ValueError, match=cause):
        opt.in_backward = True
    assert not opt.in_backward


def test_a_scaler_is_refused():
    model, scaler = Net(), torch.amp.GradScaler("cpu")
    opt = making()(model, True)
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.scale(model(0)).backward()
        scaler.step(opt)


def test_only_the_latest_optimizer_that_lives_steps():
    model = Net()
    first, second = making()(model, True), making()(model, True)
    train(model, second, range(2))
    assert not first.state
    with pytest.raises(RuntimeError, match="has taken over"):
        first.step()
    second.in_backward = False
    model(0).backward()
    assert model.twice.weight.grad is not None
    second.in_backward = True
    del first, second
    model.zero_grad()
    model(0).backward()
    assert model.twice.weight.grad is not None


def test_a_plain_optimizer_takes_over_too():
    model = Net()
    first, second = making()(model, True), making()(model, False)
    train(model, second, range(2))
    assert not first.state and second.state


@pytest.mark.parametrize("combined", [False, True])
def test_no_checkpoint_is_taken_of_half_an_iteration(tmp_path, combined):
    model = Net()
    opt = making()(model, True)
    opt = so.combine([opt], in_backward=True) if combined else opt
    start = opt.state_dict()
    model(0).backward()
    for save in (opt.state_dict, lambda: so.save(opt, tmp_path / "opt.pt")):
        with pytest.raises(RuntimeError, match="before you save"):
            save()
    opt.load_state_dict(start)
    assert not opt.state_dict()["state"]


def test_a_gradient_gets_the_memory_of_the_one_before():
    model, places = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))), []
    for layer in model:
        layer.weight.register_post_accumulate_grad_hook(lambda p: places.append(p.grad.data_ptr()))
    opt = making(kernel="native")(model, True)
    for _ in range(2):
        model(torch.ones(2, 512)).sum().backward()
        opt.step()
    assert len(set(places[-6:])) == 1


def test_four_bytes_a_parameter():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3))).bfloat16()
    opt = making(kernel="native", state_dtype="8bit")(model, True)
    model(torch.ones(512, dtype=torch.bfloat16)).sum().backward()
    held = [t for p in model.parameters() for t in (p, p.grad, *opt.state[p].values()) if t is not None]
    assert sum(t.nbytes for t in held) <= 4.3 * sum(p.numel() for p in model.parameters())
