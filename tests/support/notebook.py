"""Rules from lines of text, and a way to step them."""

import linecache
import math

import torch
from reference import assert_ran, reloaded

import scriptoptim as so
from scriptoptim._native.operators import FUNCTIONS


def define(*update, init='{"m": torch.zeros_like(param)}', attributes=None, **defaults):
    """A rule as a notebook defines it: its functions have source text, but the class has no file."""
    source = (
        "class Own:\n"
        "    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:\n"
        f"        return {init}\n"
        "    def update(self, batch: Batch, options: dict[str, float]) -> None:\n"
        "        p, g = batch.params, batch.grads\n" + "".join(f"        {line}\n" for line in update)
    )
    name = f"<cell {hash(source)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = {"__name__": "builtins", "torch": torch, "math": math, "Tensor": torch.Tensor, "Batch": so.Batch}
    exec(compile(source, name, "exec"), scope)
    for key, value in (attributes or {}).items():
        setattr(scope["Own"], key, value)
    return so.rule(**{"lr": 1.0, **defaults})(scope["Own"])


def live_then_loaded(opt, grads, declined=0):
    """Takes three steps, saves and loads, and takes three more."""
    for _ in range(3):
        opt.step(grads=grads)
        assert_ran(opt, opt.kernel, grads, declined)
    module = reloaded(opt, opt.kernel)
    for _ in range(3):
        module.step(grads)
        assert_ran(module, opt.kernel, grads, declined)
    return module


def all_functions():
    """A rule that needs every function of a target's table."""
    lines = [f"torch._foreach_{name}_(p)" for name in (*FUNCTIONS, "floor", "ceil", "trunc", "round", "sign")]
    lines += [f"torch._foreach_{name}_(p, g)" for name in ("pow", "maximum", "minimum")]
    lines += [f"torch._foreach_add_(p, math.{name}(batch.step))" for name in FUNCTIONS if name != "log2"]
    numbers = "math.floor(batch.step) + abs(batch.step) ** math.ceil(batch.step)"
    lines += [
        "for a, b in zip(p, g):",
        "    c = a.max().round().trunc()",
        "    a.add_(torch.where(a.atan2(b) < b, a, torch.where(c >= c.atan2(c), c.sign(), c.lerp(c, c))))",
    ]
    return define(
        *lines, "torch._foreach_lerp_(p, g, g)", f"torch._foreach_clamp_max_(p, {numbers} + math.inf)"
    )
