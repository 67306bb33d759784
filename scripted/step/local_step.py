"""The path of every step: check, measure, apply, finish. It runs under the engine's lock."""

import math

from torch import Tensor

from scriptoptim.scripted.control import Control, clip_factor
from scriptoptim.scripted.part import Part, Share, optional


def check_count(parts: list[Part], count: int, what: str) -> None:
    wanted, missing = 0, ""
    for part in parts:
        first, wanted = wanted, wanted + len(part.store.params)
        if first <= count and count < wanted:
            missing = f"; parameter {part.store.label(count - first)} has none"
    if count != wanted:
        raise ValueError(f"got {count} {what}, but the optimizer has {wanted} parameters{missing}")


def check(control: Control, parts: list[Part], grads: list[Tensor | None], may_capture: bool) -> list[Share]:
    """Raises whatever any part would, so that none steps unless all can."""
    check_count(parts, len(grads), "gradients")
    shares: list[Share] = []
    start = 0
    for part in parts:
        own = grads
        if len(parts) > 1:
            own = grads[start : start + len(part.store.params)]
            start += len(own)
            optional(part).try_groups()
        if part.store.traits.keeps_average:
            optional(part).check_in_training()
        if part.kernels.early is not None:
            optional(part).check_not_stepped(own)
        shares.append(part.check(control, own, may_capture))
    return shares


def measure(control: Control, parts: list[Part], shares: list[Share]) -> float:
    """The sum of squares: NaN when `skip_nonfinite` has cause to skip."""
    total = 0.0
    for place, part in enumerate(parts):
        total += optional(part).sum_of_squares(shares[place].grads, control.skips_nonfinite)
    return total


def skips(control: Control, parts: list[Part], sum_of_squares: float) -> bool:
    skip = math.isnan(sum_of_squares) and control.skips_nonfinite
    if skip:
        control.skipped += 1
        for part in parts:
            part.kernels.last_step = (0, 0)
    return skip


def decide(control: Control, parts: list[Part], sum_of_squares: float, grad_scale: float) -> float | None:
    """What the gradients are multiplied by, or None to skip the step."""
    if not control.needs_norm:
        control.norm.value = -1.0
        return 1.0 / grad_scale
    control.norm.value = math.sqrt(sum_of_squares) / grad_scale
    if skips(control, parts, sum_of_squares):
        return None
    return clip_factor(control.max_grad_norm, sum_of_squares, grad_scale)


def note_stepped(part: Part, grads: list[Tensor | None], natively: int, portably: int) -> None:
    if part.kernels.early is not None:
        optional(part).note_early(grads, natively, portably)
    else:
        part.kernels.last_step = (natively, portably)
        if natively + portably < len(grads):
            optional(part).count_idle(grads)


def apply(
    control: Control, part: Part, share: Share, factor: float, divisor: Tensor | None, bump_versions: bool
) -> None:
    if part.adapting is not None and part.kernels.early is None:
        optional(part).adapt(share.grads, factor, divisor)
    aside: dict[int, Tensor] | None = None
    if part.store.traits.keeps_average and (len(share.doubtful) > 0 or any(part.store.tied)):
        aside = optional(part).set_averages_aside(share.grads, share.lacking_state, control.steps)
    natively, portably = part.apply(share, factor, divisor, bump_versions)
    if aside is not None:
        optional(part).mend_averages(aside, control.steps)
    note_stepped(part, share.grads, natively, portably)


def finish(control: Control, parts: list[Part]) -> None:
    control.steps += 1
    for part in parts:
        if part.kernels.early is not None:
            optional(part).end_early()
        if part.schedule is not None:
            optional(part).advance_schedule()


def local_step(
    control: Control,
    parts: list[Part],
    shares: list[Share],
    sum_of_squares: float | None,
    grad_scale: float,
    bump_versions: bool,
) -> bool:
    """The step in which the CPU decides, and so waits for a GPU's norm. False if it was skipped."""
    if control.needs_norm and sum_of_squares is None:
        sum_of_squares = measure(control, parts, shares)
    factor = decide(control, parts, 0.0 if sum_of_squares is None else sum_of_squares, grad_scale)
    if factor is None:
        return False
    for place, part in enumerate(parts):
        part.make_state(shares[place].lacking_state)
    for place, part in enumerate(parts):
        apply(control, part, shares[place], factor, None, bump_versions)
    finish(control, parts)
    return True
