"""The schedulers of `torch.optim.lr_scheduler`, run inside the step and saved in artifacts.

Each takes the arguments of its namesake, less `optimizer`, and the keyword `every`:

    opt = so.SGD(params, lr=0.1, schedule=so.schedules.StepLR(30, every=steps_per_epoch))
"""

from scriptoptim._schedules.base import Schedule
from scriptoptim._schedules.composite import ChainedScheduler, SequentialLR
from scriptoptim._schedules.curves import (
    ConstantLR,
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)
from scriptoptim._schedules.cyclic import CyclicLR, OneCycleLR
from scriptoptim._schedules.plateau import ReduceLROnPlateau

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "Schedule",
    "SequentialLR",
    "StepLR",
]

# Pickles name a class by its module, so give them the one that will not move.
for _name in __all__:
    globals()[_name].__module__ = __name__
