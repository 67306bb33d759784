"""Random rules from the constructs of docs/own-rules.md: both kernels against their text, run as Python."""

import math
import random
import re

import pytest
import torch
from notebook import define
from reference import KERNELS, LONG, assert_close, reloaded
from targets import assert_stepped

import scriptoptim as so

# Each capital is filled in with an expression: T a tensor, M a mask, N a number, C a condition and R a
# reduction. `#` is a random constant. Every result is finite, and whatever jumps does so at such a constant,
# never where the last bit of a rounding could decide.
GRAMMAR = {
    "T": [
        *("(T + T)", "(T - N)", "(N - T)", "(T * T)", "(N * T)", "(T / (T.abs() + 1.0))", "(-T)", "(T ** 2)"),
        *("(T * M)", "torch.where(M, T, T)", "T.clamp(-1.0, #)", "T.clamp(min=T)", "T.masked_fill(M, N)"),
        *("T.addcmul(T, T, value=N)", "T.addcdiv(T, T.square() + 1.0)", "T.lerp(T, #)", "T.add(T, alpha=N)"),
        *("torch.maximum(T, T)", "torch.minimum(T, T)", "(T.abs() + 0.5).pow(#)", "T.atan2(T.abs() + 1.0)"),
        *(f"(T + #).{name}()" for name in ("sign", "floor", "ceil", "round", "trunc")),
        *(f"T.{name}()" for name in ("sin", "cos", "tanh", "atan", "erf", "sigmoid", "relu", "nan_to_num")),
        *(f"T.tanh().{name}()" for name in ("exp", "expm1", "tan")),
        *(f"(T.abs() + 0.5).{name}()" for name in ("sqrt", "rsqrt", "reciprocal", "log", "log1p", "log10")),
        *("(T if C else T)", "(torch.ones_like(b) * N)", "T.clone()", "T.detach()"),
    ],
    "M": ["(T > #)", "(T <= #)", "(M & M)", "(M | M)", "(M ^ M)", "(~M)", "(T.isfinite() & M)"],
    "N": [
        *("(N + N)", "(N * N)", "(N - #)", "(N / (abs(N) + 1.0))", "(abs(#) ** batch.step)", "min(N, N)"),
        *(
            "max(N, N, #)",
            "math.tanh(N)",
            "math.sqrt(abs(N) + 1.0)",
            "float(math.floor(N + #))",
            "(N % 0.7317)",
        ),
        *("(N if C else N)", "min(N, options['none'])", "max(N, options['none'])", "(options['zero'] or N)"),
        *("(options['lr'] and N)", "sum([N, N])"),
    ],
    "C": ["(N > #)", "(batch.step % 2.0 == 0.0)", "(C and C)", "(C or C)", "(not C)"],
}
LEAVES = {
    "T": ["a", "b", "b", "m", "v"],
    "M": ["(b > #)", "(m < #)"],
    "N": ["#", "options['lr']", "batch.scalars['s']", "(1.0 / batch.step)"],
    "C": ["(batch.step > 2.0)", "(options['zero'] != 0.0)", "math.isnan(options['none'])"],
}
# Beside those, for a rule of each reach.
WIDER = {
    "element": {},
    "tensor": {
        "T": ["(T * R.tanh())", "(T - R.sin())", "(T / b.numel())"] * 6,
        "R": [
            *(f"T.{name}()" for name in ("sum", "mean", "max", "min", "var")),
            *("(T + b).norm()", "(T + b).std()", "T.norm(p=1)", "M.sum().to(b.dtype)", "M.any().to(b.dtype)"),
        ],
    },
    "rows": {
        "T": ["(T * R.tanh())", "(T - R.sin())", "T.flatten().view_as(b)"] * 6,
        "R": [
            f"T.{name}({dim}, keepdim=True)" for name in ("sum", "mean", "amax", "amin") for dim in (0, -1)
        ],
    },
    "batch": {"N": ["math.sin(total)", "math.tanh(most)"] * 12},
}
# X is the parameter or its state. A second line shows whether a write has reached the tensor's other name.
STATEMENTS = [
    *(
        ["X += T"],
        ["X -= N * T"],
        ["X *= T.tanh()"],
        ["X /= T.abs() + 1.0"],
        ["X.lerp_(T, #)"],
        ["X[M] = 0.25"],
    ),
    *(["X.copy_(T)"], ["X.mul_(#).add_(T)"], ["X.addcmul_(T, T, value=#)"], ["X.masked_fill_(M, N)"]),
    ["u = X", "u **= 2.0"],
    ["u = T.abs() + 0.5", "w = u", "u **= #", "X += w"],
    *(["k = M", "j = k", f"k {sign}= M", "X += j.to(b.dtype) * #"] for sign in "&|^"),
    ["u = m if C else v", "u += T"],
    ["u = X", "u = u + T", "X -= u"],
    ["n = N", "n %= 0.7317", "n **= 2.0", "X += n"],
    ["if C:", "    X += T", "else:", "    X.mul_(#)"],
    ["if batch.step == 3.0:", "    continue"],
    ["for _ in range(2):", "    X.lerp_(T, #)"],
    ["batch.state['v'][i] *= T.cos()"],
    ["p[i] -= T", "batch.state['m'][i] **= 2.0"],
]
FOREACH = [
    "torch._foreach_lerp_(batch.state['m'], g, #)",
    "torch._foreach_add_(p, torch._foreach_sin(batch.state['v']), alpha=N)",
    "torch._foreach_addcmul_(batch.state['v'], g, batch.state['m'], #)",
    "torch._foreach_mul_(p, math.cos(N))",
]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.reach = list(WIDER)[seed % len(WIDER)]
        wider = WIDER[self.reach]
        self.grammar = {kind: GRAMMAR.get(kind, []) + wider.get(kind, []) for kind in (*GRAMMAR, "R")}

    def fill(self, text, depth=2):
        def one(letter):
            if letter == "#":
                return f"({self.random.uniform(-0.9, 0.9):.6f})"
            if letter == "X":
                return self.random.choice("amv")
            choices = self.grammar[letter] if depth > 0 or letter == "R" else LEAVES[letter]
            return self.fill(self.random.choice(choices), depth - self.random.choice((1, 1, 2)))

        return re.sub(r"#|\b[TMNCRX]\b", lambda found: one(found[0]), text)

    def lines(self):
        lines = []
        if self.reach == "batch":
            lines += ["total, most = sum([float(x.sum()) for x in g]), 0.0", "for x in p:"]
            lines += ["    most = max(most, float(x.abs().max()))"]
        lines += [self.random.choice(FOREACH)]
        lines += ["for i, (a, b, m, v) in enumerate(zip(p, g, batch.state['m'], batch.state['v'])):"]
        for statement in self.random.sample(STATEMENTS, 4):
            lines += [f"    {line}" for line in statement]
        lines += ["    a -= T", self.random.choice(FOREACH), "batch.scalars['s'] = math.sin(N + batch.step)"]
        # Lest they grow from step to step.
        lines += [f"torch._foreach_atan_({each})" for each in ("p", "batch.state['m']", "batch.state['v']")]
        return [self.fill(line) for line in lines]


