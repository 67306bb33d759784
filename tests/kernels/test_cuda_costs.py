"""The launches, waits and bytes of a steady step, counted on the stand-in GPU. docs/gpu.md has the table."""

import functools
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import standin
import torch
from reference import described
from targets import assert_stepped

import scriptoptim as so

pytestmark = pytest.mark.stand_in


@pytest.fixture(autouse=True)
def auto_is_auto(monkeypatch):
    monkeypatch.delenv("SCRIPTOPTIM_KERNEL", raising=False)


# GPT-2's 148 tensors, narrowed.
WIDTH = 72
NORM = [(WIDTH,), (WIDTH,)]
ATTENTION = [(WIDTH, 3 * WIDTH), (3 * WIDTH,), (WIDTH, WIDTH), (WIDTH,)]
FEED_FORWARD = [(WIDTH, 4 * WIDTH), (4 * WIDTH,), (4 * WIDTH, WIDTH), (WIDTH,)]
SHAPES = [(503, WIDTH), (104, WIDTH), *(NORM + ATTENTION + NORM + FEED_FORWARD) * 12, *NORM]
ELEMENTS = sum(map(math.prod, SHAPES))

CLIPPED, BF16 = {"max_grad_norm": 1.0}, torch.bfloat16
# The optimizer, the dtype and the options; then the most launches, waits and bytes for each element.
CASES = {
    "AdamW, clipped": (so.AdamW, torch.float32, CLIPPED, (27, 0, 44)),
    "AdamW in bf16, clipped": (so.AdamW, BF16, CLIPPED, (27, 0, 30)),
    "AdamW, master weights": (so.AdamW, BF16, {"master_weights": True}, (40, 0, 60)),
    "RMSprop in bf16": (so.RMSprop, BF16, {}, (40, 0, 70)),
    "Adafactor": (so.Adafactor, torch.float32, {}, (963, 0, 80)),
    "LAMB": (so.LAMB, torch.float32, {}, (200, 0, 100)),
    "Prodigy": (so.Prodigy, torch.float32, {}, (200, 1, 140)),
    "8-bit state": (so.AdamW, torch.float32, {"state_dtype": "8bit"}, (10, 0, 20)),
    "bf16, rounded at random": (so.AdamW, BF16, {"stochastic_rounding": True}, (10, 0, 20)),
}


