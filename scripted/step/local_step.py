"""The path of every step: check, measure, apply, finish. It runs under the engine's lock."""

import math

from torch import Tensor

from scriptoptim.scripted.control import Control, clip_factor
from scriptoptim.scripted.part import Part, Share


def check_count(parts: list[Part], count: int, what: str) -> None:
    wanted = sum([len(part.store.params) for part in parts])
    if count != wanted:
        labels: list[str] = []
        for part in parts:
            labels.extend([part.store.label(index) for index in range(len(part.store.params))])
        missing = f"; parameter {labels[count]} has none" if count < wanted else ""
        raise ValueError(f"got {count} {what}, but the optimizer has {wanted} parameters{missing}")


def check(control: Control, parts: list[Part], grads: list[Tensor | None], may_capture: bool) -> list[Share]:
    """Raises whatever any part would, so that none steps unless all can."""
    check_count(parts, len(grads), "gradients")
    shares: list[Share] = []
    start = 0
    for part in parts:
        if part.search is not None:
            raise RuntimeError(
                f"{part.store.traits.name} evaluates the loss itself: use step(closure) or a job's train_step"
            )
        own, adapting = grads, part.adapting
        if len(parts) > 1:
            own = grads[start : start + len(part.store.params)]
            start += len(own)
            if adapting is not None:  # On copies, for what it refuses.
                adapting._advance_groups([], [options.copy() for options in part.store.options])
        shares.append(part.check(own, control.needs_norm(), may_capture))
    return shares


def measure(control: Control, parts: list[Part], shares: list[Share]) -> float:
    """The sum of squares if the settings need it: NaN when `skip_nonfinite` has cause to skip."""
    total = 0.0
    if control.needs_norm():
        for part, share in zip(parts, shares):
            total += part.sum_of_squares(share.grads, control.skips_nonfinite())
    return total


def note_norm(control: Control, sum_of_squares: float, grad_scale: float) -> None:
    control.norm.value = math.sqrt(sum_of_squares) / grad_scale if control.needs_norm() else -1.0


def skips(control: Control, parts: list[Part], sum_of_squares: float) -> bool:
    skip = math.isnan(sum_of_squares) and control.skips_nonfinite()
    if skip:
        control.skipped += 1
        for part in parts:
            part.kernels.last_step = (0, 0)
    return skip


def finish(control: Control, parts: list[Part]) -> None:
    control.steps += 1
    for part in parts:
        part.advance_schedule()


def local_step(
    control: Control,
    parts: list[Part],
    shares: list[Share],
    sum_of_squares: float | None,
    grad_scale: float,
    bump_versions: bool,
) -> bool:
    """The step in which the CPU decides, and so waits for a GPU's norm. False if it was skipped."""
    total = measure(control, parts, shares) if sum_of_squares is None else sum_of_squares
    note_norm(control, total, grad_scale)
    if skips(control, parts, total):
        return False
    for part, share in zip(parts, shares):
        part.make_state(share.lacking_state)
    factor = clip_factor(control.max_grad_norm(), total, grad_scale)
    for part, share in zip(parts, shares):
        part.apply(share, factor, None, bump_versions)
    finish(control, parts)
    return True
