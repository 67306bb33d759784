"""Chooses the way of a step."""

from torch import Tensor

from scriptoptim.scripted.batch import needs_other_ranks
from scriptoptim.scripted.control import Control
from scriptoptim.scripted.part import Part
from scriptoptim.scripted.step.gpu_step import Gpu
from scriptoptim.scripted.step.local_step import check, local_step


def step(
    control: Control,
    parts: list[Part],
    gpu: Gpu,
    grads: list[Tensor | None],
    sum_of_squares: float | None,
    grad_scale: float,
    bump_versions: bool,
) -> bool:
    """False if it was skipped.

    `sum_of_squares` replaces the measuring, where other engines have a share in it.
    """
    for part in parts:
        if len(part.store.shards) > 0 and needs_other_ranks(part.store.traits):
            raise RuntimeError(f"{part.store.traits.name} steps shards with the other ranks: call opt.step()")
    shares, stepped = check(control, parts, grads, False), True
    params = parts[0].store.params
    on_gpu = sum_of_squares is None and len(params) > 0 and params[0].is_cuda
    if on_gpu and control.max_grad_norm is not None and not control.skips_nonfinite:
        gpu.is_used = True
        gpu.steps.clipped_step(control, parts.copy(), shares.copy(), grad_scale, bump_versions)
    else:
        stepped = local_step(control, parts, shares, sum_of_squares, grad_scale, bump_versions)
        if gpu.is_used:
            gpu.steps.note_cpu_step(control)
    return stepped