@pytest.mark.parametrize("seed", range(100 if LONG else 4))
def test_a_random_rule_equals_its_text(seed):
    writer = Writer(seed)
    lines = writer.lines()
    print("\n".join(lines))
    init = '{"m": torch.zeros_like(param), "v": param.sin()}'
    rule = define(*lines, init=init, attributes={"scalars": {"s": 0.3}}, lr=0.4, zero=0.0, none=None)
    # Enough small ones for the portable kernel to pack.
    shapes = [(3, 5), (2, 3, 4), (17, 9), (4, 2), (2, 2)] + [(37,)] * (writer.reach != "rows")
    starts, *all_grads = ([torch.randn(shape, dtype=torch.float64) for shape in shapes] for _ in range(7))

    python, options = rule._spec.rule(), {"lr": 0.4, "zero": 0.0, "none": math.nan}
    params, scalars = [start.clone() for start in starts], {"s": 0.3}
    state = {key: [python.init(param, options)[key] for param in params] for key in "mv"}
    for step, grads in enumerate(all_grads, 1):
        python.update(so.Batch(params, grads, state, scalars, float(step)), options)

    for kernel in KERNELS:
        opt = rule([start.clone() for start in starts], kernel=kernel)
        for step, grads in enumerate(all_grads):
            opt = reloaded(opt, kernel) if step == 3 else opt
            opt.step(grads=grads)
            assert_stepped(opt, kernel, len(grads))
        found = opt.get_state()
        for i, param in enumerate(opt.params()):
            assert_close(param, params[i], f"{kernel}: parameter {i}")
            for key in state:
                assert_close(found[f"state.{i}.{key}"], state[key][i], f"{kernel}: {key} of {i}")
        assert_close(found["scalars"][:, 1], torch.full([len(shapes)], scalars["s"], dtype=torch.float64))
