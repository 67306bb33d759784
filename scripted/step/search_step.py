"""The step of a rule that evaluates the loss several times."""

import torch
from torch import Tensor

from scriptoptim.scripted.protocols import Schedule, Search
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.step.checks import check_count, check_gradient, check_param
from scriptoptim.scripted.step.kernels import Kernels
from scriptoptim.scripted.step.local_step import clip_factor, finish, measure, note_norm, skips


def search_step(
    store: Store,
    search: Search,
    schedule: Schedule | None,
    kernels: Kernels,
    loss: float,
    grads: list[Tensor | None],
    first: bool,
) -> bool:
    """Takes one evaluation, the step's first or a later one. True asks for another."""
    check_count(store, len(grads), "gradients")
    dense: list[Tensor] = []
    for index, param in enumerate(store.params):
        check_param(store, index)
        grad = grads[index]
        if grad is not None:
            check_gradient(store, index, grad)
        dense.append(torch.zeros_like(param) if grad is None else grad.detach().to_dense())
    measured: list[Tensor | None] = []
    for grad in dense:
        measured.append(grad)
    total = measure(store, kernels, measured)
    if first:
        note_norm(store, kernels, total, 1.0)
        search.begin(store.recipe.skip_nonfinite)
    if skips(store, total):
        search.undo()
        kernels.last_step = (0, 0)
        return False
    factor = clip_factor(store.recipe.max_grad_norm, total, 1.0)
    if factor != 1.0:
        dense = [grad * factor for grad in dense]
    params = [param.detach() for param in store.params]
    again = search.advance(params, loss, dense, store.state[0], store.options[0])
    store.revision += 1
    store.touch(0)
    if not again:
        kernels.last_step = (0, len(params))
        finish(store, schedule)
    return again
