"""The schedules that move the learning rate alone, by a formula of the epoch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from scriptoptim._schedules.base import CurveSchedule, Groups, Window, each, scripted
from scriptoptim._schedules.functions import compile_function
from scriptoptim.scripted.schedules import curves
from scriptoptim.scripted.schedules.protocols import Curve, Function
from scriptoptim.scripted.schedules.timeline import Stage


@dataclass(frozen=True)
class _ByFunction(CurveSchedule):
    lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]]
    last_epoch: int = -1

    _per_group = ("lr_lambda",)

    def _check(self) -> None:
        self._functions()

    def _functions(self) -> list[Function]:
        return [compile_function(function, "lr_lambda") for function in each(self.lr_lambda)]


@dataclass(frozen=True)
class LambdaLR(_ByFunction):
    """The initial rate times `lr_lambda(epoch)`. The function is compiled into the artifact."""

    _absolute = True

    def _curve(self, groups: Groups) -> Curve:
        return scripted(curves.Lambda, self._functions())


@dataclass(frozen=True)
class MultiplicativeLR(_ByFunction):
    """Multiplies the rate by `lr_lambda(epoch)` every epoch. The function is compiled into the artifact."""

    def _curve(self, groups: Groups) -> Curve:
        return scripted(curves.Multiplicative, self._functions())

    def _stages(self, groups: Groups, window: Window) -> list[Stage]:
        # At a milestone torch's carries on from the present rate, where all others start afresh.
        (stage,) = super()._stages(groups, window)
        stage.opens = window.begin > 0
        stage.resets = window.resets and not stage.opens
        return [stage]


@dataclass(frozen=True)
class StepLR(CurveSchedule):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    step_size: int
    gamma: float = 0.1
    last_epoch: int = -1

    def _check(self) -> None:
        self._require(self.step_size > 0, "step_size", "positive")

    def _curve(self, groups: Groups) -> Curve:
        return scripted(curves.Step, float(self.step_size), float(self.gamma))


@dataclass(frozen=True)
class MultiStepLR(CurveSchedule):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    milestones: Iterable[int]
    gamma: float = 0.1
    last_epoch: int = -1

    def _curve(self, groups: Groups) -> Curve:
        return scripted(curves.MultiStep, [float(epoch) for epoch in self.milestones], float(self.gamma))


@dataclass(frozen=True)
class ConstantLR(CurveSchedule):
    """Scales the rate by `factor` for the first `total_iters` epochs."""

    factor: float = 1.0 / 3
    total_iters: int = 5
    last_epoch: int = -1

    def _check(self) -> None:
        self._require(0 <= self.factor <= 1, "factor", "in [0, 1]")

    def _curve(self, groups: Groups) -> Curve:
        return scripted(curves.Constant, float(self.factor), float(self.total_iters))


@dataclass(frozen=True)
class LinearLR(CurveSchedule):
    """Scales the rate by a factor that goes from `start_factor` to `end_factor` in `total_iters` epochs."""

    start_factor: float = 1.0 / 3
    end_factor: float = 1.0
    total_iters: int = 5
    last_epoch: int = -1

    def _check(self) -> None:
        self._require(0 < self.start_factor <= 1, "start_factor", "in (0, 1]")
        self._require(0 <= self.end_factor <= 1, "end_factor", "in [0, 1]")

    def _opens(self, epoch: int) -> bool:
        return epoch == 0

    def _curve(self, groups: Groups) -> Curve:
        return scripted(
            curves.Linear, float(self.start_factor), float(self.end_factor), float(self.total_iters)
        )


@dataclass(frozen=True)
class _Decay(CurveSchedule):
    """A schedule that leaves the rate of its first epoch as it finds it."""

    def _opens(self, epoch: int) -> bool:
        return False


@dataclass(frozen=True)
class ExponentialLR(_Decay):
    """Multiplies the rate by `gamma` every epoch."""

    gamma: float
    last_epoch: int = -1

    def _curve(self, groups: Groups) -> Curve:
        return scripted(curves.Step, 1.0, float(self.gamma))


@dataclass(frozen=True)
class PolynomialLR(_Decay):
    """Scales the rate by `(1 - epoch / total_iters) ** power`, down to zero."""

    total_iters: int = 5
    power: float = 1.0
    last_epoch: int = -1

    def _curve(self, groups: Groups) -> Curve:
        return scripted(curves.Polynomial, float(self.total_iters), float(self.power))


@dataclass(frozen=True)
class CosineAnnealingLR(_Decay):
    """Follows a cosine down to `eta_min` in `T_max` epochs, and then up again."""

    T_max: int
    eta_min: float = 0.0
    last_epoch: int = -1

    def _check(self) -> None:
        self._require(self.T_max > 0, "T_max", "positive")

    def _curve(self, groups: Groups) -> Curve:
        return scripted(curves.Cosine, float(self.T_max), float(self.eta_min))


@dataclass(frozen=True)
class CosineAnnealingWarmRestarts(CurveSchedule):
    """Follows a cosine down to `eta_min` in `T_0` epochs, then restarts, each time `T_mult` times slower."""

    T_0: int
    T_mult: int = 1
    eta_min: float = 0.0
    last_epoch: int = -1

    _absolute = True

    def _check_types(self) -> None:
        # torch raises ValueError for these.
        self._require_count("T_0", 1)
        self._require_count("T_mult", 1)
        self._require(isinstance(self.eta_min, int | float), "eta_min", "a number")

    def _first_epoch(self) -> int:
        # However late torch resumes, it does so in the second period.
        epoch = super()._first_epoch()
        return min(epoch, self.T_0 + epoch % self.T_0)

    def _curve(self, groups: Groups) -> Curve:
        return scripted(curves.WarmRestarts, self.T_0, self.T_mult, float(self.eta_min))
