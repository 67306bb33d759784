"""What a release has stored goes on training in every later one.

STORED_FOLDER names one more folder written by `stored.py`, such as one from another version of torch.
"""

import json
import os
import pickle
from pathlib import Path

import pytest
import stored
import torch
from runner_support import train, weights

import scriptoptim as so
from scriptoptim.scripted.engine import FORMAT

FIXTURES = Path(__file__).parent / "fixtures"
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
    description = json.loads(module.describe())
    assert (description["kernel"], description["steps"]) == (kernel, stored.STORED_STEPS + MORE_STEPS)


@both_kernels
def test_a_job_trains_on(folder, kernel, expected):
    job = so.load(folder / "job.pt", kernel=kernel)
    for _ in range(MORE_STEPS):
        job.train_step(list(stored.data()))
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
