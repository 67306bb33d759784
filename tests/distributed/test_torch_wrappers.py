"""Our optimizers under DDP, ZeRO, FSDP2 and torch.distributed.checkpoint, against torch.optim."""

import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from reference import CASTS_OUR_SCALARS, assert_ran, assert_same
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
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


def scheduled_under_zero(rank):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.distributed.optim import ZeroRedundancyOptimizer

    def fresh():
        model, schedule = nn.parallel.DistributedDataParallel(network()), so.schedules.OneCycleLR(0.1, 20)
        return model, ZeroRedundancyOptimizer(
            model.parameters(), so.AdamW, schedule=schedule, kernel="portable"
        )

    (model, opt), (later_model, later) = fresh(), fresh()
    fit(model, opt, range(12))
    for target in range(2):
        opt.consolidate_state_dict(target)
        if target == rank:
            later.load_state_dict(copy.deepcopy(opt.state_dict()))
    later_model.load_state_dict(model.state_dict())
    torch.testing.assert_close(fit(later_model, later), fit(model, opt), rtol=0, atol=0)
    assert later.param_groups[0]["lr"] == opt.param_groups[0]["lr"]


def test_a_schedule_resumes_under_zero_redundancy(ranks):
    ranks.run(scheduled_under_zero)


def built_on_meta(rank, name, early):
    reference, mesh = sharded(), init_device_mesh("cpu", (2,))
    model = sharded(mesh, "meta")
    ours, theirs = getattr(so, name)(model.parameters()), getattr(torch.optim, name)(reference.parameters())
    if early:
        ours.state_dict()
    model.to_empty(device="cpu").load_state_dict(reference.state_dict())
    torch.testing.assert_close(fit(model, ours), fit(reference, theirs))


@pytest.mark.parametrize(("name", "early"), [("AdamW", False), ("AdamW", True), ("Adagrad", False)])
def test_fsdp2_built_on_the_meta_device(ranks, name, early):
    ranks.run(built_on_meta, name, early)


def offloaded(rank):
    """The shards are on the CPU and the mesh is not, as under FSDP2's CPU offload."""
    mesh = DeviceMesh("meta", [0, 1], _init_backend=False, _rank=rank)

    def spread(shard):
        spec = DTensor.from_local(shard.to("meta"), mesh, [Shard(0)], shape=(4,), stride=(1,))._spec
        return DTensor(shard, spec, requires_grad=False)

    opt = so.Adam([param := spread(torch.zeros(2))], lr=0.1, kernel="portable")
    for _ in range(3):
        opt.step(grads=[spread(torch.ones(2))])
        opt.load_state_dict(opt.state_dict())
    torch.testing.assert_close(opt.state[param]["exp_avg"].to_local(), torch.full([2], 0.271))
    torch.testing.assert_close(param.to_local(), torch.full([2], -0.3))


def test_state_stays_beside_an_offloaded_shard(ranks):
    ranks.run(offloaded)


def under_fsdp(rank, kernel, device="cpu"):
    for name, options in RULES[kernel].items():
        model, reference = sharded(device=device), sharded(device=device)
        ours = getattr(so, name)(model.parameters(), kernel=kernel, **options)
        theirs = getattr(torch.optim, name)(reference.parameters(), foreach=False, **options)
        torch.testing.assert_close(
            fit(model, ours), fit(reference, theirs), msg=lambda text, n=name: f"{n}: {text}"
        )
        assert ours.kernel == kernel
        assert_ran(ours, kernel, [param.grad.to_local() for param in model.parameters()])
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
    torch.testing.assert_close(opt.grad_norm, grads.norm())
    assert params[0]._version > version

    opt.step(grads=list(grads))  # A plain tensor is the whole gradient.
    with pytest.raises(ValueError, match=r"gradient 0 has shape .2, 3., but the parameter has shape .3, 3."):
        opt.step(grads=[grads[0, :2], *given[1:]])
    with pytest.raises(ValueError, match="gradient 3 is a DTensor, but the parameter is a plain tensor"):
        opt.step(grads=[*given[:3], given[0]])
    torch.testing.assert_close(torch.stack(whole(params)), values - 4 * grads / grads.norm())


def test_placements_may_differ_and_replicas_count_once(ranks):
    ranks.run(mixed_placements)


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


COMPACT = {"lr": 0.01, "state_dtype": "8bit", "stochastic_rounding": True}


