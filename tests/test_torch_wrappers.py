"""Our optimizers under DDP, ZeRO, FSDP2 and torch.distributed.checkpoint, against torch.optim."""

import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from reference import CASTS_OUR_SCALARS
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import scriptoptim as so

ELEMENTWISE = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "Adam": {"lr": 0.01, "amsgrad": True},
    "AdamW": {"lr": 0.01},
    **{name: {} for name in ("Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "ASGD")},
}
# The native kernel is the same for every rule here, and each takes seconds to compile.
RULES = {"portable": ELEMENTWISE, "native": {"Adam": ELEMENTWISE["Adam"]}}
kernels = pytest.mark.parametrize("kernel", RULES)


def network():
    """Five rows make uneven shards, and one row leaves a rank with an empty one."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))


def sharded(mesh=None, device="cpu"):
    model = network().to(device)
    mesh = mesh or init_device_mesh(device, (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def backward(model, step):
    model.zero_grad()
    inputs = torch.randn(6, 4, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))
    inputs = inputs.to(next(model.parameters()).device)
    (model(inputs) - inputs[:, :1]).square().mean().backward()


def fit(model, opt, steps=range(4), before_step=lambda: None):
    for step in steps:
        backward(model, step)
        before_step()
        opt.step()
    return whole(list(model.parameters()))


def whole(tensors):
    return [(t.full_tensor() if isinstance(t, DTensor) else t).detach().clone() for t in tensors]


def assert_same_state(ours, theirs):
    ours, theirs = ours.state_dict()["state"], theirs.state_dict()["state"]
    assert ours.keys() == theirs.keys()
    for index, state in theirs.items():
        for key, wanted in state.items():
            found = ours[index][key]
            assert getattr(found, "placements", None) == getattr(wanted, "placements", None), key
            torch.testing.assert_close(
                *whole([found, wanted]), check_dtype=key not in ("step", "mu_product", "eta", "mu")
            )


def under_ddp(rank, kernel):
    for name, options in RULES[kernel].items():
        ours, theirs = (
            nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=True) for _ in "ab"
        )
        torch.testing.assert_close(
            fit(ours, getattr(so, name)(ours.parameters(), kernel=kernel, **options)),
            fit(theirs, getattr(torch.optim, name)(theirs.parameters(), **options)),
        )


@kernels
def test_ddp(ranks, kernel):
    ranks.run(under_ddp, kernel)


def under_zero(rank, kernel, as_bucket_view):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The import scripts torch's own functional optimizers.
        from torch.distributed.optim import ZeroRedundancyOptimizer

    def run(rule, state=None, **options):
        model = nn.parallel.DistributedDataParallel(network())
        # The second group is so small that a rank has no part of it.
        *most, last = model.parameters()
        groups = [{"params": most}, {"params": [last], "lr": 0.05}]
        opt = ZeroRedundancyOptimizer(groups, rule, parameters_as_bucket_view=as_bucket_view, **options)
        if state is not None:
            opt.load_state_dict(copy.deepcopy(state))
        params = fit(
            model, opt, before_step=lambda: opt.param_groups[0].update(lr=opt.param_groups[0]["lr"] / 2)
        )
        for target in range(2):
            opt.consolidate_state_dict(target)
            state = opt.state_dict() if target == rank else state
        return params, state

    for name in sorted({"SGD", "Adam"} & set(RULES[kernel])):
        options = ELEMENTWISE[name]
        ours, our_state = run(getattr(so, name), kernel=kernel, **options)
        theirs, their_state = run(getattr(torch.optim, name), **options)
        torch.testing.assert_close(ours, theirs)
        # Each resumes from the other's state.
        ours, _ = run(getattr(so, name), their_state, kernel=kernel, **options)
        theirs, _ = run(getattr(torch.optim, name), our_state, **options)
        torch.testing.assert_close(ours, theirs)


@kernels
@pytest.mark.parametrize("as_bucket_view", [False, True])
def test_zero_redundancy(ranks, kernel, as_bucket_view):
    ranks.run(under_zero, kernel, as_bucket_view)


def under_fsdp(rank, kernel, device="cpu"):
    for name, options in RULES[kernel].items():
        model, reference = sharded(device=device), sharded(device=device)
        ours = getattr(so, name)(model.parameters(), kernel=kernel, **options)
        theirs = getattr(torch.optim, name)(reference.parameters(), foreach=False, **options)
        torch.testing.assert_close(
            fit(model, ours), fit(reference, theirs), msg=lambda text, n=name: f"{n}: {text}"
        )
        assert ours.kernel == kernel
        assert_same_state(ours, theirs)

        states = copy.deepcopy([ours.state_dict(), theirs.state_dict()])
        ours = getattr(so, name)(model.parameters(), kernel=kernel)
        ours.load_state_dict(states[1])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", CASTS_OUR_SCALARS)
            theirs.load_state_dict(states[0])
        torch.testing.assert_close(fit(model, ours), fit(reference, theirs))


def rprop_under_fsdp(rank):
    model, reference = sharded(), nn.parallel.DistributedDataParallel(network())
    ours, theirs = so.Rprop(model.parameters(), kernel="portable"), torch.optim.Rprop(reference.parameters())
    torch.testing.assert_close(fit(model, ours), fit(reference, theirs))


def test_rprop_which_torch_cannot_shard_equals_ddp(ranks):
    ranks.run(rprop_under_fsdp)


@kernels
def test_fsdp2(ranks, kernel):
    ranks.run(under_fsdp, kernel)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_fsdp2_on_nccl(ranks):
    ranks.run(under_fsdp, "portable", "cuda", backend="nccl")


def clipped(rank, kernel, shape):
    names = ("replicate", "shard")[-len(shape) :]
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    model, reference = sharded(mesh), sharded(mesh)
    ours = so.Adam(
        model.parameters(), **ELEMENTWISE["Adam"], kernel=kernel, max_grad_norm=0.1, skip_nonfinite=True
    )
    theirs = torch.optim.Adam(reference.parameters(), **ELEMENTWISE["Adam"])

    backward(model, 0)
    if rank == 1:
        model[0].weight.grad.to_local()[0, 0] = math.inf
    ours.step()
    assert not ours.state
    torch.testing.assert_close(
        fit(model, ours),
        fit(reference, theirs, before_step=lambda: nn.utils.clip_grad_norm_(reference.parameters(), 0.1)),
    )
    assert_same_state(ours, theirs)


@kernels
@pytest.mark.parametrize("shape", [(2,), (2, 2)])
def test_clipping_and_skipping_are_decided_over_all_shards(ranks, kernel, shape):
    ranks.run(clipped, kernel, shape, size=math.prod(shape))


def mixed_placements(rank):
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    values, grads = torch.randn(4, 3, 3), torch.randn(4, 3, 3)

    def spread(tensors, placements):
        return [
            t.clone() if p is None else distribute_tensor(t.clone(), mesh, [p])
            for t, p in zip(tensors, placements, strict=True)
        ]

    params = [nn.Parameter(t) for t in spread(values, [Shard(0), Shard(1), Replicate(), None])]
    given = spread(grads, [Shard(0), Shard(0), Replicate(), None])
    given[2] = DTensor.from_local(grads[2] / 2, mesh, [dist.tensor.Partial()])
    opt = so.SGD(params, lr=1.0, max_grad_norm=1.0, kernel="portable")
    version = params[0]._version
    for _ in range(3):
        opt.step(grads=given)
    torch.testing.assert_close(torch.stack(whole(params)), values - 3 * grads / grads.norm())
    assert params[0]._version > version

    opt.step(grads=list(grads))  # A plain tensor is the whole gradient.
    with pytest.raises(ValueError, match=r"gradient 0 has shape .2, 3., but the parameter has shape .3, 3."):
        opt.step(grads=[grads[0, :2], *given[1:]])
    with pytest.raises(ValueError, match="gradient 3 is a DTensor, but the parameter is a plain tensor"):
        opt.step(grads=[*given[:3], given[0]])
    torch.testing.assert_close(torch.stack(whole(params)), values - 4 * grads / grads.norm())


def test_placements_may_differ_and_replicas_count_once(ranks):
    ranks.run(mixed_placements)


def refusals(rank):
    model = sharded()
    for name in ("Adafactor", "Muon", "LBFGS"):
        with pytest.raises(ValueError, match=f"{name} needs whole tensors, but parameter 0 is a DTensor"):
            getattr(so, name)([model[0].weight])


def test_rules_that_need_whole_tensors_refuse_shards(ranks):
    ranks.run(refusals)


def checkpointed(rank, folder, wrap):
    def fresh():
        model = sharded() if wrap == "fsdp" else nn.parallel.DistributedDataParallel(network())
        return model, so.NAdam(model.parameters(), kernel="portable", schedule=so.schedules.StepLR(2, 0.5))

    model, opt = fresh()
    fit(model, opt, range(3))
    dcp.save(dict(zip("mo", get_state_dict(model, opt), strict=True)), checkpoint_id=folder)
    expected = fit(model, opt, range(3, 7))

    model, opt = fresh()
    state = dict(zip("mo", get_state_dict(model, opt), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, opt, model_state_dict=state["m"], optim_state_dict=state["o"])
    torch.testing.assert_close(fit(model, opt, range(3, 7)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_distributed_checkpoint_resumes_exactly(ranks, tmp_path, wrap):
    ranks.run(checkpointed, tmp_path, wrap)
