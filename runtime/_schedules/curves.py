"""The schedules that move the learning rate alone, by a formula of the epoch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from scriptoptim._schedules.base import Schedule


@dataclass(frozen=True)
class _ByFunction(Schedule):
    lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]]
    last_epoch: int = -1

    _per_group = ("lr_lambda",)


@dataclass(frozen=True)
class LambdaLR(_ByFunction):
    """The initial rate times `lr_lambda(epoch)`. The function is compiled into the artifact."""


@dataclass(frozen=True)
class MultiplicativeLR(_ByFunction):
    """Multiplies the rate by `lr_lambda(epoch)` every epoch. The function is compiled into the artifact."""


@dataclass(frozen=True)
class StepLR(Schedule):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    step_size: int
    gamma: float = 0.1
    last_epoch: int = -1


@dataclass(frozen=True)
class MultiStepLR(Schedule):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    milestones: Iterable[int]
    gamma: float = 0.1
    last_epoch: int = -1


@dataclass(frozen=True)
class ConstantLR(Schedule):
    """Scales the rate by `factor` for the first `total_iters` epochs."""

    factor: float = 1.0 / 3
    total_iters: int = 5
    last_epoch: int = -1


@dataclass(frozen=True)
class LinearLR(Schedule):
    """Scales the rate by a factor that goes from `start_factor` to `end_factor` in `total_iters` epochs."""

    start_factor: float = 1.0 / 3
    end_factor: float = 1.0
    total_iters: int = 5
    last_epoch: int = -1


@dataclass(frozen=True)
class ExponentialLR(Schedule):
    """Multiplies the rate by `gamma` every epoch."""

    gamma: float
    last_epoch: int = -1


@dataclass(frozen=True)
class PolynomialLR(Schedule):
    """Scales the rate by `(1 - epoch / total_iters) ** power`, down to zero."""

    total_iters: int = 5
    power: float = 1.0
    last_epoch: int = -1


@dataclass(frozen=True)
class CosineAnnealingLR(Schedule):
    """Follows a cosine down to `eta_min` in `T_max` epochs, and then up again."""

    T_max: int
    eta_min: float = 0.0
    last_epoch: int = -1


@dataclass(frozen=True)
class CosineAnnealingWarmRestarts(Schedule):
    """Follows a cosine down to `eta_min` in `T_0` epochs, then restarts, each time `T_mult` times slower."""

    T_0: int
    T_mult: int = 1
    eta_min: float = 0.0
    last_epoch: int = -1

    _exact_types: ClassVar = {"T_0": int, "T_mult": int, "eta_min": int | float}
