"""A reference, such as torch.optim's plain loop, beside one of our optimizers, and each rule's cases."""

import contextlib
import functools
import inspect
import io
import itertools
import json
import os
import sys

import pytest
import standin
import torch
from peers import PEERS, Missing, OurCpuKernel, peer

import scriptoptim as so
from scriptoptim._facts import sources_of
from scriptoptim._optim import BUILT_IN
from scriptoptim.scripted.rules.newton_schulz import product_dtype

LONG = bool(os.environ.get("SCRIPTOPTIM_LONG_TESTS"))
KERNELS = ["portable", "native"]
PORTABLE_ONLY = {"Muon", "NorMuon", "SOAP", "LBFGS"}
HINTS = {"foreach", "fused", "capturable", "differentiable"}
# torch 2.16's warning when it rounds NAdam's and ASGD's float64 scalars to the parameter's dtype.
CASTS_OUR_SCALARS = "Optimizer.load_state_dict currently casts"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
if standin.is_wanted():  # Here, so that the processes that tests start have it too.
    standin.install()

_ADAM = {"lr": 2**-6, "betas": (0.3, 0.8), "eps": 1e-3, "maximize": True}
_DECAY = {"weight_decay": 0.1}
_DECOUPLED = {**_DECAY, "decoupled_weight_decay": True}
_BY_SCHEDULE = {**_DECAY, "decouple_lr": True, "max_lr": 0.5}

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
    "Lion": [_DECAY, {"lr": 2**-6, "betas": (0.3, 0.8), "maximize": True, **_BY_SCHEDULE}],
    "StableAdamW": [{"weight_decay": 0.0}, {**_ADAM, **_BY_SCHEDULE}],
    "LAMB": [
        {"weight_decay": 0.0, "bias_correction": False, "grad_averaging": False},
        {"weight_decay": 0.0, "always_adapt": True},
        {"decoupled_decay": True, "corrected_weight_decay": True},
        {**_ADAM, **_DECAY, "trust_clip": True, "caution": True},
    ],
    "LARS": [
        {"momentum": 0.5, "dampening": 0.3, "always_adapt": True, "trust_coeff": 0.1, "eps": 0.5},
        {"lr": 2**-3, "momentum": 0.9, "nesterov": True, "trust_clip": True, "maximize": True, **_DECAY},
    ],
    "CautiousAdamW": [{**_ADAM, **_DECAY, "amsgrad": True}],
    "AdEMAMix": [
        {"weight_decouple": False, **_DECAY},
        {**_ADAM, **_DECAY, "betas": (0.3, 0.8, 0.95), "alpha": 2.0, "t_alpha_beta3": 10},
    ],
    "ScheduleFreeAdamW": [{**_ADAM, **_DECAY, "warmup_steps": 5, "r": 0.5, "weight_lr_power": 1.0}],
    "Prodigy": [
        {"betas": (0.0, 0.9), "decouple": False, "d0": 1e-2, "growth_rate": 1.1, **_DECAY},
        {
            **_ADAM,
            **_DECAY,
            "lr": 0.5,
            "beta3": 0.7,
            "d0": 1e-2,
            "d_coef": 2.0,
            "use_bias_correction": True,
            "safeguard_warmup": True,
        },
    ],
    "NorMuon": [
        {
            "nesterov": False,
            "weight_decouple": False,
            "use_adjusted_lr": True,
            "ns_coeffs": "quintic",
            **_DECAY,
        },
        {
            "lr": 2**-5,
            "momentum": 0.5,
            "beta2": 0.7,
            "ns_steps": 3,
            "ns_coeffs": [(2.5, -2.0, 0.6), (2.0, -1.5, 0.5)],
            "update_scale": "match_rms",
            "eps": 1e-2,
            "maximize": True,
            **_DECAY,
        },
    ],
    "SOAP": [
        {"data_format": "channels_last", "correct_bias": False, "shampoo_beta": 0.8},
        {
            **_ADAM,
            **_DECAY,
            "shampoo_beta": 0.9,
            "precondition_frequency": 3,
            "max_precondition_dim": 10,
            "normalize_gradient": True,
        },
    ],
    "RowWiseAdagrad": [
        {"decoupled_weight_decay": True, **_DECAY},
        {"lr": 2**-3, "initial_accumulator_value": 0.5, "eps": 1e-2, "maximize": True, **_DECAY},
    ],
}

