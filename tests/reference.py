"""torch.optim's plain loop beside one of our optimizers, and the options to try each rule with."""

import contextlib
import inspect
import io
import json

import pytest
import torch

import scriptoptim as so
from scriptoptim._optim import BUILT_IN

KERNELS = ["portable", "native"]
PORTABLE_ONLY = {"Adafactor", "Muon", "LBFGS"}
HINTS = {"foreach", "fused", "capturable", "differentiable"}
# torch 2.16's warning when it rounds NAdam's and ASGD's float64 scalars to the parameter's dtype.
CASTS_OUR_SCALARS = "Optimizer.load_state_dict currently casts"
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
]

_ADAM = {"lr": 2**-6, "betas": (0.3, 0.8), "eps": 1e-3, "maximize": True}
_DECAY = {"weight_decay": 0.1}
_DECOUPLED = {**_DECAY, "decoupled_weight_decay": True}

# Beside its defaults. Each rule's last case is the one with the most switched on.
OPTIONS = {
    "SGD": [
        {"lr": 0.1, **_DECAY},
        {"lr": 0.1, "momentum": 0.9},
        {"lr": 0.1, "momentum": 0.5, "dampening": 0.3, "maximize": True},
        {"lr": 0.1, "momentum": 0.9, "nesterov": True, **_DECAY},
    ],
    "Adam": [_DECAY, _DECOUPLED, {**_ADAM, **_DECAY, "amsgrad": True}],
    "AdamW": [
        {"weight_decay": 0.0, "amsgrad": True, "betas": (0.9, 0.5)},
        {**_ADAM, **_DECAY, "amsgrad": True},
    ],
    "Adagrad": [
        {"lr_decay": 0.1, **_DECAY},
        {"lr": 0.1, "initial_accumulator_value": 0.5, "eps": 1e-2, "maximize": True, **_DECAY},
    ],
    "Adadelta": [{"rho": 0.0}, {"lr": 0.5, "rho": 0.4, "eps": 1e-3, "maximize": True, **_DECAY}],
    "Adamax": [{**_ADAM, **_DECAY}],
    "NAdam": [_DECAY, {**_ADAM, **_DECOUPLED, "momentum_decay": 0.1}],
    "RAdam": [_DECAY, {**_ADAM, **_DECOUPLED}],
    "RMSprop": [
        {"centered": True},
        {"momentum": 0.9, **_DECAY},
        {
            "lr": 2**-8,
            "alpha": 0.9,
            "eps": 1e-3,
            "momentum": 0.5,
            "centered": True,
            "maximize": True,
            **_DECAY,
        },
    ],
    "Rprop": [{"lr": 2**-4, "etas": (0.3, 1.5), "step_sizes": (0.01, 0.2), "maximize": True}],
    "ASGD": [{"t0": 0.0}, {"lr": 0.1, "lambd": 0.05, "alpha": 0.5, "t0": 2.0, "maximize": True, **_DECAY}],
    "SparseAdam": [_ADAM],
    "Adafactor": [
        {"lr": 0.5},
        {"lr": 0.1, "beta2_decay": -0.3, "eps": (0.5, 1.5), "d": 1.2, "maximize": True, **_DECAY},
    ],
    "Muon": [
        {"nesterov": False, "weight_decay": 0.0, "adjust_lr_fn": "original"},
        {
            "lr": 0.02,
            "momentum": 0.5,
            "ns_coefficients": (2.0, -1.5, 0.5),
            "eps": 5.0,
            "ns_steps": 3,
            "adjust_lr_fn": "match_rms_adamw",
        },
    ],
    "LBFGS": [
        {"lr": 0.5, "max_iter": 4, "history_size": 3},
        {"tolerance_grad": 0.1, "tolerance_change": 1e-3},
        {"max_iter": 4, "max_eval": 6, "line_search_fn": "strong_wolfe"},
    ],
}

