"""The operators of a program, and what torch's come to in them."""

import math
import operator
from collections.abc import Callable

from scriptoptim._native.program import Node

# Each is a function of that name in every target's header, on numbers and on elements.
TRANSCENDENTAL = ("exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "tanh", "atan", "erf")
FUNCTIONS = ("sqrt", *TRANSCENDENTAL)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

# Exact, but a rounded quotient may be one too many, as that of 1.0 and 0.1 is.
_REST = "fma(-floor(double({0}) / {1}), double({1}), double({0}))"

# On floats, ints and bools, with torch's names. `{0}` is the first argument.
ON_NUMBERS = {
    "aten::add": "{0} + {1}",
    "aten::sub": "{0} - {1}",
    "aten::mul": "{0} * {1}",
    "aten::div": "double({0}) / {1}",
    "aten::neg": "-{0}",
    "aten::pow": "pow(double({0}), double({1}))",
    "aten::remainder": f"{_REST} * {{1}} < 0 ? {_REST} + {{1}} : {_REST}",
    "aten::floordiv": "floor(double({0}) / {1})",
    "aten::floor": "floor(double({0}))",
    "aten::ceil": "ceil(double({0}))",
    "aten::isnan": "{0} != {0}",
    "aten::isinf": "fabs(double({0})) == infinity()",
    "aten::isfinite": "fabs(double({0})) < infinity()",
    **dict.fromkeys(("prim::abs", "aten::fabs"), "fabs(double({0}))"),
    # Beside a NaN these give their second argument, as in TorchScript.
    "prim::min": "{0} < {1} ? {0} : {1}",
    "prim::max": "{0} > {1} ? {0} : {1}",
    "aten::eq": "{0} == {1}",
    "aten::ne": "{0} != {1}",
    "aten::lt": "{0} < {1}",
    "aten::le": "{0} <= {1}",
    "aten::gt": "{0} > {1}",
    "aten::ge": "{0} >= {1}",
    "aten::__not__": "!{0}",
    "aten::__and__": "{0} & {1}",
    "aten::__or__": "{0} | {1}",
    "aten::Float": "{0}",
    "aten::Int": "{0}",
    "aten::Bool": "{0} != 0",
    **{f"aten::{name}": f"{name}(double({{0}}))" for name in FUNCTIONS},
}

# Where both are ints, which a double may not hold. A divisor is 0 in a stage before the one that finds it.
ON_INTS = {
    "aten::remainder": "{1} == 0 ? 0 : ({0} % {1} + {1}) % {1}",
    "aten::floordiv": "{1} == 0 ? 0 : ({0} - ({0} % {1} + {1}) % {1}) / {1}",
}

# Worked out at once for whole numbers that are known, such as a tensor's number of dimensions.
FOLDED: dict[str, Callable[..., int]] = {
    **{f"aten::{name}": getattr(operator, name) for name in ("add", "sub", "mul", "neg", *COMPARISONS)},
    "aten::__not__": operator.not_,
    "prim::min": min,
    "prim::max": max,
    "aten::__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "aten::__derive_index": lambda index, start, step: start + index * step,
}

# Also on a tensor of one number, which is a double.
ON_ELEMENTS = {
    "copy": "{0}",
    "where": "where({0}, {1}, {2})",
    **{name: f"is_{name}({{0}}, {{1}})" for name in COMPARISONS},
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "round": "rint({0})",
    "fma": "fma({0}, {1}, {2})",
    "lerp": "lerp({0}, {1}, {2})",
    **{
        name: f"{name}({{0}}, {{1}})"
        for name in ("pow", "atan2", "maximum", "minimum", "at_least", "at_most")
    },
    **{name: f"{name}({{0}})" for name in (*FUNCTIONS, "sign", "floor", "ceil", "trunc")},
}


def _is_no_nan(bound: Node) -> bool:
    """With such a bound a single instruction clamps, and still lets NaN through."""
    return bound.op == "constant" and not math.isnan(float(bound.value or 0))


# The operators of torch that are not one of those, by name and number of arguments. `op` adds an operator.
COMPOSITE: dict[tuple[str, int], Callable[..., Node]] = {
    ("add", 3): lambda op, a, b, alpha: op("fma", b, alpha, a),
    ("sub", 3): lambda op, a, b, alpha: op("fma", b, op("neg", alpha), a),
    ("addcmul", 4): lambda op, a, b, c, value: op("fma", op("mul", value, b), c, a),
    ("addcdiv", 4): lambda op, a, b, c, value: op("add", a, op("div", op("mul", value, b), c)),
    ("clamp_min", 2): lambda op, a, bound: op("at_least" if _is_no_nan(bound) else "maximum", a, bound),
    ("clamp_max", 2): lambda op, a, bound: op("at_most" if _is_no_nan(bound) else "minimum", a, bound),
    ("copy", 3): lambda op, a, b, non_blocking: b,
    ("fill", 2): lambda op, a, value: op("copy", value),
    ("rsub", 3): lambda op, a, b, alpha: op("fma", a, op("neg", alpha), b),
    ("square", 1): lambda op, a: op("mul", a, a),
    ("relu", 1): lambda op, a: op("at_least", a, 0.0),
    ("masked_fill", 3): lambda op, a, mask, value: op("where", mask, value, a),
    ("isnan", 1): lambda op, a: op("ne", a, a),
    ("isinf", 1): lambda op, a: op("eq", op("abs", a), math.inf),
    ("isfinite", 1): lambda op, a: op("lt", op("abs", a), math.inf),
    **{(name, 1): lambda op, a: op("eq", a, 0.0) for name in ("logical_not", "bitwise_not")},
    **{
        (name, 2): lambda op, a, b: op("where", a, op("ne", b, 0.0), 0.0)
        for name in ("logical_and", "bitwise_and")
    },
    **{
        (name, 2): lambda op, a, b: op("where", a, 1.0, op("ne", b, 0.0))
        for name in ("logical_or", "bitwise_or")
    },
    **{
        (name, 2): lambda op, a, b: op("ne", op("eq", a, 0.0), op("eq", b, 0.0))
        for name in ("logical_xor", "bitwise_xor")
    },
    ("max", 2): lambda op, a, b: op("maximum", a, b),
    ("min", 2): lambda op, a, b: op("minimum", a, b),
    ("zero", 1): lambda op, a: op("add", 0.0, 0.0),
    ("reciprocal", 1): lambda op, a: op("div", 1.0, a),
    ("rsqrt", 1): lambda op, a: op("div", 1.0, op("sqrt", a)),
    ("sigmoid", 1): lambda op, a: op("div", 1.0, op("add", 1.0, op("exp", op("neg", a)))),
}

# The exponents that torch too takes without `pow`.
POWERS: dict[object, Callable[..., Node]] = {
    1: lambda op, a: a,
    2: COMPOSITE["square", 1],
    3: lambda op, a: op("mul", op("mul", a, a), a),
    0.5: lambda op, a: op("sqrt", a),
    -0.5: COMPOSITE["rsqrt", 1],
    -1: COMPOSITE["reciprocal", 1],
}

# These give floats also for integers.
TO_FLOATS = (*FUNCTIONS, "div", "reciprocal", "rsqrt", "sigmoid", "atan2")

# These take masks only, and all the tests give one.
ON_MASKS = tuple(f"bitwise_{name}" for name in ("not", "and", "or", "xor"))
TESTS = (
    *COMPARISONS,
    *ON_MASKS,
    *(name.replace("bitwise", "logical") for name in ON_MASKS),
    "isnan",
    "isinf",
    "isfinite",
)

SYNONYMS = {
    **{f"__{name}__": f"bitwise_{name}" for name in ("and", "or", "xor")},
    **dict.fromkeys(("true_divide", "divide"), "div"),
    "multiply": "mul",
    "subtract": "sub",
    "clip": "clamp",
    "sgn": "sign",
    "absolute": "abs",
    "negative": "neg",
    "arctan2": "atan2",
    "greater": "gt",
    "less": "lt",
}
