"""Folders of shards, data that is larger than memory, and columns of other widths."""

import json
import os
import struct

import pytest
import torch
from runner_support import (
    TIMEOUT,
    assert_identical,
    classifier,
    command,
    examples,
    interrupt,
    python_loop,
    run,
    save_data,
    save_job,
    save_shards,
    started,
    train,
    wait_for_epoch,
    weights,
)
from safetensors.torch import save_file
from torch import nn

import scriptoptim as so


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return save_job(tmp_path_factory.mktemp("job") / "job.pt", classifier(nn.Dropout(0.2)), native=True)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.pt"


def named(inputs, labels):
    return {"input": inputs, "a_label": labels}


def test_a_folder_is_one_shuffled_data_set_and_resumes(runner, job, out, tmp_path):
    inputs, labels = examples()
    folder = save_shards(tmp_path / "shards", named(inputs[:30], labels[:30]), [7, 0, 1, 22])
    # As numpy and pandas make them.
    save_file(named(inputs[30:41].double(), labels[30:41].int()), folder / "part-004.safetensors")
    save_data(folder / "part-005", named(inputs[41:].double().T.contiguous().T, labels[41:].to(torch.int8)))
    for name in ("README.md", "index.json", "_SUCCESS", "._part-000.safetensors"):
        (folder / name).write_text("no data")
    (folder / "held out").mkdir()

    flags = ["--epochs", 150, "--batch-size", 8]
    train(runner, job, save_data(tmp_path / "data.pt", (inputs, labels)), tmp_path / "whole.pt", *flags)
    assert not interrupt(command(runner, job, folder, out, *flags))[1]["finished"]
    moved = folder.rename(tmp_path / "moved")
    train(runner, out, moved, tmp_path / "resumed.pt", *flags)
    assert_identical(weights(tmp_path / "resumed.pt"), weights(tmp_path / "whole.pt"))

    (moved / "part-000.safetensors").rename(moved / "part-009.safetensors")
    result = run(command(runner, out, moved, out, *flags))
    assert result.returncode == 2 and "of a run on other --data\n" in result.stderr


def test_columns_with_no_order_must_be_named(runner, job, out, tmp_path):
    inputs, labels = examples()
    save_file({"x": inputs, "y": labels}, data := tmp_path / "data.safetensors")
    result = run(command(runner, job, data, out))
    assert result.returncode == 2
    assert (
        "(x, y) have no order" in result.stderr and "(input); give the order with --columns" in result.stderr
    )


class Glance(nn.Module):
    """Counts how often it has seen each row."""

    def __init__(self, rows):
        super().__init__()
        self.linear = nn.Linear(4, 1)
        self.register_buffer("seen", torch.zeros(rows))

    def forward(self, wide, row):
        self.seen[row] += 1
        return self.linear(wide[:, :4]).square().mean()


def test_data_of_ten_times_the_memory_cap_trains(runner, out, tmp_path):
    cap, shards, rows, width = 128 << 20, 10, 1024, 32 << 10
    (folder := tmp_path / "shards").mkdir()
    for shard in range(shards):
        end = 8 * rows + 4 * rows * width
        header = {
            "row": {"dtype": "I64", "shape": [rows], "data_offsets": [0, 8 * rows]},
            "wide": {"dtype": "F32", "shape": [rows, width], "data_offsets": [8 * rows, end]},
        }
        start = struct.pack("<Q", 200) + json.dumps(header).ljust(200).encode()
        with open(folder / f"{shard}.safetensors", "wb") as file:
            file.write(start + (torch.arange(rows) + shard * rows).numpy().tobytes())
            file.truncate(len(start) + end)  # Zeros that take no disk.
    assert sum(path.stat().st_size for path in folder.iterdir()) > 10 * cap

    model, job = Glance(shards * rows), tmp_path / "job.pt"
    so.save(so.Adam(model.parameters(), kernel="portable"), job, model=model)
    if torch.version.cuda is not None:
        pytest.skip("a CUDA build of libtorch needs more than the cap to start")
    capped = ["/bin/sh", "-c", f'ulimit -d {cap >> 10}; exec "$@"', "sh"]
    result = run([*capped, *command(runner, job, folder, out)])
    assert result.returncode == 0, result.stderr
    assert_identical(weights(out)["seen"], torch.ones(shards * rows))
    # The cap does bind.
    assert run([*capped, *command(runner, job, folder, out, "--batch-size", rows)]).returncode != 0


