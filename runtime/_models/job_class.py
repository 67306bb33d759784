"""Writes the subclass of `Job` that has a model's signature."""

from typing import Any

import torch

from scriptoptim._models.scripting import NAMES, annotation_of
from scriptoptim._source import define
from scriptoptim.scripted.job import Job, loss_in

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


def _own_loss(kind: Any) -> str | None:
    """How a model's output of this script type gives its loss, as a template."""
    if kind.isSubtypeOf(torch.TensorType.get()):
        return "{}"
    if kind.annotation_str == "Dict[str, Tensor]":
        return "loss_in({})"
    return "{}.loss" if isinstance(kind, torch.TupleType) and "loss" in _fields(kind) else None


def _fields(kind: Any) -> list[str]:
    names: dict[str, Any] = {}
    return list(getattr(names.get(annotation_of(kind, names)), "_fields", ()))


def _source(schema: torch.FunctionSchema, has_criterion: bool, names: dict[str, Any]) -> str:
    arguments = schema.arguments[1:]
    parameters = ""
    for argument in arguments:
        parameters += f", {argument.name}: {annotation_of(argument.type, names)}"
        if argument.has_default_value():
            names[f"default_{argument.name}"] = argument.default_value
            parameters += f" = default_{argument.name}"
    most = next(
        (i for i, a in enumerate(arguments) if not torch.TensorType.get().isSubtypeOf(a.type)), len(arguments)
    )
    least = sum(not a.has_default_value() for a in arguments)
    own_loss = _own_loss(schema.returns[0].type)
    if least > most:
        message = f"the model's argument {arguments[most].name} is no tensor, so no batch can fill it"
        calls = f"        raise ValueError({message!r})"
        least = most
    elif not has_criterion and own_loss is None:
        calls = (
            '        raise ValueError("the job was saved with no loss, and the model\'s output is no tensor")'
        )
    else:
        calls = ""
        for count in range(least, most + 1):
            output = f"self.model({', '.join(f'batch[{i}]' for i in range(count))})"
            result = f"self.criterion({output}, batch[-1])" if has_criterion else str(own_loss).format(output)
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


def job_class(schema: torch.FunctionSchema, has_criterion: bool) -> type[Job]:
    """Saving the same model again reuses the class, and with it what torch has compiled."""
    names: dict[str, Any] = {}
    source = _source(schema, has_criterion, names)
    key = source + repr(names)
    if key not in _job_classes:
        _job_classes[key] = define("ModelJob", source, NAMES | names | {"Job": Job, "loss_in": loss_in})
    return _job_classes[key]
