"""The `torch.optim` faces of the rules."""

from scriptoptim._optim.adam import Adam, Adamax, AdamW, NAdam, RAdam, SparseAdam
from scriptoptim._optim.adaptive import Adadelta, Adagrad, RMSprop, RowWiseAdagrad, Rprop
from scriptoptim._optim.after_adam import AdEMAMix, Lion, StableAdamW
from scriptoptim._optim.base import Optimizer
from scriptoptim._optim.layerwise import LAMB, LARS
from scriptoptim._optim.lbfgs import LBFGS
from scriptoptim._optim.matrix import Adafactor, Muon
from scriptoptim._optim.sgd import ASGD, SGD
from scriptoptim._optim.tuning_free import Prodigy, ScheduleFreeAdamW

BUILT_IN: dict[str, type[Optimizer]] = {
    face.__name__: face
    for face in (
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
    )
}
