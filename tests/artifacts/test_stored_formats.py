"""What a release has stored goes on training in every later one.

STORED_FOLDER names one more folder written by `stored.py`, such as one from another version of torch.
"""

import copy
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import stored
import torch
from runner_support import train, weights
from stored_kinds import KINDS

import scriptoptim as so
from scriptoptim._artifact import _attach
from scriptoptim.distributed import connect
from scriptoptim.scripted.engine import FORMAT

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOLDERS = [FIXTURES / f"format{number}" for number in range(1, FORMAT + 1)]
if "STORED_FOLDER" in os.environ:
    FOLDERS.append(Path(os.environ["STORED_FOLDER"]))
MORE_STEPS = 5

pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
both_kernels = pytest.mark.parametrize("kernel", ["native", "portable"])


@pytest.fixture(scope="module")
def expected():
    """The weights of an unbroken run with torch.optim."""
    layers = stored.model()
    opt = torch.optim.AdamW(stored.groups(layers), lr=0.01, amsgrad=True, foreach=False)
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 3, 0.5)
    for _ in range(stored.STORED_STEPS + MORE_STEPS):
        stored.backward(layers)
        torch.nn.utils.clip_grad_norm_(layers.parameters(), 0.1)
        opt.step()
        scheduler.step()
    return list(layers.parameters())


def assert_ran_on(engine, kernel):
    facts = json.loads(engine.describe())
    assert facts["kernel"] == kernel
    if engine.format > 1:  # The next test has to do for format 1, which does not count.
        assert facts["last_step"] == {"native": 0, "portable": 0, kernel: len(engine.params())}


@both_kernels
def test_a_native_step_calls_none_of_torchs_arithmetic(folder, kernel):
    module = so.load(folder / "optimizer.pt", kernel=kernel)
    grads = [torch.ones_like(param) for param in module.params()]
    with torch.profiler.profile() as profile:
        module.step(grads)
    calls = [event.name for event in profile.events() if "foreach" in event.name or "fused" in event.name]
    assert bool(calls) == (kernel == "portable"), calls


def finish(params, step):
    layers = stored.model()
    for param, given in zip(layers.parameters(), params, strict=True):
        param.data = given.data
    for _ in range(MORE_STEPS):
        stored.backward(layers)
        step([param.grad for param in layers.parameters()])
    return params


@both_kernels
def test_an_optimizer_steps_on(folder, kernel, expected):
    module = so.load(folder / "optimizer.pt", kernel=kernel)
    torch.testing.assert_close(finish(module.params(), module.step), expected)
    assert_ran_on(module, kernel)
    description = json.loads(module.describe())
    assert (description["kernel"], description["steps"]) == (kernel, stored.STORED_STEPS + MORE_STEPS)


@both_kernels
def test_a_job_trains_on(folder, kernel, expected):
    job = so.load(folder / "job.pt", kernel=kernel)
    for _ in range(MORE_STEPS):
        job.train_step(list(stored.data()))
    assert_ran_on(job.engine, kernel)
    torch.testing.assert_close(job.params(), expected)


@pytest.mark.parametrize("key", ["optimizer", "module"])
def test_a_state_loads(folder, key, expected):
    states, layers = torch.load(folder / "states.pt"), stored.model()
    layers.load_state_dict(states["model"])
    opt = stored.ours(layers)
    load = opt.load_state_dict if key == "optimizer" else opt.module.set_state
    load(states[key])
    torch.testing.assert_close(finish(list(layers.parameters()), lambda g: opt.step(grads=g)), expected)


def test_a_pickled_optimizer_steps_on(folder, expected):
    opt = pickle.loads((folder / "optimizer.pickle").read_bytes())
    params = [param for group in opt.param_groups for param in group["params"]]
    torch.testing.assert_close(finish(params, lambda g: opt.step(grads=g)), expected)


def test_an_interrupted_run_finishes(folder, runner, tmp_path):
    so.load(folder / "job.pt", kernel="native")
    ends = {}
    for name in ("job.pt", "interrupted.pt"):
        flags = [*stored.RUNNER_FLAGS, "--kernel", "native"]
        ends[name] = train(runner, folder / name, folder / "data.pt", tmp_path / name, *flags)[-1]["steps"]
    assert set(ends.values()) == {stored.STORED_STEPS + 150 * 3}
    torch.testing.assert_close(weights(tmp_path / "interrupted.pt"), weights(tmp_path / "job.pt"))


@both_kernels
def test_a_server_resumes_from_its_checkpoint(folder, kernel, expected, processes, tmp_path):
    if folder.name == "format1":
        pytest.skip("its fixtures have no checkpoint of a server")
    checkpoint = shutil.copy(folder / "served.pt", tmp_path)
    with connect(
        processes.serve(folder / "job.pt", "--checkpoint", checkpoint, kernel=kernel).address
    ) as server:
        stored.push_gradients(server, MORE_STEPS - stored.SERVED_STEPS)
        assert server[0].describe()["last_step"][kernel] == 4
        torch.testing.assert_close(server.pull(), expected)


kinds = pytest.mark.parametrize(
    ("name", "kernel"),
    [
        (name, kernel)
        for name, kind in KINDS.items()
        for kernel in ["portable", "native"][: 1 + kind.elementwise]
    ],
)
LATER = range(stored.STORED_STEPS, stored.STORED_STEPS + MORE_STEPS)


@kinds
def test_each_kind_steps_on_with_its_own_parameters_and_with_bound_ones(folder, name, kernel):
    kind, own = KINDS[name], so.load(folder / f"{name}.pt", kernel=kernel)
    bound = copy.deepcopy(own)  # It shares the compiled script, which a second load would not.
    _attach(bound, kernel)
    for module in (own, bound):
        params = module.params()
        if module is bound:
            params = [param.clone() for param in params]
            module.bind(params)
        for step in LATER:
            assert module.step(kind.grads(step))
            assert_ran_on(module, kernel)
        torch.testing.assert_close(params, kind.expected(LATER.stop))


@kinds
def test_each_kind_is_served(folder, name, kernel, processes):
    kind = KINDS[name]
    with connect(processes.serve(folder / f"{name}.pt", kernel=kernel).address) as server:
        for step in LATER:
            assert server.push(kind.grads(step))
        assert server[0].describe()["kernel"] == kernel
        torch.testing.assert_close(server.pull(), kind.expected(LATER.stop))


def test_a_rule_with_a_norm_is_native_from_format_2(folder):
    kind, module = KINDS["own_rule_with_norm"], so.load(folder / "own_rule_with_norm.pt")
    for step in LATER:
        module.step(kind.grads(step))
    assert_ran_on(module, "native" if module.format > 1 else "portable")
    torch.testing.assert_close(module.params(), kind.expected(LATER.stop))


def test_a_search_goes_on(folder):
    job, layers = so.load(folder / "lbfgs.pt"), stored.model()
    inputs, labels = stored.data()
    for _ in range(3):
        job.train_step([inputs.double(), labels])
    stored.search(torch.optim.LBFGS, layers, 5)
    torch.testing.assert_close(job.params(), list(layers.parameters()), rtol=1e-6, atol=1e-6)
