"""Steps many small tensors as one."""

import torch
from torch import Tensor

from scriptoptim.scripted.portable.compact import Converter
from scriptoptim.scripted.portable.update import Update
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.tensors import pack_limit


class Scattered:
    """Tensors that lie apart, and the flat run of scratch memory that they are stepped in."""

    def __init__(self, tensors: list[Tensor], role: str, scratch: dict[str, Tensor]) -> None:
        self.tensors = tensors
        # These share the tensors' memory but not their version counters.
        self.aliases = [tensor.data for tensor in tensors]
        self.flat_aliases = [alias.view(-1) for alias in self.aliases]
        dtype, device = tensors[0].dtype, tensors[0].device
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
    """Parameters, gradients and state are copied into flat runs, stepped there, and copied back."""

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
        self.state = [Scattered([store.state[index][key] for index in indices], key, scratch) for key in keys]
        self.grads = self.params.tensors[:0]

    def take(self, grads: list[Tensor | None]) -> bool:
        """Whether the parameters are where they were, and their gradients all there, dense and valid.

        Only Python can move the state, and it tells. Most of a step's time goes here, one instruction at a
        time. A second loop or an early return would add several.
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
        return len(taken) == len(self.indices)

    def step(self, update: Update, compact: Converter, bump_versions: bool) -> None:
        grads, self.grads = self.grads, self.grads[:0]
        columns = [self.params.aliases, grads] + [state.aliases for state in self.state]
        fuses = not (update.compact or grads[0].is_complex())
        fuses = fuses and update.parts.needs_no_temporaries([column[:1] for column in columns])
        if fuses and all([grad.is_contiguous() and not grad.is_neg() for grad in grads]):
            update.parts.run_fused(columns)  # One operator walks the lists faster than they can be copied.
            if bump_versions:
                torch._foreach_copy_(self.params.tensors, self.params.tensors)
        else:
            self.step_copies(update, compact, grads, bump_versions)

    def step_copies(
        self, update: Update, compact: Converter, grads: list[Tensor], bump_versions: bool
    ) -> None:
        self.params.gather()
        for state in self.state:
            state.gather()
        grad = torch.cat(grads) if self.vectors_only else torch._C._nn.flatten_dense_tensors(grads)
        row = [self.params.flat, grad] + [state.flat for state in self.state]
        if update.compact:
            compact.step_pack(update, self.indices, [param.numel() for param in self.params.tensors], row)
        else:
            update.run([[flat] for flat in row])
        self.params.scatter(bump_versions)
        for state in self.state:
            state.scatter(False)
