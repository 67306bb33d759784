from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.decay import decay_by_rate
from scriptoptim.scripted.rules.moments import bias, zero_moments_with_range


class StableAdamW:
    """Wortsman et al., 2023: AdamW, slowed for a tensor whose second moment lags behind its gradient.

    p = p - lr / max(1, rms(g / sqrt(v))) (m / (sqrt(v) + eps) + weight_decay p)
    The averages' weights are corrected for bias, so m and v need no correction.
    """

    never_negative = ("exp_avg_sq",)
    _counts_every_step = True

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return zero_moments_with_range(param)

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        beta1, beta2, eps = options["beta1"], options["beta2"], options["eps"]
        weight1, weight2 = (1.0 - beta1) / bias(beta1, batch.step), (1.0 - beta2) / bias(beta2, batch.step)
        for p, g, m, v in zip(batch.params, batch.grads, batch.state["exp_avg"], batch.state["exp_avg_sq"]):
            m.lerp_(g, weight1)
            v.lerp_(g * g, weight2)
            slowing = 1.0 / (g * g / v.clamp(min=eps * eps)).mean().sqrt().clamp(min=1.0)
            if options["weight_decay"] != 0.0:
                p.mul_(1.0 - slowing * decay_by_rate(options))
            p.sub_(m * (slowing * options["lr"]) / (v.sqrt() + eps))
