"""Makes a trace keep what torch's tracer drops in silence: `no_grad`, branches, numbers and random draws."""

import builtins
import contextlib
import functools
import linecache
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from scriptoptim._models.modes import Before
from scriptoptim.scripted import jit, traced

script_once = functools.cache(jit.script)

_TO_NUMBERS = (Tensor.item, Tensor.tolist, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.numpy)
_TO_TRUTH = (Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero)
_COMPARING: dict[Any, Any] = {
    **dict.fromkeys((torch.equal, Tensor.equal), torch.eq),
    **dict.fromkeys((torch.allclose, Tensor.allclose), torch.isclose),
}
CHECKPOINTING = (
    "a job cannot keep activation checkpointing, and would need the memory of a model without it. Turn it "
    "off, and save memory with a smaller batch and the runner's --accumulate"
)


def users_line(error: Exception | None = None) -> str:
    """The innermost one that is neither torch's nor ours: of this call, or where that was raised."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__))) if error else traceback.walk_stack(None)
    for frame, line in frames:
        if not str(frame.f_globals.get("__name__")).startswith(("torch.", "scriptoptim.")):
            file = frame.f_code.co_filename
            text = f"{file}, line {line}: {linecache.getline(file, line).strip()}"
            return text.encode("ascii", "backslashreplace").decode()  # TorchScript saves no other strings.
    return "an unknown line"


def untraced(function: Callable[[], Any]) -> Any:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return function()
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def _flat(value: Any) -> list[Any]:
    return [each for item in value for each in _flat(item)] if isinstance(value, list | tuple) else [value]


def _uses(tensor: Tensor) -> int:
    return len(torch._C._get_value_trace(tensor).uses())  # type: ignore[attr-defined]


@contextlib.contextmanager
def tracing_lengths() -> Iterator[None]:
    """Python makes an int of whatever `__len__` gives, so only another `len` can keep a length in a trace."""
    plain = builtins.len

    def length(value: Any) -> Any:
        is_traced = isinstance(value, Tensor) and torch._C._get_tracing_state() is not None
        return value.size(0) if is_traced and value.dim() > 0 else plain(value)

    builtins.len = length
    try:
        yield
    finally:
        builtins.len = plain


class Recording(TorchFunctionMode):
    """Sees every call of torch's that the model makes while it is traced."""

    def __init__(self, before: Before) -> None:
        super().__init__()
        self.before = before
        # For each single number that follows from random draws alone, the way to draw it again.
        self.draws: dict[Tensor, Callable[[], Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]  # The tracer would make it a constant.
            return args[0].detach()
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return self._assign(*args)
        if func is Tensor.register_hook:
            raise ValueError(f"a job cannot keep a hook on a gradient ({users_line()})")
        if getattr(func, "__name__", "") in ("__get__", "__set__", "__hash__", "_set_grad_enabled"):
            return func(*args, **kwargs)
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            raise ValueError(f"{CHECKPOINTING} ({users_line()})")
        if func in _COMPARING:
            same = untraced(lambda: func(*args, **kwargs))
            if same or args[0].shape == args[1].shape:
                self._freeze_branch(_COMPARING[func](*args, **kwargs).all())
            return same
        if func in _TO_TRUTH:
            return self._freeze_branch(args[0])
        if func in (*_TO_NUMBERS, Tensor.__array__, Tensor.__len__):
            self._freeze_numbers(args[0].size(0) if func is Tensor.__len__ else args[0])
            return untraced(lambda: func(*args, **kwargs))
        if not torch.is_grad_enabled():
            # Not the results: a buffer that is updated in place would join the graph.
            args, kwargs = tree_map_only(
                Tensor, lambda t: t.detach() if t.requires_grad else t, (args, kwargs)
            )
        if func is torch.nn.functional.dropout and not (kwargs["p"] and kwargs["training"]):
            return args[0]  # The JIT's optimiser would draw a mask even so.
        if "pool" in getattr(func, "__name__", "") and args[1:] and isinstance(args[1], Tensor):
            args = (args[0], list(args[1:2]), *args[2:]) if args[1].dim() == 0 else args  # A list is traced.
        return self._run_on_sizes(func, args, kwargs)

    def _assign(self, tensor: Tensor, data: Tensor) -> None:
        if untraced(lambda: (tensor.shape, tensor.dtype) != (data.shape, data.dtype)):
            raise ValueError(f"a job cannot give a tensor another shape or dtype ({users_line()})")
        tensor.detach().copy_(data.detach())

    def _run_on_sizes(self, func: Any, args: Any, kwargs: Any) -> Any:
        """In a trace a size is a tensor. Some functions read its number, and leave no sign of that."""
        given = [
            each
            for arg in (*args[isinstance(args[0], Tensor) if args else 0 :], *kwargs.values())
            for each in _flat(arg)
        ]
        sizes = [
            each
            for each in given
            if isinstance(each, Tensor) and each.dim() == 0 and each.dtype == torch.int64
        ]
        before = list(map(_uses, sizes))
        result = self._run(func, args, kwargs)
        if any(
            isinstance(each, Tensor) and all(each is not arg for arg in (*args, *sizes))
            for each in _flat(result)
        ):
            for size in [size for size, uses in zip(sizes, before, strict=True) if _uses(size) == uses]:
                self._freeze_numbers(size)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        generators = untraced(self.before.generators)
        result = func(*args, **kwargs)
        draws = not untraced(lambda: all(map(torch.equal, generators, self.before.generators())))
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if draws and tensors:  # An unused draw would be dropped, and all later ones differ from the model's.
            script_once(traced.keep_in_order)(tensors[0])
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if (draws or inputs) and all(map(self.draws.__contains__, inputs)) and isinstance(result, Tensor):
            earlier = {tensor: self.draws[tensor] for tensor in inputs}

            def again() -> Any:
                new_args, new_kwargs = tree_map_only(Tensor, lambda t: earlier[t](), (args, kwargs))
                return func(*new_args, **new_kwargs)

            if untraced(result.numel) == 1:
                self.draws[result] = again
        return result

    def _freeze_branch(self, condition: Tensor) -> bool:
        taken: bool = untraced(lambda: bool(condition))
        if draw := self.draws.get(condition):
            with torch.random.fork_rng(self.before.gpus):
                if untraced(lambda: any(bool(draw()) != taken for _ in range(1000))):
                    raise ValueError(
                        f"the model branches on a random number ({users_line()}), and a job can take only "
                        "one way: compute both and choose with torch.where, or set its probability to 0"
                    )
        message = (
            f"this batch takes another branch than the example did, which the job lacks ({users_line()})"
        )
        script_once(traced.check_branch)(condition, taken, message)
        return taken

    def _freeze_numbers(self, tensor: Tensor) -> None:
        message = (
            f"this batch gives another number than the example did, and the job has only that "
            f"({users_line()}): give it data of the example's shape, or compute that line with tensors"
        )
        script_once(traced.check_numbers)(tensor, untraced(lambda: tensor.detach().clone()), message)
