"""The slow way through a step, for the gradients that no kernel has vouched for."""

from torch import Tensor

from scriptoptim.scripted.protocols import Rule
from scriptoptim.scripted.state.making import complete, is_ready, new_mender
from scriptoptim.scripted.state.schema import Schemas
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.step.checks import check_gradient, check_param


class FullChecks:
    def __init__(self) -> None:
        self.mender = new_mender()

    def check(
        self, store: Store, rule: Rule, schemas: Schemas, grads: list[Tensor | None], indices: list[int]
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
                if len(store.state[store.firsts[index]]) > 0:
                    self.mender.check(store, rule, schemas, index)
                unready.append(index)
            if grad.is_sparse:
                sparse.append(index)
        return unready, sparse

    def complete(self, store: Store, rule: Rule, schemas: Schemas, indices: list[int], pool: bool) -> None:
        complete(store, rule, schemas, self.mender, indices, pool)
