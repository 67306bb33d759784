"""Random programs on two optimizers with compact state. Only one is saved, loaded and copied along the way.

The two must agree bit for bit. SCRIPTOPTIM_LONG_TESTS=1 runs many more programs.
"""

import copy
import pickle
import random

import pytest
import torch
from narrow import KERNELS
from reference import LONG, assert_same, build, params_of

PROGRAMS, LENGTH = 100 if LONG else 2, 40
RULES = {"SGD": {"momentum": 0.25, "dampening": 0.5}, "Adam": {}, "RMSprop": {"alpha": 0.9}}
SWITCHES = {"SGD": "momentum", "Adam": "amsgrad", "RMSprop": "momentum"}
FORMATS = [None, torch.float32, torch.bfloat16, "8bit", "8bit"]


def values(draw, shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(draw.getrandbits(32))).to(dtype)


def formats(name, draw, choices):
    """SGD's state dict has the count, which the bits follow from, only while it rounds at random."""
    return {"state_dtype": draw.choice(choices), "stochastic_rounding": draw.random() < 0.7 or name == "SGD"}


def new_group(name, draw):
    dtype = draw.choice([torch.float32, torch.bfloat16, torch.bfloat16, torch.float16])
    shapes = [(5,)] * 4 + draw.sample([(4100,), (100, 41), (1400, 3)], 2)
    return {"params": [values(draw, shape, dtype) for shape in shapes], **formats(name, draw, FORMATS)}


def step(opt, draw, everyone=False):
    grads = [values(draw, param.shape, param.dtype) for param in params_of(opt)]
    opt.step(grads=[grad if everyone or draw.random() < 0.9 else None for grad in grads])


def change_a_format(opt, draw):
    """A load converts at once and a step only what it steps, with the same bits."""
    draw.choice(opt.param_groups).update(formats(type(opt).__name__, draw, FORMATS[1:]))
    step(opt, draw, everyone=True)


def switch_an_entry_on(opt, draw):
    draw.choice(opt.param_groups)[SWITCHES[type(opt).__name__]] = 0.5


def add_a_group(opt, draw):
    opt.add_param_group(new_group(type(opt).__name__, draw))


def shuffle(opt, draw):
    draw.shuffle(draw.choice(opt.param_groups)["params"])


def forget(opt, draw):
    opt.state.pop(draw.choice(params_of(opt)), None)


def load_into_a_new_one(opt):
    groups = [{**group, "lr": 7.0} for group in copy.deepcopy(opt.param_groups)]
    other = type(opt)(groups, **opt.defaults, kernel=opt.kernel)
    other.load_state_dict(copy.deepcopy(opt.state_dict()))
    return other


def set_state(opt):
    opt.module.set_state(opt.module.get_state())
    return opt


def replace_every_tensor(opt):
    for entry in opt.state.values():
        entry.update({key: value.clone() for key, value in entry.items()})
    return opt


def unpickle(opt):
    return pickle.loads(pickle.dumps(opt))


FOR_BOTH = [*[step] * 6, change_a_format, switch_an_entry_on, add_a_group, shuffle, forget]
FOR_ONE = [load_into_a_new_one, set_state, replace_every_tensor, unpickle, copy.deepcopy]


def run(name, kernel, seed, log):
    draw = random.Random(f"{name} {seed}")
    calm = build(name, [new_group(name, draw) for _ in range(2)], lr=2**-7, **RULES[name], kernel=kernel)
    busy = copy.deepcopy(calm)
    for _ in range(LENGTH):
        action, numbers = draw.choice(FOR_BOTH + FOR_ONE), draw.getrandbits(32)
        log.append(action.__name__)
        if action in FOR_ONE:
            busy = action(busy)
        else:
            for opt in calm, busy:
                action(opt, random.Random(numbers))
        assert_same(params_of(busy), params_of(calm))
    assert_same(busy.state_dict()["state"], calm.state_dict()["state"])


@pytest.mark.timeout(0 if PROGRAMS > 2 else 300)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", RULES)
def test_programs(name, kernel):
    for seed in range(PROGRAMS):
        log = []
        try:
            run(name, kernel, seed, log)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {', '.join(log)}") from error
