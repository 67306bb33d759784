"""Holds each target's operators to torch's own."""

import math

import pytest
import torch
from notebook import define
from reference import KERNELS, assert_same, source_of
from targets import assert_stepped

from scriptoptim._native import operators
from scriptoptim._native.graphs import update_graph

FOREACH = [
    *(key for key in operators.COMPOSITE if hasattr(torch, f"_foreach_{key[0]}_") and key[0] != "max"),
    *((name, 2) for name in ("add", "sub", "mul", "div", "pow", "maximum", "minimum")),
    *((name, 1) for name in (*operators.FUNCTIONS, "sign", "abs", "neg", "floor", "ceil", "round", "trunc")),
    ("lerp", 3),
]
ON_TENSORS = [
    *(f"b {sign} {other}" for sign in ("==", "!=", "<", "<=", ">", ">=") for other in ("a", "0.5")),
    *(f"(b > 0.0) {sign} (a > 0.5)" for sign in "&|^"),
    *(f"torch.logical_{name}(b, a > 0.5)" for name in ("and", "or", "xor")),
    *(f"b.{name}()" for name in ("isnan", "isinf", "isfinite", "logical_not", "relu", "square")),
    *(f"a ** {power}" for power in (1, 2, 3, 0.5, -0.5, -1, 1.5)),
    *("~(b > 0.0)", "torch.where(b > a, b, x)", "b.masked_fill(b < 0.0, y)", "x - b", "b.atan2(a)"),
    *("b.clamp(y, x)", "b.clamp(-a, a)", "b.clamp(max=x)", "torch.max(a, b)", "torch.min(a, b)"),
    *("torch.full_like(a, x).fill_(y)", "b.clamp_min(math.nan)"),
    # torch 2.11's own clamp passes over a bound of NaN, unless it has two bounds.
    "b.clamp(max=x * math.nan)" if torch.ones(()).clamp(max=math.nan).isnan() else "b.clamp(y, x * math.nan)",
    *("b.nan_to_num()", "b.nan_to_num(x, 2.0, y)"),
]


def vector_calls():
    """Each operator with every kind of last argument. `p` is within (0.1, 1.1), and `g` has both signs."""
    calls = []
    for name, count in FOREACH:
        if name in ("copy", "zero"):
            calls.append(f"torch._foreach_{name}_(m{', g' * (name == 'copy')})")
            continue
        first = "p" if "log" in name or "sqrt" in name or name in ("pow", "tan") else "g"
        rests = {
            1: [""],
            2: [", 0.75"] if name in ("add", "sub") else [", 0.75", ", x", ", p"],
            3: [", p, 0.25", ", p, -x", ", p, p"] if name == "lerp" else [", p", ", p, alpha=x"],
            4: [", g, p", ", g, p, x"],
        }[count]
        calls += [f"torch._foreach_copy_(m, torch._foreach_{name}({first}{rest}))" for rest in rests]
    calls += [f"for a, b, c in zip(p, g, m): c.copy_({expression})" for expression in ON_TENSORS]
    return [*calls, "torch._foreach_copy_(m, torch._foreach_pow(x, g))"]


SCALARS = [
    *(
        "x + y",
        "x - y",
        "x * y",
        "x / y",
        "-x",
        "x ** y",
        "y % x",
        "y // x",
        "abs(y)",
        "min(x, y)",
        "max(x, y)",
    ),
    *("math.floor(y)", "math.ceil(y)", "math.isnan(x)", "bool(x)", "not x > y", "int(y)", "batch.step"),
    *(f"x {sign} {other}" for sign in ("==", "!=", "<", "<=", ">", ">=") for other in ("x", "y")),
    *("int(y) // 3", "int(y) % 3", "int(y) / 3", "1 - -x", "x if y > 0 or x > 0 and y < 0 else y"),
    *("(x + 0.375) % 0.1", "(int(y) * 2305843009213693 * 101 - 1) % 7", "math.fabs(y)", "max(y, x, 0.5)"),
    *(
        "math.isinf(x * math.inf)",
        "math.isfinite(x)",
        "(x > 0) & (y > 0)",
        "(x > 0) | (y > 0)",
        "sum([x, y])",
    ),
    *(f"math.{name}(x)" for name in operators.FUNCTIONS if name != "log2"),
]


