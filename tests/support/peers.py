"""The independent references for the rules that torch.optim lacks, made to take our arguments."""

import contextlib
import importlib
import importlib.util
import io
import sys
import types
import warnings
from unittest import mock

import torch

from scriptoptim.scripted.rules.newton_schulz import product_dtype


class Missing(Exception):
    """A GPU machine may have no network, and so lack a package. Elsewhere that is a failure."""


def from_package(module, name):
    package = module.partition(".")[0]
    if torch.version.cuda and package not in sys.modules and not importlib.util.find_spec(package):
        raise Missing(package)
    if package == "timm":  # Its own `__init__` imports torchvision, which its optimizers do not need.
        folder = sys.modules["timm"].__path__[0] if "timm" in sys.modules else None
        folder = folder or importlib.util.find_spec("timm").submodule_search_locations[0]
        for alias, path in [("timm_parts", folder), ("timm_parts.optim", f"{folder}/optim")]:
            sys.modules.setdefault(alias, types.ModuleType(alias)).__path__ = [path]
        module = module.replace("timm", "timm_parts")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return getattr(importlib.import_module(module), name)


def _optimi(name):
    def make(groups, **options):
        for group in groups:
            if "betas" in group:
                group["beta1"], group["beta2"] = group.pop("betas")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You are using weight_decay")
            return from_package("optimi", name)(groups, triton=False, kahan_sum=False, **options)

    return make


def _schedule_free(groups, **options):
    opt = from_package("schedulefree", "AdamWScheduleFree")(groups, **options)
    opt.train()
    return opt


def _prodigy(groups, foreach, **options):
    with contextlib.redirect_stdout(io.StringIO()):
        return from_package("prodigyopt", "Prodigy")(groups, **options)


def _normuon(groups, **options):
    """Less its cast to bf16 where ours has none, as for Muon."""
    kind = from_package("pytorch_optimizer", "NorMuon")
    opt = kind([{**group, "use_muon": True} for group in groups], **options)
    module, step = sys.modules[kind.__module__], opt.step
    iterate = module.zero_power_via_newton_schulz_5

    def as_we_multiply():
        def patched(x, **arguments):
            return iterate(x, **arguments, dtype=product_dtype(x))

        with mock.patch.object(module, "zero_power_via_newton_schulz_5", patched):
            return step()

    opt.step = as_we_multiply
    return opt


class RowWiseAdagrad(torch.optim.Optimizer):
    """FBGEMM's documented arithmetic, a row at a time. test_new_rules.py has values that FBGEMM gave."""

    def __init__(self, groups, foreach, **options):
        defaults = {"lr": 0.01, "eps": 1e-8, "weight_decay": 0, "decoupled_weight_decay": False}
        super().__init__(groups, {**defaults, "initial_accumulator_value": 0, **options})
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["sum"] = p.new_full(p.shape[:1], group["initial_accumulator_value"])

    def step(self):
        for group in self.param_groups:
            lr, decay = group["lr"], group["weight_decay"]
            for p in (p for p in group["params"] if p.grad is not None and p.numel()):
                sums = self.state[p]["sum"].view(-1)
                by_rows = p.grad.is_sparse and p.grad.sparse_dim() == 1
                rows = p.grad.coalesce().indices()[0] if by_rows else torch.arange(len(sums), device=p.device)
                w, g = p.reshape(len(sums), -1).clone(), p.grad.to_dense().reshape(len(sums), -1)[rows]
                coupled = not group["decoupled_weight_decay"]
                sums[rows] += (g + coupled * decay * w[rows]).square().mean(1)
                multiplier = (lr / (sums[rows].sqrt() + group["eps"]))[:, None]
                w[rows] = (1 - (multiplier if coupled else lr) * decay) * w[rows] - multiplier * g
                p.copy_(w.view(p.shape))


class OurCpuKernel(torch.optim.Optimizer):
    """In place of a missing package, for tensors on any device. CI holds that kernel to the package."""

    def __init__(self, make, groups):
        twins = [{**group, "params": [p.to("cpu", copy=True) for p in group["params"]]} for group in groups]
        self.on_cpu = make(twins)
        super().__init__([dict(group) for group in groups], {"lr": self.on_cpu.defaults["lr"]})

    def step(self):
        pairs = []
        for group, twin in zip(self.param_groups, self.on_cpu.param_groups, strict=True):
            twin["lr"] = group["lr"]
            pairs += zip(group["params"], twin["params"], strict=True)
        self.on_cpu.step(grads=[None if p.grad is None else p.grad.cpu() for p, _ in pairs])
        for p, twin in pairs:
            p.copy_(twin)
            self.state[p] = {
                key: value.to(p.device) for key, value in self.on_cpu.state.get(twin, {}).items()
            }


_MAKERS = {
    "Lion": _optimi("Lion"),
    "StableAdamW": _optimi("StableAdamW"),
    "LAMB": lambda groups, **o: from_package("timm.optim.lamb", "Lamb")(groups, max_grad_norm=None, **o),
    "LARS": lambda groups, **o: from_package("timm.optim.lars", "Lars")(groups, **o),
    "CautiousAdamW": lambda groups, **o: from_package("timm.optim.adamw", "AdamWLegacy")(
        groups, caution=True, **o
    ),
    "AdEMAMix": lambda groups, **o: from_package("pytorch_optimizer", "AdEMAMix")(
        groups, **{"weight_decouple": True, **o}
    ),
    "ScheduleFreeAdamW": _schedule_free,
    "Prodigy": _prodigy,
    "RowWiseAdagrad": RowWiseAdagrad,
    "NorMuon": _normuon,
    "SOAP": lambda groups, foreach, **o: from_package("pytorch_optimizer", "SOAP")(groups, **o),
}
PEERS = list(_MAKERS)


def peer(name, groups, maximize=False, foreach=False, **options):
    groups = [dict(group) for group in groups]
    signs = [-1 if group.pop("maximize", maximize) else 1 for group in groups]
    opt = _MAKERS[name](groups, foreach=foreach, **options)

    def negate(opt, args, kwargs):
        for sign, group in zip(signs, opt.param_groups, strict=True):
            for param in group["params"]:
                param.grad = None if param.grad is None else sign * param.grad

    if -1 in signs:
        opt.register_step_pre_hook(negate)
    return opt
