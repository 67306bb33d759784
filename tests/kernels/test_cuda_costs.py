"""The launches, waits and bytes of a steady step, counted on the stand-in GPU. docs/gpu.md has the table."""

import math

import pytest
import standin
import torch
from targets import assert_stepped

import scriptoptim as so

pytestmark = pytest.mark.stand_in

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


def steady_step(rule, dtype, options, kernel, shapes=SHAPES):
    params = [torch.ones(shape, dtype=dtype, device="cuda") for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    opt = rule(params, kernel=kernel, **options)
    with standin.switched_on("only_counting"):
        for _ in range(3 if kernel == "portable" else 1):  # TorchScript fuses after its first calls.
            opt.step()
        counts = standin.counts_of(opt.step)
    assert_stepped(opt, "portable" if kernel == "portable" else "native", len(params))
    print(f"{counts.launches}, {counts.waits}, {counts.bytes / ELEMENTS:.0f}")
    return counts


def assert_within(counts, launches, waits, bytes_each):
    assert counts.launches <= launches
    assert counts.waits <= waits
    assert round(counts.bytes / ELEMENTS) <= bytes_each


@pytest.mark.parametrize("name", CASES)
def test_the_default_kernel(name, monkeypatch):
    monkeypatch.delenv("SCRIPTOPTIM_KERNEL", raising=False)
    *case, limits = CASES[name]
    counts = steady_step(*case, "auto")
    assert_within(counts, *limits)
    if name == "Adafactor":
        print(f"{counts.native_instructions / ELEMENTS:.0f} instructions")
        assert counts.launches <= 60
        assert counts.native_instructions <= 200 * ELEMENTS


def test_a_thousand_tensors_take_a_few_launches():
    counts = steady_step(so.Adam, torch.float32, {}, "native", [(5,)] * 1000)
    assert counts.launches == math.ceil(1000 / 75)


def test_parameters_whose_counts_alternate_share_their_launches():
    opt = so.Adam(params := [torch.ones(5, device="cuda") for _ in range(40)], kernel="native")
    opt.step(grads=[param if index % 2 else None for index, param in enumerate(params)])
    opt.step(grads=params)
    assert standin.counts_of(lambda: opt.step(grads=params)).launches == 2
