"""The C++ for each operator that an elementwise rule may use. `{0}` is the first argument."""

_FUNCTIONS = (
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sin",
    "cos",
    "tan",
    "tanh",
    "atan",
    "erf",
)

# On floats, ints and bools, computed once for a batch.
SCALAR = {
    "aten::add": "{0} + {1}",
    "aten::sub": "{0} - {1}",
    "aten::mul": "{0} * {1}",
    "aten::div": "double({0}) / {1}",
    "aten::neg": "-({0})",
    "aten::pow": "std::pow({0}, {1})",
    "aten::remainder": "{0} - std::floor(double({0}) / {1}) * {1}",
    "aten::floordiv": "std::floor(double({0}) / {1})",
    "aten::floor": "std::floor({0})",
    "aten::ceil": "std::ceil({0})",
    "aten::isnan": "std::isnan({0})",
    "prim::abs": "std::abs({0})",
    "prim::min": "std::min<double>({0}, {1})",
    "prim::max": "std::max<double>({0}, {1})",
    "aten::eq": "{0} == {1}",
    "aten::ne": "{0} != {1}",
    "aten::lt": "{0} < {1}",
    "aten::le": "{0} <= {1}",
    "aten::gt": "{0} > {1}",
    "aten::ge": "{0} >= {1}",
    "aten::__not__": "!{0}",
    "aten::Float": "{0}",
    "aten::Int": "{0}",
    "aten::Bool": "{0} != 0",
    **{f"aten::{name}": f"std::{name}({{0}})" for name in _FUNCTIONS},
}

# The foreach operators, by name and number of arguments. Scalars arrive as registers too.
VECTOR = {
    ("add", 2): "{0} + {1}",
    ("add", 3): "at::vec::fmadd({1}, {2}, {0})",
    ("sub", 2): "{0} - {1}",
    ("sub", 3): "at::vec::fmadd({1}, {2}.neg(), {0})",
    ("mul", 2): "{0} * {1}",
    ("div", 2): "{0} / {1}",
    ("pow", 2): "{0}.pow({1})",
    ("addcmul", 4): "at::vec::fmadd({3} * {1}, {2}, {0})",
    ("addcdiv", 4): "{0} + {3} * {1} / {2}",
    ("lerp", 3): "lerp({0}, {1}, {2})",
    ("maximum", 2): "at::vec::maximum({0}, {1})",
    ("minimum", 2): "at::vec::minimum({0}, {1})",
    ("clamp_min", 2): "at::vec::maximum({0}, {1})",
    ("clamp_max", 2): "at::vec::minimum({0}, {1})",
    ("copy", 3): "{1}",
    ("clone", 2): "{0}",
    ("zero", 1): "V(0)",
    ("sign", 1): "sign({0})",
    ("sigmoid", 1): "(V(1) + {0}.neg().exp()).reciprocal()",
    **{
        (name, 1): f"{{0}}.{name}()"
        for name in (*_FUNCTIONS, "abs", "neg", "rsqrt", "reciprocal", "floor", "ceil", "round", "trunc")
    },
}

# With one weight for all elements, which end to start from is decided once.
LERP_BY_SCALAR = "lerp({0}, {1}, {2}, {near})"

# With a scalar to clamp to, one instruction does it and still lets NaN through.
CLAMP_BY_SCALAR = {"clamp_min": "at::vec::clamp_min({0}, {1})", "clamp_max": "at::vec::clamp_max({0}, {1})"}
