"""The slow way through a step, for the gradients that no kernel has vouched for."""

from torch import Tensor

from scriptoptim.scripted.checks import check_gradient, check_param
from scriptoptim.scripted.protocols import Rule
from scriptoptim.scripted.state import check_state, complete, is_ready
from scriptoptim.scripted.store import Store


class Scrutiny:
    def __init__(self) -> None:
        pass

    def check(
        self, store: Store, rule: Rule, grads: list[Tensor | None], indices: list[int]
    ) -> tuple[list[int], list[int]]:
        """Raises on invalid input. Returns the parameters that lack state, and the sparse gradients."""
        unready: list[int] = []
        sparse: list[int] = []
        for index in indices:
            grad = grads[index]
            assert grad is not None
            check_gradient(store, index, grad)
            if not is_ready(store, index):
                check_param(store, index)
                check_state(store, rule, index)
                unready.append(index)
            if grad.is_sparse:
                sparse.append(index)
        return unready, sparse

    def complete(self, store: Store, rule: Rule, indices: list[int], pool: bool) -> None:
        complete(store, rule, indices, pool)
