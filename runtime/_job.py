"""Joins a model and its loss to an engine."""

from typing import Any

import torch
from torch import nn

from scriptoptim._facts import param_names, searches
from scriptoptim._models import frozen
from scriptoptim._models.buffer_digests import buffer_digests
from scriptoptim._models.example import Batch, Example, own_loss, read_example
from scriptoptim._models.job_class import job_class
from scriptoptim._models.modes import Before
from scriptoptim._models.proof import prove
from scriptoptim._models.scripting import compiling, script_loss, script_model
from scriptoptim._models.tracing import trace_loss, trace_model
from scriptoptim._models.weight_names import weight_names
from scriptoptim.scripted import jit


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


def _joined(engine: Any, given: nn.Module, model: Any, criterion: Any, has_loss: bool) -> jit.ScriptModule:
    """`model` is the script or the trace of `given`."""
    if stray := _first_stray(engine, model, criterion):
        raise ValueError(f"{stray} is not the model's: build the optimizer from this model's parameters")
    names, digests = weight_names(given, model), buffer_digests(engine, model)
    with compiling("job", "A loss must take the model's output and one target tensor, and return a tensor"):
        kind = job_class(model._c._get_method("forward").schema, has_loss)
        job = kind(
            engine, model, criterion, searches(engine), names, digests, *frozen.stuck_in_training(given)
        )
        job.training = model.training
        scripted: jit.ScriptModule = jit.script(job)
    return scripted


def _as_it_scripts(engine: Any, given: nn.Module, loss: Any) -> jit.ScriptModule:
    frozen.check_trace(given, engine.params())
    model = script_model(given)
    frozen.check_can_run(model)
    return _joined(engine, given, model, script_loss(loss, model), loss is not None)


def _takes_in_order(model: jit.ScriptModule, example: Example) -> bool:
    names = [argument.name for argument in model._c._get_method("forward").schema.arguments[1:]]
    return not example.by_keyword or (
        names[: len(example.inputs)] == list(example.inputs) and not example.constants
    )


def _proven(engine: Any, model: nn.Module, loss: Any, example: Example) -> jit.ScriptModule:
    """A script keeps every branch, and a loss that the runner can look into. So each is tried first."""
    before = Before(model, *[loss] * isinstance(loss, nn.Module))
    with before.in_mode(True):
        output = example.copy().call(model)
    if loss is None and own_loss(output) is None:
        raise ValueError(
            f"the model returns a {type(output).__name__} with no loss in it: pass loss=, or put the model's "
            "labels into the example"
        )
    try:
        with before.in_mode(True):
            job = _as_it_scripts(engine, model, loss)
        if _takes_in_order(job.model, example):
            prove(job, model, loss, example, [], before)
            return job
    except (TypeError, ValueError):
        if isinstance(model, jit.ScriptModule):
            raise
    traced, labels = trace_model(model, example, before)
    try:
        with before.in_mode(True):
            job = _joined(engine, model, traced, script_loss(loss, traced), loss is not None)
    except TypeError:
        job = _joined(engine, model, traced, trace_loss(loss, model, example, before), True)
    prove(job, model, loss, example, labels, before)
    return job


def make_job(engine: Any, model: nn.Module, loss: Any, example: Batch | None) -> jit.ScriptModule:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    if isinstance(loss, type):
        raise TypeError(f"loss is the class {loss.__name__}: pass {loss.__name__}()")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss is a {type(loss).__name__}, but must be a module or a function")
    if example is None:
        return _as_it_scripts(engine, model, loss)
    with torch.inference_mode(False):
        return _proven(engine, model, loss, read_example(example, model, loss is not None))