def test_a_shard_that_is_cut_short_meanwhile_is_named(runner, job, out, tmp_path):
    folder = save_shards(tmp_path / "shards", named(*examples()), [25, 25])
    with started(command(runner, job, folder, out, "--epochs", 10**6)) as process:
        wait_for_epoch(process, 1)
        os.truncate(folder / "part-001.safetensors", 0)
        errors = process.communicate(timeout=TIMEOUT)[1].decode()
    assert process.returncode == 1 and "part-001.safetensors was cut short while in use" in errors
    assert so.load(out, kernel="portable").host_state["train.batches_done"] >= 2


def test_shards_in_a_subfolder_are_refused_unless_a_flag_names_them(runner, job, out, tmp_path):
    folder = save_shards(tmp_path / "shards", named(*examples()), [25, 25])
    (folder / "more").mkdir()
    inner = save_shards(folder / "more" / "deeper", named(*examples(32)), [32])
    for arguments in (command(runner, job, folder, out), [runner, "eval", job, "--data", folder]):
        result = run(arguments)
        assert result.returncode == 2 and f"would leave out {inner}/part-000.safetensors" in result.stderr
    assert train(runner, job, folder, out, "--eval", inner)[-1]["steps"] == 2


class Mixed(nn.Module):
    """Takes its times in float64 and its pixels as bytes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.linear = nn.Embedding(100, 3), nn.Linear(8, 3)

    def forward(self, features, ids, times, pixels):
        return self.linear(features) + self.table(ids * 2) + (times - 1.7e9).float() + (~pixels) / 255


def test_each_column_gets_the_width_that_the_model_takes(runner, out, tmp_path):
    model, (features, _) = Mixed(), examples()
    ids, pixels = torch.arange(50), torch.randint(256, (50, 3), dtype=torch.uint8)
    times, targets = 1.7e9 + torch.rand(50, 3, dtype=torch.float64), torch.randn(50, 3)
    job = save_job(tmp_path / "job.pt", model, nn.MSELoss())
    data = save_data(tmp_path / "data.pt", (features.double(), ids.short(), times, pixels, targets.double()))
    last = train(runner, job, data, out, "--no-shuffle", "--eval", data)[-1]

    clean = features, ids, times, pixels, targets
    python_loop(model, torch.optim.Adam(model.parameters(), lr=0.01), clean, 1, 32, nn.MSELoss())
    torch.testing.assert_close(weights(out), dict(model.state_dict()))
    assert last["eval_loss"] == pytest.approx(nn.MSELoss()(model(*clean[:-1]), targets).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("precision", "stored", "labels"),
    [(torch.float32, torch.float16, torch.uint8), (torch.bfloat16, torch.float64, torch.uint32)],
)
def test_other_widths_give_the_result_of_clean_ones(runner, out, tmp_path, precision, stored, labels):
    job, (inputs, classes) = save_job(tmp_path / "job.pt", classifier().to(precision)), examples()
    clean = save_data(tmp_path / "clean.pt", (inputs.to(stored).to(precision), classes))
    other = save_data(tmp_path / "other.pt", (inputs.to(stored), classes.to(labels)))
    wanted = train(runner, job, clean, tmp_path / "wanted.pt", "--eval", clean)[-1]
    found = train(runner, job, other, out, "--eval", other)[-1]
    assert_identical(weights(out), weights(tmp_path / "wanted.pt"))
    assert found | {"seconds": 0} == wanted | {"seconds": 0} and "eval_accuracy" in found
