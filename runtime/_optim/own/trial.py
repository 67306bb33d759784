"""Tries a user's rule on a small tensor, so that its mistakes show before a step can be left half done."""

import contextlib
import itertools
import warnings
from operator import is_
from typing import Any

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch, Traits, is_elementwise


def _fault_in_init(traits: Traits, param: Tensor, state: dict[str, Tensor]) -> str | None:
    taken = {param.data_ptr()}
    for key, value in state.items():
        if key in (*traits.scalar_names, "master_param"):
            return f"init makes '{key}', but that name is taken"
        if value.data_ptr() in taken:
            return f"init's '{key}' shares memory with the parameter or other state; clone it"
        if is_elementwise(traits) and (
            value.shape != param.shape or value.dtype not in (param.dtype, torch.float32)
        ):
            return f"init's '{key}' must have the parameter's shape, and its dtype or float32; use zeros_like"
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


def check_marks(rule: Any, traits: Traits, options: dict[str, float]) -> None:
    """Only warns, since `init` may make an entry for shapes or options that are not tried here."""
    unknown = {*traits.weights, *traits.never_negative}
    trials = [options, dict.fromkeys(options, 1.0), dict.fromkeys(options, 0.0)]
    for trial, dims in itertools.product(trials, (1, 2)):
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
            unknown -= rule.init(torch.ones([2] * dims, device="cpu"), trial).keys()
    for name in sorted(unknown):
        warnings.warn(
            f"the rule {traits.name} marks '{name}', but its init makes no such state", stacklevel=2
        )


def try_rule(rule: Any, traits: Traits, options: dict[str, float], dims: int) -> None:
    """Runs the rule as plain Python, on a parameter of `dims` dimensions."""
    param = torch.ones(
        [2] * min(dims, 8), dtype=torch.float64 if is_elementwise(traits) else None, device="cpu"
    )
    try:
        with torch.random.fork_rng(devices=[]):
            state = rule.init(param, options)
            if not (fault := _fault_in_init(traits, param, state)):
                if is_elementwise(traits):
                    state = {key: value.to(param.dtype) for key, value in state.items()}
                fault = _fault_in_update(rule, traits, param, state, options)
    except KeyError as error:
        fault = f"it reads {error}, which is none of its options, state or scalars"
    except Exception:  # The rule may be for other shapes, or divide by zero, which script allows.
        return
    if fault:
        raise ValueError(f"the rule {traits.name} is not valid: {fault}")
