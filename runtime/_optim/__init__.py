"""The `torch.optim` classes of the rules."""

from scriptoptim._optim.base import Optimizer
from scriptoptim._optim.classes.adam import (
    Adam,
    Adamax,
    AdamW,
    AdEMAMix,
    NAdam,
    RAdam,
    SparseAdam,
    StableAdamW,
)
from scriptoptim._optim.classes.adaptive import Adadelta, Adagrad, RMSprop, RowWiseAdagrad, Rprop
from scriptoptim._optim.classes.layerwise import LAMB, LARS
from scriptoptim._optim.classes.lbfgs import LBFGS
from scriptoptim._optim.classes.lion import Lion
from scriptoptim._optim.classes.matrix import SOAP, Adafactor
from scriptoptim._optim.classes.muon import Muon, NorMuon
from scriptoptim._optim.classes.sgd import ASGD, SGD
from scriptoptim._optim.classes.tuning_free import Prodigy, ScheduleFreeAdamW

BUILT_IN: dict[str, type[Optimizer]] = {
    cls.__name__: cls
    for cls in (
        SGD,
        Adam,
        AdamW,
        Adagrad,
        Adadelta,
        Adamax,
        NAdam,
        RAdam,
        RMSprop,
        Rprop,
        ASGD,
        SparseAdam,
        Adafactor,
        Muon,
        LBFGS,
        Lion,
        LAMB,
        LARS,
        StableAdamW,
        AdEMAMix,
        ScheduleFreeAdamW,
        Prodigy,
        RowWiseAdagrad,
        NorMuon,
        SOAP,
    )
}
