"""The contract suite's sharded leg: every rule steps DTensors as one process steps the whole tensors."""

import collections
import contextlib
import copy
import math
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from notebook import define
from rank_pool import torchrun
from reference import PORTABLE_ONLY, RULES, assert_same, build, cases, described, slow
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import scriptoptim as so
from scriptoptim._optim.shards import wholes

# Uneven shards, empty ones on three ranks and on two, and a square.
SHAPES = [(7, 5), (2, 6), (1, 4), (4, 4), (5, 3, 2), (5,), (1,)]
SHARDED = [name for name in RULES if name != "SparseAdam"]  # A DTensor cannot be sparse.
WITH_REDUCTIONS = ["LAMB", "LARS", "StableAdamW", "CautiousAdamW", "Adafactor", "RowWiseAdagrad", "Prodigy"]


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def whole_state(opt):
    state = opt.state_dict()["state"]
    return {index: {key: whole(value) for key, value in state[index].items()} for index in sorted(state)}


def starts(name, shapes=SHAPES, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = [shape for shape in shapes if len(shape) > 1 or "Muon" not in name]
    return [torch.randn(shape).to(dtype) for shape in shapes]


class Pair:
    """An optimizer over shards, and its twin over the whole tensors."""

    def __init__(self, make, values, placements=None, mesh_shape=None):
        self.mesh = init_device_mesh("cpu", mesh_shape or (dist.get_world_size(),))
        self.placements, self.copies = placements or [[Shard(0)]] * len(values), values
        self.params = self.spread(values)
        self.ours, self.alone = make(self.params), make(self.copies)

    def spread(self, tensors):
        return [
            t if t is None or p is None else distribute_tensor(t, self.mesh, p, src_data_rank=None)
            for t, p in zip(copy.deepcopy(tensors), self.placements, strict=True)
        ]

    def gradients(self):
        return [torch.randn(each.shape).to(each.dtype) for each in self.copies]

    def run(self, steps=5):
        for step in range(steps):
            grads = self.gradients()
            if step in (0, 3):  # One joins late, and misses a step.
                grads[1] = None
            self.ours.step(grads=self.spread(grads))
            self.alone.step(grads=grads)
        return self

    def check(self, what="", **tolerance):
        tolerance = tolerance or {"rtol": 2e-5, "atol": 2e-5}
        found = list(map(whole, self.params)), whole_state(self.ours)
        wanted = self.copies, whole_state(self.alone)
        torch.testing.assert_close(found, wanted, **tolerance, msg=lambda text: f"{what}: {text}")
        for param, entry in self.ours.state.items():
            for value in entry.values():
                if value.shape == param.shape and isinstance(param, DTensor):
                    assert value.placements == param.placements


def ran(opt):
    return described(opt._driver.module())["last_step"]


def each_rule(rank, name, kernel):
    for options in cases(name):
        pair = Pair(lambda params: build(name, params, kernel=kernel, **options), starts(name))  # noqa: B023
        pair.run(12 if name == "SOAP" else 5).check(options)
        # The native kernel leaves an empty shard to the portable one.
        least = sum(param.to_local().numel() > 0 for param in pair.params) if kernel == "native" else 0
        counts = ran(pair.ours)
        assert counts["native"] >= least and counts["native"] + counts["portable"] == len(pair.params)
        assert kernel == "native" or counts["native"] == 0

        resumed = build(name, pair.params, kernel=kernel, **options)
        resumed.load_state_dict(copy.deepcopy(pair.ours.state_dict()))
        pair.ours = resumed
        pair.run(3).check(options)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        *((name, "portable") for name in SHARDED),
        *((name, "native") for name in ["Adam", *WITH_REDUCTIONS]),
        *(slow(name, "native") for name in SHARDED if name not in {"Adam", *WITH_REDUCTIONS, *PORTABLE_ONLY}),
    ],
)
def test_each_rule(ranks, name, kernel, size):
    ranks.run(each_rule, name, kernel, size=size)