FACES = {**BUILT_IN, "CautiousAdamW": functools.partial(so.AdamW, cautious=True)}
# The rules that step from gradients alone, and those of them that torch.optim has.
RULES = [name for name in FACES if name != "LBFGS"]
TORCHS = [name for name in RULES if name not in PEERS]
NATIVE = [name for name in RULES if name not in PORTABLE_ONLY]
# Between them they use each of the kernels' loops.
VARIED = ["Adam", "Adagrad", "SparseAdam", "Rprop", "LAMB", "Adafactor", "Prodigy", "RowWiseAdagrad"]
# The options that have no default.
REQUIRED = {"Lion": {"lr": 1e-3}, "StableAdamW": {"lr": 1e-3}}
# prodigyopt reads these from the first group alone, or wants them equal.
_FOR_ALL_GROUPS = {"Prodigy": {"lr", "betas", "beta3", "decouple", "d0"}}


def build(name, params, **options):
    """One of ours, ready to step."""
    opt = FACES[name](params, **{**REQUIRED.get(name, {}), **options})
    if name == "ScheduleFreeAdamW":
        opt.train()
    return opt


def cases(name):
    return [{}, *OPTIONS.get(name, [])]


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def varied(names):
    """For a test that takes long for each rule."""
    return [name if name in VARIED else slow(name) for name in names]


def params_of(opt):
    return [param for group in opt.param_groups for param in group["params"]]


def kernels_of(name):
    return ["portable"] if name in PORTABLE_ONLY else KERNELS


def pairs(names):
    return [(name, kernel) for name in names for kernel in kernels_of(name)]


def is_half(tensor):
    return tensor.dtype in (torch.bfloat16, torch.float16)


def widened(tensor):
    return tensor.float() if is_half(tensor) else tensor


def plain_loop(name, params, **options):
    if name in PEERS:
        try:
            return peer(name, params, **{**REQUIRED.get(name, {}), **options})
        except Missing:
            return OurCpuKernel(functools.partial(build, name, kernel="native", **options), params)
    kind = getattr(torch.optim, name)
    if "foreach" in inspect.signature(kind).parameters:
        options = {"foreach": False, **options}
    opt = kind(params, **options)
    if name == "Muon":
        _multiply_as_we_do(opt)
    return opt


