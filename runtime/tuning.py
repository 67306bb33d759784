"""Optuna for objectives that run on many ranks. Needs the `optuna` extra."""

# Every answer is unpickled, so has no static type.
# mypy: warn-return-any=False

import datetime
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from scriptoptim.distributed._ranks.relay import OutOfStep, Relay, freeze, thaw

try:
    import optuna
except ModuleNotFoundError as error:
    if error.name != "optuna":
        raise
    raise ModuleNotFoundError("scriptoptim.tuning needs Optuna: pip install optuna", name="optuna") from None

from optuna.distributions import BaseDistribution
from optuna.trial import BaseTrial

__all__ = ["TorchDistributedTrial", "optimize"]

_NEXT = "the next trial"


class TorchDistributedTrial(BaseTrial):
    """A trial that gives every rank the same answers.

    Every rank of the group makes one, and then the same calls in the same order. Each call runs on the
    first rank, with that rank's arguments, and its value or its exception reaches all. `number` and
    `datetime_start` alone can be read by one rank without the others.

    Args:
        trial: The real trial on the group's first rank, and None on the others.
        group: A process group that can send CPU tensors. By default the world, or a Gloo group of the
            same ranks if the world cannot.
    """

    def __init__(self, trial: BaseTrial | None, group: dist.ProcessGroup | None = None) -> None:
        relay = Relay(group)
        facts = (trial.number, trial.datetime_start) if isinstance(trial, BaseTrial) else None
        (leader, (_, facts)), *others = relay.gather((trial is not None, facts)).items()
        if facts is None:
            raise ValueError(f"rank {leader} is the group's first, so it must pass an Optuna trial")
        for rank, (has_trial, _) in others:
            if has_trial:
                raise ValueError(
                    f"rank {rank} must pass None: only the group's first, {leader}, holds the trial"
                )
        self._join(trial, relay, *facts)

    def _join(self, trial: Any, relay: Relay, number: int, start: datetime.datetime | None) -> None:
        self._trial, self._relay, self._number, self._start = trial, relay, number, start

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        subject = f"{method}({args[0]!r})" if method.startswith("suggest") else f"{method}()"
        return self._relay.share(subject, lambda: getattr(self._trial, method)(*args, **kwargs))

    def _read(self, name: str) -> Any:
        return self._relay.share(name, lambda: getattr(self._trial, name))

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> float:
        return self._call("suggest_float", name, low, high, step=step, log=log)

    def suggest_uniform(self, name: str, low: float, high: float) -> float:
        return self._call("suggest_uniform", name, low, high)

    def suggest_loguniform(self, name: str, low: float, high: float) -> float:
        return self._call("suggest_loguniform", name, low, high)

    def suggest_discrete_uniform(self, name: str, low: float, high: float, q: float) -> float:
        return self._call("suggest_discrete_uniform", name, low, high, q)

    def suggest_int(self, name: str, low: int, high: int, *, step: int = 1, log: bool = False) -> int:
        return self._call("suggest_int", name, low, high, step=step, log=log)

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        def choose() -> tuple[int | None, Any]:
            chosen = self._trial.suggest_categorical(name, choices)
            # By position where possible: each rank gets its own object, which need not pickle.
            position = next((index for index, choice in enumerate(choices) if choice is chosen), None)
            return position, chosen if position is None else None

        position, value = self._relay.share(
            f"suggest_categorical({name!r}) of {len(choices)} choices", choose
        )
        return value if position is None else choices[position]

    def report(self, value: float, step: int) -> None:
        self._call("report", value, step)

    def should_prune(self) -> bool:
        return self._call("should_prune")

    def set_user_attr(self, key: str, value: Any) -> None:
        self._call("set_user_attr", key, value)

    def set_system_attr(self, key: str, value: Any) -> None:
        """For Optuna 4."""
        self._call("set_system_attr", key, value)

    def set_constraint(self, key: str, value: float) -> None:
        self._call("set_constraint", key, value)

    @property
    def params(self) -> dict[str, Any]:
        return self._read("params")

    @property
    def relative_params(self) -> dict[str, Any]:
        return self._read("relative_params")

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        return self._read("distributions")

    @property
    def user_attrs(self) -> dict[str, Any]:
        return self._read("user_attrs")

    @property
    def system_attrs(self) -> dict[str, Any]:
        """For Optuna 4."""
        return self._read("system_attrs")

    @property
    def constraints(self) -> dict[str, float]:
        return self._read("constraints")

    @property
    def datetime_start(self) -> datetime.datetime | None:
        return self._start

    @property
    def number(self) -> int:
        return self._number


_Objective = Callable[[TorchDistributedTrial], Any]


def optimize(
    study: optuna.Study | None,
    objective: _Objective,
    n_trials: int | None,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Runs `objective` on every rank of the group, for `n_trials` trials. Every rank calls it.

    The first rank's result is recorded. If the objective raises on any rank, the trial is recorded as failed
    (as pruned, for `TrialPruned`) and the next one starts. An interrupt ends the loop on every rank.

    Args:
        study: The study, on the group's first rank. The others' is not used.
        objective: Takes a `TorchDistributedTrial`.
        n_trials: The first rank's counts. None goes on until `study.stop()`.
        group: As for `TorchDistributedTrial`.
    """
    relay = Relay(group)
    # The first rank passes here once: it announces each trial from inside `_lead`, and then None.
    while (facts := relay.share(_NEXT, lambda: _lead(study, objective, n_trials, relay))) is not None:
        _run(None, objective, relay, facts)


def _lead(study: optuna.Study | None, objective: _Objective, n_trials: int | None, relay: Relay) -> None:
    if not isinstance(study, optuna.Study):
        raise ValueError(f"rank {dist.get_rank()} is the group's first, so it must pass an Optuna study")
    lost: list[Exception] = []

    def run(trial: optuna.Trial) -> Any:
        try:
            facts = relay.share(_NEXT, lambda: (trial.number, trial.datetime_start))
            value, fault = _run(trial, objective, relay, facts)
        except Exception as error:
            # Not the objective's: a rank is gone, and every further trial would fail too.
            lost.append(error)
            study.stop()
            raise
        if fault is not None:
            raise fault
        return value

    study.optimize(run, n_trials, catch=(Exception,))
    if lost:
        raise lost[0]


def _run(
    real: optuna.Trial | None, objective: _Objective, relay: Relay, facts: Any
) -> tuple[Any, BaseException | None]:
    """Runs one trial. Returns this rank's value, and the exception of any rank that decides the state."""
    relay = Relay(relay.group)
    trial = TorchDistributedTrial.__new__(TorchDistributedTrial)
    trial._join(real, relay, *facts)
    value, own = None, None
    try:
        value = objective(trial)
    except BaseException as error:
        own = error
    relay.finish()
    faults = {
        rank: own if own is not None and rank == dist.get_rank() else thaw(frozen, rank)
        for rank, frozen in relay.gather(None if own is None else freeze(own)).items()
        if frozen is not None
    }
    return value, min(faults.values(), key=_precedence, default=None)


def _precedence(fault: BaseException) -> int:
    if not isinstance(fault, Exception):
        return 0
    # A rank that stops early puts the others out of step, which then is not the cause.
    return 3 if isinstance(fault, OutOfStep) else 2 if isinstance(fault, optuna.TrialPruned) else 1
