"""Steps many small tensors as one."""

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
    """Parameters and gradients are copied into flat runs. State that is already flat is used in place.

    Only the Python face hands out the state's tensors, so it is the face that notices when one has moved.
    """

    def __init__(self, store: Store, indices: list[int], keys: list[str], scratch: Tensor) -> None:
        self.indices = indices
        self.params = [store.params[index] for index in indices]
        # These share the parameters' memory but not their version counters.
        self.aliases = [param.data for param in self.params]
        self.flat_aliases = [alias.view(-1) for alias in self.aliases]
        sizes = [param.numel() for param in self.params]
        self.vectors_only = all([param.dim() == 1 for param in self.params])
        self.flat = scratch[: sum(sizes)]
        self.results = [piece.view(p.size()) for piece, p in zip(self.flat.split(sizes), self.params)]
        self.state = [[store.state[index][key] for index in indices] for key in keys]
        self.spans: list[Tensor | None] = []
        for column in self.state:
            self.spans.append(_span(column))
        self.grads = self.params[:0]

    def take(self, grads: list[Tensor | None]) -> bool:
        """Whether the parameters are where they were, and their gradients all there, dense and valid.

        Most of a step's time goes here, one instruction at a time. A second loop or an early return would
        add several.
        """
        dtype, device = self.flat.dtype, self.flat.device
        taken: list[Tensor] = []
        for index, param, alias in zip(self.indices, self.params, self.aliases):
            grad = grads[index]
            if grad is not None:
                alike = grad.dtype == dtype and grad.layout == torch.strided and grad.device == device
                if alike and grad.is_same_size(alias) and alias.is_set_to(param):
                    taken.append(grad)
        self.grads = taken
        return len(taken) == len(self.params)

    def step(self, update: Update, bump_versions: bool) -> None:
        torch.cat(self.flat_aliases, out=self.flat)
        grad = torch.cat(self.grads) if self.vectors_only else torch._C._nn.flatten_dense_tensors(self.grads)
        self.grads = self.params[:0]
        columns = [[self.flat], [grad]]
        for column, span in zip(self.state, self.spans):
            columns.append([span if span is not None else torch._C._nn.flatten_dense_tensors(column)])
        update.run(columns)
        torch._foreach_copy_(self.params if bump_versions else self.aliases, self.results)
        for i, span in enumerate(self.spans):
            if span is None:
                torch._foreach_copy_(
                    self.state[i], torch._C._nn.unflatten_dense_tensors(columns[2 + i][0], self.state[i])
                )
