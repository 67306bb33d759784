"""What a plain optimizer and a combination must both do, against one AdamW of torch's over the same
groups."""

import copy
import functools
import itertools
import pickle

import pytest
import torch
import torch.distributed.checkpoint.state_dict as dcp
from reference import (
    KERNELS,
    LONG,
    Forwarding,
    assert_close,
    assert_same,
    described,
    interrupted,
    params_of,
    reloaded,
)
from torch import nn
from torch.optim import lr_scheduler

import scriptoptim as so
from scriptoptim import schedules

SHAPES = [(4, 3), (5,), (3, 3), (2,)]


def tensors(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in SHAPES]


def groups_of(params):
    return [{"params": params[:2]}, {"params": params[2:3], "weight_decay": 0.5}, {"params": params[3:]}]


@pytest.fixture(params=KERNELS)
def kernel(request):
    return request.param


@pytest.fixture(params=["plain", "combined"])
def make(request, kernel):
    def make(params=None, rule=so.AdamW, lr=0.1, **options):
        groups = groups_of(tensors() if params is None else params)
        if request.param == "plain":
            return rule(groups, lr=lr, kernel=kernel, **options)
        common = {
            key: options.pop(key) for key in ("schedule", "max_grad_norm", "skip_nonfinite") if key in options
        }
        return so.combine(
            [rule(own, lr=lr, kernel=kernel, **options) for own in (groups[:1], groups[1:])], **common
        )

    return make


def torchs(**options):
    return torch.optim.AdamW(groups_of(tensors()), **{"lr": 0.1, **options})


def step(opt, seed, limit=None):
    for param, grad in zip(params_of(opt), tensors(seed), strict=True):
        param.grad = grad
    if limit:
        nn.utils.clip_grad_norm_(params_of(opt), limit)
    opt.step()


def assert_alike(ours, theirs):
    for param, other in zip(params_of(ours), params_of(theirs), strict=True):
        assert_close(param, other)
        assert ours.state[param].keys() == theirs.state[other].keys()
        for key, value in ours.state[param].items():
            assert_close(value.float(), theirs.state[other][key].float(), key)
    assert [float(group["lr"]) for group in ours.param_groups] == pytest.approx(
        [float(group["lr"]) for group in theirs.param_groups]
    )


def test_it_clips_schedules_and_goes_on_from_a_file(make, kernel):
    ours, theirs = make(max_grad_norm=1.0, schedule=schedules.StepLR(2, 0.5)), torchs()
    scheduler = lr_scheduler.StepLR(theirs, 2, 0.5)
    for seed in range(1, 8):
        step(theirs, seed, limit=1.0)
        scheduler.step()
        if seed < 5:
            step(ours, seed)
            assert_alike(ours, theirs)
            module = reloaded(ours, kernel) if seed == 4 else None
        else:
            module.step(tensors(seed))
    for param, wanted in zip(module.params(), params_of(theirs), strict=True):
        assert_close(param, wanted)
    assert described(module)["last_step"][kernel] == len(SHAPES)
    assert described(module)["steps"] == 7


@pytest.mark.parametrize("how", ["state dict", "torch's state dict", "deepcopy", "pickle", "get_state"])
def test_a_run_resumes(make, how):
    ours, theirs = make(), torchs()
    for opt, seed in itertools.product((ours, theirs), (1, 2)):
        step(opt, seed)
    fresh = make([param.clone() for param in params_of(ours)])
    if how == "get_state":
        fresh.module.set_state(ours.module.get_state())
    elif "state dict" in how:
        fresh.load_state_dict((theirs if "torch" in how else ours).state_dict())
    else:
        fresh = copy.deepcopy(ours) if how == "deepcopy" else pickle.loads(pickle.dumps(ours))
    for opt in (fresh, theirs):
        step(opt, 3)
    assert_alike(fresh, theirs)
    assert described(fresh.module)["steps"] == 3


def test_a_step_is_whole_or_skipped(make):
    opt = make(skip_nonfinite=True)
    step(opt, 1)
    before = copy.deepcopy((params_of(opt), opt.state_dict()["state"]))
    with pytest.raises(ValueError, match=r"gradient 3 has shape \[3\]"):
        opt.step(grads=[*tensors(2)[:3], torch.ones(3)])
    opt.step(grads=[*tensors(2)[:3], torch.full([2], torch.inf)])
    assert_same((params_of(opt), opt.state_dict()["state"]), before)
    assert (described(opt.module)["steps"], described(opt.module)["skipped"]) == (1, 1)


