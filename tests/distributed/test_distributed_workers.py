"""`DistributedOptimizer` with owners that are busy, serve several trainers at once, or die."""

import contextlib
import ctypes
import itertools
import os
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest
import torch
import torch.distributed.autograd as dist_autograd
from rpc_pool import on_trainer
from rpc_twins import (
    SHAPES,
    PythonSGD,
    at,
    backward,
    dense,
    distribute,
    fetch,
    kernels,
    paths,
    place,
    placements,
    run_both,
    step,
    step_locally,
    twins,
)
from torch.distributed import rpc
from torch.testing import assert_close

import scriptoptim as so
from scriptoptim.distributed import DistributedOptimizer
from scriptoptim.distributed._rpc import links

# The GIL.


def _hold_gil(path):
    def hold():
        with open(path, "wb") as pipe:
            # A call through PyDLL keeps the GIL, and this one lasts until the reader has drained the pipe.
            ctypes.PyDLL(None).write(pipe.fileno(), bytes(2**22), 2**22)

    threading.Timer(0.05, hold).start()


@contextlib.contextmanager
def gil_held(worker):
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(path := f"{folder}/pipe")
        rpc.rpc_sync(worker, _hold_gil, (path,))
        with open(path, "rb", buffering=0) as pipe:
            pipe.read(1)
            try:
                yield
            finally:
                pipe.readall()


@kernels
@placements
@on_trainer
def test_steps_complete_while_the_owners_gil_is_held(owners, kernel):
    params, rrefs = twins(owners)
    options = {"lr": 0.1, "max_grad_norm": 1.0, "schedule": so.schedules.ExponentialLR(0.9)}
    optimizer = distribute("NAdam", kernel, rrefs, **options)
    reference, grads = so.NAdam(params, **options), dense((0,))
    with dist_autograd.context() as context:
        backward(context, rrefs, grads)
        with gil_held("left"):
            for momentum_decay in (0.1, 0.2, 0.2, 0.3):
                for each in (optimizer, reference):
                    each.param_groups[0]["momentum_decay"] = momentum_decay
                assert optimizer.step(context)
                step_locally(reference, grads)
    assert_close(fetch(rrefs), params)


@on_trainer
def test_the_fallback_waits_for_the_owners_gil():
    params, rrefs = twins(["left"])
    optimizer, grads = DistributedOptimizer(PythonSGD, rrefs, lr=0.1), dense()
    with dist_autograd.context() as context, ThreadPoolExecutor(1) as pool:
        backward(context, rrefs, grads)
        with gil_held("left"):
            stepping = pool.submit(optimizer.step, context)
            assert not wait([stepping], timeout=1).done
        assert stepping.result()
    step_locally(torch.optim.SGD(params, lr=0.1), grads)
    assert_close(fetch(rrefs), params)


@placements
@on_trainer
def test_round_trips(owners):
    _, rrefs = twins(owners)
    optimizer = DistributedOptimizer(so.Adam, rrefs, max_grad_norm=1.0, schedule=so.schedules.StepLR(1))
    optimizer.param_groups[0]["eps"] = 0.1
    with (
        dist_autograd.context() as context,
        mock.patch.object(rpc.api, "_invoke_rpc_torchscript", wraps=rpc.api._invoke_rpc_torchscript) as sent,
        mock.patch.object(rpc.api, "_invoke_rpc_python_udf", side_effect=AssertionError),
    ):
        optimizer.step(context)
    assert [call.args[0] for call in sent.call_args_list] == owners * len(owners)


# Several trainers.


def step_at_once(optimizers, rrefs, all_grads, repeats=1):
    ready = threading.Barrier(len(optimizers), timeout=100)

    def train(optimizer, grads):
        with dist_autograd.context() as context:
            backward(context, rrefs, grads)
            ready.wait()
            for _ in range(repeats):
                optimizer.step(context)

    with ThreadPoolExecutor(len(optimizers)) as pool:
        list(pool.map(train, optimizers, all_grads))


@kernels
@pytest.mark.parametrize("shared", [True, False], ids=["one optimizer", "one each"])
@on_trainer
def test_eight_threads_equal_their_steps_in_some_order(shared, kernel):
    rrefs = place([torch.zeros(1_000_000)])
    # Each step doubles p and adds the thread's number, so that p spells out the order exactly.
    options = {"lr": 1.0, "weight_decay": 1.0, "kernel": kernel}
    optimizers = [DistributedOptimizer(so.SGD, rrefs, **options) for _ in range(1 if shared else 8)]
    for optimizer in optimizers:
        optimizer.param_groups[0]["weight_decay"] = -7.0
        step(optimizer, rrefs, [None])
    grads = [[torch.full((1_000_000,), -float(thread))] for thread in range(8)]
    step_at_once(optimizers * (8 if shared else 1), rrefs, grads)
    (values,) = fetch(rrefs)
    assert values.min() == values.max()
    assert sorted(f"{int(values[0]):08o}") == list("01234567")