def on_two_dimensions(rank, name, options):
    placements = [
        [Replicate(), Shard(0)],
        [Shard(0), Shard(1)],
        [Shard(1), Replicate()],
        [Shard(0), Shard(0)],
        [Replicate(), Replicate()],
        None,
    ]
    values = starts(name, [(7, 5), (3, 6), (5, 3, 2), (6, 6), (4, 3), (3, 3)], torch.float64)
    options = cases(name)[-1] | options | {"kernel": "portable", "max_grad_norm": 3.0}
    Pair(lambda params: build(name, params, **options), values, placements, (2, 2)).run().check(name)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("LAMB", "Adafactor", "RowWiseAdagrad", "Prodigy", "NorMuon")),
        # Where a covariance is singular, the last bit of a clipped gradient decides its eigenvectors.
        ("SOAP", {"max_precondition_dim": 3}),
        ("Prodigy", {"slice_p": 3}),
        ("LARS", {"ema_decay": 0.7}),
        ("Muon", {"ema_decay": 0.7}),
    ],
    ids=str,
)
def test_a_mesh_of_two_dimensions_with_clipping(ranks, name, options):
    ranks.run(on_two_dimensions, name, options, size=4)


def tensor_parallel(rank):
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 4, bias=False))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = fully_shard(parallelize_module(copy.deepcopy(alone), mesh["tensor"], plan), mesh=mesh["data"])
    for name in ("NorMuon", "Adafactor"):
        opts = [build(name, each.parameters(), kernel="portable") for each in (model, alone)]
        for _ in range(3):
            inputs = torch.randn(5, 6)
            for each, opt in zip((model, alone), opts, strict=True):
                opt.zero_grad()
                each(inputs).square().mean().backward()
                opt.step()
        close = {"rtol": 1e-3, "atol": 1e-3}  # The gradients are summed in another order.
        torch.testing.assert_close(
            list(map(whole, model.parameters())), list(map(whole, alone.parameters())), **close
        )
        torch.testing.assert_close(*map(whole_state, opts), **close)


def test_fsdp2_over_tensor_parallelism(ranks):
    ranks.run(tensor_parallel, size=4)


def compact(rank, kernel):
    values = starts("", [(70, 64), (1, 5000), (33, 200)], torch.bfloat16)
    # On whole tensors even the random bits are those of one process.
    pair = Pair(lambda params: so.Muon(params, lr=0.02, state_dtype="8bit"), values).run()
    pair.check(rtol=0, atol=0)
    assert pair.ours.state[pair.params[0]]["momentum_buffer_codes"].dtype == torch.int8
    for param, other in zip(pair.params, pair.copies, strict=True):
        value = pair.ours.state_value(param, "momentum_buffer")
        assert value.placements == param.placements
        assert_same(whole(value), pair.alone.state_value(other, "momentum_buffer"))

    options = {"lr": 0.05, "kernel": kernel, "master_weights": True}
    Pair(lambda params: so.LAMB(params, **options), values).run().check(rtol=2**-7, atol=1e-5)
    before = copy.deepcopy(values)
    pair = Pair(lambda params: so.LAMB(params, **options, state_dtype="8bit"), values).run()
    assert "exp_avg_codes" in pair.ours.state[pair.params[0]]
    for found, wanted, start in zip(pair.params, pair.copies, before, strict=True):
        assert (whole(found) - wanted).float().norm() < 0.15 * (wanted - start).float().norm()


@pytest.mark.parametrize("kernel", ["portable", "native"])
def test_compact_state(ranks, kernel):
    ranks.run(compact, kernel)


OWN = {
    "extremes and a spread": lambda: define(
        "for a, b, m in zip(p, g, batch.state['m']):",
        "    m.lerp_(b, 0.5)",
        "    if float(m.abs().max()) > options['limit']:",
        "        a.sub_((m - m.mean(0)) / (m.std() + a.min().abs() + a.numel()))",
        limit=0.5,
    ),
    "a whole matrix": lambda: define("for a, b in zip(p, g):", "    a.sub_(b @ b.mT @ b / b.norm())"),
    "a first state from a norm": lambda: define(
        "torch._foreach_addcdiv_(p, g, batch.state['m'])", init='{"m": torch.ones_like(param) * param.norm()}'
    ),
}


def own_rule(rank, case):
    rule = OWN[case]()
    Pair(lambda params: rule(params, kernel="portable"), starts("", SHAPES[:4])).run().check()


@pytest.mark.parametrize("case", OWN)
def test_a_rule_of_the_user_s(ranks, case):
    ranks.run(own_rule, case, size=3)


