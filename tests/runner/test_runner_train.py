"""`scriptoptim-run train` against plain Python loops with torch.optim."""

import collections
import contextlib
import json
import os
import pty
import re
import shutil
import stat
import subprocess

import pytest
import torch
import torch.utils.serialization
from notebook import define
from runner_support import (
    TIMEOUT,
    assert_identical,
    classifier,
    command,
    examples,
    python_loop,
    run,
    save_data,
    save_job,
    train,
    weights,
)
from torch import nn

import scriptoptim as so
from scriptoptim.scripted import jit

Pair = collections.namedtuple("Pair", "inputs labels")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return save_job(tmp_path_factory.mktemp("job") / "job.pt", classifier(), native=True)


@pytest.fixture
def data(tmp_path):
    return save_data(tmp_path / "data.pt", examples())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.pt"


def test_links_no_python(runner):
    libraries = re.findall(r"^\s*(\S+)", subprocess.check_output(["ldd", runner], text=True), re.MULTILINE)
    assert "libtorch_cpu.so" in libraries
    assert not [name for name in libraries if "python" in name]


@pytest.mark.parametrize("kernel", ["native", "portable"])
def test_equals_a_python_loop(runner, data, out, tmp_path, kernel):
    model = classifier(nn.BatchNorm1d(16))
    # The batch norm cancels this bias, so its gradient is rounding noise, which Adam would blow up.
    model[0].bias = None
    job = save_job(tmp_path / "job.pt", model, native=True)
    *epochs, last = train(
        runner, job, data, out, "--no-shuffle", "--epochs=3", "--batch-size", 16, "--kernel", kernel
    )

    loss = python_loop(model, torch.optim.Adam(model.parameters(), lr=0.01), examples(), 3, 16)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))
    assert [(line["epoch"], line["steps"]) for line in epochs] == [(1, 4), (2, 8), (3, 12)]
    assert (last["steps"], last["kernel"], last["finished"]) == (12, kernel, True)
    assert last["last_step"] == {"native": 0, "portable": 0, kernel: 5}
    assert last["loss"] == pytest.approx(loss, rel=1e-5)


def test_the_environment_decides_what_auto_means(runner, job, data, out):
    assert train(runner, job, data, out)[-1]["kernel"] == "native"
    portable = {"SCRIPTOPTIM_KERNEL": "portable"}
    assert train(runner, job, data, out, env=portable)[-1]["kernel"] == "portable"
    assert train(runner, job, data, out, "--kernel", "native", env=portable)[-1]["kernel"] == "native"


def test_a_finished_job_trains_on_in_place(runner, job, data, out, tmp_path):
    train(runner, job, data, out, "--epochs", 2)
    twice = shutil.copy(job, tmp_path / "twice.pt")
    assert [train(runner, twice, data, twice)[-1]["steps"] for _ in range(2)] == [2, 4]
    assert_identical(weights(twice), weights(out))
    assert jit.load(str(out)).host_state == {}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.pt", "out.pt", "twice.pt"]


def test_out_keeps_its_mode_and_a_link_to_nothing_is_written_through(runner, job, data, out, tmp_path):
    (link := tmp_path / "link").symlink_to("long" * 62)
    train(runner, job, data, link)
    assert link.is_symlink() and link.resolve().is_file()

    out.touch(0o600)
    # What a killed writer has left, and someone has opened.
    (left := tmp_path / ".out.pt.partial").write_text("half")
    with open(left) as reader:
        train(runner, job, data, out)
        assert reader.read() == "half"
    assert stat.S_IMODE(out.stat().st_mode) == 0o600 and not left.exists()


