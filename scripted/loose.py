"""Steps the tensors that are in no pack: large ones by blocks, sparse ones by rows."""

import torch
from torch import Tensor

from scriptoptim.scripted.store import Store
from scriptoptim.scripted.tensors import is_half, widened
from scriptoptim.scripted.update import Update


def _step_rows(update: Update, row: list[Tensor]) -> None:
    """A sparse step: gathers the touched rows, steps them and puts them back."""
    grad = row[1]
    if update.options.get("coalesce_grad", 1.0) != 0.0:
        grad = widened(grad).coalesce()
    places: list[Tensor | None] = []
    for place in grad._indices().unbind(0):
        places.append(place)
    values = grad._values()
    if len(places) == 0:
        update.run([[values.sum(0) if i == 1 else tensor] for i, tensor in enumerate(row)])
        return
    columns = [[values if i == 1 else torch.ops.aten.index(tensor, places)] for i, tensor in enumerate(row)]
    update.run(columns)
    for i, tensor in enumerate(row):
        if i != 1:
            tensor.index_put_(places, columns[i][0])


def _block_size(update: Update, param: Tensor) -> int:
    """Enough elements to pay for waking threads at each operator, and few enough for the last-level cache."""
    # A half has a widened copy of every column. A fused operator reads its scaled gradients back at once.
    if is_half(param) or (update.fused is not None and update.factor != 1.0):
        return 131072 if param.is_cpu else 1048576
    return (2097152 if param.is_cpu else 4194304) // param.element_size()


def _step_blocks(update: Update, row: list[Tensor], limit: int) -> None:
    """Cuts a large tensor, so that temporaries stay in cache and memory is crossed once."""
    if all([tensor.is_contiguous() for tensor in row]):
        row = [tensor.view(-1) for tensor in row]
    param, dim = row[0], 0
    for other in range(param.dim()):
        if param.size(other) > param.size(dim):
            dim = other
    length = max(1, limit * param.size(dim) // param.numel())
    for start in range(0, param.size(dim), length):
        update.run([[tensor.narrow(dim, start, min(length, param.size(dim) - start))] for tensor in row])


def step_loose(
    update: Update, store: Store, indices: list[int], grads: list[Tensor | None], bump: bool
) -> None:
    limit = _block_size(update, store.params[indices[0]])
    waiting: list[list[Tensor]] = []
    size = 0
    for index in indices:
        param, grad, state = store.params[index], grads[index], store.state[index]
        assert grad is not None
        row = [param if bump else param.data, grad] + [state[key] for key in update.keys]
        if bump and update.fused is not None:  # torch's fused operators leave the version as it was.
            param.as_strided([0], [1]).zero_()
        if grad.is_sparse:
            _step_rows(update, row)
        elif not store.traits.elementwise or store.tied[index]:
            update.run([[tensor] for tensor in row])
        else:
            cost = 0 if update.needs_no_temporaries([[tensor] for tensor in row]) else param.numel()
            if cost > limit:
                _step_blocks(update, row, limit)
            else:
                # One tensor that cannot be fused would send those that wait with it down the slow path.
                if len(waiting) > 0 and (size + cost > limit or (size == 0) != (cost == 0)):
                    update.run(waiting)
                    waiting.clear()
                    size = 0
                for i, tensor in enumerate(row):
                    if i == len(waiting):
                        waiting.append([tensor])
                    else:
                        waiting[i].append(tensor)
                size += cost
    if len(waiting) > 0:
        update.run(waiting)
