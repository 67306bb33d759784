import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch, Tensors
from scriptoptim.scripted.rules.moments import bias, zeros_with_range


def _beta3(options: dict[str, float]) -> float:
    return math.sqrt(options["beta2"]) if math.isnan(options["beta3"]) else options["beta3"]


def gradients(params: Tensors, grads: Tensors, options: dict[str, float]) -> Tensors:
    if options["weight_decay"] != 0.0 and options["decouple"] == 0.0:
        grads = torch._foreach_add(grads, params, alpha=options["weight_decay"])
    return grads


def _sum_weight(options: dict[str, float]) -> float:
    """Sums are kept over d0, so that they do not underflow."""
    rate = options["d_last"] if options["safeguard_warmup"] != 0.0 else options["dlr"]
    return options["d_last"] / options["d0"] * rate


def add_to_sums(batch: Batch, grads: Tensors, options: dict[str, float]) -> None:
    if options["lr"] > 0.0:
        torch._foreach_mul_(batch.state["s"], _beta3(options))
        torch._foreach_add_(batch.state["s"], grads, alpha=_sum_weight(options))


def terms(batch: Batch, params: Tensors, grads: Tensors, options: dict[str, float]) -> list[list[Tensor]]:
    """Each tensor's <g, p0 - p>, and the 1-norm that its s is about to have."""
    if not options["lr"] > 0.0:
        zeros = [param.new_zeros([]) for param in params]
        return [zeros, zeros]
    g, weight = gradients(params, grads, options), _sum_weight(options)
    ways = torch._foreach_sub(batch.state["p0"], params)
    progress = [torch.dot(a.reshape(-1), b.reshape(-1)) for a, b in zip(g, ways)]
    sums = torch._foreach_mul(batch.state["s"], _beta3(options))
    torch._foreach_add_(sums, g, alpha=weight)
    return [progress, list(torch._foreach_norm(sums, 1))]


def first_state(param: Tensor, sampled: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
    state = {"s": zeros_with_range(sampled), "p0": sampled.clone(), "exp_avg_sq": zeros_with_range(param)}
    if options["beta1"] > 0.0:
        state["exp_avg"] = zeros_with_range(param)
    return state


def descend(batch: Batch, g: Tensors, options: dict[str, float]) -> None:
    """Adam's step on d g. The averages take the d that the step began with, and eps the new one."""
    p, v, d = batch.params, batch.state["exp_avg_sq"], options["d_last"]
    beta1, beta2, learns = options["beta1"], options["beta2"], options["lr"] > 0.0
    if learns:
        torch._foreach_mul_(v, beta2)
        torch._foreach_addcmul_(v, g, g, d * d * (1.0 - beta2))
    if beta1 > 0.0:
        u: Tensors = batch.state["exp_avg"]
        if learns:
            torch._foreach_mul_(u, beta1)
            torch._foreach_add_(u, g, alpha=d * (1.0 - beta1))
    else:
        u = torch._foreach_mul(g, options["d"])
    rate = options["dlr"] if learns and options["d_denom"] != 0.0 else 0.0
    if options["weight_decay"] != 0.0 and options["decouple"] != 0.0:
        torch._foreach_mul_(p, 1.0 - options["weight_decay"] * rate)
    roots = torch._foreach_sqrt(v)
    torch._foreach_add_(roots, options["d"] * options["eps"])
    torch._foreach_addcdiv_(p, u, roots, -rate)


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
    _sums_over_all = 2  # How many.
    _complex = False

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return first_state(param, param, options)

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        g = gradients(batch.params, batch.grads, options)
        add_to_sums(batch, g, options)
        descend(batch, g, options)

    def _measure_all(self, batch: Batch, options: dict[str, float]) -> list[list[Tensor]]:
        return terms(batch, batch.params, batch.grads, options)

    def _advance_groups(self, totals: list[float], options: list[dict[str, float]]) -> None:
        estimate(totals, options)
