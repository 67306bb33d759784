"""Saving, loading, and the methods that an artifact has wherever it is loaded."""

# ruff: noqa: E501  # expecttest writes the expected text.

import copy
import io
import os
import re
import resource
import signal
import stat
import subprocess
import sys
import threading
import zipfile

import pytest
import torch
from expecttest import assert_expected_inline
from reference import KERNELS, Twins, assert_close, assert_same, described, kernels_of, reloaded

import scriptoptim as so
from scriptoptim._errors import plain_errors
from scriptoptim._optim import BUILT_IN
from scriptoptim.scripted import jit

# Loads with torch alone: nothing else of ours may be imported, this helper for torch.jit included.
STRANGER = """
import sys
sys.modules["scriptoptim"] = None
import torch
from torch.jit._serialization import load

grads, batch = torch.load("inputs.pt")
opt, job = load("opt.pt"), load("job.pt")
for _ in range(4):
    opt.step(grads)
    job.train_step(batch)
assert '"kernel": "portable"' in opt.describe()
torch.save((opt.params(), job.params()), "results.pt")
"""


def small(kernel="portable", **options):
    return so.Adam([("w", torch.ones(2, 3)), ("b", torch.ones(3))], kernel=kernel, **options)


def test_steps_where_scriptoptim_cannot_be_imported(tmp_path):
    twins = Twins("AdamW", [torch.randn(4) for _ in range(5)], "native", lr=0.1)
    twins.run()
    jit.save(twins.ours.module, str(tmp_path / "opt.pt"))  # Stock saving, with the native kernel attached.
    model, loss = torch.nn.Linear(3, 2), torch.nn.MSELoss()
    opt = so.Adam(model.parameters(), lr=0.1, kernel="native")
    so.save(opt, tmp_path / "job.pt", model=model, loss=loss)
    grads, batch = twins.gradients(), [torch.randn(5, 3), torch.randn(5, 2)]
    torch.save((grads, batch), tmp_path / "inputs.pt")

    subprocess.run([sys.executable, "-c", STRANGER], cwd=tmp_path, check=True, timeout=200)

    theirs = torch.optim.Adam(model.parameters(), lr=0.1, foreach=False)
    for _ in range(4):
        twins.step_theirs(grads)
        theirs.zero_grad()
        loss(model(batch[0]), batch[1]).backward()
        theirs.step()
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), (twins.copies, list(model.parameters())))
    assert described(twins.ours.module)["kernel"] == "native"


@pytest.mark.parametrize("name", BUILT_IN)
def test_holds_stock_operators_only(name):
    model = torch.nn.Linear(2, 2, bias=False)
    schedule = so.schedules.StepLR(3) if name == "Adam" else None
    opt = BUILT_IN[name](model.parameters(), lr=0.1, kernel=kernels_of(name)[-1], schedule=schedule)
    so.save(opt, file := io.BytesIO(), **({"model": model} if name in ("Adam", "LBFGS") else {}))
    # Every method of every class is in the archive as text, also those behind an interface.
    with zipfile.ZipFile(file) as archive:
        code = "\n".join(archive.read(part).decode() for part in archive.namelist() if part.endswith(".py"))
        data = b"".join(archive.read(part) for part in archive.namelist() if part.endswith(".pkl"))
    operators = {("aten", name) for name in re.findall(r"(?<![\w.])torch\.(\w+)\(", code)}
    operators |= set(re.findall(r"\bops\.(\w+)\.(\w+)\(", code))
    assert len(operators) > 50
    assert {space for space, _ in operators} == {"aten", "prim"}
    assert not [
        name for space, name in operators if not torch._C._jit_get_schemas_for_operator(f"{space}::{name}")
    ]
    assert "torch.classes" not in code
    assert b"NativeKernel" not in data


def test_a_loaded_module_saves_again_with_its_hosts_state(tmp_path):
    twins = Twins("Adam", [torch.randn(3)], "native")
    so.save(twins.ours, tmp_path / "opt.pt")
    for step in range(2):
        module = so.load(tmp_path / "opt.pt", kernel="native", map_location="cpu")
        assert list(module.host_state) == ["place"] * step
        module.host_state = {"place": torch.ones(1)}
        for _ in range(3):
            twins.step_theirs(grads := twins.gradients())
            module.step(grads)
        so.save(module, str(tmp_path / "opt.pt"))
    assert_close(module.params()[0], twins.copies[0])
    assert os.listdir(tmp_path) == ["opt.pt"]


