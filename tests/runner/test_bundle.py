"""A bundle that has been moved, run with an empty environment."""

import os
import re
import shutil
import subprocess

import pytest
import torch
from runner_support import (
    classifier,
    command,
    examples,
    python_loop,
    report,
    run,
    save_data,
    save_job,
    save_shards,
    traced,
    train,
    weights,
)
from safetensors.torch import load_file
from torch import nn

import scriptoptim as so
from scriptoptim import _cli


class Transformer(nn.Module):
    """With tied weights, a buffer that its state dict lacks, and one that it has."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(11, 8), nn.Embedding(4, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(8, 11)
        self.head.weight = self.tokens.weight
        self.register_buffer("positions", torch.arange(4), persistent=False)

    def forward(self, input_ids, attention_mask):
        states = self.tokens(input_ids) + self.places(self.positions)
        return self.head(self.norm(self.layer(states, src_key_padding_mask=attention_mask == 0)[:, 0]))


def sentences(rows):
    ids, mask = torch.randint(11, (rows, 4)), (torch.arange(4) < torch.randint(2, 5, (rows, 1))).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids[:, 1].clone()}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """One for all tests, since copying and stripping libtorch takes seconds."""
    folder = tmp_path_factory.mktemp("bundle")
    plain = save_job(folder / "job.pt", classifier())
    *inputs, _ = sentences(45).values()
    transformer = save_job(folder / "transformer.pt", traced(Transformer(), *inputs), rule=so.AdamW, lr=0.02)
    assert _cli.main(["build", str(plain), str(transformer), "--bundle", str(folder / "built")]) == 0
    yield (folder / "built").rename(folder / "moved here")
    shutil.rmtree(folder)


def test_a_bundle_needs_only_the_c_library(bundle):
    listing = subprocess.check_output(
        ["ldd", bundle / "scriptoptim-run"], text=True, env={"PATH": os.defpath}
    )
    found = dict(re.findall(r"(\S+) => (.+) \(", listing))
    outside = {name.split(".")[0] for name, path in found.items() if not path.startswith(str(bundle))}
    assert {"libtorch_cpu.so", "libscriptoptim_native.so"} <= found.keys()
    assert outside <= {"libc", "libm", "libdl", "librt", "libpthread", "libutil"}
    assert not [path for path in bundle.rglob("*") if path.is_symlink()]
    assert not [path for path in bundle.rglob("*python*") if not path.is_relative_to(bundle / "licences")]


def test_every_library_in_a_bundle_has_its_licence(bundle):
    folder = bundle / "licences"
    listed = dict(re.findall(r"^(lib\S+): ([\w-]+)/", (folder / "README.txt").read_text(), re.MULTILINE))
    assert listed.keys() == {path.name for path in bundle.glob("lib/*.so*")} - {"libscriptoptim_native.so"}
    assert (listed["libtorch_cpu.so"], listed["libstdc++.so.6"]) == ("torch", "gcc")
    assert all(any((folder / name).iterdir()) for name in listed.values())
    assert "RUNTIME LIBRARY EXCEPTION" in (folder / "gcc" / "GCC-exception-3.1.txt").read_text()
    assert "Redistribution and use" in (folder / "torch" / "LICENSE").read_text()
    assert "MIT" in (folder / "scriptoptim" / "LICENSE").read_text()


def test_a_bundle_is_stripped(bundle):
    for path in (bundle / "scriptoptim-run", *bundle.glob("lib/lib[tcs]*.so"), *bundle.glob("lib/kernels/*")):
        assert ".symtab" not in subprocess.check_output(["readelf", "--sections", path], text=True), path


@pytest.mark.parametrize("older_cpu", [False, True])
def test_a_moved_bundle_trains(bundle, tmp_path, older_cpu):
    if older_cpu and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this machine's kernel needs no special instructions")
    data, out = save_data(tmp_path / "data.pt", examples()), tmp_path / "out.pt"
    arguments = bundle / "scriptoptim-run", bundle / "job.pt", data, out, "--no-shuffle", "--batch-size", 16
    env = {"ATEN_CPU_CAPABILITY": "default"} if older_cpu else {}
    assert train(*arguments, env=env)[-1]["kernel"] == ("portable" if older_cpu else "native")
    model = classifier()
    python_loop(model, torch.optim.Adam(model.parameters(), lr=0.01), examples(), 1, 16)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))
    if older_cpu:
        result = run(command(*arguments, "--kernel", "native"), env)
        assert result.returncode == 2 and f"{bundle}/lib/kernels has none" in result.stderr


def test_from_shards_to_weights_in_a_moved_bundle(bundle, tmp_path):
    held_out = sentences(45)
    *inputs, labels = held_out.values()
    save_shards(tmp_path / "train", sentences(200), [90, 47, 63])
    save_shards(tmp_path / "test", held_out, [40, 5])
    runner, there = bundle / "scriptoptim-run", {"cwd": tmp_path}
    flags = ["--epochs", 8, "--eval", "test", "--keep-best", "best.pt"]
    *epochs, last = train(runner, bundle / "transformer.pt", "train", "last.pt", *flags, **there)
    evaluation = report(runner, "eval", "best.pt", "--data", "test", **there)
    report(runner, "predict", "best.pt", "--data", "test", "--out", "logits.safetensors", **there)
    report(runner, "export", "best.pt", "--out", "weights.safetensors", **there)

    assert last["kernel"] == "native"
    assert evaluation["eval_loss"] == min(line["eval_loss"] for line in epochs) < epochs[0]["eval_loss"]
    eager = Transformer().eval()
    eager.load_state_dict(load_file(tmp_path / "weights.safetensors"), strict=True)
    logits = eager(*inputs)
    torch.testing.assert_close(load_file(tmp_path / "logits.safetensors"), {"output": logits})
    assert evaluation == {
        "eval_loss": pytest.approx(nn.functional.cross_entropy(logits, labels).item(), rel=1e-5),
        "eval_accuracy": (logits.argmax(1) == labels).sum().item() / 45,
        "rows": 45,
    }
