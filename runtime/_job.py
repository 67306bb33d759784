"""Joins a model and its loss to an engine."""

import functools
import json
import linecache
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from scriptoptim.scripted import jit
from scriptoptim.scripted.job import Job

_TEMPLATE = """\
class ModelJob(Job):
    def forward(self{parameters}):
        return self.model({arguments})

    @export
    def loss(self, batch: List[Tensor]) -> Tensor:
        count = len(batch) - {targets}
        if count < {least} or count > {most}:
            raise ValueError(f"the batch has {{len(batch)}} tensors, but the job takes {wanted}")
{calls}
"""


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return self.function(output, target)


def _scripted(module: nn.Module, what: str, advice: str) -> jit.ScriptModule:
    try:
        scripted: jit.ScriptModule = jit.script(module)
    except Exception as error:
        reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise TypeError(
            f"the {what} does not compile to TorchScript: {reason.strip(' :')}. {advice}"
        ) from error
    return scripted


def _source(schema: torch.FunctionSchema, has_criterion: bool) -> str:
    arguments = schema.arguments[1:]
    parameters = "".join(
        f", {a.name}: {a.type.annotation_str}" + (f" = {a.default_value!r}" if a.has_default_value() else "")
        for a in arguments
    )
    most = next(
        (i for i, a in enumerate(arguments) if not torch.TensorType.get().isSubtypeOf(a.type)), len(arguments)
    )
    least = sum(not a.has_default_value() for a in arguments)
    gives_tensor = schema.returns[0].type.isSubtypeOf(torch.TensorType.get())
    if least > most:
        calls = f'        raise ValueError("the model\'s argument {arguments[most].name} is no tensor, so no batch can fill it")'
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


@functools.cache
def _job_class(source: str) -> type[Job]:
    # TorchScript compiles from source text, which it finds through linecache.
    name = f"<scriptoptim job {_job_class.cache_info().currsize}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": __name__, "Job": Job, "export": jit.export}
    exec(
        "from typing import *\nfrom torch import Tensor\nfrom math import inf, nan\nNoneType = None",
        namespace,
    )
    exec(compile(source, name, "exec"), namespace)
    job: type[Job] = namespace["ModelJob"]
    return job


def make_job(engine: jit.ScriptModule, model: nn.Module, loss: Any) -> jit.ScriptModule:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    model = _scripted(model, "model", "Mend that, or pass model=torch.jit.trace(model, example_inputs)")
    criterion = nn.Identity() if loss is None else loss if isinstance(loss, nn.Module) else _Function(loss)
    criterion = _scripted(criterion, "loss", "Mend that, or compute the loss in the model and pass no loss")
    owned = {*model.parameters(), *criterion.parameters()}
    description = json.loads(engine.describe())
    for index, (param, name) in enumerate(zip(engine.params(), description["names"], strict=True)):
        if param not in owned:
            raise ValueError(
                f"the optimizer's parameter {index}{f' ({name})' if name else ''} is not the model's: "
                "build the optimizer from this model's parameters"
            )
    job_class = _job_class(_source(model.forward.schema, loss is not None))
    job = job_class(engine, model, criterion, description["rule"] == "LBFGS")
    job.training = model.training
    return _scripted(job, "job", "The loss must take the model's output and one target tensor")
