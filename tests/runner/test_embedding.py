"""The embedding library and the two C++ examples, built with CMake as an application would."""

import collections
import json
import subprocess
from pathlib import Path

import pytest
import torch
from runner_support import assert_identical, run, save_job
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


def test_the_library_holds_nothing_of_the_runner_s():
    symbols = subprocess.check_output(["nm", "--demangle", build_package() / "libscriptoptim.so"], text=True)
    assert "T scriptoptim::Optimizer::step()" in symbols
    assert "tensorpipe::Context" not in symbols and "scriptoptim::train(" not in symbols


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


INPUTS = torch.arange(12.0).view(3, 4).sin()


def network(seed=0, **layers):
    """Two layers of one shape, with others after them."""
    torch.manual_seed(seed)
    return nn.Sequential(collections.OrderedDict(body=nn.Linear(4, 4), head=nn.Linear(4, 4), **layers))


def normed(seed=0):
    return network(seed, norm=nn.BatchNorm1d(4))


@pytest.fixture
def drive(programs, tmp_path):
    """Trains `model` in C++ with opt.pt. Returns the error, or "no error", and the model's tensors."""

    def call(model, how, steps):
        jit.save(jit.script(model), str(tmp_path / "model.pt"))
        (tmp_path / "model_out.pt").unlink(missing_ok=True)
        error = output(programs / "drive", how, steps, cwd=tmp_path).strip()
        trained = tmp_path / "model_out.pt"
        return error, dict(jit.load(str(trained)).state_dict()) if trained.exists() else None

    return call


@pytest.mark.parametrize(("prefix", "trained"), [("", "head"), ("other.", "body")])
def test_bind_goes_by_name_if_both_sides_have_the_same(drive, tmp_path, prefix, trained):
    model = network()
    groups = [
        {"params": list(getattr(model, name).named_parameters(prefix + name)), "lr": rate}
        for name, rate in [("head", 0.1), ("body", 0.0)]
    ]
    so.save(so.SGD(groups, kernel="portable"), tmp_path / "opt.pt")
    _, tensors = drive(model, "bind", 1)
    moved = {name for name, before in model.state_dict().items() if not before.equal(tensors[name])}
    assert moved == {f"{trained}.weight", f"{trained}.bias"}


@pytest.mark.parametrize("how", ["bind", "forget"])
def test_steps_with_no_gradient_warn_once(programs, model, tmp_path, how):
    jit.save(jit.script(model), str(tmp_path / "model.pt"))
    warnings = run([programs / "drive", how, 3], cwd=tmp_path).stderr
    assert warnings.count("no parameter has a gradient") == (how == "forget")


@pytest.mark.parametrize(("make", "how"), [(normed, "bind"), (network, "tensors")])
def test_a_bound_job_predicts_as_the_application_does(drive, tmp_path, make, how):
    save_job(tmp_path / "opt.pt", make())
    application = make(seed=1)
    application.load_state_dict(drive(application, how, 3)[1])
    job = so.load(tmp_path / "opt_out.pt", kernel="portable")
    assert_identical(job.eval()(INPUTS), application.eval()(INPUTS))
    assert_identical(job.params(), list(application.parameters()))


def test_a_job_is_not_saved_with_buffers_that_were_left_behind(drive, tmp_path):
    save_job(tmp_path / "opt.pt", normed())
    assert "has buffers, which were not bound" in drive(normed(), "tensors", 1)[0]
    assert not (tmp_path / "opt_out.pt").exists()


@pytest.mark.parametrize(("is_job", "ways"), [(False, ["resume", "copy"]), (True, ["resume"])])
def test_a_resumed_model_has_its_buffers(drive, tmp_path, is_job, ways):
    model = normed()
    opt = so.Adam(model.named_parameters(), lr=0.1, kernel="portable")
    so.save(opt, tmp_path / "opt.pt", model=model if is_job else None)
    unbroken = drive(model, "bind", 5)
    drive(model, "bind", 3)
    (tmp_path / "opt_out.pt").replace(tmp_path / "opt.pt")
    for how in ways:
        resumed = drive(normed(seed=1), how, 2)
        assert (unbroken[0], resumed[0]) == ("no error", "no error")
        assert_identical(resumed[1], unbroken[1])
    unnormed = network(norm=nn.BatchNorm1d(4, track_running_stats=False))
    assert "the model's 0 buffers differ from the artifact's" in drive(unnormed, "resume", 1)[0]
