from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.moments import bias, zeros_with_range


def _weight(options: dict[str, float]) -> float:
    """Of this step's z in the average."""
    return float(options["k"] ** options["r"] * options["lr_max"] ** options["weight_lr_power"])


class ScheduleFreeAdamW:
    """Defazio et al., 2024: x is a weighted average of the iterates z, and gradients are taken between them.

    z = z - lr (g / (sqrt(v^) + eps) + weight_decay y)
    y = (1 - beta1) z + beta1 x
    The parameter holds y, so x needs no memory.
    """

    weights = ("z",)
    never_negative = ("exp_avg_sq",)

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {"z": param.clone(), "exp_avg_sq": zeros_with_range(param)}

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        lr, beta1, beta2 = options["scheduled_lr"], options["beta1"], options["beta2"]
        share = _weight(options) / options["weight_sum"] if options["weight_sum"] != 0.0 else 0.0
        for y, g, z, v in zip(batch.params, batch.grads, batch.state["z"], batch.state["exp_avg_sq"]):
            v.mul_(beta2).addcmul_(g, g, value=1.0 - beta2)
            u = g / v.sqrt().mul_(bias(beta2, options["k"]) ** -0.5).add_(options["eps"])
            if options["weight_decay"] != 0.0:
                u.add_(y, alpha=options["weight_decay"])
            y.lerp_(z, share).add_(u, alpha=lr * (beta1 * (1.0 - share) - 1.0))
            z.sub_(u, alpha=lr)

    def _advance_groups(self, totals: list[float], options: list[dict[str, float]]) -> None:
        for group in options:
            if group["train_mode"] == 0.0 and group["k"] > 0.0:
                raise RuntimeError(
                    "ScheduleFreeAdamW's parameters hold their average, from which it cannot step: "
                    + "call train(), or an artifact's use_average(False), before taking gradients"
                )
        for group in options:
            group["train_mode"] = 1.0
            group["k"] += 1.0
            group["scheduled_lr"] = group["lr"] * min(1.0, group["k"] / max(1.0, group["warmup_steps"]))
            group["lr_max"] = max(group["lr_max"], group["scheduled_lr"])
            group["weight_sum"] += _weight(group)

    def _measure_all(self, batch: Batch, options: dict[str, float]) -> list[list[Tensor]]:
        return []

    def _moved_weights(
        self, weights: Tensor, state: dict[str, Tensor], options: dict[str, float], to_average: bool
    ) -> Tensor:
        beta1 = options["beta1"]
        return weights.lerp(state["z"].to(weights.dtype), 1.0 - 1.0 / beta1 if to_average else 1.0 - beta1)
