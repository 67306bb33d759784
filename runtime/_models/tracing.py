"""Traces a model in both of its modes, into one module that has the model's own tensors and names."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from scriptoptim._models.example import Example, Output, as_eager, named_tensors, own_loss, scriptable
from scriptoptim._models.functions import check_none_escaped, tracing_functions
from scriptoptim._models.modes import Before
from scriptoptim._models.recording import Recording, tracing_lengths, users_line
from scriptoptim.scripted import jit

# cpp/job/traced_mode.cpp knows such a module by these methods.
_METHODS = {True: "_in_training", False: "_in_evaluation"}

_FORWARD = """\
def forward(self, {parameters}):
{unlabelled}    if self.training:
        return self._in_training({arguments})
    return self._in_evaluation({arguments})
"""
_UNLABELLED = """\
    if {lacking}:
        if self.training:
            return self._in_training_unlabelled({arguments})
        return self._in_evaluation_unlabelled({arguments})
"""


class Layer(nn.Module):
    """A module's tensors and submodules, without its code."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self._parameters.update((k, v) for k, v in original._parameters.items() if v is not None)
        self._buffers.update((k, v) for k, v in original._buffers.items() if v is not None)
        for name, child in original._modules.items():
            if child is not None:
                self._modules[name] = child if isinstance(child, jit.ScriptModule) else Layer(child)


def _counters(module: nn.Module) -> dict[str, Any]:
    """The attributes that a trace takes for constants."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, int | float) or (isinstance(value, Tensor) and value.grad_fn is None)
    }


def _check_keeps_no_count(module: nn.Module, run: Callable[[], object]) -> None:
    """A cache changes with the first call, and a counter with every one."""
    run()
    first = {k: v.clone() if isinstance(v, Tensor) else v for k, v in _counters(module).items()}
    run()
    for name, value in _counters(module).items():
        old = first.get(name, value)
        if not (torch.equal(old, value) if torch.is_tensor(old) and torch.is_tensor(value) else old == value):
            raise ValueError(
                f"the model changes its attribute {name} with every call, and a job keeps only "
                "parameters and buffers: make it a buffer"
            )


def _keeping_buffers(module: nn.Module, run: Callable[[], Output]) -> Output:
    """A trace cannot assign to an attribute, so a buffer that is replaced is written in place."""
    held = [
        (path, part, part._buffers.copy())
        for path, part in module.named_modules()
        if type(part._buffers) is dict
    ]
    result = run()
    for path, part, buffers in held:
        for name, old in buffers.items():
            if (new := part._buffers.get(name)) is not old:
                if old is None or new is None or (old.dtype, old.dim()) != (new.dtype, new.dim()):
                    raise ValueError(
                        f"the model replaces its buffer {f'{path}.{name}'.lstrip('.')} by one of another "
                        "kind, which a job cannot do: call the model once before you save it"
                    )
                old.data.copy_(new.detach())  # Through `.data`, since backward may need the old values.
    return result


def _add_trace(
    holder: Any,
    name: str,
    original: nn.Module,
    run: Callable[..., Output],
    inputs: dict[str, Any],
    before: Before,
) -> None:
    def recorded(*values: Any) -> Output:
        with Recording(before), tracing_functions(), tracing_lengths():
            return _keeping_buffers(original, lambda: run(*values))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jit.TracerWarning)  # What they warn of has become a check.
        try:
            jit.add_trace(holder, name, recorded, inputs)
        except (RuntimeError, IndexError) as error:  # The eager model has just run.
            cause = str(error).strip().splitlines()[0]
            raise ValueError(f"torch cannot trace the model ({users_line(error)}): {cause}") from error
    check_none_escaped(holder._c._get_method(name).inlined_graph)


def _labels(model: nn.Module, example: Example, before: Before) -> list[str]:
    """The last inputs, as far as the model runs without them and then gives no loss."""
    labels: list[str] = []
    for name in reversed(list(example.inputs)[1:]):
        try:
            with before.in_mode(False), torch.no_grad():
                output = example.without([name, *labels]).copy().call(model)
                alone = (
                    example.without([name]).copy().call(model) if labels and example.by_keyword else output
                )
        except Exception:  # It needs that input.
            break
        if isinstance(output, Tensor) or own_loss(alone) is not None:
            break
        labels.insert(0, name)
    return labels


def _define_forward(holder: Any, names: list[str], labels: list[str]) -> None:
    others = [name for name in names if name not in labels]
    parameters = [f"{name}: Tensor" for name in others] + [
        f"{name}: Optional[Tensor] = None" for name in labels
    ]
    lacking = " or ".join(f"{name} is None" for name in labels)
    unlabelled = _UNLABELLED.format(lacking=lacking, arguments=", ".join(others)) if labels else ""
    holder.define(
        _FORWARD.format(parameters=", ".join(parameters), unlabelled=unlabelled, arguments=", ".join(names))
    )


def trace_model(model: nn.Module, example: Example, before: Before) -> tuple[jit.ScriptModule, list[str]]:
    """And the labels that it may be called without."""
    holder = jit.without_code(Layer(model))
    labels = _labels(model, example, before) if example.target is None else []
    for training, name in _METHODS.items():
        with before.in_mode(training):
            _check_keeps_no_count(model, lambda: example.copy().call(model))
        for suffix, own in [("", example), *[("_unlabelled", example.without(labels))] * bool(labels)]:

            def run(*values: Tensor, own: Example = own) -> Output:
                return scriptable(own._replace(inputs=dict(zip(own.inputs, values, strict=True))).call(model))

            with before.in_mode(training):
                _add_trace(holder, name + suffix, model, run, own.copy().inputs, before)
    methods = [name for name in holder._c._method_names() if name.startswith("_in_")]
    if len({str(holder._c._get_method(name).schema.returns[0].type) for name in methods}) > 1:
        raise ValueError(
            "the model returns another kind of output in evaluation mode, or without its labels, and a job's "
            "forward has only one: return a dict in all cases"
        )
    _define_forward(holder, list(example.inputs), labels)
    return holder, labels


def trace_loss(loss: Any, model: nn.Module, example: Example, before: Before) -> jit.ScriptModule:
    """It takes what the traced model returns, and gives the loss what the eager one would."""
    original = loss if isinstance(loss, nn.Module) else nn.Module()
    holder = jit.without_code(Layer(original))
    for training, name in _METHODS.items():
        with before.in_mode(training):
            like = (own := example.copy()).call(model)

            def run(output: Output, target: Tensor, like: Any = like) -> Any:
                return loss(as_eager(output, like), target)

            # Two fields may be one tensor here, and not in the job.
            output = scriptable(as_eager({k: v.clone() for k, v in named_tensors(like).items()}, like))
            _add_trace(holder, name, original, run, {"output": output, "target": own.target}, before)
    kind = holder._c._get_method("_in_training").schema.arguments[1].type.annotation_str
    parameters = f"output: {kind}, target: Tensor"
    holder.define(_FORWARD.format(parameters=parameters, unlabelled="", arguments="output, target"))
    return holder  # type: ignore[no-any-return]
