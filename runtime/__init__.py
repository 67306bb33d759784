"""PyTorch's optimizers in TorchScript: a drop-in for `torch.optim` that also runs with no Python."""

from inspect import cleandoc as _cleandoc

from scriptoptim import schedules
from scriptoptim._artifact import load, save
from scriptoptim._optim import (
    ASGD,
    LAMB,
    LARS,
    LBFGS,
    SGD,
    SOAP,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    AdEMAMix,
    Lion,
    Muon,
    NAdam,
    NorMuon,
    Optimizer,
    Prodigy,
    RAdam,
    RMSprop,
    RowWiseAdagrad,
    Rprop,
    ScheduleFreeAdamW,
    SparseAdam,
    StableAdamW,
)
from scriptoptim._optim import BUILT_IN as _BUILT_IN
from scriptoptim._optim.combined import combine
from scriptoptim._optim.own.decorator import Rule, rule
from scriptoptim._optim.settings import HELP as _HELP
from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.newton_schulz import orthogonal

__all__ = [
    "ASGD",
    "LAMB",
    "LARS",
    "LBFGS",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Batch",
    "Lion",
    "Muon",
    "NAdam",
    "NorMuon",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RowWiseAdagrad",
    "Rprop",
    "Rule",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "StableAdamW",
    "combine",
    "load",
    "orthogonal",
    "rule",
    "save",
    "schedules",
]

# Pickles name a class by its module, so give them the one that will not move.
for _class in (Optimizer, *_BUILT_IN.values()):
    _class.__module__ = __name__
    _class.__doc__ = f"{_cleandoc(_class.__doc__ or '')}\n\n{_HELP}"
