"""Bad input to the runner: status 2, a few lines that name the file and the cause, and no file harmed."""

import os
import zipfile

import numpy as np
import pytest
import torch
from damage import with_a_flipped_bit
from runner_support import classifier, examples, run, save_data, save_job, unprivileged
from torch import nn

import scriptoptim as so
from scriptoptim.scripted import jit


def _relabelled(labels_by_row):
    inputs, labels = examples()
    for row, label in labels_by_row.items():
        labels[row] = label
    return inputs, labels


def _edited(source, target, suffix, edit):
    """A copy of an archive, with one record changed."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith(suffix) else old.read(name))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("input")
    inputs, labels = examples()
    job = save_job(folder / "job.pt", classifier(nn.BatchNorm1d(16)))
    for name, data in {
        "data": (inputs, labels),
        "uneven": {"x": inputs, "y": labels[:49]},
        "narrow": (inputs[:, :7], labels),
        "integers": (inputs.int(), labels),
        "float_labels": (inputs, labels.float()),
        "three": (inputs, inputs, labels),
        "no_rows": (inputs[:0], labels[:0]),
        "nothing": (),
        "scalar": (inputs, torch.tensor(1)),
        "high": _relabelled({44: 3}),
        "low": _relabelled({40: -100, 45: -1}),
        "numpy": (np.zeros((50, 8)), labels),
        "nested": [(inputs[0], labels[0])],
        "sparse": (inputs.to_sparse(), labels),
        "dataset": torch.utils.data.TensorDataset(inputs, labels),
    }.items():
        save_data(folder / f"{name}.pt", data)
    save_data(folder / "legacy.pt", (inputs, labels), _use_new_zipfile_serialization=False)
    _edited(folder / "data.pt", folder / "short_storage.pt", "data/0", lambda old: old[:100])
    _edited(folder / "data.pt", folder / "short_pickle.pt", "data.pkl", lambda old: old[:100])

    (folder / "cut.pt").write_bytes(job.read_bytes()[:-100])
    (folder / "cut_data.pt").write_bytes((folder / "data.pt").read_bytes()[:-100])
    with_a_flipped_bit(job, folder / "flipped.pt")
    with_a_flipped_bit(job, folder / "flipped_code.pt", ".py")
    with_a_flipped_bit(folder / "data.pt", folder / "flipped_data.pt")
    (folder / "empty.pt").touch()
    (folder / "circle").symlink_to("circle")
    (folder / "locked.pt").touch(0o444)
    (folder / "locked").mkdir(0o555)
    (folder / "text.pt").write_text("x,y\n1,2\n")
    (folder / "out.pt").write_text("an earlier result")
    os.mkfifo(folder / "fifo")
    jit.save(jit.script(classifier()), str(folder / "model.pt"))
    so.save(so.Adam(classifier().parameters(), kernel="portable"), folder / "opt.pt")
    newer = jit.load(str(job))
    newer.format = 99
    jit.save(newer, str(folder / "newer.pt"))
    return folder


def _job(name):
    return f"train {name} --data data.pt --out out.pt"


def _served(name):
    return f"serve {name} --listen 127.0.0.1:0"


BASE = "train job.pt --out out.pt --checkpoint-every 1"
GOOD = f"{BASE} --data data.pt"

CASES = {
    _job("missing.pt"): ["missing.pt", "No such file"],
    _job("cut.pt"): ["cut.pt", "cut short"],
    _job("flipped.pt"): ["flipped.pt", "damaged", "data/0 fails its checksum"],
    _job("flipped_code.pt"): ["flipped_code.pt", ".py fails its checksum"],
    f"{BASE} --data flipped_data.pt": ["flipped_data.pt", "data/0 fails its checksum"],
    f"{GOOD} --eval flipped_data.pt": ["flipped_data.pt", "data/0 fails its checksum"],
    _served("flipped.pt"): ["flipped.pt", "data/0 fails its checksum"],
    f"{GOOD} --out circle": ["cannot write circle", "symbolic links"],
    _job("empty.pt"): ["empty.pt", "is empty"],
    _job("text.pt"): ["text.pt", "not a PyTorch file"],
    _job("."): ["is a folder"],
    _job("fifo"): ["fifo", "not a regular file"],
    _job("data.pt"): ["data.pt", "torch.save", "scriptoptim.save"],
    _job("model.pt"): ["model.pt", "plain TorchScript model", "scriptoptim.save"],
    _job("opt.pt"): ["opt.pt", "no model"],
    _job("newer.pt"): ["newer.pt", "format 99", "upgrade"],
    f"{BASE} --data missing.pt": ["missing.pt", "No such file"],
    f"{BASE} --data cut_data.pt": ["cut_data.pt", "cut short"],
    f"{BASE} --data text.pt": ["text.pt", "not a PyTorch file"],
    f"{BASE} --data job.pt": ["job.pt", "TorchScript module", "torch.save("],
    f"{BASE} --data legacy.pt": ["legacy.pt", "save it again"],
    f"{BASE} --data short_storage.pt": ["short_storage.pt", "out of bounds"],
    f"{BASE} --data short_pickle.pt": ["short_pickle.pt", "damaged"],
    f"{BASE} --data uneven.pt": ["uneven.pt", "tensor 'y' has 49 rows, but tensor 'x' has 50"],
    f"{BASE} --data narrow.pt": ["narrow.pt", "32x7 and 8x16", "float32 [50, 7], int64 [50]"],
    f"{BASE} --data integers.pt": ["integers.pt", "dtype", "int32 [50, 8]"],
    f"{BASE} --data float_labels.pt": ["float_labels.pt", "Long", "float32 [50]"],
    f"{BASE} --data three.pt": ["three.pt", "3 tensors"],
    f"{BASE} --data no_rows.pt": ["no_rows.pt", "is empty"],
    f"{BASE} --data nothing.pt": ["nothing.pt", "is empty"],
    f"{BASE} --data scalar.pt": ["scalar.pt", "tensor 1 is a scalar"],
    f"{BASE} --data high.pt --no-shuffle": ["high.pt", "Target 3 is out of bounds", "row 44"],
    f"{BASE} --data low.pt --no-shuffle": ["low.pt", "Target -1 is out of bounds", "row 45"],
    f"{BASE} --data numpy.pt": ["numpy.pt", "NumPy", "torch.save("],
    f"{BASE} --data nested.pt": ["nested.pt", "list or tuple", "torch.save("],
    f"{BASE} --data sparse.pt": ["sparse.pt", "sparse_tensor", "dense tensors"],
    f"{BASE} --data dataset.pt": ["dataset.pt", "TensorDataset", "torch.save("],
    f"{GOOD} --batch-size 7": ["data.pt", "more than 1 value", "the last batch, of size 1"],
    f"{GOOD} --eval high.pt": ["high.pt", "Target 3 is out of bounds"],
    f"{GOOD} --eval missing.pt": ["missing.pt", "No such file"],
    f"{GOOD} --out locked/out.pt": ["cannot write locked/out.pt", "Permission denied"],
    f"{GOOD} --out locked.pt": ["cannot write locked.pt", "Permission denied"],
    f"{GOOD} --out nowhere/out.pt": ["cannot write nowhere/out.pt", "No such file"],
    f"{GOOD} --out text.pt/out.pt": ["cannot write text.pt/out.pt", "Not a directory"],
    f"{GOOD} --out .": ["cannot write ."],
    f"{GOOD} --out fifo": ["cannot write fifo", "not a regular file"],
    f"{GOOD} --out ./data.pt": ["would overwrite", "--data"],
    f"{GOOD} --patience 2": ["--patience", "needs --eval"],
    f"{GOOD} --eval data.pt --keep-best ./out.pt": ["--keep-best ./out.pt would overwrite --out"],
    f"{GOOD} --eval data.pt --keep-best ./job.pt": ["--keep-best ./job.pt would overwrite the job"],
    f"{GOOD} --drop-last --batch-size 51": ["data.pt has 50 rows", "--drop-last"],
    f"{GOOD} --set lr": ["--set lr:", "OPTION=VALUE"],
    f"{GOOD} --set rate=1": ["no option 'rate'", "beta1", "weight_decay"],
    f"{GOOD} --set 1.lr=1": ["--set 1.lr=1", "from 0 to 0"],
    f"{GOOD} --set lr=nan": ["--set lr=nan", "finite number"],
    f"{GOOD} --set beta2=1": ["must be at least 0 and below 1"],
    f"{BASE} --data locked": ["locked is a folder with no safetensors"],
    f"{BASE} --data .": ["--out out.pt would overwrite", "--data"],
    "predict job.pt --data . --out new.safetensors": ["would become a shard", "--data"],
    "predict job.pt --data narrow.pt --out out.pt": ["narrow.pt does not fit job.pt", "rows 0 to 31"],
    "eval job.pt --data high.pt": ["high.pt does not fit job.pt", "Target 3", "rows 32 to 49"],
    "export job.pt --out ./job.pt": ["would overwrite the job"],
    "export opt.pt --out out.pt": ["opt.pt", "no model"],
    f"{GOOD} --lr 0.1": ["unknown flag --lr", "--epochs"],
    f"{GOOD} --epochs": ["--epochs needs a value"],
    f"{GOOD} --epochs 0": ["--epochs is '0'", "from 1"],
    f"{GOOD} --batch-size 3x": ["--batch-size is '3x'"],
    f"{GOOD} --threads -1": ["--threads is '-1'"],
    f"{GOOD} --no-shuffle=1": ["--no-shuffle takes no value"],
    f"{GOOD} --kernel fast": ["--kernel is 'fast'", "auto, native, portable"],
    f"{GOOD} --device abacus": ["--device abacus"],
    f"{GOOD} --device cuda:99": ["--device cuda:99 is not available"],
    f"{GOOD} other.pt": ["unexpected argument 'other.pt'"],
    "train job.pt --out out.pt": ["--data is missing"],
    "train --data data.pt --out out.pt": ["JOB is missing"],
    _served("missing.pt"): ["missing.pt", "No such file"],
    _served("cut.pt"): ["cut.pt", "cut short"],
    _served("model.pt"): ["model.pt", "plain TorchScript model"],
    _served("job.pt --epochs 1"): ["unknown flag --epochs", "--listen"],
    "fit job.pt": ["unknown command 'fit'"],
}


def _contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "arguments", CASES, ids=lambda arguments: arguments.replace(GOOD, "").replace(BASE, "").strip()
)
def test_is_refused_before_the_first_step(runner, folder, arguments):
    before = _contents(folder)
    result = run(unprivileged(runner, *arguments.split()), cwd=folder, env={"SCRIPTOPTIM_KERNEL": "portable"})
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert [part for part in CASES[arguments] if part not in result.stderr] == [], result.stderr
    assert len(result.stderr.splitlines()) <= 2 and len(result.stderr) < 400
    assert _contents(folder) == before


def test_an_unknown_kernel_in_the_environment(runner, folder):
    result = run([runner, *GOOD.split()], cwd=folder, env={"SCRIPTOPTIM_KERNEL": "fast"})
    assert result.returncode == 2 and "SCRIPTOPTIM_KERNEL is 'fast'" in result.stderr


def test_usage(runner):
    asked, bare = run([runner, "train", "--help"]), run([runner])
    assert (asked.returncode, bare.returncode) == (0, 2)
    assert asked.stdout == bare.stderr and "--checkpoint-every" in asked.stdout