def steady_step(rule, dtype, options, kernel, shapes=SHAPES, by_default=False):
    params = [torch.ones(shape, dtype=dtype, device="cuda") for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    opt = rule(params, kernel="auto" if by_default else kernel, **options)
    with standin.switched_on("only_counting"):
        for _ in range(3 if kernel == "portable" else 1):  # TorchScript fuses after its first calls.
            opt.step()
        counts = standin.counts_of(opt.step)
    assert_stepped(opt, kernel, len(params))
    print(f"{counts.launches}, {counts.waits}, {counts.bytes / ELEMENTS:.0f}")
    return counts


def assert_within(counts, launches, waits, bytes_each):
    assert counts.launches <= launches
    assert counts.waits <= waits
    assert round(counts.bytes / ELEMENTS) <= bytes_each


@pytest.mark.parametrize("name", CASES)
def test_the_cuda_kernel(name):
    *case, limits = CASES[name]
    counts = steady_step(*case, "native", by_default=name in list(CASES)[7:])
    assert_within(counts, *limits)
    if name == "Adafactor":
        print(f"{counts.native_instructions / ELEMENTS:.0f} instructions")
        assert counts.launches <= 60
        assert counts.native_instructions <= 200 * ELEMENTS


def turn_the_fuser_on():
    standin.install()
    torch._C._jit_override_can_fuse_on_gpu(True)


def with_fuser(function, *args):
    """TorchScript's fuser is on for a real GPU. What it fuses depends on a process's first steps."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), turn_the_fuser_on) as pool:
        return pool.submit(function, *args).result(timeout=240)


# What stock operators do move, where that is more than the limit.
PORTABLE_BYTES = {"AdamW, master weights": 66, "RMSprop in bf16": 86}


@pytest.mark.parametrize("name", list(CASES)[:7])
def test_the_default_kernel(name):
    *case, (launches, waits, bytes_each) = CASES[name]
    step = functools.partial(steady_step, *case, "portable", by_default=True)
    counts = with_fuser(step) if name == "AdamW, master weights" else step()
    assert_within(counts, launches, waits, PORTABLE_BYTES.get(name, bytes_each))


def fused_and_on_the_cpu(name):
    rule, dtype, options, _ = CASES[name]
    results, compilations = [], 0
    for device in ("cuda", "cpu"):
        torch.manual_seed(0)
        params = [torch.randn(shape).to(device, dtype) for shape in [(6, 5), (5,), (3, 7)]]
        opt = rule(params, kernel="portable", **options)
        for step in range(6):
            grads = [torch.randn(param.shape).to(device, dtype) for param in params]
            params[1][0] = step  # A master copy must follow.
            compilations += standin.counts_of(functools.partial(opt.step, grads=grads)).fuser_compilations
        results.append([tensor.cpu().float() for p in params for tensor in (p, *opt.state[p].values())])
    return *results, compilations


@pytest.mark.parametrize("name", ["AdamW, master weights", "LAMB"])
def test_what_the_fuser_compiles_gives_the_cpus_results(name):
    found, wanted, compilations = with_fuser(fused_and_on_the_cpu, name)
    torch.testing.assert_close(found, wanted)
    assert compilations > 0


@pytest.mark.parametrize("kernel", ["native", "portable"])
@pytest.mark.parametrize("rule", [so.AdamW, so.SGD])
@pytest.mark.parametrize("clipped", [{}, CLIPPED], ids=["", "clipped"])
@pytest.mark.parametrize("on_gpu", ["scaler", "rate"])
def test_a_fused_step_waits_for_neither_a_scaler_nor_a_rate(kernel, rule, clipped, on_gpu):
    def run(cls, **options):
        params = [torch.full([size], 2.0, device="cuda") for size in (3, 5000)]
        opt = cls(
            params, lr=torch.tensor(0.1, device="cuda") if on_gpu == "rate" else 0.1, fused=True, **options
        )
        for step in range(5):
            for param in params:
                param.grad = param * (4.0 if on_gpu == "scaler" else 1.0)
            given = [param.grad.clone() for param in params]
            if on_gpu == "scaler":
                opt.grad_scale, opt.found_inf = (
                    torch.tensor(v, device="cuda") for v in (4.0, float(step == 3))
                )
            counts = standin.counts_of(opt.step)
            assert all(map(torch.equal, given, [param.grad for param in params]))
        assert_stepped(opt, kernel, 2)
        return counts, [param.cpu() for param in params], opt

    counts, found, opt = run(rule, kernel=kernel, **clipped)
    assert counts.waits == 0
    wanted = [torch.full([size], 2.0) for size in (3, 5000)]
    reference = getattr(torch.optim, rule.__name__)(wanted, lr=0.1)
    for _ in range(steps := 4 if on_gpu == "scaler" else 5):
        for param in wanted:
            param.grad = param.clone()
        torch.nn.utils.clip_grad_norm_(wanted, clipped.get("max_grad_norm", math.inf))
        reference.step()
    torch.testing.assert_close(found, wanted)
    assert described(opt.module)["steps"] == steps


def test_a_thousand_tensors_take_a_few_launches():
    counts = steady_step(so.Adam, torch.float32, {}, "native", [(5,)] * 1000)
    assert counts.launches == math.ceil(1000 / 75)


def test_parameters_whose_counts_alternate_share_their_launches():
    opt = so.Adam(params := [torch.ones(5, device="cuda") for _ in range(40)], kernel="native")
    opt.step(grads=[param if index % 2 else None for index, param in enumerate(params)])
    opt.step(grads=params)
    assert standin.counts_of(lambda: opt.step(grads=params)).launches == 2
