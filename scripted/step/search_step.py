"""The step of a rule that evaluates the loss several times. Such a rule is its engine's only part."""

import math

import torch
from torch import Tensor

from scriptoptim.scripted.control import Control, clip_factor
from scriptoptim.scripted.part import Part, Share
from scriptoptim.scripted.step import moving_average
from scriptoptim.scripted.step.checks import check_gradient, check_param
from scriptoptim.scripted.step.local_step import check_count, finish, measure, skips


def search_step(
    control: Control, parts: list[Part], loss: float, grads: list[Tensor | None], first: bool
) -> bool:
    """Takes one evaluation, the step's first or a later one. True asks for another."""
    store, search = parts[0].store, parts[0].search
    assert search is not None
    check_count(parts, len(grads), "gradients")
    moving_average.check_in_training(store)
    dense: list[Tensor] = []
    measured: list[Tensor | None] = []
    for index, param in enumerate(store.params):
        check_param(store, index)
        grad = grads[index]
        if grad is not None:
            check_gradient(store, index, grad)
        dense.append(torch.zeros_like(param) if grad is None else grad.detach().to_dense())
        measured.append(dense[-1])
    none: list[int] = []
    total = measure(control, parts, [Share(measured, none, none, none)]) if control.needs_norm else 0.0
    if first:
        control.norm.value = math.sqrt(total) if control.needs_norm else -1.0
        search.begin(control.skips_nonfinite)
    if skips(control, parts, total):
        search.undo()
        return False
    factor = clip_factor(control.max_grad_norm, total, 1.0)
    if factor != 1.0:
        dense = [grad * factor for grad in dense]
    params = [param.detach() for param in store.params]
    again = search.advance(params, loss, dense, store.state[0], store.options[0])
    store.revision += 1
    store.touch(0)
    if not again:
        if store.traits.keeps_average:
            moving_average.follow_search(store)
        parts[0].kernels.last_step = (0, len(params))
        finish(control, parts)
    return again
