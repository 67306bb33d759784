"""Steps many small tensors as one."""

import torch
from torch import Tensor

from scriptoptim.scripted.portable.compact import Converter
from scriptoptim.scripted.portable.update import Update
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.tensors import pack_limit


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


class Scattered:
    """Tensors that lie apart, and the flat run of scratch memory that they are stepped in."""

    def __init__(self, tensors: list[Tensor], role: str, scratch: dict[str, Tensor]) -> None:
        self.tensors = tensors
        # These share the tensors' memory but not their version counters.
        self.aliases = [tensor.data for tensor in tensors]
        self.flat_aliases = [alias.view(-1) for alias in self.aliases]
        dtype, device = tensors[0].dtype, tensors[0].device
        if any([tensor.dtype != dtype for tensor in tensors]):  # Some halves keep their state in float32.
            dtype = torch.float32
        kind = f"{role} {device} {dtype}"
        if kind not in scratch:
            scratch[kind] = torch.empty([pack_limit(tensors[0])], dtype=dtype, device=device)
        sizes = [tensor.numel() for tensor in tensors]
        self.flat = scratch[kind][: sum(sizes)]
        self.results = [piece.view(t.size()) for piece, t in zip(self.flat.split(sizes), tensors)]

    def gather(self) -> None:
        torch.cat(self.flat_aliases, out=self.flat)

    def scatter(self, bump_versions: bool) -> None:
        torch._foreach_copy_(self.tensors if bump_versions else self.aliases, self.results)


class Pack:
    """Parameters and gradients are copied into flat runs. State that is already flat is used in place.

    Only the Python face hands out the state's tensors, so it is the face that notices when a flat one moves.
    """

    def __init__(
        self,
        store: Store,
        indices: list[int],
        keys: list[str],
        grad_dtype: torch.dtype,
        scratch: dict[str, Tensor],
    ) -> None:
        self.indices = indices
        self.grad_dtype = grad_dtype
        self.params = Scattered([store.params[index] for index in indices], "", scratch)
        self.vectors_only = all([param.dim() == 1 for param in self.params.tensors])
        self.flat_state: list[Tensor] = []
        self.scattered_state: list[Scattered] = []
        for key in keys:
            column = [store.state[index][key] for index in indices]
            span = _span(column)
            if span is None:
                self.scattered_state.append(Scattered(column, key, scratch))
                span = self.scattered_state[-1].flat
            self.flat_state.append(span)
        self.grads = self.params.tensors[:0]

    def take(self, grads: list[Tensor | None]) -> bool:
        """Whether the tensors are where they were, and their gradients all there, dense and valid.

        Most of a step's time goes here, one instruction at a time. A second loop or an early return would
        add several.
        """
        dtype, device = self.grad_dtype, self.params.flat.device
        taken: list[Tensor] = []
        for index, param, alias in zip(self.indices, self.params.tensors, self.params.aliases):
            grad = grads[index]
            if grad is not None:
                alike = grad.dtype == dtype and grad.layout == torch.strided and grad.device == device
                if alike and grad.is_same_size(alias) and alias.is_set_to(param):
                    taken.append(grad)
        self.grads = taken
        holds = len(taken) == len(self.indices)
        for state in self.scattered_state:
            holds = holds and all([alias.is_set_to(t) for alias, t in zip(state.aliases, state.tensors)])
        return holds

    def step(self, update: Update, compact: Converter, bump_versions: bool) -> None:
        self.params.gather()
        for state in self.scattered_state:
            state.gather()
        grad = torch.cat(self.grads) if self.vectors_only else torch._C._nn.flatten_dense_tensors(self.grads)
        self.grads = self.grads[:0]
        if update.compact:
            sizes = [param.numel() for param in self.params.tensors]
            compact.step_pack(update, self.indices, sizes, [self.params.flat, grad] + self.flat_state)
        else:
            update.run([[self.params.flat], [grad]] + [[flat] for flat in self.flat_state])
        self.params.scatter(bump_versions)
        for state in self.scattered_state:
            state.scatter(False)
