"""Each target codes and rounds with the very bits of the portable kernel."""

import math

import pytest
import torch
from notebook import define
from reference import assert_same, sparse_gradient
from targets import assert_same_on_any_threads, assert_stepped

# Small enough to stay wide; one row of scales; rows that end in a short block; and several threads' shares.
SHAPES = [(33,), (4099,), (1000, 5), (200, 27), (8, 1030), (100, 16, 3, 3), (301, 203)]


def storing(*more):
    """Its arithmetic is exact, so that only the formats can differ."""
    return define(
        "for a, b, m, v in zip(p, g, batch.state['m'], batch.state['v']):",
        "    a.add_(m).add_(v)",
        "    m.mul_(0.5).add_(b * 0.25)",
        "    v.mul_(0.5).add_(b.abs())",
        *more,
        init='{"m": torch.zeros_like(param), "v": torch.zeros_like(param)}',
        attributes={"never_negative": ("v",), "sparse": True},
    )


def wild(like):
    """Sizes from all over the range, with zeros, infinities and NaN."""
    values = torch.randn(like.shape) * torch.randn(like.shape).mul(4).exp() * (torch.rand(like.shape) < 0.8)
    values.view(-1)[:32] *= 1e-38
    values.view(-1)[-4:] = torch.tensor([math.inf, -math.inf, math.nan, -0.0])
    return values.to(like)


def assert_same_bits(rule, starts, gradient, **options):
    grads = [[gradient(start) for start in starts] for _ in range(3)]
    results = []
    for kernel in ("native", "portable"):
        params = [start.clone() for start in starts]
        opt = rule(params, kernel=kernel, **options)
        for given in grads:
            opt.step(grads=given)
            assert_stepped(opt, kernel, len(params))
        results.append([params, opt.state_dict(expand=True)["state"]])
    assert_same(*results)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"state_dtype": "8bit", "stochastic_rounding": True}),
        (torch.float16, {"stochastic_rounding": True}),
        (torch.float32, {"state_dtype": torch.bfloat16, "stochastic_rounding": True}),
        (torch.float16, {"state_dtype": "8bit", "master_weights": True}),
    ],
)
def test_an_elementwise_rule(dtype, options, target):
    starts = [torch.randn(shape, dtype=dtype, device=target) for shape in SHAPES]
    assert_same_bits(storing(), starts, wild, **options)


@pytest.mark.parametrize("reduces", [False, True])
def test_dense_and_sparse_rows(reduces, target):
    rule = storing(*["    if a.dim() > 1: m.add_(torch.minimum(v, b).amax(1, keepdim=True))"] * reduces)
    starts = [torch.randn(shape, dtype=torch.bfloat16, device=target) for shape in [(200, 27), (150, 32)]]
    for gradient in (torch.randn_like, lambda start: sparse_gradient(start, 60).coalesce()):
        assert_same_bits(rule, starts, gradient, state_dtype="8bit", stochastic_rounding=True)


def test_elements_are_counted_in_the_order_of_memory(target):
    start = torch.randn(5, 6, 7, 8, dtype=torch.float16, device=target)
    start = start.contiguous(memory_format=torch.channels_last)
    assert_same_bits(storing(), [start], torch.randn_like, stochastic_rounding=True)


@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
def test_the_bits_do_not_depend_on_the_number_of_threads(name):
    starts = [torch.randn(shape, dtype=torch.bfloat16) for shape in [*SHAPES, (3001, 37)]]
    assert_same_on_any_threads(name, starts, state_dtype="8bit", stochastic_rounding=True)
