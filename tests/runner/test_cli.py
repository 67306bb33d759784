"""`scriptoptim build` and what it refuses, `scriptoptim inspect`, and the demo."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reference import PORTABLE_ONLY
from runner_support import (
    classifier,
    command,
    examples,
    python_loop,
    run,
    save_data,
    save_job,
    train,
)

import scriptoptim as so
from scriptoptim import _cli
from scriptoptim._optim import BUILT_IN
from scriptoptim.scripted import jit
from scriptoptim.scripted.engine import FORMAT


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return save_job(tmp_path_factory.mktemp("job") / "job.pt", classifier())


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        status = _cli.main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def stepped(tmp_path):
    model = classifier()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.5}]
    opt = so.AdamW(groups, lr=0.25, schedule=so.schedules.StepLR(10), max_grad_norm=2.0, kernel="portable")
    python_loop(model, opt, examples(), 1, 20)
    so.save(opt, tmp_path / "opt.pt")
    return tmp_path / "opt.pt"


def test_inspect_as_json(stepped):
    result = run(
        [sys.executable, "-W", "error", "-m", "scriptoptim", "inspect", stepped, "--json"], os.environ
    )
    assert result.stderr == ""
    facts = json.loads(result.stdout)
    expected = {"kind": "optimizer", "rule": "AdamW", "schedule": "StepLR", "steps": 3, "format": FORMAT}
    assert facts == facts | expected | {"torch": torch.__version__, "interrupted_run": None}
    assert [(group["params"], group["options"]["lr"]) for group in facts["groups"]] == [(2, 0.25), (2, 0.5)]
    assert facts["shapes"] == [[16, 8], [16], [3, 16], [3]]
    sizes = {"tensors": 4, "elements": 195, "param_bytes": 780, "state_bytes": 1560}
    assert facts["sizes"] == sizes | {"file_bytes": stepped.stat().st_size}


def test_inspect_for_people(cli, stepped):
    status, text, _ = cli("inspect", stepped)
    rows = dict(re.split(r"  +", line) for line in text.splitlines())
    assert status == 0
    assert rows["format"] == f"{FORMAT}, from torch {torch.__version__}"
    assert (rows["rule"], rows["schedule"], rows["max_grad_norm"]) == ("AdamW", "StepLR", "2.0")
    assert rows["steps"] == "3 applied, 0 skipped"
    assert rows["parameters"] == "4 tensors, 195 elements, float32"
    assert rows["sizes"].startswith("parameters 780 B, state 1.6 kB, file ")
    assert rows["group 1"].startswith("2 tensors: ") and "lr=0.5" in rows["group 1"]


def test_inspect_shows_the_bytes_for_each_parameter(cli, tmp_path):
    param, path = torch.ones(64, 64).bfloat16(), tmp_path / "opt.pt"
    opt = so.AdamW([param], state_dtype="8bit", kernel="portable")
    so.save(opt, path)
    assert "  4 = 2 weight + 2 gradient + 0 state, before the first step" in cli("inspect", path)[1]
    opt.step(grads=[param.clone()])
    so.save(opt, path)
    assert "bytes a parameter  6.125 = 2 weight + 2 gradient + 2.125 state\n" in cli("inspect", path)[1]
    each = json.loads(cli("inspect", path, "--json")[1])["bytes_per_parameter"]
    assert each == {"weight": 2, "gradient": 2, "state": 2.125}


def test_inspect_tells_how_to_resume(cli, runner, job, tmp_path):
    inputs, labels = examples()
    inputs[-1] = torch.nan
    data, out = save_data(tmp_path / "data.pt", (inputs, labels)), tmp_path / "out.pt"
    run(command(runner, job, data, out, "--batch-size", 10, "--no-shuffle", "--checkpoint-every", 3))
    text = cli("inspect", out)[1]
    assert text.split()[:2] == ["kind", "job"]
    assert "after 3 batches of a run on 50 rows, with --batch-size 10 --seed 0 --no-shuffle" in text


@pytest.fixture(scope="module")
def bad(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    (folder / "cut.pt").write_bytes(job.read_bytes()[:5000])
    (folder / "text.pt").write_text("hello")
    (folder / "folder").mkdir()
    save_data(folder / "data.pt", examples())
    jit.save(jit.script(classifier()), str(folder / "model.pt"))
    return folder


@pytest.mark.parametrize("verb", ["inspect", "build"])
@pytest.mark.parametrize("name", ["missing.pt", "cut.pt", "text.pt", "data.pt", "model.pt", "folder"])
def test_a_bad_artifact(cli, bad, verb, name):
    status, text, errors = cli(verb, bad / name)
    assert (status, text, len(errors.splitlines())) == (2, "", 1)
    assert name in errors


def test_build_makes_the_artifacts_kernel_and_prints_the_runner(cli, runner, job, tmp_path):
    assert cli("build", job)[:2] == (0, f"{runner}\n")
    data = save_data(tmp_path / "data.pt", examples())
    assert train(runner, job, data, tmp_path / "out.pt")[-1]["kernel"] == "native"


def test_build_with_no_artifact_makes_every_rules_kernel(cli, runner, caplog):
    assert cli("build")[:2] == (0, f"{runner}\n")
    outcomes = dict(
        message.split(": ")[:2] for message in caplog.messages if message.split(":")[0] in BUILT_IN
    )
    portable = PORTABLE_ONLY
    assert outcomes == {name: "stays portable" if name in portable else "native kernel" for name in BUILT_IN}


def test_a_bundle_for_a_gpu_holds_all_but_the_driver(cli, job, tmp_path):
    assert cli("build", job, "--gpu")[0] == 2
    status, _, errors = cli("build", job, "--gpu", "--bundle", folder := tmp_path / "deploy")
    if torch.version.cuda is None:
        assert status == 2 and "is not built for CUDA" in errors and not folder.exists()
        return
    try:
        assert list(folder.glob("lib/libnvrtc-builtins.so*"))
        for name in ("libtorch.so", "libcaffe2_nvrtc.so"):
            listing = subprocess.check_output(
                ["ldd", folder / "lib" / name], text=True, env={"PATH": os.defpath}
            )
            found = dict(re.findall(r"(\S+) => (.+)", listing))
            outside = {name.split(".")[0] for name, path in found.items() if not path.startswith(str(folder))}
            assert outside <= {"libc", "libm", "libdl", "librt", "libpthread", "libutil", "libcuda"}
    finally:
        shutil.rmtree(folder)


def test_a_bundle_overwrites_nothing(cli, job, tmp_path):
    (tmp_path / "job.pt").write_text("trained for a week")
    for folder, cause in [(tmp_path, "not an empty folder"), (tmp_path / "job.pt" / "in", "not a folder")]:
        status, _, errors = cli("build", job, "--bundle", folder)
        assert status == 2 and cause in errors
    assert [path.read_text() for path in tmp_path.iterdir()] == ["trained for a week"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_bundle_leaves_nothing(cli, job, tmp_path, monkeypatch, exists):
    def copy_until_the_disk_is_full(_, target):
        shutil.copyfile(shutil.which("true"), target)
        if target.name == "scriptoptim-run":
            raise OSError(errno.ENOSPC, "No space left on device", str(target))

    monkeypatch.setattr(shutil, "copy", copy_until_the_disk_is_full)
    status, _, errors = cli("build", job, "--bundle", tmp_path if exists else tmp_path / "new")
    assert status == 1 and "No space left" in errors
    assert list(tmp_path.iterdir()) == []


def test_the_demo():
    demo = Path(__file__).parents[2] / "tools" / "demo"
    env = {**os.environ, "SCRIPTOPTIM_VENV": sys.prefix, "SCRIPTOPTIM_KERNEL": "auto"}
    text = subprocess.check_output([demo], env=env, text=True)
    assert float(re.search(r"held-out accuracy +([\d.]+)%", text)[1]) >= 95
    assert re.fullmatch(r"kernel +native: .* 6 tensors stepped natively, 0 portably", text.splitlines()[-1])
    assert len(re.findall(r"\d+ us in", text)) == 2


def test_the_compilation_database_has_a_command_that_works_for_each_source():
    command = [sys.executable, "-m", "scriptoptim._runner.compile_commands"]
    entries = {
        Path(each["file"]).name: each for each in json.loads(subprocess.check_output(command, timeout=200))
    }
    assert {"main.cpp", "library.cpp", "optimizer.cpp"} <= entries.keys()
    subprocess.run([*entries["json.cpp"]["arguments"], "-fsyntax-only"], check=True, timeout=200)
