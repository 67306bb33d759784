from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.prodigy import descend, estimate, first_state, gradient, next_sum


def _sample(tensor: Tensor, options: dict[str, float]) -> Tensor:
    return tensor.flatten()[:: int(options["slice_p"])]


class SlicedProdigy:
    """Prodigy, with its estimate from every `slice_p`-th element only, which saves memory."""

    weights = ("p0",)
    never_negative = ("exp_avg_sq",)
    _sums_over_all = True

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return first_state(param, _sample(param, options), options)

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        for i, s in enumerate(batch.state["s"]):
            g = gradient(batch.params[i], batch.grads[i], options)
            if options["lr"] > 0.0:
                s.copy_(next_sum(s, _sample(g, options), options))
            descend(batch, i, g, options)

    def _measure_all(self, batch: Batch, options: dict[str, float]) -> list[float]:
        progress, size = 0.0, 0.0
        if options["lr"] > 0.0:
            for param, grad, s, p0 in zip(batch.params, batch.grads, batch.state["s"], batch.state["p0"]):
                p = _sample(param, options)
                g = gradient(p, _sample(grad, options), options)
                progress += float((g * (p0 - p)).sum())
                size += float(next_sum(s, g, options).abs().sum())
        return [progress, size]

    def _advance_groups(self, totals: list[float], options: list[dict[str, float]]) -> None:
        estimate(totals, options)
