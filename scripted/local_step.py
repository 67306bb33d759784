"""The path of every step: check, clip, update, schedule."""

import math

import torch
from torch import Tensor

from scriptoptim.scripted.checks import check_count
from scriptoptim.scripted.kernels import Kernels
from scriptoptim.scripted.protocols import Fused, Rule, Schedule
from scriptoptim.scripted.store import Store
from scriptoptim.scripted.tensors import widened


def check(
    store: Store, rule: Rule, kernels: Kernels, grads: list[Tensor | None]
) -> tuple[list[int], list[int], list[int]]:
    """Raises on invalid input.

    Returns the parameters that no kernel vouched for, those that lack state, and those with sparse gradients.
    """
    check_count(store, len(grads), "gradients")
    if not store.scalars.is_cpu:  # Loading onto a device moves every tensor.
        store.scalars = store.scalars.cpu()
        store.revision += 1
    native = kernels.native
    doubtful = native.screen(store, grads) if native is not None else kernels.portable.screen(store, grads)
    if len(doubtful) == 0:
        return doubtful, doubtful, doubtful
    unready, sparse = kernels.checks.check(store, rule, grads, doubtful)
    return doubtful, unready, sparse


def needs_norm(store: Store) -> bool:
    return store.recipe.max_grad_norm is not None or store.recipe.skip_nonfinite


def summed(store: Store, grads: list[Tensor | None], sparse: list[int]) -> list[Tensor | None]:
    """Sums repeated sparse indices where a norm needs it, and fills in the rows that momentum moves."""
    if len(sparse) == 0:
        return grads
    result = grads.copy()
    for index in sparse:
        grad = grads[index]
        assert grad is not None
        if store.options[store.groups[index]].get("momentum", 0.0) != 0.0:
            result[index] = widened(grad.detach()).to_dense()
        elif needs_norm(store):
            result[index] = widened(grad.detach()).coalesce()
    return result


def measure(store: Store, kernels: Kernels, grads: list[Tensor | None]) -> float:
    """The sum of squares if the recipe needs it: NaN when `skip_nonfinite` has cause to skip."""
    if not needs_norm(store):
        return 0.0
    native = kernels.native
    if native is None:
        total = kernels.portable.sum_of_squares(grads, None)
    else:
        total, rest = native.sum_of_squares(grads)
        if len(rest) > 0:
            total += kernels.portable.sum_of_squares(grads, rest)
    if store.recipe.skip_nonfinite and math.isinf(total):  # Finite gradients can overflow it too.
        for grad in grads:
            if grad is not None and not bool(
                torch.isfinite(grad._values() if grad.is_sparse else grad).all()
            ):
                total = math.nan
    return total


def clip_factor(limit: float | None, sum_of_squares: float, grad_scale: float) -> float:
    """What the gradients are multiplied by. The 1e-6 is `clip_grad_norm_`'s."""
    if limit is None:
        return 1.0 / grad_scale
    shrink = limit / (math.sqrt(sum_of_squares) / grad_scale + 1e-6)
    return (1.0 if shrink > 1.0 else shrink) / grad_scale


def skips(store: Store, sum_of_squares: float) -> bool:
    skip = store.recipe.skip_nonfinite and math.isnan(sum_of_squares)
    if skip:
        store.skipped += 1
    return skip


def finish(store: Store, schedule: Schedule | None) -> None:
    store.steps += 1
    if schedule is not None:
        zeros = store.zero_options()
        schedule.advance(store.options)
        store.options_changed(zeros)


def local_step(
    store: Store,
    rule: Rule,
    fused: Fused | None,
    schedule: Schedule | None,
    kernels: Kernels,
    grads: list[Tensor | None],
    sum_of_squares: float | None,
    grad_scale: float,
    bump_versions: bool,
) -> bool:
    """One step, under the caller's lock. False if it was skipped."""
    doubtful, unready, sparse = check(store, rule, kernels, grads)
    grads = summed(store, grads, sparse)
    total = measure(store, kernels, grads) if sum_of_squares is None else sum_of_squares
    if skips(store, total):
        return False
    factor = clip_factor(store.recipe.max_grad_norm, total, grad_scale)
    native = kernels.native
    if len(unready) > 0:
        kernels.checks.complete(store, rule, unready, native is None)
    rest = native.apply(store, grads, factor, bump_versions) if native is not None else doubtful
    if native is None or len(rest) > 0:
        kernels.portable.apply(store, rule, fused, grads, rest, sparse, factor, bump_versions, native is None)
    finish(store, schedule)
    return True
