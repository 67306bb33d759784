"""A job of Muon with AdamW in the runner, a server and `inspect`."""

import json

import pytest
import torch
from runner_support import classifier, examples, python_loop, save_data, train, weights
from torch import nn

import scriptoptim as so
from scriptoptim import _cli, schedules
from scriptoptim.distributed import connect


def muon_and_adamw(model, limit=0.5):
    named = list(model.named_parameters())
    matrices, rest = ([pair for pair in named if pair[1].dim() == dims] for dims in (2, 1))
    parts = [so.Muon(matrices, lr=0.02), so.AdamW(rest, lr=0.01, kernel="native")]
    return so.combine(parts, schedule=schedules.CosineAnnealingLR(20), max_grad_norm=limit)


@pytest.fixture
def job(tmp_path):
    model = classifier()
    opt = muon_and_adamw(model)
    so.save(opt, tmp_path / "job.pt", model=model, loss=nn.CrossEntropyLoss())
    return tmp_path / "job.pt", model, opt


def test_the_runner_trains_it_as_python_does(runner, job, tmp_path, capsys):
    path, model, opt = job
    data, out = save_data(tmp_path / "data.pt", examples()), tmp_path / "out.pt"
    flags = "--epochs", 2, "--batch-size", 10, "--no-shuffle", "--kernel", "native"
    lines = train(runner, path, data, out, *flags)
    python_loop(model, opt, examples(), 2, 10)
    torch.testing.assert_close(weights(out), dict(model.state_dict()))
    assert lines[-1]["last_step"] == {"native": 2, "portable": 2}
    assert _cli.main(["inspect", str(out), "--json"]) == 0
    said = json.loads(capsys.readouterr().out)
    assert (said["rule"], said["steps"]) == ("Muon+AdamW", 10)
    assert said["names"] == ["0.weight", "2.weight", "0.bias", "2.bias"]


def test_a_server_steps_it_and_resumes(processes, job, tmp_path):
    path, model, opt = job
    checkpoint = tmp_path / "checkpoint.pt"
    for _ in range(2):
        server = processes.serve(path, "--checkpoint", checkpoint, kernel="native")
        with connect(server.address) as cluster:
            for _ in range(2):
                grads = [torch.randn_like(param) for param in opt.module.params()]
                cluster.push(grads)
                opt.step(grads=grads)
            torch.testing.assert_close(cluster.pull(), opt.module.params())
            assert cluster[0].get_option(1, "lr") == opt.param_groups[1]["lr"]
            cluster.checkpoint()
        server.kill()
    other = processes.save(muon_and_adamw(model, limit=2.0), model=model)
    assert "its max_grad_norm is 0.5, not 2" in processes.refusal(other, "--checkpoint", checkpoint)
