"""The step of a combination whose parts have DTensors. Importing it imports torch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scriptoptim._optim.mirror import Mirror
from scriptoptim._optim.sharded import ShardedEngine, gradient_shards


def _sum_of_squares(engine: Any, shards: list[Tensor | None]) -> float:
    if isinstance(engine, ShardedEngine) and engine._copies:
        return sum(engine._sum_of_squares(mesh, shards) for mesh in engine._copies)
    return float(engine._measure(shards))  # Plain tensors beside DTensors are the same on every rank.


def step_over_shards(combined: Any, mirrors: list[Mirror]) -> Callable[..., None]:
    """What stands in for `combined._step`, as `ShardedEngine._step` does for one engine's."""
    params = [param for mirror in mirrors for param in mirror.states.params]

    def step(grads: list[Any], total: float | None, grad_scale: float, bump_versions: bool) -> None:
        shards = gradient_shards(grads, params)
        limit, skips, _ = combined._recipe()
        if (limit is not None or skips) and len(shards) == len(params):
            rest = iter(shards)
            total = sum(_sum_of_squares(m.engine, [next(rest) for _ in m.states.params]) for m in mirrors)
        if combined._step(shards, total, grad_scale, bump_versions):
            pairs = zip(params, grads, strict=True)
            torch.autograd.graph.increment_version([param for param, grad in pairs if grad is not None])

    return step
