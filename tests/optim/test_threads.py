"""Threads that step one optimizer at once lose no update, whatever fails in between."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import KERNELS, Twins, assert_close, assert_ran, described, reloaded

import scriptoptim as so
from scriptoptim._errors import plain_errors

THREADS, STEPS = 4, 12


@pytest.mark.timeout(200, method="thread")  # A signal cannot end a wait inside script.
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("through", ["optimizer", "loaded module"])
def test_threads(kernel, through):
    params = [torch.randn(size) for size in (*[7] * 30, 50_000)]
    twins = Twins("Adam", params, kernel, lr=0.01, weight_decay=0.1)
    grads, start = twins.gradients(), threading.Barrier(THREADS)
    loaded = reloaded(twins.ours, kernel) if through == "loaded module" else None

    def step(grads):
        with plain_errors():
            loaded.step(grads) if loaded else twins.ours.step(grads=grads)

    def work(_):
        start.wait()
        for _ in range(STEPS):
            step(grads)
            with pytest.raises(ValueError, match="gradient 30 has shape"):
                step([*grads[:-1], grads[0]])
            if loaded:
                state = loaded.get_state()
                assert (state["scalars"] == state["steps"]).all()

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))
    for _ in range(THREADS * STEPS):
        twins.step_theirs(grads)
    module = loaded or twins.ours.module
    for param, wanted in zip(module.params(), twins.copies, strict=True):
        assert_close(param, wanted)
    assert_ran(module, kernel, grads)
    assert described(module)["steps"] == THREADS * STEPS
    assert (module.get_state()["scalars"] == THREADS * STEPS).all()


@pytest.mark.timeout(200, method="thread")
@pytest.mark.filterwarnings("ignore:.*is multi-threaded")
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("through", ["optimizer", "module"])
def test_a_child_forked_in_mid_step_has_a_whole_state(kernel, through):
    params, stop = [torch.zeros(3000) for _ in range(100)], threading.Event()
    opt, grads = so.SGD(params, lr=1.0, kernel=kernel), [torch.ones(3000)] * 100
    step = opt.module.step if through == "module" else lambda grads: opt.step(grads=grads)

    def work():
        while not stop.wait(1e-4):
            step(grads)

    def look():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        opt.state_dict()
        steps = described(opt.module)["steps"]
        assert all(param[0] == param[-1] == -steps for param in params)

    for _ in range(4):
        step(grads)
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        try:
            for _ in range(4):
                child = multiprocessing.get_context("fork").Process(target=look)
                child.start()
                child.join(40)
                child.kill()
                assert child.exitcode == 0
        finally:
            stop.set()
        working.result()
