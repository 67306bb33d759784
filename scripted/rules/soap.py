import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.moments import bias, zero_moments_with_range
from scriptoptim.scripted.tensors import widened

# For each dimension that has them, by its number: the gradient's covariance, and that one's eigenvectors.
Bases = dict[int, tuple[Tensor, Tensor]]


def _in_order(x: Tensor, options: dict[str, float]) -> Tensor:
    merges = options["merge_dims"] != 0.0 and options["channels_last"] != 0.0
    return x.permute(0, 3, 1, 2) if merges and x.dim() == 4 else x


def _merged(x: Tensor, options: dict[str, float]) -> Tensor:
    """With `merge_dims`, neighbouring dimensions become one, as far as that can still be preconditioned."""
    if options["merge_dims"] == 0.0 or x.dim() < 2:
        return x
    x, shape = _in_order(x, options), [1]
    for length in x.size():
        if shape[-1] * length > options["max_precondition_dim"]:
            shape.append(length)
        else:
            shape[-1] *= length
    return x.reshape(shape)


def _turned(x: Tensor, bases: Bases, back: bool) -> Tensor:
    """Into the eigenvectors' coordinates, or back. `x` is a stack."""
    for dim, pair in bases.items():
        basis = pair[1].mT if back else pair[1]
        x = (x.movedim(dim + 1, -1) @ basis).movedim(-1, dim + 1)
    return x


def _gather(g: Tensor, bases: Bases, options: dict[str, float]) -> None:
    beta = options["beta2"] if math.isnan(options["shampoo_beta"]) else options["shampoo_beta"]
    for dim, pair in bases.items():
        rows, columns = (
            g.movedim(dim, 0).reshape(g.size(dim), -1),
            g.movedim(dim, -1).reshape(-1, g.size(dim)),
        )
        pair[0].lerp_(rows @ columns, 1.0 - beta)


def _start(bases: Bases) -> None:
    for covariance, basis in bases.values():
        # eigh raises for NaN, which would leave the step half done.
        ridge = 1e-30 * torch.eye(len(basis), dtype=basis.dtype, device=basis.device)
        basis.copy_(torch.linalg.eigh(covariance.nan_to_num(0.0, 0.0, 0.0) + ridge)[1].flip(1))


def _refresh(bases: Bases, v: Tensor, options: dict[str, float]) -> None:
    """One round of power iteration. The vectors are sorted by their eigenvalues, and `v` goes with them."""
    moved = _merged(v, options)
    for dim, pair in bases.items():
        covariance, basis = pair
        # In the reference's layout. Where the covariance is singular, the last bit decides the new vectors.
        product = covariance @ basis.mT.contiguous().mT
        order = (basis * product).sum(0).argsort(descending=True)
        moved = moved.index_select(dim, order)
        basis.copy_(torch.linalg.qr(product.index_select(1, order).float())[0])
    _in_order(v, options).copy_(moved.reshape_as(_in_order(v, options)))


def _step(
    p: Tensor, g: Tensor, m: Tensor, v: Tensor, bases: Bases, step: float, options: dict[str, float]
) -> None:
    lr, beta1, beta2, eps = options["lr"], options["beta1"], options["beta2"], options["eps"]
    m.lerp_(g, 1.0 - beta1)
    turned = _turned(torch.stack([_merged(g, options), _merged(m, options)]), bases, False)
    p, v = _in_order(p, options), _in_order(v, options)
    v.lerp_(turned[0].square().reshape_as(v), 1.0 - beta2)
    u = _turned(turned[1:] / v.sqrt().add_(eps).reshape_as(turned[0]), bases, True)
    if options["normalize_gradient"] != 0.0:
        u = u / u.square().mean().sqrt().add_(eps)
    correction = math.sqrt(bias(beta2, step)) / bias(beta1, step) if options["correct_bias"] != 0.0 else 1.0
    p.add_(u.reshape_as(p), alpha=-lr * correction).mul_(1.0 - lr * options["weight_decay"])


class SOAP:
    """Vyas et al., 2024: Adam, in the eigenvectors Q of Shampoo's preconditioner for each dimension.

    p = p - lr Q (Q^T m / (sqrt(v) + eps)), where v averages (Q^T g)^2
    The first step only finds Q.
    """

    scalars = {"has_bases": 0.0}
    never_negative = ("exp_avg_sq",)
    weights = tuple(f"{name}_{dim}" for name in ("GG", "Q") for dim in range(16))
    _counts_every_step = True
    _thresholds = ("max_precondition_dim",)

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        state, dtype = zero_moments_with_range(param), widened(param.new_zeros([])).dtype
        if param.numel() > 0 and (param.dim() > 1 or options["precondition_1d"] != 0.0):
            for dim, length in enumerate(_merged(param, options).size()):
                if length <= options["max_precondition_dim"]:
                    state[f"GG_{dim}"] = param.new_zeros([length, length], dtype=dtype)
                    state[f"Q_{dim}"] = torch.eye(length, dtype=dtype, device=param.device)
        return state

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        step, frequency = batch.step - 1.0, options["precondition_frequency"]
        is_due = step > 0.0 and step % frequency == 0.0
        for i, (p, g) in enumerate(zip(batch.params, batch.grads)):
            bases: Bases = {}
            for dim in range(p.dim() + 1):
                if f"Q_{dim}" in batch.state:
                    bases[dim] = (batch.state[f"GG_{dim}"][i], batch.state[f"Q_{dim}"][i])
            v = batch.state["exp_avg_sq"][i]
            if batch.scalars["has_bases"] == 0.0:
                _gather(_merged(g, options), bases, options)
                _start(bases)
                if is_due:
                    _refresh(bases, v, options)
            if step > 0.0:
                _step(p, g, batch.state["exp_avg"][i], v, bases, step, options)
                _gather(_merged(g, options), bases, options)
                if is_due:
                    _refresh(bases, v, options)
        batch.scalars["has_bases"] = 1.0
