import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch


class Rprop:
    """Riedmiller and Braun, 1993, without weight backtracking.

    An element's step size grows by eta_plus while its gradient keeps its sign. When the sign flips, the
    size shrinks by eta_minus and the element rests.
    p = p - size sign(g)
    """

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {"prev": torch.zeros_like(param), "step_size": torch.full_like(param, options["lr"])}

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        prev, size = batch.state["prev"], batch.state["step_size"]
        agreement = torch._foreach_mul(batch.grads, prev)
        torch._foreach_sign_(agreement)
        kept = torch._foreach_clamp_min(agreement, 0.0)
        flipped = torch._foreach_sub(kept, agreement)
        # Exactly one of the three terms is not zero, so the factor is exact.
        factor = torch._foreach_add(kept, flipped)
        torch._foreach_neg_(factor)
        torch._foreach_add_(factor, 1.0)
        torch._foreach_add_(factor, kept, alpha=options["eta_plus"])
        torch._foreach_add_(factor, flipped, alpha=options["eta_minus"])
        torch._foreach_mul_(size, factor)
        torch._foreach_clamp_min_(size, options["step_size_min"])
        torch._foreach_clamp_max_(size, options["step_size_max"])
        # A clamp to zero where flipped and to infinity elsewhere: a product would turn inf into NaN.
        bound = torch._foreach_reciprocal(flipped)
        torch._foreach_sub_(bound, 1.0)
        torch._foreach_copy_(prev, batch.grads)
        torch._foreach_clamp_max_(prev, bound)
        torch._foreach_neg_(bound)
        torch._foreach_clamp_min_(prev, bound)
        torch._foreach_addcmul_(batch.params, torch._foreach_sign(prev), size, -1.0)
