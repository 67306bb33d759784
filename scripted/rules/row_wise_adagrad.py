import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch


class RowWiseAdagrad:
    """Adagrad with one sum for each row, as in FBGEMM. A row is all that shares a first index.

    s = s + mean(g^2)
    p = p - lr g / (sqrt(s) + eps)
    """

    sparse = True
    weights = ("sum",)  # A vector's has its shape, and would be narrowed.

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        dtype = torch.float64 if param.dtype == torch.float64 else torch.float32  # A half would stop growing.
        return {
            "sum": param.new_full(list(param.size())[:1], options["initial_accumulator_value"], dtype=dtype)
        }

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        lr, decay, decoupled = (
            options["lr"],
            options["weight_decay"],
            options["decoupled_weight_decay"] != 0.0,
        )
        for p, grad, s in zip(batch.params, batch.grads, batch.state["sum"]):
            g = grad.add(p, alpha=decay) if decay != 0.0 and not decoupled else grad
            if decay != 0.0 and decoupled:
                p.mul_(1.0 - lr * decay)
            if p.dim() < 2:
                p.addcdiv_(g, s.addcmul_(g, g).sqrt() + options["eps"], value=-lr)
            else:
                rows = g.flatten(1)
                rate = lr / (s.add_((rows * rows).mean(1)).sqrt() + options["eps"])
                p.sub_((rows * rate.unsqueeze(1)).view_as(p))
