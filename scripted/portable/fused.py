"""torch's own fused operators, for the rules that have one.

They check nothing, so the portable kernel gives them only tensors with equal, dense strides, and on the
CPU no halves. The contract suite holds them to the rules.
"""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.adagrad import rate


def _steps(batch: Batch) -> list[Tensor]:
    step = torch.full([], batch.step, dtype=torch.float32, device=batch.params[0].device)
    return [step] * len(batch.params)


def _optional(batch: Batch, key: str) -> list[Tensor]:
    none: list[Tensor] = []
    return batch.state.get(key, none)


class FusedSGD:
    def __init__(self) -> None:
        pass

    def takes(self, param: Tensor) -> bool:
        return param.is_cpu or param.is_cuda

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        torch._fused_sgd_(
            batch.params,
            batch.grads,
            _optional(batch, "momentum_buffer"),
            weight_decay=options["weight_decay"],
            momentum=options["momentum"],
            lr=options["lr"],
            dampening=options["dampening"],
            nesterov=options["nesterov"] != 0.0,
            maximize=False,
            is_first_step=batch.scalars["moving"] == 0.0 and options["momentum"] != 0.0,
        )
        if options["momentum"] != 0.0:
            batch.scalars["moving"] = 1.0


class FusedAdam:
    def __init__(self) -> None:
        pass

    def takes(self, param: Tensor) -> bool:
        return param.is_cpu or param.is_cuda

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        p, g, m, v = batch.params, batch.grads, batch.state["exp_avg"], batch.state["exp_avg_sq"]
        peak, steps, amsgrad = _optional(batch, "max_exp_avg_sq"), _steps(batch), options["amsgrad"] != 0.0
        lr, beta1, beta2 = options["lr"], options["beta1"], options["beta2"]
        decay, eps = options["weight_decay"], options["eps"]
        # fmt: off
        if options["decoupled_weight_decay"] != 0.0:
            torch._fused_adamw_(p, g, m, v, peak, steps, lr=lr, beta1=beta1, beta2=beta2,
                                weight_decay=decay, eps=eps, amsgrad=amsgrad, maximize=False)
        else:
            torch._fused_adam_(p, g, m, v, peak, steps, lr=lr, beta1=beta1, beta2=beta2,
                               weight_decay=decay, eps=eps, amsgrad=amsgrad, maximize=False)
        # fmt: on


class FusedAdagrad:
    def __init__(self) -> None:
        pass

    def takes(self, param: Tensor) -> bool:
        return param.is_cpu

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        torch._fused_adagrad_(
            batch.params,
            batch.grads,
            batch.state["sum"],
            _steps(batch),
            lr=rate(batch.step, options),
            lr_decay=0.0,
            weight_decay=options["weight_decay"],
            eps=options["eps"],
            maximize=False,
        )
