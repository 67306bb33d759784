import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch


class Rprop:
    """Riedmiller and Braun, 1993, without weight backtracking.

    An element's step size grows by eta_plus while its gradient keeps its sign. When the sign flips, the
    size shrinks by eta_minus and the element rests.
    p = p - size sign(g)
    """

    never_negative = ("step_size",)

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {"prev": torch.zeros_like(param), "step_size": torch.full_like(param, options["lr"])}

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        for p, g, prev, size in zip(batch.params, batch.grads, batch.state["prev"], batch.state["step_size"]):
            agreement = g * prev
            flipped = agreement < 0.0
            kept_or_zero = torch.where(agreement > 0.0, size * options["eta_plus"], size)
            size.copy_(torch.where(flipped, size * options["eta_minus"], kept_or_zero))
            size.clamp_(options["step_size_min"], options["step_size_max"])
            prev.copy_(g).masked_fill_(flipped, 0.0)
            p.addcmul_(prev.sign(), size, value=-1.0)
