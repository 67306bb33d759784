"""The slow way through a step, for the gradients that no kernel has vouched for."""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import is_elementwise
from scriptoptim.scripted.protocols import Rule
from scriptoptim.scripted.state.making import complete, is_ready, new_mender
from scriptoptim.scripted.state.schema import Schemas
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.step.checks import check_gradient, check_param
from scriptoptim.scripted.step.counting import catch_up
from scriptoptim.scripted.tensors import widened


def _as_stepped(store: Store, index: int, sparse: Tensor, for_norm: bool) -> Tensor:
    """Fills in what else the rule touches, and sums repeated indices where a norm needs it."""
    in_parts_of_rows = sparse.sparse_dim() != 1 and not is_elementwise(store.traits)
    has_momentum = store.options[store.groups[index]].get("momentum", 0.0) != 0.0
    if in_parts_of_rows or has_momentum or store.traits.needs_all_rows:
        return widened(sparse.detach()).to_dense()
    return widened(sparse.detach()).coalesce() if for_norm else sparse


class FullChecks:
    def __init__(self) -> None:
        self.mender = new_mender()

    def check(
        self,
        store: Store,
        rule: Rule,
        schemas: Schemas,
        grads: list[Tensor | None],
        indices: list[int],
        for_norm: bool,
    ) -> tuple[list[Tensor | None], list[int], list[int]]:
        """Raises on invalid input.

        Returns the gradients to step on, the parameters that lack state, and those whose gradient came
        sparse.
        """
        lacking: list[int] = []
        sparse: list[int] = []
        for index in indices:
            grad = grads[index]
            assert grad is not None
            check_gradient(store, index, grad)
            if not is_ready(store, index):
                check_param(store, index)
                if len(store.state[store.firsts[index]]) > 0:
                    self.mender.check(store, rule, schemas, index)
                lacking.append(index)
            if grad.is_sparse:
                grads = grads.copy() if len(sparse) == 0 else grads
                grads[index] = _as_stepped(store, index, grad, for_norm)
                sparse.append(index)
        return grads, lacking, sparse

    def complete(
        self, store: Store, rule: Rule, schemas: Schemas, indices: list[int], catches_up: bool
    ) -> None:
        if catches_up and store.traits.counts_every_step:
            catch_up(store, indices)
        complete(store, rule, schemas, self.mender, indices)

    def all_finite(self, grads: list[Tensor | None]) -> bool:
        finite = True
        for grad in grads:
            if finite and grad is not None:
                finite = bool(torch.isfinite(grad._values() if grad.is_sparse else grad).all())
        return finite
