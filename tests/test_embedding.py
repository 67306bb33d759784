"""The embedding library and the two C++ examples, built with CMake as an application would."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from runner_support import run, save_job
from torch import nn

import scriptoptim as so
from scriptoptim._native import toolchain
from scriptoptim._runner.build import build_package
from scriptoptim.scripted import jit


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cmake")
    prefixes = f"-DCMAKE_PREFIX_PATH={build_package()};{toolchain.TORCH}"
    subprocess.run(["cmake", "-S", Path(__file__).parent / "embedding", "-B", folder, prefixes], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return folder / "bin"


@pytest.fixture
def model(tmp_path):
    """Its optimizer is in opt.pt, with the native kernel built."""
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    so.save(so.AdamW(model.parameters(), lr=0.1, kernel="native"), tmp_path / "opt.pt")
    return model


def output(*arguments, cwd):
    result = run(arguments, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_trained_as_in_the_examples(path, model, inputs):
    opt = torch.optim.AdamW(model.parameters(), lr=0.1)
    for step in range(100):
        opt.param_groups[0]["lr"] = 0.1 if step < 50 else 0.05
        opt.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
        opt.step()
    torch.testing.assert_close(jit.load(str(path)).params(), list(model.parameters()))


def test_the_example_with_the_library(programs, model, tmp_path):
    inputs = torch.randn(64, 4)
    text = output(programs / "embed", "opt.pt", "out.pt", cwd=tmp_path)
    assert text.endswith("after 100 steps on the native kernel\n")
    assert_trained_as_in_the_examples(tmp_path / "out.pt", model, inputs)


def test_the_example_with_libtorch_alone(programs, model, tmp_path):
    save_job(tmp_path / "job.pt", model, nn.MSELoss(), rule=so.AdamW, lr=0.1)
    output(programs / "libtorch_only", "job.pt", "out.pt", cwd=tmp_path)
    torch.manual_seed(0)
    assert_trained_as_in_the_examples(tmp_path / "out.pt", model, torch.randn(64, 4))
    assert "libscriptoptim" not in subprocess.check_output(["ldd", programs / "libtorch_only"], text=True)


@pytest.mark.parametrize("kernel", ["native", "portable"])
@pytest.mark.usefixtures("model")
def test_a_jit_module_given_gradients_and_errors(programs, tmp_path, kernel):
    other = nn.Linear(4, 1)
    jit.save(jit.script(other), str(tmp_path / "model.pt"))
    description, *errors = output(programs / "drive", kernel, cwd=tmp_path).splitlines()

    opt = torch.optim.AdamW(other.parameters(), lr=0.1)
    for _ in range(4):
        opt.zero_grad()
        other(torch.ones(2, 4)).square().sum().backward()
        opt.step()
    opt.param_groups[0]["lr"] = 0.5
    other.weight.grad, other.bias.grad = None, torch.ones(1)
    opt.step()
    torch.testing.assert_close(
        list(jit.load(str(tmp_path / "model_out.pt")).parameters()), list(other.parameters())
    )
    torch.testing.assert_close(jit.load(str(tmp_path / "opt_out.pt")).params(), list(other.parameters()))

    assert (json.loads(description)["kernel"], json.loads(description)["steps"]) == (kernel, 5)
    starts = [
        "gradient 1 has shape [2], but the parameter has shape [1]",
        "got 1 tensors",
        "AdamW has no option 'speed'; it has ",
        "the artifact has no method 'train_step', and holds no model",
        "cannot write nowhere/opt.pt: No such file or directory",
        "model.pt is a plain TorchScript model",
    ]
    assert [error[: len(start)] for error, start in zip(errors, starts, strict=True)] == starts
