"""Tries a user's rule on a small tensor, so that its mistakes show before a step can be left half done."""

from operator import is_
from typing import Any

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch, Traits


def _fault_in_init(traits: Traits, param: Tensor, state: dict[str, Tensor]) -> str | None:
    taken = {param.data_ptr()}
    for key, value in state.items():
        if key in (*traits.scalar_names, "master_param"):
            return f"init makes '{key}', but that name is taken"
        if value.data_ptr() in taken:
            return f"init's '{key}' shares memory with the parameter or other state; clone it"
        if traits.elementwise and (value.shape, value.dtype) != (param.shape, param.dtype):
            return f"init's '{key}' must have the parameter's shape and dtype; make it with zeros_like"
        taken.add(value.data_ptr())
    return None


def _fault_in_update(
    rule: Any, traits: Traits, param: Tensor, state: dict[str, Tensor], options: dict[str, float]
) -> str | None:
    def written(batch: Batch) -> list[Tensor]:
        return [*batch.params, *(tensor for column in batch.state.values() for tensor in column)]

    grad, options_before = torch.ones_like(param), dict(options)
    scalars = dict(zip(traits.scalar_names[1:], traits.scalar_starts[1:], strict=True))
    batch = Batch([param], [grad], {key: [value] for key, value in state.items()}, dict(scalars), 1.0)
    before, version = written(batch), grad._version
    rule.update(batch, options)
    if grad._version != version:
        return "update writes batch.grads in place"
    if len(written(batch)) != len(before) or not all(map(is_, written(batch), before)):
        return "update puts new tensors into the batch, where they are lost; write in place"
    if undeclared := batch.scalars.keys() - scalars.keys():
        return f"update sets the scalar '{min(undeclared)}', which the class attribute `scalars` lacks"
    return None if options == options_before else "update writes its options; keep numbers in batch.scalars"


def rehearse(rule: Any, traits: Traits, options: dict[str, float], dims: int) -> None:
    """Runs the rule as plain Python, on a parameter of `dims` dimensions."""
    param = torch.ones([2] * min(dims, 8), dtype=torch.float64 if traits.elementwise else None, device="cpu")
    try:
        with torch.random.fork_rng(devices=[]):
            state = rule.init(param, options)
            fault = _fault_in_init(traits, param, state) or _fault_in_update(
                rule, traits, param, state, options
            )
    except KeyError as error:
        fault = f"it reads {error}, which is none of its options, state or scalars"
    except Exception:  # The rule may be for other shapes, or divide by zero, which script allows.
        return
    if fault:
        raise ValueError(f"the rule {traits.name} is not valid: {fault}")