@contextlib.contextmanager
def counting():
    """The collectives, and the bytes that this rank gives them."""
    seen = collections.Counter()
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        yield seen
    for event in profile.function_events:
        if event.name.startswith("gloo:"):
            seen.update(calls=1, elements=math.prod(event.input_shapes[0]))


def traffic(rank):
    def of(name, count, **options):
        pair = Pair(
            lambda params: build(name, params, kernel="portable", **options), starts(name, [(64, 48)] * count)
        )
        found = []
        for _ in range(2):
            grads = pair.spread(pair.gradients())
            with counting() as seen:
                pair.ours.step(grads=grads)
            found.append(seen)
        return found

    for name in ("LAMB", "Adafactor", "Prodigy", "Muon"):
        few, many = of(name, 2, max_grad_norm=1.0), of(name, 20, max_grad_norm=1.0)
        assert [0 < seen["calls"] < 12 for seen in few] == [True, True]
        assert [seen["calls"] for seen in few] == [seen["calls"] for seen in many], name
        assert name == "Muon" or many[1]["elements"] < 20 * 64  # Partial results alone.

    pair = Pair(lambda params: so.Muon(params, ns_steps=1), starts("", [(64, 48)] * 10 + [(8, 4)] * 2)).run(2)
    grads = pair.spread(pair.gradients())
    with (
        mock.patch.dict(wholes.BUCKET, cpu=2 * 64 * 48),
        torch.autograd.profiler.profile(record_shapes=True) as profile,
    ):
        pair.ours.step(grads=grads)
    shapes = [e.input_shapes[0] for e in profile.function_events if e.name in ("aten::mm", "aten::bmm")]
    stacks = [shape[0] if len(shape) == 3 else 1 for shape in shapes if shape[-2:] == [48, 64]]
    assert (sum(stacks), max(stacks)) == (5, 2)  # Each rank has half of them, and never more than a bucket.


def test_collectives_do_not_grow_with_the_tensors_and_work_is_shared(ranks):
    ranks.run(traffic)


def bad_gradients(rank, name):
    pair = Pair(lambda params: build(name, params, kernel="portable"), starts(name, SHAPES[:2])).run(2)
    for spoil, causes in [
        (lambda grad: grad.double(), ["another rank", "has dtype float64"]),
        (lambda grad: torch.ones(3), ["another rank", r"has shape \[3\]"]),
        (lambda grad: None, ["parameter 0 has a gradient.*on some ranks only"] * 2),
    ]:
        grads = pair.spread(pair.gradients())
        with pytest.raises((ValueError, RuntimeError), match=causes[rank]):
            pair.ours.step(grads=[spoil(grads[0]) if rank else grads[0], grads[1]])
    pair.run(2).check()


@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Muon"])
def test_a_bad_gradient_on_one_rank_stops_the_step_on_all(ranks, name):
    ranks.run(bad_gradients, name)


def raising(rank):
    rule = define("for a, b in zip(p, g):", "    a.sub_(b @ torch.linalg.inv(b.mT @ b))")
    pair = Pair(lambda params: rule(params, kernel="portable"), starts("", [(7, 5)]))
    with pytest.raises(RuntimeError, match=["singular", "another rank"][rank]):
        pair.ours.step(grads=pair.spread([torch.zeros(7, 5)]))
    dist.barrier()


def test_a_rule_that_raises_on_one_rank_hangs_none(ranks):
    ranks.run(raising)


def refusals(rank):
    params = Pair(so.SGD, starts("", SHAPES[:2])).params
    across = define("torch._foreach_sub_(p, g, alpha=float(torch.stack(torch._foreach_norm(g)).sum()))")
    for rule in (so.LBFGS, across):
        with pytest.raises(
            ValueError, match="needs all its tensors whole at once, but parameter 0 is a DTensor"
        ):
            rule(params, kernel="portable")
    opt = so.LAMB(params, kernel="portable")
    with pytest.raises(torch.jit.Error, match=r"call opt.step\(\)"):
        opt.module.step([param.to_local() for param in params])


def test_what_needs_the_whole_model_is_refused(ranks):
    ranks.run(refusals)