class _NoCastToBFloat16(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_cast = function in (torch.Tensor.bfloat16, torch.Tensor.to) and result.dtype == torch.bfloat16
        return args[0].clone() if is_cast else result


def _multiply_as_we_do(muon):
    """torch's own step, less its cast to bf16 where ours has none. test_muon.py compares it with the cast."""
    step = muon.step

    def in_float32(*arguments):
        if product_dtype(muon.param_groups[0]["params"][0]) == torch.bfloat16:
            return step(*arguments)
        with _NoCastToBFloat16():
            return step(*arguments)

    muon.step = in_float32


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


def _is_plain(param, grad, state):
    """Whether the native kernel has no excuse to leave this step to the portable one."""
    if grad.is_sparse:
        grad = grad._values()
        shaped = [param, *state]
        laid_out = all(tensor.is_contiguous() for tensor in (grad, *shaped))
    else:
        shaped = [param, grad, *(tensor for tensor in state if tensor.shape == param.shape)]
        by_rows = any(tensor.dim() > 0 and tensor.shape != param.shape for tensor in state)
        order = (
            list(range(param.dim()))
            if by_rows
            else sorted(range(param.dim()), key=param.stride, reverse=True)
        )
        laid_out = all(tensor.permute(order).is_contiguous() for tensor in shaped)
    return laid_out and not param.is_meta and grad.numel() > 0 and not (grad.is_neg() or grad.is_conj())


def assert_ran(source, kernel, grads, overlapping=0):
    """The last step, which had these gradients, ran on this kernel wherever it could.

    `overlapping` counts the parameters that share memory, or is None if nobody has counted them.
    """
    # Reading `opt.module` would change how the optimizer works from here on.
    module = source._driver.module() if isinstance(source, so.Optimizer) else source
    counts, given = described(module)["last_step"], sum(grad is not None for grad in grads)
    if kernel == "portable":
        assert counts == {"native": 0, "portable": given}
        return
    states = getattr(module, "engine", module)._states()
    plain = sum(
        grad is not None and _is_plain(param, grad, list(states[index].values()))
        for index, (param, grad) in enumerate(zip(module.params(), grads, strict=True))
    )
    assert counts["native"] + counts["portable"] == given
    assert overlapping is None or plain - overlapping <= counts["native"] <= given - overlapping, counts


def source_of(opt):
    """Of the kernel of an optimizer or an artifact that has one part."""
    (source,) = sources_of(opt.module if isinstance(opt, so.Optimizer) else opt)
    return source


def reloaded(source, kernel, **job):
    file = io.BytesIO()
    so.save(source, file, **job)
    file.seek(0)
    module = so.load(file, kernel=kernel)
    assert kernel in ("auto", described(module)["kernel"])
    return module


def interrupted(call, count):
    """Whether `call` ran long enough to be interrupted, as by Ctrl-C, at the `count`th line of ours."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith("scriptoptim."):
            return None
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return trace

    before, modes = sys.gettrace(), torch.is_grad_enabled()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
        torch.set_grad_enabled(modes)  # Unlike a signal, this can strike as a `with` begins to leave.
    return False


class Forwarding:
    """As Lightning's wrapper: it derives from the optimizer's class, and forwards the attributes that it
    lacks."""

    def __init__(self, optimizer):
        self.inner = optimizer
        self.__class__ = type("Forwarding" + type(optimizer).__name__, (Forwarding, type(optimizer)), {})

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self, *arguments, **options):
        return self.inner.step(*arguments, **options)


def flat_state(entry):
    """SOAP's reference has lists of matrices, and its options."""
    lists = {name: entry[name] for name in ("GG", "Q") if name in entry}
    matrices = {f"{name}_{dim}": each for name in lists for dim, each in enumerate(lists[name]) if len(each)}
    return {key: value for key, value in entry.items() if isinstance(value, torch.Tensor)} | matrices


class Twins:
    """`ours` steps `params`, and `theirs`, the plain loop, steps `copies`, which are never halves."""

    def __init__(self, name, params, kernel, own=None, **options):
        groups = params if isinstance(params[0], dict) else [{"params": params}]
        for key in _FOR_ALL_GROUPS.get(name, ()):
            for group in groups:
                group.pop(key, None)
        copies = [
            {**group, "params": [widened(p.detach()).clone() for p in group["params"]]} for group in groups
        ]
        self.name, self.kernel = name, kernel
        # How many of the parameters share memory with another, or have state that does.
        self.overlapping = 0
        self.params = [param for group in groups for param in group["params"]]
        self.copies = [param for group in copies for param in group["params"]]
        nearest = (
            {"stochastic_rounding": False} if name in PEERS else {}
        )  # Halves are held to their last bit.
        self.ours = build(name, groups, kernel=kernel, **options, **nearest | (own or {}))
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
        listed = [param.grad for group in self.ours.param_groups for param in group["params"]]
        assert_ran(self.ours, self.kernel, listed, self.overlapping)

    def run(self, steps=3):
        for _ in range(steps):
            self.step()
        self.check()

    def check(self):
        for index, (param, copy) in enumerate(zip(self.params, self.copies, strict=True)):
            assert_close(param, copy, f"parameter {index}")
            found, wanted = self.ours.state.get(param, {}), self.theirs.state.get(copy, {})
            if self.name in PEERS:  # They keep counts and scratch in their own ways, and some state flat.
                tensors = {key: value for key, value in found.items() if key != "step"}
                tensors.pop("has_bases", None)
                assert bool(tensors) == bool(wanted)
                wanted = flat_state(wanted)
                for key, value in tensors.items():
                    assert_close(value.reshape(-1), wanted[key].reshape(-1).expand(value.numel()), key)
                continue
            assert found.keys() == wanted.keys()
            for key, value in wanted.items():
                if isinstance(value, torch.Tensor):
                    assert_close(found[key], value.to_dense().to(found[key]), f"{key} {index}")
                else:
                    assert found[key] == value
                    assert type(found[key]) is type(value)
