"""Compiles a user's `lr_lambda` or `scale_fn` into a class that an artifact can hold."""

import functools
import uuid
from collections.abc import Callable
from typing import Any

import torch

from scriptoptim._source import define, rewrite
from scriptoptim.scripted import jit
from scriptoptim.scripted.schedules.protocols import Function


def compile_function(function: Callable[[int], float], argument: str) -> Function:
    """Raises TypeError, naming the `argument`, for a function that cannot run inside a step."""
    if not callable(function):
        raise TypeError(f"{argument} must be a function, but got {type(function).__name__}")
    try:
        if isinstance(function, torch._C.ScriptFunction):
            return _compile("def function(x: int) -> float:\n    return float(f(x))\n", (("f", function),))
        source, namespace = rewrite(function, ["int"], to_float=True)
        return _compile(source, tuple(namespace.items()))
    except Exception as error:
        raise TypeError(
            f"{argument} cannot be compiled to TorchScript: {str(error).strip()}\n"
            "torch.optim.lr_scheduler runs any function on this optimizer, but outside the artifact."
        ) from error


@functools.cache
def _compile(source: str, namespace: tuple[tuple[str, Any], ...]) -> Function:
    # TorchScript knows a class by its name alone, and this one may meet those of other processes in a file.
    name = f"Function_{uuid.uuid4().hex}"
    compiled = jit.script(define("function", source, dict(namespace)))
    _check_cannot_raise(compiled.inlined_graph)

    class UserFunction:
        def __init__(self) -> None:
            pass

        def at(self, x: int) -> float:
            return compiled(x)  # type: ignore[no-any-return]

    UserFunction._jit_override_qualname = f"__torch__.scriptoptim.generated.{name}"  # type: ignore[attr-defined]
    jit.script(UserFunction)
    return UserFunction()


def _check_cannot_raise(graph: Any) -> None:
    """A schedule advances after the parameters are written, when it is too late to fail."""
    if graph.findAllNodes("prim::PythonOp"):
        raise ValueError("it calls back into Python")
    if graph.findAllNodes("prim::RaiseException"):
        raise ValueError("it may raise or fail an assertion in the middle of a step")
