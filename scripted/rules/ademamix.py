import math

from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.moments import bias, zero_moments_with_range, zeros_with_range


class AdEMAMix:
    """Pagliardini et al., 2024: Adam with a second, slow average s of the gradients.

    p = p - lr ((m^ + alpha s) / (sqrt(v^) + eps) + weight_decay p)
    Over `t_alpha_beta3` steps alpha rises from 0, and the half-life of s from that of m.
    """

    never_negative = ("exp_avg_sq",)
    _counts_every_step = True

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        state = zero_moments_with_range(param)
        state["exp_avg_slow"] = zeros_with_range(param)
        return state

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        lr, decay, alpha, t = options["lr"], options["weight_decay"], options["alpha"], batch.step
        beta1, beta2, beta3 = options["beta1"], options["beta2"], options["beta3"]
        if t < options["t_alpha_beta3"]:
            done = t / options["t_alpha_beta3"]
            alpha *= done
            beta3 = min(beta3, math.exp(1.0 / ((1.0 - done) / math.log(beta1) + done / math.log(beta3))))
        state = batch.state
        for p, grad, m, v, s in zip(
            batch.params, batch.grads, state["exp_avg"], state["exp_avg_sq"], state["exp_avg_slow"]
        ):
            g = grad
            if decay != 0.0:
                if options["weight_decouple"] != 0.0:
                    p.mul_(1.0 - lr * decay)
                else:
                    g = grad.add(p, alpha=decay)
            m.lerp_(g, 1.0 - beta1)
            v.mul_(beta2).addcmul_(g, g, value=1.0 - beta2)
            s.lerp_(g, 1.0 - beta3)
            u = (s * alpha).add_(m, alpha=1.0 / bias(beta1, t))
            p.addcdiv_(u, v.sqrt().mul_(bias(beta2, t) ** -0.5).add_(options["eps"]), value=-lr)