# The rules that step from gradients alone.
RULES = [name for name in BUILT_IN if name != "LBFGS"]


def cases(name):
    return [{}, *OPTIONS.get(name, [])]


def kernels_of(name):
    return ["portable"] if name in PORTABLE_ONLY else KERNELS


def pairs(names):
    return [(name, kernel) for name in names for kernel in kernels_of(name)]


def is_half(tensor):
    return tensor.dtype in (torch.bfloat16, torch.float16)


def widened(tensor):
    return tensor.float() if is_half(tensor) else tensor


def plain_loop(name, params, **options):
    kind = getattr(torch.optim, name)
    if "foreach" in inspect.signature(kind).parameters:
        options = {"foreach": False, **options}
    return kind(params, **options)


@contextlib.contextmanager
def exact_scalars():
    """torch keeps scalars of state, such as NAdam's product, in the default dtype."""
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def assert_close(found, wanted, what="tensor"):
    """Equal up to the rounding that the dtype of `found` gathers over a few dozen steps."""
    tolerance = {2**-52: 1e-11, 2**-23: 2e-5}[torch.finfo(found.dtype).eps]
    torch.testing.assert_close(
        found.detach(), wanted.detach(), rtol=tolerance, atol=tolerance, msg=lambda text: f"{what}: {text}"
    )


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


def sparse_gradient(param, entries):
    """Of random rows, some of them repeated."""
    rows = torch.randint(param.size(0), (1, entries), device=param.device)
    values = torch.randn(entries, *param.shape[1:], dtype=param.dtype, device=param.device)
    return torch.sparse_coo_tensor(rows, values, param.shape, check_invariants=True)


def gradient(name, param):
    if name == "SparseAdam":
        return sparse_gradient(param, min(param.size(0), 10000))
    return torch.randn(param.shape, dtype=param.dtype, device=param.device)


def described(module):
    return json.loads(module.describe())


def reloaded(source, kernel, **job):
    file = io.BytesIO()
    so.save(source, file, **job)
    file.seek(0)
    module = so.load(file, kernel=kernel)
    assert described(module)["kernel"] == kernel
    return module


class Twins:
    """`ours` steps `params`, and `theirs`, the plain loop, steps `copies`, which are never halves."""

    def __init__(self, name, params, kernel, own=None, **options):
        groups = params if isinstance(params[0], dict) else [{"params": params}]
        copies = [
            {**group, "params": [widened(p.detach()).clone() for p in group["params"]]} for group in groups
        ]
        self.name = name
        self.params = [param for group in groups for param in group["params"]]
        self.copies = [param for group in copies for param in group["params"]]
        self.ours = BUILT_IN[name](groups, kernel=kernel, **options, **(own or {}))
        assert self.ours.kernel == kernel
        with exact_scalars():
            self.theirs = plain_loop(name, copies, **options)

    def gradients(self):
        return [gradient(self.name, param) for param in self.params]

    def step_theirs(self, grads):
        for copy, grad in zip(self.copies, grads, strict=True):
            copy.grad = None if grad is None else widened(grad).resolve_conj().clone()
        with exact_scalars(), torch.sparse.check_sparse_tensor_invariants():
            self.theirs.step()

    def step(self, grads=None):
        grads = self.gradients() if grads is None else grads
        self.step_theirs(grads)
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = grad
        self.ours.step()

    def run(self, steps=3):
        for _ in range(steps):
            self.step()
        self.check()

    def check(self):
        for index, (param, copy) in enumerate(zip(self.params, self.copies, strict=True)):
            assert_close(param, copy, f"parameter {index}")
            found, wanted = self.ours.state.get(param, {}), self.theirs.state.get(copy, {})
            assert found.keys() == wanted.keys()
            for key, value in wanted.items():
                if isinstance(value, torch.Tensor):
                    assert_close(found[key], value.to_dense().to(found[key].dtype), f"{key} {index}")
                else:
                    assert found[key] == value
                    assert type(found[key]) is type(value)
