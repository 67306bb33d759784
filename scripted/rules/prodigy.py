import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.moments import bias


def _beta3(options: dict[str, float]) -> float:
    return math.sqrt(options["beta2"]) if math.isnan(options["beta3"]) else options["beta3"]


def gradient(p: Tensor, g: Tensor, options: dict[str, float]) -> Tensor:
    coupled = options["weight_decay"] != 0.0 and options["decouple"] == 0.0
    return g.add(p, alpha=options["weight_decay"]) if coupled else g


def next_sum(s: Tensor, g: Tensor, options: dict[str, float]) -> Tensor:
    """Sums are kept over d0, so that they do not underflow."""
    rate = options["d_last"] if options["safeguard_warmup"] != 0.0 else options["dlr"]
    return (s * _beta3(options)).add_(g, alpha=options["d_last"] / options["d0"] * rate)


def first_state(param: Tensor, sampled: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
    state = {"s": torch.zeros_like(sampled), "p0": sampled.clone(), "exp_avg_sq": torch.zeros_like(param)}
    if options["beta1"] > 0.0:
        state["exp_avg"] = torch.zeros_like(param)
    return state


def descend(batch: Batch, i: int, g: Tensor, options: dict[str, float]) -> None:
    """Adam's step on d g. The averages take the d that the step began with, and eps the new one."""
    p, v, d = batch.params[i], batch.state["exp_avg_sq"][i], options["d_last"]
    beta1, beta2, learns = options["beta1"], options["beta2"], options["lr"] > 0.0
    if learns:
        v.mul_(beta2).addcmul_(g, g, value=d * d * (1.0 - beta2))
    if beta1 > 0.0:
        u = batch.state["exp_avg"][i]
        if learns:
            u.mul_(beta1).add_(g, alpha=d * (1.0 - beta1))
    else:
        u = g * (options["d"] if learns else 0.0)
    rate = options["dlr"] if options["d_denom"] != 0.0 else 0.0
    if options["weight_decay"] != 0.0 and options["decouple"] != 0.0:
        p.mul_(1.0 - options["weight_decay"] * rate)
    p.addcdiv_(u, v.sqrt().add_(options["d"] * options["eps"]), value=-rate)


def estimate(totals: list[float], groups: list[dict[str, float]]) -> None:
    """All groups share the first one's d."""
    first, lr = groups[0], max([group["lr"] for group in groups])
    for index, group in enumerate(groups):
        if group["lr"] != lr and group["lr"] != 0.0:
            raise RuntimeError(
                f"group {index} has lr {group['lr']} and another {lr}, but Prodigy finds one step size "
                + "for all groups: each lr must be the same, or 0"
            )
    d, k = first["d"], first["k"] + 1.0
    if first["use_bias_correction"] != 0.0:
        lr *= math.sqrt(bias(first["beta2"], k)) / bias(first["beta1"], k)
    news = {"d_last": d, "dlr": d * lr, "d_denom": 0.0 if len(totals) == 0 else totals[1]}
    if news["d_denom"] != 0.0:
        numerator = _beta3(first) * first["d_numerator"] + d / first["d0"] * d * lr * totals[0]
        d_hat = first["d_coef"] * numerator / totals[1]
        d_max = max(first["d_max"], d_hat)
        d = min(d_max, (max(d, d_hat) if d == first["d0"] else d) * first["growth_rate"])
        news.update({"d": d, "d_max": d_max, "d_hat": d_hat, "d_numerator": numerator, "k": k})
    for group in groups:
        group.update(news)


class Prodigy:
    """Mishchenko and Defazio, 2024: Adam with a step size d, which estimates how far away the solution is.

    r = beta3 r + lr d^2 <g, p0 - p>;  s = beta3 s + lr d^2 g
    d = max(d, r / |s|_1), with both sums over all parameters
    """

    weights = ("p0",)
    never_negative = ("exp_avg_sq",)
    _sums_over_all = True
    _complex = False

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return first_state(param, param, options)

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        for i, s in enumerate(batch.state["s"]):
            g = gradient(batch.params[i], batch.grads[i], options)
            if options["lr"] > 0.0:
                s.copy_(next_sum(s, g, options))
            descend(batch, i, g, options)

    def _measure_all(self, batch: Batch, options: dict[str, float]) -> list[float]:
        progress, size = 0.0, 0.0
        if options["lr"] > 0.0:
            for p, grad, s, p0 in zip(batch.params, batch.grads, batch.state["s"], batch.state["p0"]):
                g = gradient(p, grad, options)
                progress += float((g * (p0 - p)).sum())
                size += float(next_sum(s, g, options).abs().sum())
        return [progress, size]

    def _advance_groups(self, totals: list[float], options: list[dict[str, float]]) -> None:
        estimate(totals, options)