def test_loaded_in_inference_mode_and_stepped_outside():
    with torch.inference_mode():
        module = reloaded(small(), "portable")
    assert module.step([torch.ones(2, 3), None])


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_deep_copy_of_a_module_goes_on_alone(kernel):
    module, grads = small(kernel).module, [torch.ones(2, 3), torch.ones(3)]
    module.step(grads)
    other = copy.deepcopy(module)
    for each in (other, other, module, module):
        each.step(grads)
    torch.testing.assert_close((other.params(), other.get_state()), (module.params(), module.get_state()))
    assert described(other)["steps"] == 3


@pytest.mark.parametrize("size", [1, 3_000_000], ids=["copied", "streamed"])
def test_a_full_disk_leaves_the_old_file_whole(tmp_path, size):
    (path := tmp_path / "opt.pt").write_bytes(b"old")
    opt, limits = so.SGD([torch.ones(size)], kernel="portable"), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot save the artifact: File too large: .*opt\.pt"):
            so.save(opt, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["opt.pt"])


def test_a_refused_save_writes_nothing(tmp_path):
    (path := tmp_path / "opt.pt").write_bytes(b"old")
    opt = small()
    with pytest.raises(TypeError, match=r"cannot save a torch\.optim\.sgd\.SGD"):
        so.save(torch.optim.SGD([torch.ones(1)]), path)
    with pytest.raises(ValueError, match="a loss needs a model"):
        so.save(opt, path, loss=torch.nn.MSELoss())
    with pytest.raises(ValueError, match="is not the model's"):
        so.save(opt, path, model=torch.nn.Linear(2, 2))
    with pytest.raises(FileNotFoundError, match=r"missing/opt\.pt"):
        so.save(opt, tmp_path / "missing" / "opt.pt")
    with pytest.raises(IsADirectoryError):
        so.save(opt, tmp_path)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["opt.pt"])


def test_saving_keeps_links_modes_and_pipes(tmp_path):
    target, link, pipe = tmp_path / ("é" * 120), tmp_path / "link", tmp_path / "pipe"
    target.touch(0o600)
    link.symlink_to(target)
    so.save(small(), link)
    assert link.is_symlink()
    assert zipfile.is_zipfile(target)
    assert stat.S_IMODE(target.stat().st_mode) == 0o600

    os.mkfifo(pipe)
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    so.save(small(), pipe)
    reader.join(30)
    assert pipe.is_fifo()
    assert zipfile.is_zipfile(io.BytesIO(received[0]))


