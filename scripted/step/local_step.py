"""The path of every step: check, measure, apply, finish."""

import math

import torch
from torch import Tensor

from scriptoptim.scripted.portable.totals import added
from scriptoptim.scripted.protocols import Adapting, Fused, Rule, Schedule
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.step.checks import check_count
from scriptoptim.scripted.step.kernels import Kernels


def check(
    store: Store, rule: Rule, kernels: Kernels, grads: list[Tensor | None], may_capture: bool = False
) -> tuple[list[int], list[int], list[int]]:
    """Raises on invalid input.

    Returns the parameters that no kernel vouched for, those that lack state, and those with sparse gradients.
    """
    check_count(store, len(grads), "gradients")
    if not (store.scalars.is_cpu or kernels.counts_on_device):  # Loading onto a device moves every tensor.
        store.scalars = store.scalars.cpu()
        store.revision += 1
    native = kernels.native
    doubtful = (
        native.screen(store, grads, may_capture)
        if native is not None
        else kernels.portable.screen(store, grads)
    )
    if len(doubtful) == 0:
        return doubtful, doubtful, doubtful
    unready, sparse = kernels.checks.check(store, rule, kernels.schemas, grads, doubtful)
    return doubtful, unready, sparse


def make_state(store: Store, rule: Rule, kernels: Kernels, indices: list[int]) -> None:
    if store.traits.counts_every_step:
        kernels.detours.catch_up(store, indices)
    kernels.checks.complete(store, rule, kernels.schemas, indices, kernels.native is None)


def needs_norm(store: Store) -> bool:
    return store.recipe.max_grad_norm is not None or store.recipe.skip_nonfinite


def merge_sparse(
    store: Store, kernels: Kernels, grads: list[Tensor | None], sparse: list[int]
) -> list[Tensor | None]:
    return (
        grads if len(sparse) == 0 else kernels.detours.merge_sparse(store, grads, sparse, needs_norm(store))
    )


def measure(store: Store, kernels: Kernels, grads: list[Tensor | None]) -> float:
    """The sum of squares if the recipe needs it: NaN when `skip_nonfinite` has cause to skip."""
    if not needs_norm(store):
        return 0.0
    if len(store.repeats) > 0:  # A parameter counts once, however often it is listed.
        grads = grads.copy()
        for index in store.repeats:
            grads[index] = None
    native = kernels.native
    if native is None:
        total = kernels.portable.sum_of_squares(grads, None)
    else:
        total, rest = native.sum_of_squares(grads)
        if len(rest) > 0:
            total += kernels.portable.sum_of_squares(grads, rest)
    # Finite gradients can overflow it too.
    if store.recipe.skip_nonfinite and math.isinf(total) and not kernels.detours.all_finite(grads):
        total = math.nan
    return total


def clip_factor(limit: float | None, sum_of_squares: float, grad_scale: float) -> float:
    """What the gradients are multiplied by. The 1e-6 is `clip_grad_norm_`'s."""
    if limit is None:
        return 1.0 / grad_scale
    shrink = limit / (math.sqrt(sum_of_squares) / grad_scale + 1e-6)
    return (1.0 if shrink > 1.0 else shrink) / grad_scale


def note_norm(store: Store, kernels: Kernels, sum_of_squares: float, grad_scale: float) -> None:
    kernels.norm = math.sqrt(sum_of_squares) / grad_scale if needs_norm(store) else -1.0
    kernels.norm_is_on_gpu = False


def last_norm(store: Store, kernels: Kernels) -> Tensor | None:
    native = kernels.native
    doubles = any([param.dtype in [torch.float64, torch.complex128] for param in store.params[:1]])
    dtype = torch.float64 if doubles else torch.float32
    if native is not None and kernels.norm_is_on_gpu:
        return native.norm_on_gpu().to(dtype, False, True)
    return None if kernels.norm < 0.0 else torch.scalar_tensor(kernels.norm, dtype=dtype)


def skips(store: Store, sum_of_squares: float) -> bool:
    skip = store.recipe.skip_nonfinite and math.isnan(sum_of_squares)
    if skip:
        store.skipped += 1
    return skip


def advance(store: Store, schedule: Schedule) -> None:
    zeros = store.zero_options()
    schedule.advance(store.options)
    store.options_changed(zeros)


def finish(store: Store, schedule: Schedule | None) -> None:
    store.steps += 1
    if schedule is not None:
        advance(store, schedule)


def adapt(
    store: Store, adapting: Adapting, kernels: Kernels, grads: list[Tensor | None], factor: float
) -> None:
    native = kernels.native
    totals: list[float] = []
    adapting._advance_groups(totals.copy(), store.options)
    store.options_revision += 1
    if store.traits.sums_over_all:
        if native is None:
            rest = list(range(len(grads)))
        else:
            totals, rest = native.totals(store, grads, factor)
        if len(rest) > 0:
            totals = added(totals, kernels.portable.totals(store, adapting, grads, rest, factor))
        adapting._advance_groups(totals, store.options)
        store.options_revision += 1


def apply(
    store: Store,
    rule: Rule,
    fused: Fused | None,
    kernels: Kernels,
    grads: list[Tensor | None],
    doubtful: list[int],
    sparse: list[int],
    factor: float,
    bump_versions: bool,
) -> tuple[int, int]:
    """The native kernel steps what it can prove safe, and the portable one the rest. Returns their counts."""
    native = kernels.native
    natively, portably, rest = 0, 0, doubtful
    if native is not None:
        natively, rest = native.apply(store, grads, factor, bump_versions)
    if native is None or len(rest) > 0:
        portably = kernels.portable.apply(
            store, rule, fused, grads, rest, sparse, factor, bump_versions, native is None
        )
    return natively, portably


def local_step(
    store: Store,
    rule: Rule,
    fused: Fused | None,
    adapting: Adapting | None,
    schedule: Schedule | None,
    kernels: Kernels,
    grads: list[Tensor | None],
    sum_of_squares: float | None,
    grad_scale: float,
    bump_versions: bool,
) -> bool:
    """One step, under the caller's lock. False if it was skipped."""
    native, limit = kernels.native, store.recipe.max_grad_norm
    doubtful, unready, sparse = check(store, rule, kernels, grads)
    grads = merge_sparse(store, kernels, grads, sparse)
    kernels.last_step_is_tallied = False
    # Only a step that may be skipped must know its norm before it makes state.
    if store.recipe.skip_nonfinite:
        total = measure(store, kernels, grads) if sum_of_squares is None else sum_of_squares
        if skips(store, total):
            note_norm(store, kernels, total, grad_scale)
            kernels.last_step = (0, 0)
            return False
        sum_of_squares = total
    if len(unready) > 0:
        make_state(store, rule, kernels, unready)
    alone = -1
    if native is not None and limit is not None and sum_of_squares is None and adapting is None:
        alone = native.step_on_gpu(store, grads, limit, False, grad_scale, bump_versions, None, False)
    if alone >= 0:
        kernels.last_step, kernels.norm_is_on_gpu = (alone, 0), True
    else:
        total = measure(store, kernels, grads) if sum_of_squares is None else sum_of_squares
        factor = clip_factor(limit, total, grad_scale)
        if adapting is not None:
            adapt(store, adapting, kernels, grads, factor)
        kernels.last_step = apply(store, rule, fused, kernels, grads, doubtful, sparse, factor, bump_versions)
        note_norm(store, kernels, total, grad_scale)
    if store.traits.counts_every_step and kernels.last_step[0] + kernels.last_step[1] < len(grads):
        kernels.detours.count_idle(store, grads)
    finish(store, schedule)
    return True