def wide_network(wrap):
    """Its matrices have uneven shards, ragged blocks, and rows too short for scales of their own."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 1025), nn.Tanh(), nn.Linear(1025, 5), nn.Linear(5, 1))
    return fully_shard(model) if wrap == "fsdp" else nn.parallel.DistributedDataParallel(model)


def wide_state(opt):
    return [whole(entry.values()) for entry in opt.state_dict(expand=True)["state"].values()]


def compact_replicas(rank, kernel):
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1025).bfloat16())
    opt = so.Adam(model.parameters(), **COMPACT, kernel=kernel)
    for _ in range(3):
        model(torch.randn(3, 4).bfloat16()).square().mean().backward()
        opt.step()
    dist.all_gather_object(replicas := [None, None], [whole(model.parameters()), wide_state(opt)])
    assert_same(*replicas)


@kernels
def test_replicas_round_alike(ranks, kernel):
    ranks.run(compact_replicas, kernel)


def compact_checkpoint(rank, folder, kernel):
    def resumed(**options):
        model = wide_network("fsdp")
        opt = so.Adam(model.parameters(), **COMPACT | options, kernel=kernel)
        state = dict(zip("mo", get_state_dict(model, opt), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, opt, model_state_dict=state["m"], optim_state_dict=state["o"])
        return model, opt

    model = wide_network("fsdp")
    opt = so.Adam(model.parameters(), **COMPACT, kernel=kernel)
    fit(model, opt, range(3))
    entry = opt.state[model[2].weight]
    assert (entry["exp_avg_codes"].dtype, entry["exp_avg_scale"].shape) == (torch.int8, (5, 65))
    assert opt.state[model[0].weight]["exp_avg"].dtype == torch.float32  # A block would span both ranks.
    dcp.save(dict(zip("mo", get_state_dict(model, opt), strict=True)), checkpoint_id=folder)
    saved = wide_state(opt)
    full = copy.deepcopy(get_state_dict(model, opt, options=StateDictOptions(full_state_dict=True))[1])
    expected = fit(model, opt, range(3, 6))
    assert_same(fit(*resumed(), range(3, 6)), expected)

    with pytest.raises(dcp.CheckpointException, match="Missing key"):  # And never codes taken for values.
        resumed(state_dtype=None)

    # Whole tensors, into one process and from there into shards again.
    alone = wide_network("ddp")
    alone_opt = so.Adam(alone.parameters(), **COMPACT, kernel=kernel)
    set_optimizer_state_dict(alone, alone_opt, full)
    assert_same(wide_state(alone_opt)[2:], saved[2:])
    opt.load_state_dict(alone_opt.state_dict())
    assert_same(wide_state(opt), wide_state(alone_opt))


@kernels
def test_compact_state_through_fsdp2_and_distributed_checkpoint(ranks, tmp_path, kernel):
    ranks.run(compact_checkpoint, tmp_path, kernel)


def compact_placements(rank):
    mesh = init_device_mesh("cpu", (2,))
    cases = [
        ((1, 5000), Shard(0), True),
        ((70, 64), Shard(1), True),
        ((70, 66), Shard(1), False),
        ((4128,), Shard(0), True),
        ((4100,), Shard(0), False),
        ((1376, 3), Shard(0), True),
        ((8, 32, 32), Shard(2), False),
        ((4100,), Replicate(), True),
    ]
    for shape, placement, coded in cases:
        torch.manual_seed(0)
        param, alone = distribute_tensor(torch.zeros(shape), mesh, [placement]), torch.zeros(shape)
        opts = [so.Adam([p], state_dtype="8bit", kernel="portable") for p in (param, alone)]
        opts[0].step(grads=[grad := torch.randn(shape) * torch.rand(shape) ** 8])
        assert ("exp_avg_codes" in opts[0].state[param]) == coded, shape
        torch.testing.assert_close(wide_state(opts[0])[0][1], 0.1 * grad, rtol=2**-3, atol=1e-5)
        if coded:
            saved = opts[0].state_dict()
            saved["state"][0] = dict(zip(saved["state"][0], whole(saved["state"][0].values()), strict=True))
            opts[1].load_state_dict(saved)
            assert_same(*map(wide_state, opts))


def test_the_shards_of_8_bit_state_make_up_the_whole(ranks):
    ranks.run(compact_placements)