def _count_down(kernel, rrefs, repeats, start):
    optimizer = distribute("SGD", kernel, rrefs, lr=1.0)
    with dist_autograd.context() as context:
        backward(context, rrefs, [torch.ones(1_000_000)])
        start.rpc_sync().wait()
        for _ in range(repeats):
            optimizer.step(context)


@pytest.mark.parametrize(
    "pair", list(itertools.combinations_with_replacement(["native", "portable", "python"], 2)), ids="+".join
)
@on_trainer
def test_two_trainers_with_their_own_optimizers_lose_no_update(pair):
    rrefs, start = place([torch.zeros(1_000_000)]), rpc.RRef(threading.Barrier(2, timeout=100))
    other = rpc.rpc_async("second", _count_down, (pair[0], rrefs, 100, start))
    _count_down(pair[1], rrefs, 100, start)
    other.wait()
    assert fetch(rrefs)[0].unique().tolist() == [-200]


@kernels
@pytest.mark.parametrize("consistency", ["serialized", "hogwild"])
@on_trainer
def test_two_first_steps_of_adam_count_two(consistency, kernel):
    for _ in range(10):
        rrefs = place([torch.zeros(50_000)])
        optimizer = distribute("Adam", kernel, rrefs, consistency=consistency)
        step_at_once([optimizer] * 2, rrefs, [[torch.ones(50_000)]] * 2)
        state = optimizer.state[rrefs[0]]
        assert state["step"] == 2
        assert_close(state["exp_avg"], torch.full((50_000,), 0.19))


@kernels
@on_trainer
def test_hogwild_keeps_every_optimizers_state_whole(kernel):
    _, rrefs = twins()
    optimizers = [distribute("Adam", kernel, rrefs, consistency="hogwild") for _ in range(2)]
    step_at_once(optimizers * 2, rrefs, [[torch.ones(shape) for shape in SHAPES]] * 4, repeats=10)
    for optimizer in optimizers:
        for state in optimizer.state.values():
            assert state["step"] == 20
            assert_close(state["exp_avg"], torch.full_like(state["exp_avg"], 1 - 0.9**20))


def _squared_error(param):
    # Its backward pass needs the parameter itself, which a step may have written since.
    return (param * param - 4).square().sum()


def _train(optimizer, rrefs, iterations):
    if isinstance(optimizer, tuple):
        optimizer = distribute("SGD", optimizer[0], rrefs, lr=0.01, consistency=optimizer[1])
    for _ in range(iterations):
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [at(rrefs[0], _squared_error)])
            optimizer.step(context)


@paths
@pytest.mark.parametrize("consistency", ["serialized", "hogwild"])
@on_trainer
def test_two_trainers_from_forward_to_step_never_fail(consistency, kernel):
    rrefs = place([torch.ones(1000)])
    other = rpc.rpc_async("second", _train, ((kernel, consistency), rrefs, 200))
    _train((kernel, consistency), rrefs, 200)
    other.wait()
    assert_close(fetch(rrefs)[0], torch.full((1000,), 2.0))


def _version_of(param):
    return param._version


@paths
@on_trainer
def test_a_step_leaves_version_counters_alone(kernel):
    params, rrefs = twins()
    versions = [at(rref, _version_of) for rref in rrefs]
    run_both(distribute("Adam", kernel, rrefs), torch.optim.Adam(params))
    assert [at(rref, _version_of) for rref in rrefs] == versions


@paths
@on_trainer
def test_an_optimizer_sent_to_another_trainer_shares_its_state(kernel):
    rrefs = place([torch.ones(100_000)])
    optimizer = distribute("Adam", kernel, rrefs, betas=(0.0, 0.0))
    other = rpc.rpc_async("second", _train, (optimizer, rrefs, 30))
    while not other.done():  # A checkpoint never shows half a step.
        for state in optimizer.state.values():
            assert_close(state["exp_avg"].square(), state["exp_avg_sq"])
    other.wait()
    _train(optimizer, rrefs, 3)
    assert optimizer.state[rrefs[0]]["step"] == 33


@on_trainer(fatal=True)
def test_a_worker_that_hangs_or_dies_in_a_step():
    params, rrefs = twins()
    optimizer, pid = DistributedOptimizer(so.SGD, rrefs, lr=1.0), rpc.rpc_sync("right", os.getpid)
    phase, grads = links._phase, dense()

    def strike(number):
        def between_phases(links, name, *args):
            if name == "step":
                os.kill(pid, number)
                time.sleep(0.5)
            return phase(links, name, *args)

        return mock.patch.object(links, "_phase", between_phases)

    with dist_autograd.context() as context:
        backward(context, rrefs, grads)
        optimizer.step(context)
        rpc._set_rpc_timeout(3.0)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            message = "(?s)^no answer from right: .*; left stepped, and right may or may not have$"
            with strike(number), pytest.raises(RuntimeError, match=message):
                optimizer.step(context)
            if number == signal.SIGSTOP:
                os.kill(pid, signal.SIGCONT)
        with pytest.raises(RuntimeError, match=r"(?s)^no answer from right: .*; no worker stepped$"):
            optimizer.step(context)
    assert_close(fetch(rrefs[:1])[0], params[0] - 3 * grads[0])
