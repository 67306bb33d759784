"""Steps the tensors that are in no pack: large ones by blocks, sparse ones by rows."""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import is_elementwise
from scriptoptim.scripted.portable.compact import Converter
from scriptoptim.scripted.portable.update import Update, bump_version
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.tensors import is_half, stack_limit, widened


def _touched(update: Update, row: list[Tensor]) -> tuple[list[Tensor], list[Tensor | None]]:
    """What the rule sees of each tensor, and the places that it was gathered from for a sparse gradient."""
    grad = row[1]
    places: list[Tensor | None] = []
    if not grad.is_sparse:
        return row, places
    if update.options.get("coalesce_grad", 1.0) != 0.0:
        grad = widened(grad).coalesce()
    for place in grad._indices().unbind(0):
        places.append(place)
    values = grad._values()
    if len(places) == 0:
        return [values.sum(0) if i == 1 else tensor for i, tensor in enumerate(row)], places
    return [
        values if i == 1 else torch.ops.aten.index(tensor, places) for i, tensor in enumerate(row)
    ], places


def _step_whole(update: Update, rows: list[list[Tensor]]) -> None:
    """One call of the rule. Where a gradient is sparse it steps the touched rows, which are then put back."""
    parts = [_touched(update, row) for row in rows]
    update.run([[part[0][i] for part in parts] for i in range(len(rows[0]))])
    for row, part in zip(rows, parts):
        if len(part[1]) > 0:
            for i, tensor in enumerate(row):
                if i != 1:
                    tensor.index_put_(part[1], part[0][i])


def _block_size(update: Update, param: Tensor) -> int:
    """Enough elements to pay for waking threads at each operator, and few enough for the last-level cache."""
    if not param.is_cpu:  # There a block only bounds the temporaries, and each costs several launches.
        return 33554432
    # A half has a widened copy of every column. A fused operator reads its scaled gradients back at once.
    if is_half(param) or (update.has_fused and update.scales):
        return 131072
    return 2097152 // param.element_size()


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


def _step_matrices(update: Update, rows: list[list[Tensor]]) -> None:
    """In stacks of one shape."""
    by_shape: dict[str, list[list[Tensor]]] = {}
    for row in rows:
        shape = str(row[0].size())
        if shape in by_shape:
            by_shape[shape].append(row)
        else:
            by_shape[shape] = [row]
    for alike in by_shape.values():
        param = alike[0][0]
        length = max(1, stack_limit(param) // max(1, param.numel()))
        for start in range(0, len(alike), length):
            _step_whole(update, alike[start : start + length])


def step_loose(
    update: Update,
    compact: Converter,
    store: Store,
    indices: list[int],
    grads: list[Tensor | None],
    bump: bool,
) -> None:
    limit = _block_size(update, store.params[indices[0]])
    elementwise = is_elementwise(store.traits)
    shares_launches = store.params[indices[0]].is_cuda and not store.traits.picks_tensors
    waiting: list[list[Tensor]] = []
    together: list[list[Tensor]] = []
    matrices: list[list[Tensor]] = []
    size = 0
    for index in indices:
        param, grad, state = store.params[index], grads[index], store.state[index]
        assert grad is not None
        row = [param if bump else param.data, grad] + [state[key] for key in update.keys]
        if bump and update.has_fused:
            bump_version(param)
        if not elementwise and store.traits.reach == "batch":
            together.append(row)
        elif update.compact and compact.step_one(update, store, index, row):
            pass
        elif store.traits.matrices_only and not store.tied[index]:
            matrices.append(row)
        elif (
            grad.is_sparse
            or store.tied[index]
            or not (elementwise or (shares_launches and param.numel() <= limit))
        ):
            _step_whole(update, [row])
        else:
            cost = 0 if update.parts.needs_no_temporaries([[tensor] for tensor in row]) else param.numel()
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
    _step_matrices(update, matrices)
    if len(together) > 0 and update.compact:
        compact.step_together(update, store, indices, together)
    elif len(together) > 0:
        _step_whole(update, together)
