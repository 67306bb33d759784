"""Scripts a model or a loss, and says where the compiler stopped."""

import contextlib
import functools
import linecache
import re
import sys
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scriptoptim._native.places import TORCH
from scriptoptim._source import define, rewrite
from scriptoptim.scripted import jit

_CRITERION = """\
class Criterion(Module):
    def forward(self, output: {output}, target: Tensor):
        return function(output, target{keywords})
"""

_ADVICE = "Mend that, or save the eager model with example=batch, so that it is traced"
NAMES = {**vars(typing), "Tensor": Tensor, "Device": torch.device, "NoneType": None, "Module": nn.Module}


def _place(error: Exception) -> str:
    """The line where the compiler stopped or, if that is torch's, the user's own that led it there."""
    places = re.findall(r'File "([^<"]+)", line (\d+)', str(error))
    own = [place for place in places if not Path(place[0]).is_relative_to(TORCH)]
    if not places:
        return ""
    file, line = (own or places)[0]
    return f" ({file}, line {line}: {linecache.getline(file, int(line)).strip()})"


@contextlib.contextmanager
def compiling(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise TypeError(
            f"the {what} does not compile to TorchScript: {reason.strip(' :.')}{_place(error)}. {advice}"
        ) from error


def _scripted(module: nn.Module) -> jit.ScriptModule:
    scripted: jit.ScriptModule = jit.script(module)
    if not scripted._c._has_method("forward"):
        raise ValueError("it has no forward method")
    graph: Any = scripted.inlined_graph  # Its nodes live only as long as it does.
    for node in graph.findAllNodes("prim::PythonOp"):
        raise ValueError(f"it calls {node.pyname()} in Python, which an artifact cannot do")
    return scripted


def annotation_of(kind: Any, names: dict[str, Any]) -> str:
    """A script type as Python source. The user's classes that it mentions are added to `names`."""

    def alias(match: re.Match[str]) -> str:
        path = re.sub(r"___torch_mangle_\d+\.", "", match[1])
        name = "class_" + path.replace(".", "_")
        module, _, cls = path.rpartition(".")
        names[name] = getattr(sys.modules.get(module or "__main__"), cls, None)
        if names[name] is None:
            raise ValueError(f"the class {path} must be defined at the top level of its module")
        return name

    return re.sub(r"__torch__\.([\w.]+)", alias, kind.annotation_str)


def _criterion(loss: Any, output: Any) -> nn.Module:
    """The loss as a module. `output` is the script type of what the model returns."""
    if loss is None or isinstance(loss, nn.Module):
        return nn.Identity() if loss is None else loss
    names: dict[str, Any] = {}
    annotation, keywords = annotation_of(output, names), {}
    if isinstance(loss, functools.partial) and not loss.args:
        loss, keywords = loss.func, loss.keywords
    if getattr(loss, "__name__", "") == "<lambda>":
        source, outer = rewrite(functools.partial(loss, **keywords), [annotation, "Tensor"], to_float=False)
        loss, keywords = define("function", source, NAMES | names | outer), {}
    source = _CRITERION.format(
        output=annotation, keywords="".join(f", {k}={v!r}" for k, v in keywords.items())
    )
    criterion: nn.Module = define("Criterion", source, NAMES | names | {"function": loss})()
    return criterion


def script_model(model: nn.Module) -> jit.ScriptModule:
    with compiling("model", _ADVICE):
        return _scripted(model)


def script_loss(loss: Any, model: jit.ScriptModule) -> jit.ScriptModule:
    output = model._c._get_method("forward").schema.returns[0].type
    with compiling("loss", _ADVICE):
        return _scripted(_criterion(loss, output))
