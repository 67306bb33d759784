"""Steps many small CPU tensors as one."""

import torch
from torch import Tensor

from scriptoptim.scripted.store import Store
from scriptoptim.scripted.update import Update


def _span(tensors: list[Tensor]) -> Tensor | None:
    """One flat view of the tensors, if they lie side by side in one storage."""
    first = tensors[0]
    origin, end = first.as_strided([0], [1], 0), first.storage_offset()
    for tensor in tensors:
        if tensor.storage_offset() != end or tensor.dtype != first.dtype or not tensor.is_contiguous():
            return None
        if not tensor.as_strided([0], [1], 0).is_set_to(origin):
            return None
        end += tensor.numel()
    return first.as_strided([end - first.storage_offset()], [1])


class Pack:
    """Parameters and gradients are copied into flat runs. State that is already flat is used in place."""

    def __init__(self, store: Store, indices: list[int], keys: list[str], scratch: Tensor) -> None:
        self.indices = indices
        self.params = [store.params[index] for index in indices]
        # These share the parameters' memory but not their version counters.
        self.aliases = [param.data for param in self.params]
        self.flat_aliases = [alias.view(-1) for alias in self.aliases]
        self.sizes = [param.numel() for param in self.params]
        self.vectors_only = all([param.dim() == 1 for param in self.params])
        self.flat = scratch[: sum(self.sizes)]
        self.results = [piece.view(p.size()) for piece, p in zip(self.flat.split(self.sizes), self.params)]
        self.state = [[store.state[index][key] for index in indices] for key in keys]
        self.spans: list[Tensor | None] = []
        self.watched = self.params.copy()
        for column in self.state:
            self.spans.append(_span(column))
            self.watched.extend(column)
        self.as_planned = [tensor.data for tensor in self.watched]

    def fits(self, grads: list[Tensor | None]) -> bool:
        """Whether the tensors are where they were, and all the gradients are there, dense and valid."""
        for tensor, planned in zip(self.watched, self.as_planned):
            if not tensor.is_cpu or not tensor.is_set_to(planned):
                return False
        dtype = self.flat.dtype
        for index, param in zip(self.indices, self.params):
            grad = grads[index]
            if grad is None:
                return False
            if grad.dtype != dtype or grad.layout != torch.strided or not grad.is_cpu:
                return False
            if not grad.is_same_size(param):
                return False
        return True

    def flat_grads(self, grads: list[Tensor | None]) -> Tensor:
        present: list[Tensor] = []
        for index in self.indices:
            grad = grads[index]
            if grad is not None:
                present.append(grad)
        return torch.cat(present) if self.vectors_only else torch._C._nn.flatten_dense_tensors(present)

    def step(self, update: Update, grads: list[Tensor | None], bump_versions: bool) -> None:
        torch.cat(self.flat_aliases, out=self.flat)
        columns = [[self.flat], [self.flat_grads(grads)]]
        for column, span in zip(self.state, self.spans):
            columns.append([span if span is not None else torch._C._nn.flatten_dense_tensors(column)])
        update.run(columns)
        torch._foreach_copy_(self.params if bump_versions else self.aliases, self.results)
        for i, span in enumerate(self.spans):
            if span is None:
                torch._foreach_copy_(
                    self.state[i], torch._C._nn.unflatten_dense_tensors(columns[2 + i][0], self.state[i])
                )
