"""Puts new, loaded or edited state into the formats that `state_dtype` asks for, with no wide copy of it."""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import is_elementwise
from scriptoptim.scripted.protocols import Rule
from scriptoptim.scripted.state.codes import is_code, scale_key, scales_of, scales_shape
from scriptoptim.scripted.state.rounding import seed_of
from scriptoptim.scripted.state.schema import Entry, dtype_of, first_state
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.state.streams import Stream, part_of, part_size, spans, stream_of, transfer, write


def stored(entry: Entry, state: dict[str, Tensor]) -> Stream:
    scales = scales_of(state, entry.name) if entry.convertible else None
    return stream_of(entry.name, state[entry.name], scales, False)


def allocate(store: Store, index: int, entry: Entry, like: Tensor, state: dict[str, Tensor]) -> Stream:
    dtype = dtype_of(entry, store, index)
    if entry.convertible and is_code(dtype):
        shape = list(like.size())
        state[entry.name] = torch.empty(shape, dtype=dtype, device=entry.device)
        state[scale_key(entry.name)] = torch.empty(
            scales_shape(shape), dtype=torch.uint8, device=entry.device
        )
    else:
        state[entry.name] = torch.empty_like(like, dtype=dtype, device=entry.device)
    return stored(entry, state)


def convert(store: Store, index: int, entry: Entry, source: Stream, state: dict[str, Tensor]) -> None:
    """Adds a copy of `source` to `state`."""
    like = store.params[index] if entry.shape is None else source.values
    target = allocate(store, index, entry, like, state)
    scales, target_scales = source.scales, target.scales
    if scales is not None and target_scales is not None and source.values.dtype == target.values.dtype:
        target.values.copy_(source.values)
        target_scales.copy_(scales)
    else:
        transfer(source, target, seed_of(0.0, store.first_position + index))


def _starts_by_parts(store: Store, rule: Rule, param: Tensor, options: dict[str, float]) -> bool:
    """Reach says nothing of `init`, which may well take a norm or read a size. So it is tried."""
    if not is_elementwise(store.traits) or param.is_meta or param.numel() <= part_size(param):
        return False
    sample = torch.arange(1, 7, device=param.device).to(param.dtype)
    sample = sample.view([-1] if param.dim() == 1 else [3] + [1] * (param.dim() - 2) + [2])
    whole, part = (
        first_state(store, rule, sample, options),
        first_state(store, rule, sample.view(-1)[5:], options),
    )
    return all(
        [key in part and torch.equal(value.reshape(-1)[5:], part[key]) for key, value in whole.items()]
    )


def narrowed_first_state(store: Store, rule: Rule, index: int, entries: list[Entry]) -> dict[str, Tensor]:
    """These entries, as `init` makes them."""
    param, options = store.params[index].detach(), store.options[store.groups[index]]
    state: dict[str, Tensor] = {}
    if _starts_by_parts(store, rule, param, options):
        targets = [allocate(store, index, entry, param, state) for entry in entries]
        for start, count in spans(param, not param.is_contiguous()):
            piece = part_of(stream_of("", param, None, False), start, count).values
            made = first_state(store, rule, piece, options)
            for entry, target in zip(entries, targets):
                write(
                    part_of(target, start, count),
                    made[entry.name],
                    seed_of(0.0, store.first_position + index),
                    start,
                )
    else:
        made = first_state(store, rule, param, options)
        for entry in entries:
            convert(store, index, entry, stream_of("", made.pop(entry.name), None, False), state)
    return state
