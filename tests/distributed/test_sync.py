import json
import math

import pytest
import torch
import torch.distributed as dist

import scriptoptim as so
from scriptoptim._optim import BUILT_IN
from scriptoptim.distributed import sync


def matrices(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(4, 3), (2, 5), (3, 3)]]


def advance(opt, params, steps):
    """The last parameter never has a gradient."""

    def closure():
        opt.zero_grad()
        loss = sum((param - 1).pow(4).sum() for param in params[:-1])
        loss.backward()
        if isinstance(opt, so.SparseAdam):
            for param in params[:-1]:
                param.grad = param.grad.to_sparse(1)
        return loss

    if isinstance(opt, so.ScheduleFreeAdamW):
        opt.train()
    for _ in range(steps):
        opt.step(closure)


def summary(opt):
    # What the last step ran on belongs to the process.
    return json.loads(opt.module.describe()) | {"last_step": None}


def assert_resumes_like(opt, params, twin, twin_params):
    """`twin` has the source's history, but has never been sent."""
    assert summary(opt) == summary(twin)
    advance(opt, params, 3)
    advance(twin, twin_params, 3)
    torch.testing.assert_close(params, twin_params, rtol=0, atol=0)
    assert summary(opt) == summary(twin)


def every_rule(rank):
    for rule in BUILT_IN.values():

        def veteran(rule=rule):
            params = matrices(0)
            opt = rule(params, lr=0.01, kernel="portable")
            advance(opt, params, 3)
            return opt, params

        params = matrices(1)
        opt, params = veteran() if rank == 0 else (rule(params, lr=1.0, kernel="portable"), params)
        sync(opt)
        assert_resumes_like(opt, params, *veteran())


def test_a_fresh_rank_goes_on_as_the_source_does(ranks):
    ranks.run(every_rule)


def whole_recipe(rank, kernel):
    group = dist.new_group([1, 2])
    if rank == 0:
        return

    def build(seed, **options):
        params = matrices(seed, torch.bfloat16)
        return so.Adam([{"params": params[:1]}, {"params": params[1:]}], kernel=kernel, **options), params

    def veteran():
        schedule = so.schedules.OneCycleLR([0.1, 0.2], total_steps=20)
        recipe = {"max_grad_norm": 1.0, "skip_nonfinite": True, "master_weights": True}
        opt, params = build(0, amsgrad=True, schedule=schedule, **recipe)
        advance(opt, params, 3)
        opt.step(grads=[torch.full_like(param, math.nan) for param in params])
        opt.param_groups[1].update(weight_decay=0.5, label="head")
        return opt, params

    opt, params = veteran() if rank == 2 else build(1)
    if rank == 1:  # State of its own, also for a parameter that has none on the source.
        opt.step(grads=[torch.ones_like(param) for param in params])
    sync(opt, 2, group)
    assert opt.kernel == kernel and opt.param_groups[1]["label"] == "head" and params[2] not in opt.state
    assert_resumes_like(opt, params, *veteran())


@pytest.mark.parametrize("kernel", ["portable", "native"])
def test_options_schedule_and_counts_travel_too(ranks, kernel):
    ranks.run(whole_recipe, kernel, size=3)


def refusals(rank):
    def refused(kind, message, opt):
        before = [param.clone() for param in params]
        with pytest.raises(kind, match=message):
            sync(opt)
        assert all(map(torch.equal, params, before))

    params, portable = matrices(rank), {"kernel": "portable"}
    refused(
        ValueError, "the rule: SGD on rank 0, but Adam on rank 1", [so.SGD, so.Adam][rank](params, **portable)
    )
    refused(ValueError, r"groups: \[3\] on rank 0, but \[2\]", so.SGD(params[rank:], **portable))
    refused(ValueError, "the shape of tensor 1", so.SGD([params[0], params[1 + rank]], **portable))
    refused(
        TypeError,
        "on rank 1, opt is a torch.optim",
        torch.optim.SGD(params) if rank else so.SGD(params, **portable),
    )

    def halve(epoch: int) -> float:
        return 0.5**epoch

    schedule = so.schedules.LambdaLR(halve)
    refused(
        ValueError,
        "built with the source's LambdaLR",
        so.SGD(params, schedule=None if rank else schedule, **portable),
    )
    opt = so.SGD(params, lr=0.01, schedule=schedule, **portable)
    advance(opt, params, 0 if rank else 2)
    sync(opt)
    advance(opt, params, 1)
    assert opt.param_groups[0]["lr"] == 0.01 / 8


def test_every_rank_refuses_another_optimizer(ranks):
    ranks.run(refusals)