def test_a_wrapper_that_forwards_its_attributes(make):
    ours, theirs = Forwarding(make()), torchs()
    ours.max_grad_norm = 1.0
    assert ours.inner.max_grad_norm == 1.0
    for seed in (1, 2):
        ours.param_groups[2]["lr"] = theirs.param_groups[2]["lr"] = 0.1 / seed
        step(ours, seed)
        step(theirs, seed, limit=1.0)
        ours.load_state_dict(ours.state_dict())
    assert_alike(ours, theirs)
    ours.zero_grad()
    assert all(param.grad is None for param in params_of(ours))
    free = Forwarding(make(rule=so.ScheduleFreeAdamW))
    free.train()
    assert all(group["train_mode"] for group in free.inner.param_groups)


def test_groups_that_share_a_rate_under_a_schedule(make):
    params, rate = [torch.zeros(1) for _ in range(4)], torch.ones(1)
    opt = make(params, so.SGD, rate, schedule=schedules.LambdaLR(lambda epoch: 0.5))
    opt.param_groups[1]["weight_decay"] = 0.0
    getattr(opt, "parts", [opt])[-1].add_param_group({"params": [torch.zeros(1)]})
    for _ in range(4):
        opt.step(grads=[torch.ones(1)] * 5)
    assert [param.item() for param in params_of(opt)] == [-2] * 5
    assert rate.item() == 0.5


def test_a_shared_rate_is_parted_when_the_schedule_parts_it(make):
    factors = [lambda epoch: 1.0, lambda epoch: 0.5**epoch, lambda epoch: 1.0 + epoch]
    params = [torch.zeros(1) for _ in range(4)]
    opt = make(params, so.SGD, torch.ones(()), schedule=schedules.LambdaLR(factors))
    opt.param_groups[1]["weight_decay"] = 0.0
    for _ in range(3):
        opt.step(grads=[torch.ones(1)] * 4)
    assert [param.item() for param in params] == [-3, -3, -1.75, -6]


def test_a_scale_with_no_verdict_on_infinities(make):
    opt = make(params := [torch.zeros(1) for _ in range(4)], so.SGD, 1.0)
    opt.grad_scale = 4
    for param in params:
        param.grad = torch.full([1], 8.0)
    opt.step()
    assert [param.item() for param in params] == [-2] * 4


def test_a_wrappers_state_keeps_its_parameters_through_a_load(make):
    opt = make(params := tensors())
    opt.state["wrapper"] = {params[0]: 1, params[3]: 2}
    opt.load_state_dict(opt.state_dict())
    assert [id(key) for key in opt.state["wrapper"]] == [id(params[0]), id(params[3])]


def test_equal_tensors_get_unrelated_random_bits(make):
    params = [torch.ones(256, dtype=torch.bfloat16) for _ in range(4)]
    opt = make(params, so.SGD, 2**-9, stochastic_rounding=True)
    opt.step(grads=[torch.ones_like(params[0])] * 4)
    one = [torch.ones_like(param) for param in params]
    so.SGD(groups_of(one), 2**-9, stochastic_rounding=True).step(grads=[torch.ones_like(params[0])] * 4)
    assert not any(torch.equal(*pair) for pair in itertools.combinations(params, 2))
    assert_same(params, one)


@pytest.mark.parametrize("kernel", ["portable"])
def test_torch_compile_traces_nothing_of_ours(make, monkeypatch):
    from torch._dynamo.convert_frame import ConvertFrame

    offered, convert = set(), ConvertFrame.__call__

    def noting(self, frame, *args, **kwargs):
        if frame.f_globals.get("__name__", "").startswith("scriptoptim"):
            offered.add(frame.f_code.co_name)
        return convert(self, frame, *args, **kwargs)

    monkeypatch.setattr(ConvertFrame, "__call__", noting)
    torch._dynamo.reset()
    opt, weights = make(params := [param.requires_grad_() for param in tensors()]), tensors()

    @torch.compile(backend="eager")
    def iteration():
        opt.zero_grad()
        sum(param.square().sum() for param in params).backward()
        opt.step()

    for _ in range(3):
        iteration()
    assert offered == {"zero_grad", "step"}  # The entry points, which leave at once.
    assert described(opt.module)["steps"] == 3
    assert not torch.equal(params[0], weights[0])


def first_step(make):
    opt = make(schedule=schedules.StepLR(1, 0.5))
    return opt, lambda: opt.step(grads=tensors(1))


def step_after_a_new_group(make):
    opt, call = first_step(make)
    call()
    getattr(opt, "parts", [opt])[0].add_param_group({"params": [torch.ones(2)]})
    return opt, lambda: opt.step(grads=[torch.ones_like(param) for param in params_of(opt)])


