"""`in_backward` under DDP and FSDP2, and the functional forms that DDP and ZeRO step with."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from reference import assert_same, build
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook import hook_with_zero_step_interleaved
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.optim.utils import functional_optim_map
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import scriptoptim as so

WIDTH = 192


class Net(nn.Module):
    """With `uneven`, one layer is used on rank 0 alone, and one nowhere."""

    def __init__(self, uneven=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.uneven = uneven

    def forward(self, rank, step):
        x = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(10 * step + rank))
        for index, layer in enumerate(self.layers):
            if not (self.uneven and (index == 4 or (index == 3 and rank != 0))):
                x = layer(x).tanh()
        return x.square().mean()


def weights(model):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach().clone() for p in model.parameters()]


def train(rank, model, opt, net, without_sync=None):
    """Returns whether the last layer was stepped before the last backward had reached the first."""
    early = []
    for step in range(4):
        opt.zero_grad()
        with without_sync() if without_sync else opt.accumulating():
            model(rank, step + 10).backward()
        version = (last := net.layers[-1].weight)._version

        def look(_, __, output, last=last, version=version):
            output.register_hook(lambda _: early.append(last._version != version))

        with net.layers[0].register_forward_hook(look):
            loss = model(rank, step)
        loss.backward()
        assert not opt.in_backward or all(param.grad is None for param in model.parameters())
        opt.step()
    return early[-1]


def under_ddp(rank, options):
    results = []
    for in_backward in (False, True):
        net = Net(uneven="find_unused_parameters" in options)
        model = DistributedDataParallel(net, bucket_cap_mb=0.1, **options)
        opt = so.AdamW(model.parameters(), kernel="portable", in_backward=in_backward)
        if in_backward:
            opt.follow(model)
        was_early = train(rank, model, opt, net, model.no_sync if options else None)
        assert was_early == in_backward
        results.append(weights(model))
    assert_same(*results)


@pytest.mark.parametrize(
    ("options", "size"),
    [({}, 3), ({"gradient_as_bucket_view": True}, 2), ({"find_unused_parameters": True}, 2)],
)
def test_it_follows_ddp(ranks, options, size):
    ranks.run(under_ddp, options, size=size)


def unfollowed(rank):
    net = Net()
    opt, before = so.SGD(net.parameters(), kernel="portable", in_backward=True), weights(net)
    model = DistributedDataParallel(net)
    with pytest.raises(RuntimeError, match=r"call opt.follow\(model\) first"):
        model(rank, 0).backward()
    assert_same(weights(net), before)
    own = Net()
    opt = so.SGD(own.parameters(), kernel="portable", in_backward=True)
    assert train(rank, own, opt, own)
    del opt
    assert not nn.modules.module._global_forward_pre_hooks


def test_ddp_that_is_not_followed_is_refused_and_another_model_is_not(ranks):
    ranks.run(unfollowed)


def joined(rank):
    model = DistributedDataParallel(Net())
    opt = so.SGD(model.parameters(), kernel="portable", in_backward=True)
    opt.follow(model)
    with pytest.raises(RuntimeError, match="leave divide_by"), model.join(divide_by_initial_world_size=False):
        model(rank, 0).backward()
    assert not opt.state


def test_a_join_that_divides_by_the_ranks_that_are_left_is_refused(ranks):
    ranks.run(joined)


def under_fsdp2(rank, name):
    results = []
    for in_backward in (False, True):
        model = Net()
        for module in [*model.layers[1:], model]:
            fully_shard(module)
        schedule = so.schedules.ExponentialLR(gamma=0.9)
        opt = build(name, model.parameters(), kernel="portable", schedule=schedule, in_backward=in_backward)
        assert train(rank, model, opt, model) == in_backward
        results.append(weights(model))
    assert_same(*results)


@pytest.mark.parametrize("name", ["AdamW", "LAMB", "ScheduleFreeAdamW", "SOAP"])
def test_under_fsdp2(ranks, name):
    ranks.run(under_fsdp2, name)


def overlapped(rank, way):
    options = {"lr": 0.01, "kernel": "portable"}
    plain, model = (DistributedDataParallel(Net()) for _ in range(2))
    reference, opt = so.LAMB(plain.parameters(), **options), None
    if way == "fused":
        model._register_fused_optim(so.LAMB, **options)
    else:
        opt = ZeroRedundancyOptimizer(model.parameters(), so.LAMB, overlap_with_ddp=True, **options)
        with mock.patch("torch.distributed.get_backend"):  # torch fears a hang in Gloo with many buckets.
            model.register_comm_hook(None, hook_with_zero_step_interleaved(allreduce_hook, model, opt))
        for _ in range(2):  # ZeRO waits for DDP to settle its buckets.
            model(rank, 0).backward()
    for step in range(3):
        for each in (plain, model):
            each.zero_grad()
            each(rank, step).backward()
        reference.step()
    assert_same(weights(model), weights(plain))


@pytest.mark.parametrize("way", ["fused", "zero"])
def test_ddp_and_zero_step_with_a_functional_form(ranks, way):
    ranks.run(overlapped, way)


def test_a_form_refuses_clipping_and_leaves_torch_s_remote_optimizer_the_class():
    form = functional_optim_map[so.AdamW]
    with pytest.raises(ValueError, match="max_grad_norm needs all the gradients first"):
        form([], max_grad_norm=1.0, kernel="portable", _allow_empty_param_list=True)
    is_scripted = form != so.AdamW
    assert not is_scripted and type(form([torch.ones(1)], kernel="portable")) is so.AdamW


def test_forms_are_registered_when_torch_s_registry_is_imported_later():
    program = """
import sys, scriptoptim as so
kind = so.AdamW
assert "torch.distributed.optim" not in sys.modules
from torch.distributed.optim.utils import functional_optim_map
assert kind in functional_optim_map
"""
    subprocess.run([sys.executable, "-c", program], check=True)
