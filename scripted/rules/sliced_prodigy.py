from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.prodigy import add_to_sums, descend, estimate, first_state, gradients, terms


def _sample(tensor: Tensor, options: dict[str, float]) -> Tensor:
    return tensor.flatten()[:: int(options["slice_p"])]


class SlicedProdigy:
    """Prodigy, with its estimate from every `slice_p`-th element only, which saves memory."""

    weights = ("p0",)
    never_negative = ("exp_avg_sq",)
    _by_tensor = True
    _sums_over_all = 2  # How many.

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return first_state(param, _sample(param, options), options)

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        g = gradients(batch.params, batch.grads, options)
        add_to_sums(batch, [_sample(grad, options) for grad in g], options)
        descend(batch, g, options)

    def _measure_all(self, batch: Batch, options: dict[str, float]) -> list[list[Tensor]]:
        params = [_sample(param, options) for param in batch.params]
        return terms(batch, params, [_sample(grad, options) for grad in batch.grads], options)

    def _advance_groups(self, totals: list[float], options: list[dict[str, float]]) -> None:
        estimate(totals, options)