def test_data_saved_with_checksums_off(runner, job, out, tmp_path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        data = save_data(tmp_path / "data.pt", examples())
    assert train(runner, job, data, out)[-1]["steps"] == 2


class Recorder(nn.Module):
    """Writes down the rows that it trains on."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, rows):
        self.seen = torch.cat([self.seen, rows])
        return self.weight * rows


@pytest.mark.parametrize("rows", [7, 1000])
def test_each_epoch_takes_every_row_once_in_a_new_order(runner, out, tmp_path, rows):
    job = save_job(tmp_path / "job.pt", Recorder(), nn.MSELoss())
    numbers = torch.arange(float(rows))
    data = save_data(tmp_path / "data.pt", (numbers, numbers))
    orders = []
    for seed in (0, 1):
        train(runner, job, data, out, "--epochs", 2, "--seed", seed)
        orders += weights(out)["seen"].view(2, rows).tolist()
    assert all(sorted(order) == numbers.tolist() for order in orders)
    assert len({tuple(order) for order in [*orders, numbers.tolist()]}) == 5
    if rows > 100:
        assert torch.corrcoef(torch.tensor([*orders, numbers.tolist()])).triu(1).abs().max() < 0.15


def _views(inputs, labels):
    wide = torch.zeros(20, len(inputs) + 3)
    wide[2:18:2, 3:] = inputs.T
    return wide[2:18:2, 3:].T, torch.stack([labels + 9, labels], dim=1)[:, 1]


def _with_attribute(inputs, labels):
    inputs.origin = "a survey"
    return inputs, labels


SAVED_AS = {
    "list": lambda inputs, labels: [inputs, labels],
    "dict": lambda inputs, labels: {"pixels": inputs, "labels": labels},
    "OrderedDict": lambda inputs, labels: collections.OrderedDict(x=inputs, y=labels),
    "namedtuple": Pair,
    "views": _views,
    "negative view": lambda inputs, labels: (torch.complex(inputs, -inputs).conj().imag, labels),
    "requires grad": lambda inputs, labels: (inputs.requires_grad_(), labels),
    "Parameter": lambda inputs, labels: (nn.Parameter(inputs), labels),
    "attribute": _with_attribute,
}


@pytest.fixture(scope="module")
def plain_weights():
    model = classifier()
    python_loop(model, torch.optim.Adam(model.parameters(), lr=0.01), examples(), 1, 16)
    return dict(model.state_dict())


@pytest.mark.parametrize(("form", "protocol"), [*((form, 2) for form in SAVED_AS), ("OrderedDict", 5)])
def test_data_as_people_save_it(runner, job, out, tmp_path, plain_weights, form, protocol):
    data = save_data(tmp_path / "data.pt", SAVED_AS[form](*examples()), pickle_protocol=protocol)
    train(runner, job, data, out, "--no-shuffle", "--batch-size", 16)
    torch.testing.assert_close(weights(out), plain_weights)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Embedding(10, 4, sparse=True)

    def forward(self, tokens):
        return self.codes(tokens.long()).square().mean()


def test_a_model_that_gives_its_own_loss(runner, out, tmp_path):
    model, tokens = Autoencoder(), torch.arange(40).remainder(7).view(20, 2)
    opt = so.SGD(model.parameters(), lr=0.5, kernel="portable")
    so.save(opt, tmp_path / "job.pt", model=model)
    data = save_data(tmp_path / "data.pt", tokens.to(torch.uint16))
    flags = ["--no-shuffle", "--batch-size", 6, "--eval", data]
    last = train(runner, tmp_path / "job.pt", data, out, *flags)[-1]

    reference = torch.optim.SGD(model.parameters(), lr=0.5)
    python_loop(model, reference, (tokens, tokens), 1, 6, loss=lambda output, _: output)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))
    assert last["eval_loss"] == pytest.approx(model(tokens).item(), rel=1e-5)
    assert "eval_accuracy" not in last


class Slope(nn.Module):
    """Its output is a derivative, as in a physics-informed loss."""

    def __init__(self):
        super().__init__()
        self.field = classifier()

    def forward(self, inputs):
        inputs.requires_grad_(True)
        slope = torch.autograd.grad([self.field(inputs).sum()], [inputs], create_graph=True)[0]
        assert slope is not None
        return slope


def test_a_model_that_takes_gradients_itself(runner, data, out, tmp_path):
    model = Slope()
    train(runner, save_job(tmp_path / "job.pt", model, rule=so.SGD), data, out, "--no-shuffle", "--epochs", 2)
    python_loop(model, torch.optim.SGD(model.parameters(), lr=0.01), examples(), 2, 32)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))


def test_eval_reports_each_epoch_and_leaves_training_alone(runner, data, out, tmp_path):
    job = save_job(tmp_path / "job.pt", classifier(nn.BatchNorm1d(16), nn.Dropout()).eval())
    inputs, labels = examples(41, seed=2)
    held_out = save_data(tmp_path / "eval.pt", (inputs, labels))
    *epochs, last = train(runner, job, data, out, "--epochs", 3, "--eval", held_out)
    train(runner, job, data, tmp_path / "plain.pt", "--epochs", 3)

    assert_identical(weights(out), weights(tmp_path / "plain.pt"))
    assert weights(out)["1.num_batches_tracked"] == 6
    logits = jit.load(str(out)).eval()(inputs)
    assert last["eval_loss"] == pytest.approx(nn.functional.cross_entropy(logits, labels).item(), rel=1e-5)
    assert last["eval_accuracy"] == (logits.argmax(dim=1) == labels).sum().item() / 41
    assert len({line["eval_loss"] for line in epochs}) == 3


@pytest.mark.parametrize("loss", [nn.BCEWithLogitsLoss(), nn.MSELoss()], ids=["binary", "regression"])
def test_accuracy_is_for_classifiers(runner, out, tmp_path, loss):
    inputs, _ = examples()
    targets = (inputs[:, :3] > 0).float()
    data = save_data(tmp_path / "data.pt", (inputs, targets))
    last = train(runner, save_job(tmp_path / "job.pt", classifier(), loss), data, out, "--eval", data)[-1]
    right = ((jit.load(str(out))(inputs) > 0) == targets).sum().item()
    assert last.get("eval_accuracy") == (None if isinstance(loss, nn.MSELoss) else right / 150)


def test_a_frozen_batch_norm_stays_frozen(runner, data, out, tmp_path):
    job = save_job(tmp_path / "job.pt", classifier(nn.BatchNorm1d(16).eval()))
    train(runner, job, data, out, "--epochs", 2, "--eval", data)
    assert_identical(weights(out)["1.running_mean"], torch.zeros(16))


@pytest.mark.parametrize(("mode", "metric"), [("min", "eval_loss"), ("max", "eval_accuracy")])
def test_a_plateau_schedule_is_told_each_epoch(runner, data, out, tmp_path, mode, metric):
    options = {"mode": mode, "patience": 0, "threshold": 0.1, "factor": 0.5}
    job = save_job(tmp_path / "job.pt", classifier(), schedule=so.schedules.ReduceLROnPlateau(**options))
    *epochs, _ = train(runner, job, data, out, "--epochs", 8, "--eval", data)

    opt = torch.optim.Adam(classifier().parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, **options)
    for line in epochs:
        schedule.step(line[metric])
    assert jit.load(str(out)).get_option(0, "lr") == opt.param_groups[0]["lr"] < 0.01
    assert run(command(runner, job, data, out)).returncode == (2 if mode == "max" else 0)


def test_progress_is_plain_lines_in_a_pipe(runner, job, data, out):
    lines = run(command(runner, job, data, out, "--epochs", 2)).stderr.splitlines()
    assert len(lines) >= 2
    assert all(re.fullmatch(r"epoch [12]/2 .*loss \S+  \S+ steps/s  \d+:\d\d left", line) for line in lines)


def test_progress_is_a_bar_on_a_terminal(runner, job, data, out):
    terminal, device = pty.openpty()
    with open(terminal, "rb", buffering=0) as screen:
        lines = subprocess.check_output(
            command(runner, job, data, out), stderr=device, env={}, timeout=TIMEOUT
        )
        os.close(device)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := screen.read(4096):
                shown += chunk
    assert re.search(rb"\repoch 1/1 \[#{10}\.{10}\]  loss \S+  \S+ steps/s  \d+:\d\d left", shown)
    assert json.loads(lines.splitlines()[-1])["steps"] == 2


def test_it_finds_the_kernel_of_a_rule_whose_graph_holds_a_constant_list(runner, tmp_path):
    rule = define("for a, b in zip(p, g):", "    a.sub_(b / b.abs().amax(), alpha=options['lr'])")
    job = save_job(tmp_path / "job.pt", classifier(), rule=rule, native=True)
    last = train(runner, job, save_data(tmp_path / "data.pt", examples()), tmp_path / "out.pt")[-1]
    assert last["last_step"] == {"native": 4, "portable": 0}