def load(make):
    (opt, call), (other, other_call) = first_step(make), first_step(make)
    call(), other_call(), other_call()
    saved = other.state_dict()
    return opt, lambda: opt.load_state_dict(saved)


@pytest.mark.parametrize("case", [first_step, step_after_a_new_group, load])
def test_an_interrupt_leaves_a_call_whole_or_undone(make, case):
    def outcome(opt):
        shown = repr(opt.state_dict())
        opt.step(grads=[torch.ones_like(param) for param in params_of(opt)])
        return repr((shown, params_of(opt), opt.state_dict(), opt.module.get_state()))

    (undone, _), (whole, call) = case(make), case(make)
    call()
    wanted, found = {outcome(undone), outcome(whole)}, set()
    for count in itertools.count(0, 1 if LONG else 23):
        opt, call = case(make)
        ended = not interrupted(call, count)
        found.add(outcome(opt))
        assert found <= wanted, count
        if ended:
            break
    assert found == wanted


# What only a combination can get wrong.


@pytest.mark.parametrize("flatten", [False, True])
def test_parts_resume_through_torch_distributed_checkpoint(flatten):
    def build():
        torch.manual_seed(0)
        model = nn.Linear(3, 2)
        return model, so.combine(
            [so.Adagrad([model.weight], lr=0.1, lr_decay=0.1), so.AdamW([model.bias], lr=0.1)]
        )

    def train(model, opt):
        for _ in range(3):
            model(torch.ones(3)).square().sum().backward()
            opt.step()
            opt.zero_grad()

    options, (model, opt), (other, fresh) = (
        dcp.StateDictOptions(flatten_optimizer_state_dict=flatten),
        build(),
        build(),
    )
    train(model, opt)
    saved = copy.deepcopy(dcp.get_state_dict(model, opt, options=options))
    dcp.set_state_dict(other, fresh, model_state_dict=saved[0], optim_state_dict=saved[1], options=options)
    train(model, opt), train(other, fresh)
    assert_same(other.state_dict(), model.state_dict())


def test_one_cycle_moves_one_parts_momentum_and_anothers_beta1():
    ours, theirs = tensors(), tensors()
    opt = so.combine([so.SGD(ours[:2], momentum=0.5), so.AdamW(ours[2:])])
    others = [torch.optim.SGD(theirs[:2], momentum=0.5), torch.optim.AdamW(theirs[2:])]
    schedulers = [lr_scheduler.OneCycleLR(each, 0.1, total_steps=10) for each in (opt, *others)]
    for seed in range(6):
        for param, grad in zip(theirs, tensors(seed), strict=True):
            param.grad = grad
        opt.step(grads=tensors(seed))
        for each in (*others, *schedulers):
            each.step()
    assert_close(
        torch.cat([param.flatten() for param in ours]), torch.cat([param.flatten() for param in theirs])
    )
    assert opt.param_groups[1]["betas"] == others[1].param_groups[0]["betas"]


def test_a_parts_step_hooks_run():
    opt, calls = so.combine([so.SGD([torch.zeros(1)], lr=1.0), so.SGD([param := torch.zeros(1)], lr=1.0)]), []
    opt.parts[1].register_step_pre_hook(lambda part, *_: calls.append((part, param.item())))
    opt.parts[1].register_step_post_hook(lambda part, *_: calls.append((part, param.item())))
    opt.step(grads=[None, torch.ones(1)])
    assert calls == [(opt.parts[1], 0), (opt.parts[1], -1)]


def test_reading_every_entry_lists_the_parameters_once():
    class Counted(list):
        walks = 0

        def __iter__(self):
            Counted.walks += 1
            return super().__iter__()

    params = [torch.zeros(1) for _ in range(200)]
    opt = so.combine([so.SGD(params[:100]), so.AdamW(params[100:])])
    for group in opt.param_groups:
        group["params"] = Counted(group["params"])
    assert not any(opt.state[param] for param in params)
    assert Counted.walks <= 2
    assert [len(part.state) for part in opt.parts] == [100, 100]


def test_groups_that_take_turns_keep_their_own_options(kernel):
    """As DeepSpeed steps them. The second has its `eps` where the first has an `lr` of the same value."""
    rate, opts = 0.1, []
    for kind in (functools.partial(so.AdamW, kernel=kernel), torch.optim.AdamW):
        params = tensors()
        opts.append(opt := kind([{"params": params[:2]}, {"params": params[2:], "eps": rate}], lr=rate))
        groups = opt.param_groups
        for seed in (1, 2, 3):
            for param, grad in zip(params, tensors(seed), strict=True):
                param.grad = grad
            for group in groups:
                opt.param_groups = [group]
                opt.step()
        opt.param_groups = groups
    assert_alike(*opts)
