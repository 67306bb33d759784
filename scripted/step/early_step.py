"""`in_backward`: a host steps some parameters early, in any number of calls, and the next step ends that."""

from torch import Tensor

from scriptoptim.scripted.batch import Traits
from scriptoptim.scripted.control import Control
from scriptoptim.scripted.part import Part, optional
from scriptoptim.scripted.step.local_step import apply, check
from scriptoptim.scripted.tensors import stack_limit


def check_possible(traits: Traits, searches: bool, clips: bool, skips: bool) -> None:
    cause = ""
    if searches:
        cause = f"{traits.name} evaluates the loss itself"
    elif traits.sums_over_all or traits.reach == "batch":
        cause = f"{traits.name} reads across tensors"
    elif clips or skips:
        cause = ("max_grad_norm" if clips else "skip_nonfinite") + " needs all the gradients first"
    if cause != "":
        raise ValueError(f"in_backward steps each parameter alone, but {cause}")


def check_settings(control: Control, parts: list[Part]) -> None:
    for part in parts:
        clips = control.max_grad_norm is not None
        check_possible(part.store.traits, part.search is not None, clips, control.skips_nonfinite)


def least_sizes(parts: list[Part]) -> list[int]:
    """For each parameter, the elements that it must have to be stepped before backward ends.

    Smaller ones are not worth a call, and the bits of some depend on which others are stepped with them.
    Backward may still need one that shares its memory.
    """
    sizes: list[int] = []
    for part in parts:
        for param, is_tied in zip(part.store.params, part.store.tied):
            alone = stack_limit(param) // 2 + 1 if part.store.traits.matrices_only else 32768
            sizes.append(1 << 62 if is_tied else alone)
    return sizes


def step_early(control: Control, parts: list[Part], grads: list[Tensor | None]) -> None:
    check_settings(control, parts)
    shares = check(control, parts, grads, False)
    for place, part in enumerate(parts):
        optional(part).begin_early()
        part.make_state(shares[place].lacking_state)
    for place, part in enumerate(parts):
        apply(control, part, shares[place], 1.0, None, True)