@pytest.mark.parametrize("share", range(4))  # One kernel holds only so many branches and coefficients.
def test_every_operator_is_equal_on_both_kernels(share, target):
    """Each parameter has a group of its own, whose option `which` chooses what is written to its state."""
    calls = vector_calls()
    calls += [f"torch._foreach_add_(m, float({expression}))" for expression in SCALARS]
    calls = calls[share::4]
    lines = ['m, x, y, which = batch.state["m"], options["x"], options["y"], options["which"]']
    for index, call in enumerate(calls):
        lines += [f"if which == {index}.0:", f"    {call}"]
    rule = define(*lines, x=0.625, y=-4.5, which=0, init='{"m": torch.ones_like(param)}')
    for dtype in (torch.float32, torch.float64):
        param = torch.rand(37, dtype=dtype, device=target) + 0.1
        grad = torch.randn(37, dtype=dtype, device=target) * 2
        grad[:7] = torch.tensor([0.0, 0.5, 1.5, -2.5, math.nan, math.inf, -math.inf])
        states = []
        for kernel in KERNELS:
            opt = rule([{"params": param.clone(), "which": i} for i in range(len(calls))], kernel=kernel)
            for _ in range(3):
                opt.step(grads=[grad] * len(calls))
            assert_stepped(opt, kernel, len(calls))
            states.append(dict(zip(calls, (entry["m"] for entry in opt.state.values()), strict=True)))
        torch.testing.assert_close(*states, equal_nan=True)


def test_every_scalar_operator_has_a_case():
    lines = ['x, y = options["lr"], options["y"]']
    lines += [f"torch._foreach_add_(p, float({expression}))" for expression in SCALARS]
    graph = update_graph(source_of(define(*lines, y=-4.5)([torch.ones(1)], kernel="portable")).module)
    missing = {kind for kind in operators.ON_NUMBERS if not graph.findAllNodes(kind)}
    assert missing <= {"aten::log2"}  # TorchScript has no math.log2.


@pytest.mark.parametrize("name", ["erf", "expm1", "log1p", "sin", "tan", "tanh", "atan"])
def test_functions_keep_their_precision_near_zero(name):
    names = ["erf", "expm1", "log1p", "sin", "tan", "tanh", "atan"]
    lines = [
        f'if options["lr"] == {i}.0: torch._foreach_copy_(p, torch._foreach_{n}(g))'
        for i, n in enumerate(names)
    ]
    param, grad = torch.zeros(5), torch.tensor([1e-30, -1e-12, 1e-8, 1e-5, 1e-3])
    opt = define(*lines)([param], lr=names.index(name), kernel="native")
    opt.step(grads=[grad])
    assert_stepped(opt, "native", 1)
    torch.testing.assert_close(param, getattr(torch, name)(grad.double()).float(), rtol=3e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_is_decoded_and_rounded_as_torch_does(dtype, target):
    copying = define("torch._foreach_copy_(p, g)", "torch._foreach_copy_(batch.state['m'], g)")
    halves = torch.arange(-(2**15), 2**15, device=target).short().view(dtype)
    param = torch.zeros_like(halves)
    opt = copying([param], kernel="native", master_weights=True)
    opt.step(grads=[halves])
    assert_same(opt.state[param]["m"], halves.float())

    # Each value, the tie between it and the next, and that tie's two neighbours.
    values = halves.double()
    ties = ((values + values.roll(-1)) / 2).float()
    edges = torch.tensor([65519.996, 65520.0, 3.4e38, -3.4e38, 1e-45], device=target)
    floats = torch.cat([values.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), edges])
    param = torch.zeros_like(floats, dtype=dtype)
    opt = define("torch._foreach_copy_(p, batch.state['m'])")([param], kernel="native", master_weights=True)
    opt.step(grads=[torch.zeros_like(param)])
    opt.state[param]["m"].copy_(floats)
    opt.step(grads=[torch.zeros_like(param)])
    assert_stepped(opt, "native", 1)
    assert_same(param, floats.to(dtype))
