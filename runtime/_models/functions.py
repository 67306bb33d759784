"""Traces a custom `autograd.Function` with its own backward, in stock operators.

A backward is linear in its gradient u, so it is the derivative of a linear function of the inputs, which
autograd can find from a trace of that backward. The job adds that function, taken at 0, to its result.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, _is_setup_context_defined, _SingleLevelFunction
from torch.utils import checkpoint

from scriptoptim._models.recording import CHECKPOINTING, script_once, untraced, users_line
from scriptoptim.scripted import traced


class _Context:
    """As the `ctx` of a `Function`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self._constants: list[Tensor] = []

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tuple(None if tensor is None else tensor.detach() for tensor in tensors)

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constants += tensors

    def set_materialize_grads(self, value: bool) -> None:
        pass

    def mark_dirty(self, *tensors: Tensor) -> None:
        raise ValueError(
            f"a job cannot keep a Function that writes its input ({users_line()}): return a copy"
        )


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)


def _is_linear(backward: Callable[..., tuple[Any, ...]], like: list[Tensor | None]) -> bool:
    """A clip does nothing to small gradients. Powers of two keep the rounding as it is."""
    generator = torch.Generator().manual_seed(0)
    drawn = [each if each is None else torch.randn(each.shape, generator=generator).to(each) for each in like]
    large = 2.0**6 if any(each is not None and each.dtype == torch.float16 for each in like) else -(2.0**20)
    with torch.no_grad(), torch._C.DisableTorchFunction():
        results = []
        for scale in (1 / abs(large), large):
            with torch.random.fork_rng(
                [each.device for each in like if each is not None and each.is_cuda][:1]
            ):
                grads = backward(*(each if each is None else each * scale for each in drawn))
            results.append([grad.double() / scale for grad in grads if isinstance(grad, Tensor)])
        return all(not (a - b).norm() > 0.01 * a.norm() for a, b in zip(*results, strict=True))


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if any(base.__module__ == checkpoint.__name__ for base in cls.__mro__):
        raise ValueError(f"{CHECKPOINTING} ({users_line()})")
    needed = [torch.is_grad_enabled() and isinstance(arg, Tensor) and arg.requires_grad for arg in args]
    context = _Context(tuple(needed))
    with torch.no_grad():
        if _is_setup_context_defined(cls.setup_context):
            (bound := inspect.signature(cls.forward).bind(*args, **kwargs)).apply_defaults()
            cls.setup_context(context, bound.args, result := cls.forward(*args, **kwargs))
        else:
            result = cls.forward(context, *args, **kwargs)
    if not any(needed):
        return result
    outputs = [each.detach() if isinstance(each, Tensor) else each for each in _as_tuple(result)]
    varying = [
        place
        for place, each in enumerate(_as_tuple(result))
        if torch.is_tensor(each)
        and each.is_floating_point()
        and all(each is not c for c in context._constants)
    ]
    given = [torch.zeros_like(each) if isinstance(each, Tensor) else None for each in outputs]
    for place in varying:
        given[place] = script_once(traced.free_variable)(outputs[place])
    backward = getattr(cls.backward, "__wrapped__", cls.backward)  # Without `once_differentiable`.
    if not untraced(lambda: _is_linear(lambda *grads: _as_tuple(backward(context, *grads)), given)):
        raise ValueError(
            f"a job cannot keep the backward of {cls.__name__} ({users_line()}), which is not linear in its "
            "gradient: to clip, pass max_grad_norm to the optimizer"
        )
    pairs = zip(args, needed, _as_tuple(backward(context, *given)), strict=False)
    for arg, grad in [(arg, grad) for arg, is_needed, grad in pairs if is_needed and grad is not None]:
        for place in varying:
            outputs[place] = script_once(traced.with_gradient)(outputs[place], given[place], arg, grad)
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


@contextlib.contextmanager
def tracing_functions() -> Iterator[None]:
    """Where `Function.apply` is Python it ends in its base's, also if user code has bound it to a name.

    In torch 2.16 it is C++, and such a name escapes: `check_none_escaped` finds it.
    """
    thread, own = threading.get_ident(), vars(torch._C._FunctionBase)["apply"]

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return (_apply if threading.get_ident() == thread else own)(cls, *args, **kwargs)

    owner: Any = Function if vars(Function)["apply"] is own else _SingleLevelFunction
    owner.apply = classmethod(apply)
    try:
        yield
    finally:
        if owner is Function:
            owner.apply = own  # type: ignore[method-assign]
        else:
            del owner.apply


def check_none_escaped(graph: Any) -> None:
    for node in graph.findAllNodes("prim::PythonOp"):
        name = getattr(node.pyobj(), "__self__", Function).__name__
        raise ValueError(
            f"on torch {torch.__version__} a job cannot keep {name}.apply under another name: "
            f"write {name}.apply(...) where it is called"
        )
