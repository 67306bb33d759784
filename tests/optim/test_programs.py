"""Random programs that mix steps with edits, saves, loads, copies and interrupts, run on ours and on
torch.optim's loop.

SCRIPTOPTIM_LONG_TESTS=1 runs many more of them. A program follows from its seed.
"""

import copy
import functools
import io
import pickle
import random

import pytest
import torch
from reference import (
    CASTS_OUR_SCALARS,
    KERNELS,
    LONG,
    Forwarding,
    Twins,
    assert_close,
    assert_ran,
    described,
    exact_scalars,
    interrupted,
    params_of,
    reloaded,
)

import scriptoptim as so

PROGRAMS, LENGTH = 300 if LONG else 5, 60
RULES = {
    "SGD": {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "NAdam": {},
}
# Each program has one of these. The reference is always one plain optimizer.
SETUPS = [
    (),
    ("combined",),
    ("tensor rate", "scheduled"),
    ("wrapped",),
    ("combined", "tensor rate", "scheduled", "wrapped"),
]
DECAY = 0.9
EDITS, EVENTS = [], []


def values(draw, shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(draw.getrandbits(32))).double() + 0.1


def new_param(draw):
    return values(draw, draw.choice([(3,), (3,), (3,), (2, 2), (4100,)]))


def moments(entry):
    return sorted(key for key, value in entry.items() if key != "note" and getattr(value, "ndim", 0))


def alike(opt, param, draw):
    return draw.choice([other for other in params_of(opt) if other.shape == param.shape])


def last_part(opt):
    return getattr(opt, "parts", [opt])[-1]


# An edit is made to both optimizers, with equal random numbers.


def edit(function):
    EDITS.append(function)
    return function


@edit
def set_an_option(opt, param, draw):
    group = draw.choice(opt.param_groups)
    name = draw.choice(sorted({"lr", "weight_decay", "momentum", "maximize"} & group.keys()))
    group[name] = draw.random() < 0.5 if name == "maximize" else draw.choice([0.0, 0.01, 0.3])


@edit
def add_a_group(opt, param, draw):
    last_part(opt).add_param_group(
        {"params": [new_param(draw) for _ in range(draw.choice([1, 5]))], "lr": 0.02}
    )


@edit
def drop_a_group(opt, param, draw):
    if len(opt.param_groups) > 2 and opt.param_groups[0]["params"]:
        for gone in last_part(opt).param_groups.pop()["params"]:
            opt.state.pop(gone, None)


@edit
def shuffle(opt, param, draw):
    opt.param_groups = [dict(group) for group in draw.sample(opt.param_groups, len(opt.param_groups))]
    draw.shuffle(opt.param_groups[0]["params"])


@edit
def move_a_parameter(opt, param, draw):
    if params := draw.choice(opt.param_groups)["params"]:
        draw.choice(opt.param_groups)["params"].append(params.pop(0))


@edit
def replace_a_parameter(opt, param, draw):
    new, entry = param.clone(), opt.state.pop(param, None)
    for group in opt.param_groups:
        group["params"] = [new if other is param else other for other in group["params"]]
    if entry is not None and draw.random() < 0.5:
        opt.state[new] = entry


@edit
def assign_a_parameters_data(opt, param, draw):
    param.data = values(draw, param.shape)


@edit
def tie_parameters(opt, param, draw):
    param.data = alike(opt, param, draw).data


@edit
def tie_state(opt, param, draw):
    entry, other = opt.state[param], opt.state[alike(opt, param, draw)]
    if (keys := moments(entry)) and keys[0] in other:
        entry[keys[0]].data = other[keys[0]].data


@edit
def grow(opt, param, draw):
    param.grad = None
    param.data = values(draw, (param.numel() + 1,))
    for key in moments(entry := opt.state[param]):
        entry[key].data = values(draw, param.shape)


@edit
def write_state(opt, param, draw):
    for key in moments(entry := opt.state[param]):
        new, way = values(draw, param.shape), draw.randrange(4)
        if way == 0:
            entry[key] = new
        elif way == 1:
            entry[key].data = new
        elif way == 2:
            entry[key].set_(new)
        else:
            entry[key].copy_(new)


@edit
def write_a_count(opt, param, draw):
    if "step" in (entry := opt.state[param]):
        new, way = torch.tensor([0.0, draw.randrange(1, 9)], dtype=torch.float64)[1], draw.randrange(4)
        if way < 2:
            entry["step"] = new.clone() if way else new
        elif way == 2:
            entry["step"].data = new.clone()
        else:
            entry["step"].copy_(new)


@edit
def swap_entries(opt, param, draw):
    other = alike(opt, param, draw)
    opt.state[param], opt.state[other] = opt.state[other], opt.state[param]


@edit
def copy_an_entry(opt, param, draw):
    opt.state[param] = draw.choice([dict, copy.deepcopy])(opt.state[param])


@edit
def forget(opt, param, draw):
    draw.choice([opt.state.clear, lambda: opt.state[param].clear(), lambda: opt.state.pop(param, None)])()


@edit
def keep_a_note(opt, param, draw):
    draw.choice(opt.param_groups)["note"] = [draw.random()]
    if entry := opt.state[param]:
        entry["note"] = values(draw, (2,))


@edit
def write_through_a_state_dict(opt, param, draw):
    entry = opt.state_dict()["state"].get([other is param for other in params_of(opt)].index(True), {})
    for key in sorted(entry.keys() & {"step", *moments(entry)}):
        entry[key].data = entry[key] * 2


# An event happens to the pair.


def event(function):
    EVENTS.append(function)
    return function


def through_file(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def some_gradients(twins, draw):
    return [None if draw.random() < 0.1 else values(draw, param.shape) - 0.6 for param in twins.params]


def step_theirs(twins, grads):
    twins.step_theirs(grads)
    for group in twins.theirs.param_groups if "scheduled" in twins.setup else ():
        group["lr"] = float(group["lr"]) * DECAY


def step(twins, draw):
    grads, way = some_gradients(twins, draw), draw.randrange(12)
    step_theirs(twins, grads)
    with torch.inference_mode(way == 0):
        if way == 1:
            twins.ours.module.step(grads)
        elif way < 5:
            twins.ours.step(grads=grads)
        else:
            twins.ours.zero_grad()
            for param, grad in zip(twins.params, grads, strict=True):
                if grad is not None:
                    param.grad = grad
            twins.ours.step()
    assert_ran(twins.ours, twins.kernel, grads, None if twins.ever_tied else 0)


def some_line(draw):
    return int(2 ** draw.uniform(0, 11))


@event
@event
def interrupt_a_step(twins, draw):
    grads, engine = some_gradients(twins, draw), twins.ours._driver.engine
    before = described(engine)["steps"]
    interrupted(lambda: twins.ours.step(grads=grads), some_line(draw))
    if described(engine)["steps"] != before:
        step_theirs(twins, grads)


@event
def interrupt_a_look(twins, draw):
    interrupted(draw.choice([twins.ours.state_dict, lambda: twins.ours.module]), some_line(draw))


def untied(state_dict):
    """A load gives every tensor of ours memory of its own, where torch's keeps what it is given."""
    state = {
        key: {k: copy.deepcopy(v) for k, v in entry.items()} for key, entry in state_dict["state"].items()
    }
    groups = copy.deepcopy(state_dict["param_groups"])
    for group in groups:
        group.pop("scriptoptim_progress", None)  # There it would grow stale.
    return {"state": state, "param_groups": groups}


@event
def pass_a_checkpoint(twins, draw):
    saved = through_file(draw.choice([twins.ours, twins.theirs]).state_dict())
    for _ in range(draw.randrange(2)):
        step(twins, draw)
    twins.ours.load_state_dict(saved)
    with exact_scalars():
        twins.theirs.load_state_dict(untied(saved))


@event
def rewind_through_the_module(twins, draw):
    saved, theirs = twins.ours.module.get_state(), untied(twins.theirs.state_dict())
    step(twins, draw)
    twins.ours.module.set_state(saved)
    with exact_scalars():
        twins.theirs.load_state_dict(theirs)


@event
def go_on_with_a_copy(twins, draw):
    clone = draw.choice([copy.deepcopy, through_file, lambda value: pickle.loads(pickle.dumps(value))])
    with exact_scalars():
        twins.ours, twins.theirs = clone(getattr(twins.ours, "inner", twins.ours)), clone(twins.theirs)
    if "wrapped" in twins.setup:
        twins.ours = Forwarding(twins.ours)


@event
def compare(twins, draw):
    twins.check()


def step_an_artifact(twins, draw):
    module = reloaded(twins.ours, twins.kernel)
    for _ in range(3):
        step_theirs(twins, grads := some_gradients(twins, draw))
        module.step(grads)
    for param, wanted in zip(module.params(), twins.copies, strict=True):
        assert_close(param, wanted)


def set_up(name, kernel, setup, draw):
    groups = [{"params": [new_param(draw) for _ in range(count)]} for count in (8, 2)]
    twins = Twins(name, [dict(group) for group in groups], kernel, lr=0.05, **RULES[name])
    lr = torch.tensor(0.05, dtype=torch.float64) if "tensor rate" in setup else 0.05
    make = functools.partial(getattr(so, name), lr=lr, kernel=kernel, **RULES[name])
    schedule = so.schedules.ExponentialLR(DECAY) if "scheduled" in setup else None
    if "combined" in setup:
        twins.ours = so.combine([make([group]) for group in groups], schedule)
    else:
        twins.ours = make(groups, schedule=schedule)
    if "wrapped" in setup:
        twins.ours = Forwarding(twins.ours)
    twins.setup, twins.ever_tied = setup, False
    return twins


def run(name, kernel, seed, log):
    draw = random.Random(f"{name} {seed}")
    twins = set_up(name, kernel, SETUPS[seed % len(SETUPS)], draw)
    for _ in range(LENGTH):
        action = draw.choice([step] * len(EDITS) + EDITS + EVENTS)
        log.append(action.__name__)
        if action in EDITS:
            index, numbers = draw.randrange(len(twins.params)), draw.getrandbits(32)
            for opt in (twins.ours, twins.theirs):
                action(opt, params_of(opt)[index], random.Random(numbers))
            twins.ever_tied |= action in (tie_parameters, tie_state)
        else:
            action(twins, draw)
        twins.params, twins.copies = params_of(twins.ours), params_of(twins.theirs)
        assert_close(
            *(torch.cat([param.flatten() for param in params]) for params in (twins.params, twins.copies))
        )
    twins.check()
    if seed % 50 == 0:  # A loaded engine takes a second to optimise.
        step_an_artifact(twins, draw)


@pytest.mark.timeout(0 if LONG else 300)
@pytest.mark.filterwarnings(f"ignore:{CASTS_OUR_SCALARS}")
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", RULES)
def test_programs(name, kernel):
    for seed in range(PROGRAMS):
        log = []
        try:
            run(name, kernel, seed, log)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {', '.join(log)}") from error
