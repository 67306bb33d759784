"""Compact state, the rules that keep numbers for whole groups, and combinations go on as they were stored."""

import pickle
from pathlib import Path

import pytest
import torch
from reference import KERNELS
from stored_additions import ADDITIONS, LATER, grads
from targets import assert_stepped

import scriptoptim as so
from scriptoptim.distributed import connect
from scriptoptim.scripted.engine import FORMAT

FIXTURES = Path(__file__).parents[1] / "fixtures"

pytestmark = [
    pytest.mark.parametrize(
        "folder", [FIXTURES / f"format{n}" for n in range(2, FORMAT + 1)], ids=lambda f: f.name
    ),
    pytest.mark.parametrize("name", ADDITIONS),
]


def with_today_s_random_bits(folder, name):
    """Where today's code takes the state that the stored artifact's own code reads out."""
    stored = so.load(folder / f"{name}.pt", kernel="portable")
    module = ADDITIONS[name]([param.clone() for param in stored.params()]).module
    module.set_state(stored.get_state())
    for step in LATER:
        module.step(grads(step))
    return module.params()


def assert_ends_as_stored(params, folder, name, ran_its_own_code=False):
    """Another machine's last bit may tip the rounding of a code, so this compares whole tensors."""
    stored = torch.load(folder / f"{name}.states.pt")
    if folder.name == "format2" and "compact" in name and not ran_its_own_code:
        stored["end"] = with_today_s_random_bits(folder, name)
    for param, start, end in zip(params, stored["start"], stored["end"], strict=True):
        assert (param - end).norm() < 1e-3 * (end - start).norm()


@pytest.mark.parametrize("kernel", KERNELS)
def test_an_artifact_steps_on(folder, name, kernel):
    if (name, kernel) == ("sliced_prodigy", "native"):
        pytest.skip("it has no native kernel")
    module = so.load(folder / f"{name}.pt", kernel=kernel)
    for step in LATER:
        assert module.step(grads(step))
    assert_stepped(module, kernel, len(grads(0)))
    assert_ends_as_stored(module.params(), folder, name, kernel == "portable")


@pytest.mark.parametrize("kernel", KERNELS)
def test_an_artifact_is_served(folder, name, kernel, processes):
    if (name, kernel) == ("sliced_prodigy", "native"):
        pytest.skip("it has no native kernel")
    with connect(processes.serve(folder / f"{name}.pt", kernel=kernel).address) as server:
        for step in LATER:
            assert server.push(grads(step))
        assert_ends_as_stored(server.pull(), folder, name, kernel == "portable")


@pytest.mark.parametrize("way", ["state_dict", "pickle"])
def test_an_optimizer_steps_on(folder, name, way):
    stored = torch.load(folder / f"{name}.states.pt")
    if way == "pickle":
        opt = pickle.loads(stored[way].numpy().tobytes())
    else:
        opt = ADDITIONS[name](stored["start"])
        opt.load_state_dict(stored[way])
    for step in LATER:
        opt.step(grads=grads(step))
    assert_ends_as_stored([param for group in opt.param_groups for param in group["params"]], folder, name)
