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
from scriptoptim._native import places
from scriptoptim._runner.build import build_package
from scriptoptim.scripted import jit


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cmake")
    prefixes = f"-DCMAKE_PREFIX_PATH={build_package()};{places.TORCH}"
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
    assert "scriptoptim::server::serve(" not in symbols and "scriptoptim::train(" not in symbols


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


def moved(model, tensors):
    return {
        name.split(".")[0] for name, before in model.state_dict().items() if not before.equal(tensors[name])
    }


@pytest.mark.parametrize(
    ("names", "trained"),
    [(("head", "body"), "head"), (("module.head", "module.body"), "head"), (("first", "second"), "body")],
)
def test_bind_goes_by_name_and_else_by_order(drive, tmp_path, names, trained):
    model = network()
    groups = [
        {"params": list(nn.Linear(4, 4).named_parameters(name)), "lr": rate}
        for name, rate in zip(names, [0.1, 0.0], strict=True)
    ]
    so.save(so.SGD(groups, kernel="portable"), tmp_path / "opt.pt")
    assert moved(model, drive(model, "bind", 1)[1]) == {trained}


def layers(*names):
    # TorchScript would give two modules of one class and the same names one type, with the first one's order.
    own = type("_".join(names), (nn.Sequential,), {})
    return own(collections.OrderedDict((name, nn.Linear(4, 4)) for name in names))


@pytest.mark.parametrize("names_from", ["the optimizer", "the job", "an earlier bind"])
def test_resume_never_swaps_two_names(drive, tmp_path, names_from):
    saved = layers("q", "k", "out")
    params = saved.named_parameters() if names_from == "the optimizer" else saved.parameters()
    job = {"model": saved} if names_from == "the job" else {}
    so.save(so.SGD(params, kernel="portable"), tmp_path / "opt.pt", **job)
    if names_from == "an earlier bind":
        drive(saved, "bind", 0)
        (tmp_path / "opt_out.pt").replace(tmp_path / "opt.pt")

    error, _ = drive(layers("k", "q", "proj"), "resume", 0)
    assert "by order 'q.weight' would go to 'k.weight', although the model has 'q.weight'" in error
    assert_identical(drive(layers("k", "q", "out"), "resume", 0)[1], dict(saved.state_dict()))
    for names, how in [(("q", "k", "proj"), "resume"), (("k", "q", "proj"), "in order")]:
        assert_identical(list(drive(layers(*names), how, 0)[1].values()), list(saved.state_dict().values()))


def half_frozen(seed=0):
    model = network(seed)
    model.body.requires_grad_(False)
    return model


@pytest.mark.parametrize("kind", ["named", "unnamed", "job"])
def test_an_optimizer_over_the_trainable_half(drive, tmp_path, kind):
    saved, model = half_frozen(), half_frozen(seed=1)
    params = saved.head.named_parameters("head") if kind == "named" else saved.head.parameters()
    so.save(
        so.SGD(params, 0.1, kernel="portable"), tmp_path / "opt.pt", model=saved if kind == "job" else None
    )
    tensors = drive(model, "bind", 1)[1]
    model(INPUTS).exp().sum().backward()
    torch.optim.SGD(model.head.parameters(), 0.1).step()
    torch.testing.assert_close(tensors, dict(model.state_dict()))

    (tmp_path / "opt_out.pt").replace(tmp_path / "opt.pt")
    # Only a job holds the frozen half.
    later = half_frozen(seed=2)
    frozen = {} if kind == "job" else later.body.state_dict(prefix="body.")
    assert_identical(drive(later, "resume", 0)[1], {**tensors, **frozen})
    other = drive(nn.Linear(4, 3), "bind", 1)[0]
    assert "has shape [4, 4] and dtype Float, but the model's has shape [3, 4]" in other


def test_a_step_of_the_file_s_own_copy_is_refused(drive, model):
    assert "call bind(model) or resume(model) first" in drive(model, "forget", 1)[0]


def test_a_save_holds_whole_steps_while_other_threads_step(programs, tmp_path):
    params = [torch.zeros(50_000) for _ in range(10)]
    so.save(so.SGD(params, lr=1.0, kernel="portable"), tmp_path / "opt.pt")
    assert output(programs / "drive", "threads", cwd=tmp_path) == "no error\n"
    for index in range(3):
        saved = jit.load(str(tmp_path / f"saved{index}.pt"))
        assert torch.cat(saved.params()).unique().tolist() == [-json.loads(saved.describe())["steps"]]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return self.layer(x)


@pytest.mark.parametrize("is_job", [False, True])
def test_a_buffer_that_the_model_replaces_is_saved(drive, tmp_path, is_job):
    model = Counting()
    so.save(
        so.SGD(model.parameters(), kernel="portable"), tmp_path / "opt.pt", model=model if is_job else None
    )
    drive(Counting(), "bind", 3)
    (tmp_path / "opt_out.pt").replace(tmp_path / "opt.pt")
    assert drive(Counting(), "resume", 1)[1]["calls"] == 4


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


def test_in_backward_steps_within_the_application_s_backward(programs, tmp_path):
    model = nn.Sequential(nn.Linear(4, 200), nn.Linear(200, 200))
    so.save(so.AdamW(model.parameters(), kernel="portable", in_backward=True), tmp_path / "opt.pt")
    jit.save(jit.script(model), str(tmp_path / "model.pt"))
    gradients, error = output(programs / "drive", "early", cwd=tmp_path).splitlines()
    assert gradients == "0" * 12 and "call step() before the next" in error
    opt = so.AdamW(model.parameters(), kernel="portable")
    for _ in range(3):
        opt.zero_grad()
        for _ in range(2):
            model(torch.ones(2, 4)).square().sum().backward()
        opt.step()
    assert_identical(dict(jit.load(str(tmp_path / "model_out.pt")).state_dict()), dict(model.state_dict()))
