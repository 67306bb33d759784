"""What some rules and formats ask of a server: an average, sums over all parameters, and compact state."""

import re

import pytest
import torch
from torch.testing import assert_close

import scriptoptim as so
from scriptoptim.distributed import connect


def push_to_both(cluster, opt, steps=3):
    for _ in range(steps):
        grads = [torch.randn_like(param) for param in opt.module.params()]
        cluster.push(grads)
        opt.step(grads=grads)
    assert_close(cluster.pull(), opt.module.params())


def test_the_rules_that_torch_lacks(processes):
    rules = so.Lion, so.LAMB, so.LARS, so.StableAdamW, so.AdEMAMix, so.Prodigy, so.RowWiseAdagrad
    parts = [rule([torch.randn(4, 3)], lr=0.5, weight_decay=0.1) for rule in rules]
    opt = so.combine([*parts, so.AdamW([torch.randn(4, 3)], cautious=True)])
    with connect(processes.serve(processes.save(opt), kernel="native").address) as cluster:
        push_to_both(cluster, opt)
        assert cluster[0].describe()["last_step"] == {"native": 8, "portable": 0}
        assert cluster[0].get_option(5, "d") == pytest.approx(opt.param_groups[5]["d"])


def test_schedule_free_trains_at_its_own_weights_and_hands_out_the_average(processes, tmp_path):
    opt = so.ScheduleFreeAdamW([torch.randn(4, 3), torch.randn(2)], lr=0.1, kernel="portable")
    opt.train()
    for _ in range(2):
        opt.step(grads=[torch.randn(4, 3), torch.randn(2)])
    opt.eval()
    artifact, checkpoint = processes.save(opt), tmp_path / "checkpoint.pt"
    for _ in range(2):
        server = processes.serve(artifact, "--checkpoint", checkpoint)
        with connect(server.address) as cluster:
            opt.train()
            push_to_both(cluster, opt)
            opt.eval()
            assert_close(cluster.pull(average=True), opt.module.params())
            assert not torch.allclose(cluster.pull()[0], opt.module.params()[0])
            cluster.checkpoint()
        server.kill()
    assert_close(so.load(checkpoint, kernel="portable").eval_params(), opt.module.params())


def test_prodigy_is_not_one_of_several_servers(processes):
    optimizers = [rule([torch.ones(2)], kernel="portable") for rule in (so.SGD, so.Prodigy)]
    addresses = [processes.serve(processes.save(opt)).address for opt in optimizers]
    with pytest.raises(ValueError, match=f"{addresses[1]} runs Prodigy, which takes sums over all"):
        connect(addresses)
    with connect(addresses[0]) as cluster:
        push_to_both(cluster, optimizers[0])
        assert_close(cluster.pull(average=True), cluster.pull())


def test_compact_state_stays_compact_and_resumes_exactly(processes, tmp_path):
    param, checkpoint = torch.randn(1024, 1024).bfloat16(), tmp_path / "checkpoint.pt"
    opt = so.AdamW([param], lr=0.1, state_dtype="8bit", stochastic_rounding=True, kernel="portable")
    artifact = processes.save(opt)
    for _ in range(2):
        server = processes.serve(artifact, "--checkpoint", checkpoint)
        with connect(server.address) as cluster:
            push_to_both(cluster, opt, 2)
            assert cluster.pull()[0].equal(param)
            cluster.checkpoint()
        server.kill()
    assert checkpoint.stat().st_size - artifact.stat().st_size < 2.13 * param.numel()
    assert_close(so.load(checkpoint, kernel="portable").get_state(), opt.module.get_state(), rtol=0, atol=0)


def test_an_infinity_in_8_bits_does_not_replace_the_last_good_checkpoint(processes, tmp_path):
    artifact = processes.save(so.Adam([torch.zeros(64, 64)], state_dtype="8bit", kernel="portable"))
    with connect(processes.serve(artifact, "--checkpoint", tmp_path / "checkpoint.pt").address) as cluster:
        cluster.push([torch.randn(64, 64)])
        cluster.checkpoint()
        cluster.push([torch.full([64, 64], 1e30)])
        with pytest.raises(RuntimeError, match=re.escape("'exp_avg_sq' of parameter 0 is NaN or infinite")):
            cluster.checkpoint()
