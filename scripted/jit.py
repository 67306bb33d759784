"""Every `torch.jit` entry point that the project uses.

torch 2.13 deprecates the public names and 2.16 removes them, while the private ones stay. No other
module needs to know that.
"""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_T = TypeVar("_T")

ScriptModule = torch.jit._script.ScriptModule
RecursiveScriptModule = torch.jit._script.RecursiveScriptModule
# Puts an `nn.Module` around one of torch's bare modules.
wrap: Callable[[Any], Any] = torch.jit._recursive.wrap_cpp_module
optimized_execution = torch.jit._fuser.optimized_execution
TracedModule = torch.jit._trace.TracedModule
TracerWarning = torch.jit._trace.TracerWarning
Error: type[Exception] = torch._C.JITException


def _entry_point(name: str, private_module: str) -> Callable[..., Any]:
    function = getattr(torch.jit, name, None) or getattr(importlib.import_module(private_module), name)

    @functools.wraps(function)
    def quiet(*args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r".*torch\.jit\.\w+.* (deprecated|not supported)")
            return function(*args, **kwargs)

    return quiet


_script = _entry_point("script", "torch.jit._script")
_interface = _entry_point("interface", "torch.jit._script")
save = _entry_point("save", "torch.jit._serialization")
load = _entry_point("load", "torch.jit._serialization")
trace = _entry_point("trace", "torch.jit._trace")


def script(source: Any) -> Any:
    """Compiles a module, a function or a class, and whatever it calls.

    Call it where the result is first needed: as a decorator it would add to the time of an import.
    """
    if isinstance(source, type):
        # torch looks a class's names up in the caller's frame, which would be this one.
        return _script(source, _rcb=torch._jit_internal.createResolutionCallbackForClassMethods(source))
    return _script(source)


def without_code(module: torch.nn.Module) -> Any:
    """A script module of the same tensors and submodules, with types of its own and no methods yet."""
    return torch.jit._recursive.create_script_module(module, lambda _: (), share_types=False)


def add_trace(module: Any, name: str, function: Callable[..., Any], inputs: dict[str, Any]) -> None:
    """Makes a method of `function`. Where it reads a tensor that the module holds, so will the method."""
    arguments = tuple(inputs.values())
    module._c._create_method_from_trace(
        name, function, arguments, lambda _: "", False, False, list(inputs), False
    )


def attributes(module: Any) -> list[tuple[str, Any]]:
    """Those of a script module that are tensors or numbers."""
    found = cast(Any, torch._C)._jit_debug_module_iterators(module._c)["named_attributes"]
    return [(name, value) for name, value in found if isinstance(value, torch.Tensor | int | float)]


def interface(cls: _T) -> _T:
    """Declares a TorchScript interface. Its methods may name the types of the module that holds it."""
    namespace = dict(vars(importlib.import_module(cls.__module__)), _declare=_interface.__wrapped__, _cls=cls)  # type: ignore[attr-defined]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r".*torch\.jit\.\w+.* (deprecated|not supported)")
        # torch resolves names in its caller's frame, so give it a frame with the right globals.
        exec("_declare(_cls)", namespace)
    return cls


def export(method: _T) -> _T:
    """Marks a method of a module for compilation."""
    torch._jit_internal.export(method)  # type: ignore[arg-type]
    return method
