"""The parts of a step that only some rules and some gradients need."""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import is_elementwise
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.step.counting import catch_up, count_idle
from scriptoptim.scripted.tensors import widened


class AllDetours:
    def __init__(self) -> None:
        pass

    def merge_sparse(
        self, store: Store, grads: list[Tensor | None], sparse: list[int], for_norm: bool
    ) -> list[Tensor | None]:
        """Sums repeated sparse indices where a norm needs it, and fills in what else the rule touches."""
        result = grads.copy()
        for index in sparse:
            grad = grads[index]
            assert grad is not None
            in_parts_of_rows = grad.sparse_dim() != 1 and not is_elementwise(store.traits)
            if in_parts_of_rows or store.options[store.groups[index]].get("momentum", 0.0) != 0.0:
                result[index] = widened(grad.detach()).to_dense()
            elif for_norm:
                result[index] = widened(grad.detach()).coalesce()
        return result

    def all_finite(self, grads: list[Tensor | None]) -> bool:
        finite = True
        for grad in grads:
            if finite and grad is not None:
                finite = bool(torch.isfinite(grad._values() if grad.is_sparse else grad).all())
        return finite

    def catch_up(self, store: Store, indices: list[int]) -> None:
        catch_up(store, indices)

    def count_idle(self, store: Store, grads: list[Tensor | None]) -> None:
        count_idle(store, grads)