def test_bad_files_are_explained(tmp_path):
    path, module = tmp_path / "file.pt", small().module
    whole = module.save_to_buffer()
    torch.save({"weight": torch.ones(1)}, pickled := io.BytesIO())
    module.format = 99
    for content, message in [
        (b"", "cut short, or not a PyTorch file"),
        (b"weights, honest" * 20, "cut short, or not a PyTorch file"),
        (whole[: len(whole) // 2], "cut short, or not a PyTorch file"),
        (pickled.getvalue(), r"torch\.save wrote it"),
        (jit.script(torch.nn.ReLU()).save_to_buffer(), "no artifact: write one with"),
        (module.save_to_buffer(), "has format 99, but this scriptoptim reads formats up to 3: upgrade"),
    ]:
        path.write_bytes(content)
        for source in (path, io.BytesIO(content)):
            with pytest.raises(ValueError, match=message) as caught:
                so.load(source)
            assert "\n" not in str(caught.value)
    with pytest.raises(FileNotFoundError):
        so.load(tmp_path / "missing.pt")
    with pytest.raises(IsADirectoryError):
        so.load(tmp_path)


@pytest.mark.parametrize("kernel", KERNELS)
def test_get_state_bind_and_set_state_resume_exactly(kernel):
    first, second = (small(kernel, lr=rate, amsgrad=rate < 0.5).module for rate in (0.1, 0.7))
    for _ in range(3):
        first.step([torch.randn(2, 3), None])
        second.step([torch.randn(2, 3), torch.randn(3)])
    state, params = first.get_state(), copy.deepcopy(first.params())
    before = copy.deepcopy(state)
    second.bind(params)
    second.set_state(state)
    for _ in range(3):
        first.step(grads := [torch.randn(2, 3), torch.randn(3)])
        second.step(grads)
    assert_same((params, second.get_state(), state), (first.params(), first.get_state(), before))


def test_messages():
    module = small().module
    module.step([torch.ones(2, 3), torch.ones(3)])
    state, lines = module.get_state(), []
    changed = {**state, "options.0.lr": torch.tensor(9.0)}
    for call in [
        lambda: module.step([None]),
        lambda: module.step([torch.ones(3, 2), None]),
        lambda: module.step([None, torch.ones(3).double()]),
        lambda: module.bind([torch.ones(2, 3)]),
        lambda: module.bind([torch.ones(2, 3), torch.ones(3).double()]),
        lambda: module.get_option(1, "lr"),
        lambda: module.set_option(0, "rate", 1.0),
        lambda: module.set_option(0, "lr", float("nan")),
        lambda: module.report(1.0),
        lambda: module.set_state({}),
        lambda: module.set_state({**changed, "scalars": torch.ones(3, 1)}),
        lambda: module.set_state({**changed, "state.1.exp_avg": torch.ones(4)}),
        lambda: module.set_state({**changed, "state.2.exp_avg": torch.ones(3)}),
        lambda: module.set_state({**changed, "steps": torch.ones(0)}),
        lambda: module.set_state({**changed, "options.0.lr": torch.ones(2)}),
    ]:
        with pytest.raises((ValueError, RuntimeError)) as caught, plain_errors():
            call()
        lines.append(f"{caught.typename}: {caught.value}\n")
        assert_same(module.get_state(), state)
    assert_expected_inline(
        "".join(lines),
        """\
ValueError: got 1 gradients, but the optimizer has 2 parameters; parameter 1 (b) has none
ValueError: gradient 0 (w) has shape [3, 2], but the parameter has shape [2, 3]
ValueError: gradient 1 (b) has dtype float64, but the parameter has dtype float32
ValueError: got 1 tensors, but the optimizer has 2 parameters; parameter 1 (b) has none
ValueError: tensor 1 (b) has dtype float64, but the parameter has dtype float32
ValueError: there is no group 1: the optimizer has 1
ValueError: Adam has no option 'rate'; it has lr, beta1, beta2, eps, weight_decay, amsgrad, maximize, decoupled_weight_decay
ValueError: option 'lr' cannot be NaN
RuntimeError: there is no schedule to report a metric to
ValueError: the state has no 'scalars': pass what get_state() returned
ValueError: the state's scalars have shape [3, 1], but Adam over 2 parameters has [2, 1]
ValueError: state 'exp_avg' of parameter 1 (b) has shape [4], but should have shape [3]
ValueError: the state has 'state.2.exp_avg', which this optimizer does not
ValueError: the state's 'steps' is [], but must be one count
ValueError: the state's 'options.0.lr' has shape [2], but must be one number
""",
    )


def test_describe():
    opt = small(
        lr=0.125, eps=2**-20, betas=(0.5, 0.75), max_grad_norm=2, schedule=so.schedules.StepLR(1, 0.5)
    )
    opt.step()
    text = opt.module.describe().replace(torch.__version__, "VERSION")
    assert_expected_inline(
        re.sub(r", (?=\")", ",\n", text),
        """\
{"format": 3,
"torch": "VERSION",
"rule": "Adam",
"kernel": "portable",
"last_step": {"native": 0,
"portable": 0},
"steps": 1,
"skipped": 0,
"schedule": "StepLR",
"max_grad_norm": 2.0,
"skip_nonfinite": false,
"in_backward": false,
"master_weights": false,
"groups": [{"params": 2,
"options": {"lr": 0.0625,
"beta1": 0.5,
"beta2": 0.75,
"eps": 9.5367431640625e-07,
"weight_decay": 0.0,
"amsgrad": 0.0,
"maximize": 0.0,
"decoupled_weight_decay": 0.0,
"initial_lr": 0.125}}],
"names": ["w",
"b"]}""",
    )
    assert described(opt.module)["groups"][0]["options"]["eps"] == 2**-20
