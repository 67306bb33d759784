"""torch's own fused operators, for the rules that have one.

They check nothing, so the portable kernel gives them only tensors with equal, dense strides, and on the
CPU no halves. The contract suite holds them to the rules.
"""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.protocols import FusedNumbers
from scriptoptim.scripted.rules import adagrad
from scriptoptim.scripted.tensors import number


def _counts(batch: Batch, numbers: FusedNumbers) -> list[Tensor]:
    if len(numbers.counts) > 0:
        return numbers.counts
    return [torch.full([], batch.step, dtype=torch.float32, device=batch.params[0].device)] * len(
        batch.params
    )


def _inputs(batch: Batch, lr: float, numbers: FusedNumbers) -> tuple[list[Tensor], Tensor, Tensor | None]:
    """The gradients, the rate and the scale.

    An operator that unscales writes the gradients, so it gets copies.
    """
    rate, scale = numbers.rate, numbers.grad_scale
    rate = number(lr) if rate is None else rate.detach().float()
    if scale is None:
        return batch.grads, rate, None
    return list(torch._foreach_mul(batch.grads, 1.0)), rate, scale.float()


def _optional(batch: Batch, key: str) -> list[Tensor]:
    none: list[Tensor] = []
    return batch.state.get(key, none)


class FusedSGD:
    def __init__(self) -> None:
        pass

    def takes(self, param: Tensor) -> bool:
        return param.is_cpu or param.is_cuda

    def steady_scalars(self, options: dict[str, float]) -> dict[str, float] | None:
        """Without dampening, a first step is a later one from a buffer of zeros."""
        return {"moving": float(options["momentum"] != 0.0)} if options["dampening"] == 0.0 else None

    def update(self, batch: Batch, options: dict[str, float], numbers: FusedNumbers) -> None:
        grads, lr, scale = _inputs(batch, options["lr"], numbers)
        torch._fused_sgd_(
            batch.params,
            grads,
            _optional(batch, "momentum_buffer"),
            weight_decay=options["weight_decay"],
            momentum=options["momentum"],
            lr=lr,
            dampening=options["dampening"],
            nesterov=options["nesterov"] != 0.0,
            maximize=False,
            is_first_step=batch.scalars["moving"] == 0.0 and options["momentum"] != 0.0,
            grad_scale=scale,
            found_inf=numbers.found_inf,
        )
        if options["momentum"] != 0.0:
            batch.scalars["moving"] = 1.0


class FusedAdam:
    def __init__(self) -> None:
        pass

    def takes(self, param: Tensor) -> bool:
        return param.is_cpu or param.is_cuda

    def steady_scalars(self, options: dict[str, float]) -> dict[str, float] | None:
        none: dict[str, float] = {}
        return none

    def update(self, batch: Batch, options: dict[str, float], numbers: FusedNumbers) -> None:
        g, lr, scale = _inputs(batch, options["lr"], numbers)
        p, m, v = batch.params, batch.state["exp_avg"], batch.state["exp_avg_sq"]
        peak, counts = _optional(batch, "max_exp_avg_sq"), _counts(batch, numbers)
        beta1, beta2, amsgrad = options["beta1"], options["beta2"], options["amsgrad"] != 0.0
        decay, eps, found_inf = options["weight_decay"], options["eps"], numbers.found_inf
        # fmt: off
        if options["decoupled_weight_decay"] != 0.0:
            torch._fused_adamw_(p, g, m, v, peak, counts, lr=lr, beta1=beta1, beta2=beta2, weight_decay=decay,
                                eps=eps, amsgrad=amsgrad, maximize=False, grad_scale=scale,
                                found_inf=found_inf)
        else:
            torch._fused_adam_(p, g, m, v, peak, counts, lr=lr, beta1=beta1, beta2=beta2, weight_decay=decay,
                               eps=eps, amsgrad=amsgrad, maximize=False, grad_scale=scale,
                               found_inf=found_inf)
        # fmt: on


class FusedAdagrad:
    def __init__(self) -> None:
        pass

    def takes(self, param: Tensor) -> bool:
        return param.is_cpu

    def steady_scalars(self, options: dict[str, float]) -> dict[str, float] | None:
        return None

    def update(self, batch: Batch, options: dict[str, float], numbers: FusedNumbers) -> None:
        torch._fused_adagrad_(
            batch.params,
            batch.grads,
            batch.state["sum"],
            _counts(batch, numbers),
            lr=adagrad.rate(batch.step, options),
            lr_decay=0.0,
            weight_decay=options["weight_decay"],
            eps=options["eps"],
            maximize=False,
        )
