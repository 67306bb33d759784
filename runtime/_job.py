"""Joins a model and its loss to an engine."""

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

from scriptoptim._buffer_digests import buffer_digests
from scriptoptim._facts import param_names, searches
from scriptoptim._native.toolchain import TORCH
from scriptoptim._source import define, rewrite
from scriptoptim._weight_names import weight_names
from scriptoptim.scripted import jit
from scriptoptim.scripted.job import Job

_TEMPLATE = """\
class ModelJob(Job):
    def forward(self{parameters}):
        self._choose_weights()
        return self.model({arguments})

    def _loss(self, batch: List[Tensor]) -> Tensor:
        count = len(batch) - {targets}
        if count < {least} or count > {most}:
            raise ValueError(f"the batch has {{len(batch)}} tensors, but the job takes {wanted}")
{calls}
"""


_CRITERION = """\
class Criterion(Module):
    def forward(self, output: {output}, target: Tensor):
        return function(output, target{keywords})
"""

_NAMES = {**vars(typing), "Tensor": Tensor, "Device": torch.device, "NoneType": None, "Module": nn.Module}


def _place(error: Exception) -> str:
    """The line where the compiler stopped or, if that is torch's, the user's own that led it there."""
    places = re.findall(r'File "([^<"]+)", line (\d+)', str(error))
    own = [place for place in places if not Path(place[0]).is_relative_to(TORCH)]
    if not places:
        return ""
    file, line = (own or places)[0]
    return f" ({file}, line {line}: {linecache.getline(file, int(line)).strip()})"


@contextlib.contextmanager
def _compiling(what: str, advice: str) -> Iterator[None]:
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


def _annotation(kind: Any, names: dict[str, Any]) -> str:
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
    annotation, keywords = _annotation(output, names), {}
    if isinstance(loss, functools.partial) and not loss.args:
        loss, keywords = loss.func, loss.keywords
    if getattr(loss, "__name__", "") == "<lambda>":
        source, outer = rewrite(functools.partial(loss, **keywords), [annotation, "Tensor"], to_float=False)
        loss, keywords = define("function", source, _NAMES | names | outer), {}
    source = _CRITERION.format(
        output=annotation, keywords="".join(f", {k}={v!r}" for k, v in keywords.items())
    )
    criterion: nn.Module = define("Criterion", source, _NAMES | names | {"function": loss})()
    return criterion


def _source(schema: torch.FunctionSchema, has_criterion: bool, names: dict[str, Any]) -> str:
    arguments = schema.arguments[1:]
    parameters = ""
    for argument in arguments:
        parameters += f", {argument.name}: {_annotation(argument.type, names)}"
        if argument.has_default_value():
            names[f"default_{argument.name}"] = argument.default_value
            parameters += f" = default_{argument.name}"
    most = next(
        (i for i, a in enumerate(arguments) if not torch.TensorType.get().isSubtypeOf(a.type)), len(arguments)
    )
    least = sum(not a.has_default_value() for a in arguments)
    gives_tensor = schema.returns[0].type.isSubtypeOf(torch.TensorType.get())
    if least > most:
        message = f"the model's argument {arguments[most].name} is no tensor, so no batch can fill it"
        calls = f"        raise ValueError({message!r})"
        least = most
    elif not (has_criterion or gives_tensor):
        calls = (
            '        raise ValueError("the job was saved with no loss, and the model\'s output is no tensor")'
        )
    else:
        calls = ""
        for count in range(least, most + 1):
            output = f"self.model({', '.join(f'batch[{i}]' for i in range(count))})"
            result = f"self.criterion({output}, batch[-1])" if has_criterion else output
            calls += f"        if count == {count}:\n    " * (count < most) + f"        return {result}\n"
    inputs = ", ".join(a.name for a in arguments[:most])
    return _TEMPLATE.format(
        parameters=parameters,
        arguments=", ".join(f"{a.name}={a.name}" for a in arguments),
        targets=int(has_criterion),
        least=least,
        most=most,
        wanted=f"({inputs})" + " and then the target" * has_criterion,
        calls=calls,
    )


_job_classes: dict[str, type[Job]] = {}


def _job_class(schema: torch.FunctionSchema, has_criterion: bool) -> type[Job]:
    """Saving the same model again reuses the class, and with it what torch has compiled."""
    names: dict[str, Any] = {}
    source = _source(schema, has_criterion, names)
    key = source + repr(names)
    if key not in _job_classes:
        _job_classes[key] = define("ModelJob", source, _NAMES | names | {"Job": Job})
    return _job_classes[key]


def _first_stray(engine: Any, *owners: nn.Module) -> str | None:
    """The label of a parameter of the engine that none of `owners` has."""
    owned = {param for owner in owners for param in owner.parameters()}
    for index, (param, name) in enumerate(zip(engine.params(), param_names(engine), strict=True)):
        if param not in owned:
            return f"the optimizer's parameter {index}{f' ({name})' if name else ''}"
    return None


def check_whole(job: Any) -> None:
    """Refuses a job whose model would be saved without the training that its optimizer has done."""
    if stray := _first_stray(job.engine, job.model, job.criterion):
        raise ValueError(
            f"{stray} is not that of the job's model, as after bind(), a copy or a conversion: pass model= "
            "and loss= for the model that it steps, or bind() the job to its own model's parameters"
        )


def make_job(engine: Any, model: nn.Module, loss: Any) -> jit.ScriptModule:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    if isinstance(loss, type):
        raise TypeError(f"loss is the class {loss.__name__}: pass {loss.__name__}()")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss is a {type(loss).__name__}, but must be a module or a function")
    tracing = (
        ""
        if isinstance(model, jit.ScriptModule)
        else ", or pass model=torch.jit._trace.trace(model, example_inputs), torch.jit.trace's lasting name"
    )
    with _compiling("model", "Mend that" + tracing):
        given, model = model, _scripted(model)
    names, digests = weight_names(given, model), buffer_digests(engine, model)
    schema = model._c._get_method("forward").schema
    with _compiling("loss", "Mend that, or compute the loss in the model and pass no loss"):
        criterion = _scripted(_criterion(loss, schema.returns[0].type))
    if stray := _first_stray(engine, model, criterion):
        raise ValueError(f"{stray} is not the model's: build the optimizer from this model's parameters")
    with _compiling("job", "A loss must take the model's output and one target tensor, and return a tensor"):
        job = _job_class(schema, loss is not None)(engine, model, criterion, searches(engine), names, digests)
        job.training = model.training
        scripted: jit.ScriptModule = jit.script(job)
    return scripted
