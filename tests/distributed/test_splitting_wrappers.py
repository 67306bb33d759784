"""Under a wrapper that splits the parameters, a step is that of one optimizer over all, or is refused."""

import math
import types
import warnings

import pytest
import torch
import torch.distributed as dist
from notebook import define
from reference import KERNELS, build, described
from torch import nn

import scriptoptim as so


def zero_redundancy(params, kind, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The import scripts torch's own functional optimizers.
        from torch.distributed.optim import ZeroRedundancyOptimizer
    return ZeroRedundancyOptimizer(params, kind, **options)


def step(opt, params, values):
    for param, value in zip(params, values, strict=True):
        param.grad = torch.full_like(param, value)
    opt.step()


def under_zero(rank, kernel):
    params = [torch.zeros(1, requires_grad=True) for _ in "ab"]
    opt = zero_redundancy(params, so.SGD, lr=1.0, max_grad_norm=1.0, skip_nonfinite=True, kernel=kernel)
    for count in (1, 2, 3):
        step(opt, params, (3.0, 4.0))
        assert described(opt.optim.module)["last_step"][kernel] == 1
        step(opt, params, (1.0, math.nan))
        assert [param.item() for param in params] == pytest.approx([-0.6 * count, -0.8 * count])

    alone = zero_redundancy(params[:1], so.SGD, lr=1.0, kernel=kernel)  # One rank has no parameter.
    alone.optim.max_grad_norm = 0.2
    step(alone, params[:1], [5.0])
    assert (params[0].item(), alone.optim.grad_norm) == (pytest.approx(-2), 5)

    with pytest.raises(ValueError, match="Prodigy sums over all parameters, but ZeroRedundancyOptimizer"):
        step(zero_redundancy(params, so.Prodigy, kernel=kernel), params, (1.0, 1.0))
    assert params[0].item() == pytest.approx(-2)


@pytest.mark.parametrize("kernel", KERNELS)
def test_zero_redundancy_clips_and_skips_over_all_ranks(ranks, kernel):
    ranks.run(under_zero, kernel)


REFUSED = [
    ("LAMB", {}, "LAMB needs whole tensors"),
    ("Prodigy", {}, "Prodigy sums over all parameters"),
    ("AdamW", {"max_grad_norm": 1.0}, "max_grad_norm would see only the gradients that .*: clip with"),
    ("AdamW", {"skip_nonfinite": True}, "skip_nonfinite would see only"),
]


def under_fsdp1(rank, use_orig_params):
    from torch.distributed.fsdp import FullyShardedDataParallel

    def train(make):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
        model = FullyShardedDataParallel(
            network, device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        opt = make(model.parameters())
        for inputs in torch.randn(3, dist.get_world_size(), 6, 4):
            opt.zero_grad()
            model(inputs[rank]).square().mean().backward()
            opt.step()
        return model(torch.eye(4)).detach()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns of a CPU, and of itself.
        torch.testing.assert_close(train(so.AdamW), train(torch.optim.AdamW))
        for name, options, message in REFUSED:
            with pytest.raises(ValueError, match=message):
                train(lambda params: build(name, params, kernel="portable", **options))  # noqa: B023


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1(ranks, use_orig_params):
    ranks.run(under_fsdp1, use_orig_params)


def _step_each_group(opt, pieces):
    for group in opt.param_groups:
        group["params"] = []
    for group, piece in zip(opt.param_groups, pieces, strict=True):
        group["params"], piece.grad = [piece], torch.ones_like(piece)
        opt.step()
        group["params"] = []


# What ZeRO-3 does, from a module of its name. tools/frameworks runs the real one.
as_deepspeed_steps = types.FunctionType(
    _step_each_group.__code__, {"__name__": "deepspeed.runtime.zero.stage3", "torch": torch}
)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        *REFUSED,
        ("SGD", {"schedule": so.schedules.CosineAnnealingLR(20)}, "schedule= counts steps, but DeepSpeed"),
        ("ScheduleFreeAdamW", {}, "ScheduleFreeAdamW counts steps"),
        ("SGD", {"lr": 1.0, "momentum": 0.5}, None),
    ],
)
def test_deepspeed(name, options, message):
    opt = build(name, [{"params": [torch.zeros(2, 2)]} for _ in "ab"], kernel="portable", **options)
    pieces = [torch.zeros(2), torch.zeros(2)]
    for _ in range(3):
        if message is None:
            as_deepspeed_steps(opt, pieces)
            continue
        with pytest.raises(ValueError, match=message):
            as_deepspeed_steps(opt, pieces)
    assert torch.cat(pieces).tolist() == [0 if message else -4.25] * 4


def test_a_rule_whose_init_reads_a_whole_tensor_refuses_flat_pieces():
    rule = define("torch._foreach_sub_(p, g)", init='{"m": torch.full_like(param, 1.0 / param.numel())}')
    with pytest.raises(ValueError, match="Own needs whole tensors, but DeepSpeed"):
        as_deepspeed_steps(rule([torch.zeros(2, 2)], kernel="portable"), [torch.zeros(2)])