def combined(model):
    matrices, rest = ([p for p in model.parameters() if (p.dim() > 1) == kind] for kind in (True, False))
    parts = [so.NorMuon(matrices[:1]), so.SOAP(matrices[1:2], ema_decay=0.9), so.Adafactor(matrices[2:])]
    return so.combine([*parts, so.LAMB(rest)], max_grad_norm=1.0, schedule=so.schedules.StepLR(2, 0.5))


def checkpointed(rank, folder, is_first):
    def fit(model, opt, steps):
        for step in steps:
            torch.manual_seed(step)
            grads = [torch.randn(param.shape) for group in opt.param_groups for param in group["params"]]
            opt.step(grads=grads)
        return list(map(whole, model.parameters())), list(map(whole, opt.eval_params()))

    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 5), nn.Linear(5, 4))
    model = fully_shard(copy.deepcopy(alone))
    with mock.patch.dict("os.environ", SCRIPTOPTIM_KERNEL="portable"):
        opt, twin = combined(model), combined(alone)
        if is_first:
            fit(model, opt, range(3))
        state = dict(zip("mo", get_state_dict(model, opt), strict=True))
        (dcp.save if is_first else dcp.load)(state, checkpoint_id=folder)
        set_state_dict(model, opt, model_state_dict=state["m"], optim_state_dict=state["o"])
        torch.testing.assert_close(
            fit(model, opt, range(3, 6)), fit(alone, twin, range(6)), rtol=1e-4, atol=1e-5
        )


def test_a_combination_resumes_on_another_number_of_ranks(ranks, tmp_path):
    ranks.run(checkpointed, tmp_path, True, size=2)
    ranks.run(checkpointed, tmp_path, False, size=3)


def averaged(rank):
    pair = Pair(lambda params: so.AdamW(params, ema_decay=0.5, kernel="portable"), starts("")).run()
    before = list(map(whole, pair.params))
    pair.ours.use_average(True)
    torch.testing.assert_close(list(map(whole, pair.params)), pair.alone.eval_params())
    pair.ours.use_average(False)
    assert_same(list(map(whole, pair.params)), before)


def test_the_average_goes_into_the_shards_and_out(ranks):
    ranks.run(averaged)


def evaluated(rank, folder):
    def losses(shards):
        torch.manual_seed(0)
        model, inputs, found = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)), torch.randn(5, 4), []
        if shards:
            fully_shard(model)
        opt = so.SGD(model.parameters(), lr=0.1, ema_decay=0.99, kernel="portable")
        for _ in range(4):
            found.append((model(inputs) - 1).square().mean())
            found[-1].backward()
            opt.step()
            opt.zero_grad()
            opt.use_average(True)
            with torch.no_grad():
                found.append(model(inputs))
            with pytest.raises(RuntimeError, match=r"call use_average\(False\) first"):
                get_state_dict(model, opt)
            opt.use_average(False)
        return found, opt

    found, opt = losses(True)
    torch.testing.assert_close(found, losses(False)[0])
    with pytest.raises(ValueError, match="only this rank's shards"):
        so.save(opt, folder / "opt.pt")


def test_fsdp2_trains_on_after_evaluating_the_average(ranks, tmp_path):
    ranks.run(evaluated, tmp_path)


def nan_in_a_maximum(rank):
    rule = define("for a, b in zip(p, g):", "    a.sub_(torch.nan_to_num(b / b.abs().max()))")
    pair = Pair(lambda params: rule(params, kernel="portable"), [torch.zeros(2, 2)])
    grads = [torch.tensor([[1.0, 1.0], [math.nan, 1.0]])]
    pair.ours.step(grads=pair.spread(grads))
    assert_same(whole(pair.params[0]), torch.zeros(2, 2))


def test_a_maximum_keeps_another_rank_s_nan(ranks):
    ranks.run(nan_in_a_maximum)


def test_the_example_stops_and_resumes_on_another_number_of_ranks(tmp_path):
    def losses(size, folder, until):
        example = Path(__file__).parents[2] / "tools" / "examples" / "muon_fsdp2.py"
        lines = torchrun(example, tmp_path / folder, "--until", until, "--tiny", size=size).splitlines()
        return [float(line.split()[-1]) for line in lines]

    resumed = losses(2, "resumed", 3) + losses(3, "resumed", 6)
    assert resumed == pytest.approx(losses(1, "unbroken", 6), abs=1e-4) and len(resumed) == 6
