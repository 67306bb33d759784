"""Holds a job to the eager model: loss, gradients, buffers and outputs, in both modes, on two batches."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from scriptoptim._models.example import Example, named_tensors, own_loss
from scriptoptim._models.modes import Before
from scriptoptim.scripted import jit

# Of a tensor's largest value. A model may take other operators when it is traced, and so round otherwise.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}

Results = dict[str, Tensor | None]


def _results(model: nn.Module, loss: Any, batch: Example, params: dict[str, Tensor]) -> Results:
    batch = batch.copy()
    output = batch.call(model)
    results: Results = {
        f"the output {name}".strip(): t.detach().clone() for name, t in named_tensors(output).items()
    }
    value = own_loss(output) if batch.target is None else loss(output, batch.target)
    if value is not None:
        results["the loss"] = value.detach()
        if value.requires_grad and value.numel() == 1 and params:
            grads = torch.autograd.grad(value, list(params.values()), allow_unused=True)
            results.update(
                (f"the gradient of {name}", grad) for name, grad in zip(params, grads, strict=True)
            )
    buffers = model.named_buffers(remove_duplicate=False)
    return results | {f"the buffer {name}": buffer.detach().clone() for name, buffer in buffers}


def _largest(tensor: Tensor | None) -> float:
    if tensor is None or tensor.numel() == 0 or tensor.dtype == torch.bool:
        return 0.0
    return float(tensor.to_dense().abs().nan_to_num(0, 0, 0).max())


def _difference(found: Tensor | None, wanted: Tensor | None, scale: float) -> str | None:
    if found is None or wanted is None:
        return None if found is wanted else f"only the {'model' if found is None else 'job'} has it"
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return f"it is {found.dtype} {list(found.shape)}, and the model's {wanted.dtype} {list(wanted.shape)}"
    found, wanted = found.to_dense(), wanted.to_dense()
    tolerance = _TOLERANCES.get(wanted.real.dtype, 0.0) * max(scale, _largest(wanted))
    if torch.allclose(found, wanted, rtol=0, atol=tolerance, equal_nan=True):
        return None
    error = (found.to(torch.cdouble) - wanted.to(torch.cdouble)).abs().max()
    return f"it is off by {float(error):.3g}, where the model's values reach {_largest(wanted):.3g}"


def _compare(found: Results, wanted: Results, case: str) -> None:
    # A gradient that is zero in theory, as that of an attention's key bias, is all rounding.
    noise = 0.01 * max((_largest(v) for k, v in wanted.items() if k.startswith("the gradient")), default=0)
    for name in {**wanted, **found}:
        is_gradient = name.startswith("the gradient")
        if difference := _difference(found.get(name), wanted.get(name), noise * is_gradient):
            advice = ". If the first call sets the model up, call it once before you save" * (
                "second" in case
            )
            raise ValueError(f"the job differs from the model in {name}, {case}: {difference}{advice}")


@contextlib.contextmanager
def _job_in_mode(job: Any, training: bool) -> Iterator[None]:
    """A scripted model may assign to its attributes, which are its own and not the eager model's."""
    modules = [*job.model.modules(), *job.criterion.modules()]
    attributes = [(module._c, name, value) for module in modules for name, value in jit.attributes(module)]
    if not training:
        job.model.eval(), job.criterion.eval()
    try:
        with jit.optimized_execution(False):
            yield
    finally:
        for module, name, value in attributes:
            module.setattr(name, value)


def _batches(model: nn.Module, example: Example, before: Before) -> Iterator[tuple[str, Example]]:
    yield "on the example", example
    for axis in (0, 1):
        longer = example.with_another_row(axis)
        with contextlib.suppress(Exception), before.in_mode(False), torch.no_grad():
            longer.copy().call(model)  # It may keep its rows elsewhere, or take only that many.
            break
    else:
        return
    yield "with one more row than the example has", longer


def prove(job: Any, model: nn.Module, loss: Any, example: Example, labels: list[str], before: Before) -> None:
    """Raises for the first difference. The job is in training mode."""
    names = {param: name for name, param in model.named_parameters()}
    trained = [param for param in dict.fromkeys(job.params()) if param.requires_grad]
    params = {names.get(param, f"the loss's parameter {index}"): param for index, param in enumerate(trained)}
    cases = list(_batches(model, example, before))
    cases += [
        (f"{case}, without {' and '.join(labels)}", own.without(labels)) for case, own in cases if labels
    ]
    for training in (True, False):
        for rows, batch in cases:
            case = f"in {'training' if training else 'evaluation'} mode {rows}"
            # A first call may set something up, and any call may leave a count for the next.
            calls = [case, f"{case}, called a second time"][: 1 + (batch is example)]
            with before.in_mode(training):
                wanted = [_results(model, loss, batch, params) for _ in calls]
            with before.in_mode(training), _job_in_mode(job, training):
                for call, theirs in zip(calls, wanted, strict=True):
                    try:
                        found = _results(job.model, job.criterion, batch._replace(by_keyword=False), params)
                    except (jit.Error, RuntimeError) as error:
                        cause = str(error).strip().splitlines()[-1].removeprefix("builtins.ValueError: ")
                        raise ValueError(
                            f"the job fails {call}, where the model does not: {cause}"
                        ) from error
                    _compare(found, theirs, call)
