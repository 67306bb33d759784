import gc
import inspect
import re
import warnings
import weakref
from pathlib import Path
from unittest import mock

import optuna
import pytest
import torch
import torch.distributed as dist
from rank_pool import join_world, torchrun

from scriptoptim.tuning import TorchDistributedTrial, optimize


def new_study(holds=True, **options):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.RandomSampler(dist.get_rank())
    return optuna.create_study(sampler=sampler, **options) if holds else None


def new_trial(holds, group=None, **options):
    real = new_study(**options).ask() if holds else None
    return real, TorchDistributedTrial(real, group)


def states(study):
    return [trial.state.name for trial in study.trials]


def test_has_every_method_and_property_of_a_trial():
    assert issubclass(TorchDistributedTrial, optuna.trial.BaseTrial)
    for name in dir(optuna.Trial):
        if not name.startswith("_"):
            ours, theirs = vars(TorchDistributedTrial)[name], getattr(optuna.Trial, name)
            assert isinstance(ours, property) == isinstance(theirs, property), name
            if not isinstance(ours, property):
                assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)


def answers(rank):
    real, trial = new_trial(rank == 0, pruner=optuna.pruners.ThresholdPruner(upper=1.0))
    values = {
        "float": trial.suggest_float("float", 1e-9, 1.0, log=True),
        "stepped": trial.suggest_float("stepped", 0.0, 1.0, step=0.25),
        "int": trial.suggest_int("int", 2**40, 2**41),
        "choice": trial.suggest_categorical("choice", ["a", None, 2.5, True]),
    }
    assert values["float"] != torch.tensor(values["float"]).item() and type(values["int"]) is int
    trial.set_user_attr("long", "x" * 100_000)
    assert trial.user_attrs == {"long": "x" * 100_000}
    assert trial.distributions["int"] == optuna.distributions.IntDistribution(2**40, 2**41)
    assert trial.params == values
    assert real is None or real.study.trials[0].params == values
    trial.report(0.5 + rank, 0)
    assert trial.should_prune() is False
    trial.report(1.5, 1)
    assert trial.should_prune() is True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        values["old"] = trial.suggest_uniform("a", 0, 1), trial.suggest_loguniform("b", 1, 2)
        values["older"] = trial.suggest_discrete_uniform("c", 0, 1, 0.5)
        own = [lambda: 0, lambda: 1]
        values["own"] = own.index(trial.suggest_categorical("own", own))
        if hasattr(optuna.Trial, "set_constraint"):
            trial.set_constraint("memory", 0.5)
            assert trial.constraints == {"memory": 0.5}
    return values, trial.number, trial.datetime_start


def test_every_rank_gets_the_studys_exact_values(ranks):
    first, second, third = ranks.run(answers, size=3)
    assert first == second == third


def broadcasts(rank):
    _, trial = new_trial(rank == 0)
    with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
        trial.suggest_float("x", 0, 1)
        with pytest.raises(ValueError):
            trial.suggest_float("y", 1, 0)
        assert trial.number == 0
    return broadcast.call_count


def test_a_call_is_one_broadcast(ranks):
    assert ranks.run(broadcasts) == [2, 2]


