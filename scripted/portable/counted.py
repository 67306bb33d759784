"""A step of torch's fused operator with the counts on the GPU: a scaler or a tensor rate needs no wait."""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.portable.update import bump_version, fuses_as_stored
from scriptoptim.scripted.protocols import Fused, FusedNumbers, OnDevice
from scriptoptim.scripted.state.store import Store


def _batches(store: Store, fused: Fused, grads: list[Tensor | None]) -> list[list[int]] | None:
    """Of one group and dtype, and small enough to copy their gradients.

    None unless the operator takes all.
    """
    batches: list[list[int]] = []
    open_batch: dict[str, int] = {}
    size = 0
    for index, grad in enumerate(grads):
        if grad is not None:
            param, layout, options = (
                store.params[index],
                store.layouts[index],
                store.options[store.groups[index]],
            )
            assert layout is not None
            columns = [[param], [grad]] + [[store.state[index][key]] for key in layout.keys]
            plain = not (
                store.tied[index] or grad.is_sparse or param.is_complex() or "master_param" in layout.keys
            )
            plain = plain and all([options.get(name, 0.0) == 0.0 for name in store.storage_options])
            plain = (
                plain and param.device == store.scalars.device and fused.steady_scalars(options) is not None
            )
            if not (plain and fused.takes(param) and fuses_as_stored(columns)):
                return None
            if size > 134217728:
                open_batch.clear()
                size = 0
            key = f"{store.groups[index]} {param.dtype}"
            if key not in open_batch:
                open_batch[key] = len(batches)
                batches.append([index][:0])
            batches[open_batch[key]].append(index)
            size += param.numel()
    return batches


def step_counted(store: Store, fused: Fused, grads: list[Tensor | None], given: OnDevice) -> int:
    """Returns the number of parameters or, having done nothing, -1."""
    batches, table, found_inf = _batches(store, fused, grads), store.scalars, given.found_inf
    if batches is None:
        return -1
    counts = (table[:, 0] + 1.0).float().unbind(0)
    zero = table.new_zeros([])
    applied = zero + 1.0 if found_inf is None else (found_inf.reshape([]) == 0.0).double()
    # For each column of the table, what this step does to each row.
    changes = [[zero] * len(grads) for _ in store.traits.scalar_names]
    for indices in batches:
        group, layout = store.groups[indices[0]], store.layouts[indices[0]]
        options, divisor = store.options[group], given.grad_scale
        scalars = fused.steady_scalars(options)
        assert layout is not None and scalars is not None
        own: list[Tensor] = []
        for index in indices:
            grad = grads[index]
            assert grad is not None
            own.append(grad)
            bump_version(store.params[index])
            for column, name in enumerate(store.traits.scalar_names):
                if scalars.get(name, 1.0) != 0.0:
                    changes[column][index] = applied
        if options["maximize"] != 0.0:
            divisor = zero - 1.0 if divisor is None else -divisor
        state = {key: [store.state[index][key] for index in indices] for key in layout.keys}
        numbers = FusedNumbers([counts[index] for index in indices], given.rates[group], divisor, found_inf)
        fused.update(
            Batch([store.params[index] for index in indices], own, state, scalars, 0.0), options, numbers
        )
    if len(batches) > 0:
        table.add_(torch.stack([torch.stack(column) for column in changes], 1))
        table[:, 1:].clamp_(max=1.0)
    return sum([len(indices) for indices in batches])
