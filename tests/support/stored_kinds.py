"""One small optimizer of each kind that a format must carry, with a reference that shares no code with it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import scriptoptim as so

SHAPES = [(6, 3), (5,), (2, 3), (4,), (3,)]  # Enough small ones for a pack.


def wave(*shape, phase=0.0):
    """Values that, unlike random ones, no version of torch changes."""
    return (torch.arange(torch.Size(shape).numel()) * 1.7 + phase).sin().view(shape)


@so.rule(lr=0.1, decay=0.5)
class Fading:
    scalars = {"rate": 1.0}  # noqa: RUF012

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {"trace": torch.zeros_like(param)}

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        trace = batch.state["trace"]
        torch._foreach_lerp_(trace, batch.grads, 0.25)
        rate = options["lr"] * batch.scalars["rate"]
        torch._foreach_add_(batch.params, torch._foreach_tanh(trace), alpha=-rate)
        batch.scalars["rate"] = batch.scalars["rate"] * options["decay"]


@so.rule(lr=0.1)
class Normalised:
    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {"trace": torch.zeros_like(param)}

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        trace = batch.state["trace"]
        torch._foreach_add_(trace, torch._foreach_div(batch.grads, torch._foreach_norm(batch.grads)))
        torch._foreach_add_(batch.params, trace, alpha=-options["lr"])


def _fading(params):
    traces, rates = [torch.zeros_like(param) for param in params], iter(0.1 * 0.5**i for i in range(99))

    def step(grads):
        rate = next(rates)
        for param, grad, trace in zip(params, grads, traces, strict=True):
            param -= rate * trace.copy_(0.75 * trace + 0.25 * grad).tanh()

    return step


def _normalised(params):
    traces = [torch.zeros_like(param) for param in params]

    def step(grads):
        for param, grad, trace in zip(params, grads, traces, strict=True):
            param -= 0.1 * trace.add_(grad / grad.norm())

    return step


def _torch(name, scheduler=None, **options):
    def start(params):
        opt = getattr(torch.optim, name)(params, **options)
        moving = scheduler and scheduler(opt)

        def step(grads):
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.to(param.dtype)
            with torch.sparse.check_sparse_tensor_invariants():
                opt.step()
            if moving:
                moving.step()

        return step

    return start


@dataclass
class Kind:
    ours: Callable
    reference: Callable  # Takes float32 parameters, and returns the function that steps them.
    dtype: torch.dtype = torch.float32
    sparse: bool = False
    elementwise: bool = True

    def params(self):
        return [wave(*shape, phase=index).to(self.dtype) for index, shape in enumerate(SHAPES)]

    def grads(self, step):
        grads = [wave(*shape, phase=0.3 * step + i).to(self.dtype) for i, shape in enumerate(SHAPES)]
        if self.sparse:
            rows = [[step % 6, 1, step % 6]]
            grads[0] = torch.sparse_coo_tensor(rows, grads[0][:3], SHAPES[0], check_invariants=True)
        return grads

    def expected(self, steps):
        params = [param.float() for param in self.params()]
        take = self.reference(params)
        for step in range(steps):
            take(self.grads(step))
        return [param.to(self.dtype) for param in params]


KINDS = {
    "sparse": Kind(lambda p: so.Adagrad(p, lr=0.1), _torch("Adagrad", lr=0.1), sparse=True),
    "master_weights": Kind(
        lambda p: so.Adam(p, lr=0.01, master_weights=True, skip_nonfinite=True),
        _torch("Adam", lr=0.01),
        dtype=torch.bfloat16,
    ),
    "nadam": Kind(lambda p: so.NAdam(p, lr=0.05), _torch("NAdam", lr=0.05)),
    "schedule": Kind(
        lambda p: so.SGD(p, lr=0.1, momentum=0.9, schedule=so.schedules.OneCycleLR(0.2, total_steps=20)),
        _torch("SGD", lambda opt: torch.optim.lr_scheduler.OneCycleLR(opt, 0.2, 20), lr=0.1, momentum=0.9),
    ),
    "own_rule": Kind(Fading, _fading),
    "own_rule_with_norm": Kind(Normalised, _normalised, elementwise=False),
}