class Picky(Exception):
    """Pickles, but does not load again."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def exceptions(rank):
    real, trial = new_trial(rank == 0)
    with pytest.raises(ValueError, match="low"):
        trial.suggest_int("x", 2, 1)
    for error, message in [
        (optuna.TrialPruned("slow"), "slow"),
        (Picky(1, 2), "1 and 2"),
        (KeyError(iter), "iter"),
    ]:
        if real:
            real.report = mock.Mock(side_effect=error)
        with pytest.raises(type(error), match=message):
            trial.report(1.0, 0)
    trial.set_user_attr("unpicklable", lambda: 0)
    with pytest.raises(Exception, match=r"pickle|local object"):
        _ = trial.user_attrs
    return trial.suggest_float("x", 0, 1)


def test_every_rank_raises_what_the_real_trial_raises(ranks):
    first, second = ranks.run(exceptions)
    assert first == second


def misuse(rank):
    with pytest.raises(ValueError, match="rank 0 is the group's first, so it must pass an Optuna trial"):
        TorchDistributedTrial(None)
    with pytest.raises(ValueError, match="rank 1 must pass None"):
        new_trial(True)
    with pytest.raises(ValueError, match="rank 0 is the group's first, so it must pass an Optuna study"):
        optimize(None, lambda trial: 0.0, 1)
    _, trial = new_trial(rank == 0)
    if rank == 0:
        trial.suggest_float("x", 0, 1)
    else:
        with pytest.raises(
            RuntimeError, match=r"rank 1 is at suggest_int\('y'\), but rank 0 at suggest_float"
        ):
            trial.suggest_int("y", 0, 1)


def test_misuse_is_named(ranks):
    ranks.run(misuse)


def two_groups(rank):
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    study, seen = new_study(rank < 2), []

    def objective(trial):
        seen.append(trial.suggest_float("x", 0, 1))
        return seen[-1]

    optimize(study, objective, 3, group)
    assert study is None or [trial.value for trial in study.trials] == seen
    return [*seen, new_trial(rank < 2, group)[1].suggest_float("x", 0, 1)]


def test_two_groups_tune_at_once_one_without_rank_0(ranks):
    seen = ranks.run(two_groups, size=4)
    assert seen[0] == seen[2] != seen[1] == seen[3] and len(seen[0]) == 4


def remade_world(rank, backend, side_groups):
    values = []
    for _ in range(2):
        with mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
            values += [new_trial(rank == 0)[1].suggest_float("x", 0, 1) for _ in range(2)]
            optimize(new_study(rank == 0), lambda trial: trial.suggest_float("x", 0, 1), 2)
        assert [call.kwargs["backend"] for call in new_group.call_args_list] == side_groups
        groups = [weakref.ref(group) for group in dist.distributed_c10d._world.pg_map]
        if side_groups:
            with pytest.raises(ValueError, match="cannot send CPU tensors"):
                TorchDistributedTrial(None, dist.group.WORLD)
        dist.barrier(groups[-1]())
        dist.destroy_process_group()
        gc.collect()
        assert [group() for group in groups] == [None] * (1 + len(side_groups))
        join_world(backend)
    return values


@pytest.mark.parametrize(
    ("backend", "side_groups"),
    [
        ("gloo", []),
        # Like NCCL, this world serves CUDA tensors alone, but it needs no GPU.
        ("cuda:gloo", ["gloo"]),
        pytest.param(
            "nccl", ["gloo"], marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
        ),
    ],
)
def test_a_side_group_is_made_once_a_world_if_needed_and_none_outlives_it(ranks, backend, side_groups):
    first, second = ranks.run(remade_world, backend, side_groups, backend=backend)
    assert first == second


def failures(rank):
    # For each trial: the rank that raises, what, and before which of its three suggestions.
    plan = {
        0: (2, ZeroDivisionError(), 0),
        1: (1, Picky(1, 2), 2),
        2: (0, ZeroDivisionError(), 1),
        3: (2, ZeroDivisionError(), 3),
        4: (0, optuna.TrialPruned(), 1),
        5: (1, optuna.TrialPruned(), 1),
    }
    study, finished = new_study(rank == 0), {}

    def objective(trial):
        culprit, error, moment = plan.get(trial.number, (None, None, None))
        total = 0.0
        for index in range(4):
            if (rank, index) == (culprit, moment):
                raise error
            total += trial.suggest_float(f"x{index}", 0, 1) if index < 3 else 0.0
        finished[trial.number] = total
        return total

    optimize(study, objective, 7)
    if study:
        assert states(study) == ["FAIL"] * 4 + ["PRUNED"] * 2 + ["COMPLETE"]
        assert study.best_value == finished[6]
    return finished[6]


def test_any_ranks_exception_decides_the_trial_and_the_next_starts_in_step(ranks):
    assert len(set(ranks.run(failures, size=3))) == 1


def endings(rank):
    study, numbers = new_study(rank == 0), []

    def objective(trial):
        numbers.append(trial.number)
        if (trial.number, rank) == (1, 0):
            study.stop()
        if (trial.number, rank) == (3, 1):
            raise KeyboardInterrupt
        return trial.suggest_float("x", 0, 1)

    optimize(study, objective, None)
    with pytest.raises(KeyboardInterrupt):
        optimize(study, objective, 10)
    assert study is None or states(study) == ["COMPLETE"] * 3 + ["FAIL"]
    return numbers


def test_stop_and_interrupt_end_the_loop_on_every_rank(ranks):
    assert ranks.run(endings) == [[0, 1, 2, 3]] * 2


def test_the_example_tunes_and_prunes_under_torchrun():
    example = Path(__file__).parents[2] / "tools" / "examples" / "tune_digits.py"
    result = torchrun(example, "--trials", 8)
    accuracy, pruned = re.search(r"accuracy (\S+) .* pruned (\d+) of 8", result).groups()
    assert float(accuracy) > 0.9 and int(pruned) > 0
