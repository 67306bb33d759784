"""Steps the parameters whose state is narrower than they are, or that are rounded at random."""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import is_elementwise
from scriptoptim.scripted.jit import interface
from scriptoptim.scripted.portable.update import Update
from scriptoptim.scripted.protocols import Protocol
from scriptoptim.scripted.state.codes import has_scales_by_row, product, scale_key, scales_of, scales_shape
from scriptoptim.scripted.state.rounding import counters_at, first_counter
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.state.streams import (
    Stream,
    expanded,
    part_of,
    read,
    spans,
    stream_of,
    transfer,
    write,
    write_at_random,
)
from scriptoptim.scripted.tensors import is_half, widened


def _streams_of(update: Update, row: list[Tensor], state: dict[str, Tensor] | None) -> list[Stream]:
    """The parameter, its gradient, and the state in the order of `update.keys`. `state` has any scales."""
    streams = [
        stream_of("", row[0], None, update.stochastic and "master_param" not in update.keys),
        stream_of("", row[1], None, False),
    ]
    for key, values in zip(update.keys, row[2:]):
        scales: Tensor | None = None
        if state is not None and scale_key(key) not in update.keys:  # Else the rule keeps codes of its own.
            scales = scales_of(state, key)
        streams.append(stream_of(key, values, scales, update.stochastic))
    return streams


def _working_dtype(streams: list[Stream]) -> torch.dtype:
    return torch.float32 if is_half(streams[0].values) else streams[0].values.dtype


def _converts(streams: list[Stream], column: int) -> bool:
    """Whether `Update` cannot take that stream as it is stored."""
    stream, param = streams[column], streams[0].values
    if stream.random or column < 2:
        return stream.random
    narrower = stream.values.element_size() < param.element_size()
    return narrower and stream.values.is_floating_point()


def _run_converted(update: Update, streams: list[Stream]) -> list[Tensor | None]:
    """Runs the rule on one part. Returns the results that are yet to be written."""
    columns: list[list[Tensor]] = []
    results: list[Tensor | None] = []
    for column, stream in enumerate(streams):
        results.append(None)
        values = stream.values
        if _converts(streams, column):
            values = read(stream, _working_dtype(streams))
            if update.writes:
                results[column] = values
        columns.append([values])
    update.run(columns)
    return results


def _in_memory_order(streams: list[Stream], like: Tensor) -> list[Stream]:
    """The native kernels count elements in that order. Codes are contiguous, whatever their parameter is."""
    if like.is_contiguous() or any([stream.scales is not None for stream in streams]):
        return streams
    order = [dim for _, dim in sorted([(-like.stride(dim), dim) for dim in range(like.dim())])]
    return [Stream(s.values.permute(order), None, s.random, s.hashed_name) for s in streams]


def _step_parts(update: Update, streams: list[Stream], seed: int) -> None:
    streams = _in_memory_order(streams, streams[0].values)
    whole_rows = not all([stream.values.is_contiguous() for stream in streams])
    for start, count in spans(streams[0].values, whole_rows):
        parts = [part_of(stream, start, count) for stream in streams]
        if whole_rows and count < streams[0].values.numel():  # The contiguous ones have come out flat.
            shape = [-1] + list(streams[0].values.size())[1:]
            parts = [Stream(p.values.view(shape), p.scales, p.random, p.hashed_name) for p in parts]
        for part, result in zip(parts, _run_converted(update, parts)):
            if result is not None:
                write(part, result, seed, start)


def _step_whole(update: Update, rows: list[list[Stream]], seeds: list[int]) -> None:
    """One call of a rule that needs whole tensors."""
    work = [[stream.values for stream in streams] for streams in rows]
    for streams, tensors in zip(rows, work):
        for column, stream in enumerate(streams):
            if _converts(streams, column):
                like = stream.values if stream.scales is None else streams[0].values
                tensors[column] = expanded(stream, like, _working_dtype(streams))
    update.run([[tensors[column] for tensors in work] for column in range(len(work[0]))])
    for streams, tensors, seed in zip(rows, work, seeds):
        for column, stream in enumerate(streams):
            if update.writes and _converts(streams, column):
                result = stream_of("", tensors[column], None, False)
                source, target = _in_memory_order([result, stream], stream.values)
                transfer(source, target, seed)


def _counters(stream: Stream, places: list[Tensor], seed: int) -> Tensor:
    """For the elements that indexing with `places` gathers."""
    shape = list(stream.values.size())
    offsets = torch.arange(product(shape[len(places) :]), device=places[0].device)
    for dim, place in enumerate(places):
        offsets = offsets + place.unsqueeze(1) * product(shape[dim + 1 :])
    return counters_at(offsets.view(-1), seed, first_counter(seed, stream.hashed_name, 0))


def _indexing(places: list[Tensor]) -> list[Tensor | None]:
    indices: list[Tensor | None] = []
    for place in places:
        indices.append(place)
    return indices


def _runs(firsts: Tensor, length: int, end: int) -> Tensor:
    indices = (firsts.unsqueeze(1) * length + torch.arange(length, device=firsts.device)).view(-1)
    return indices if end % length == 0 else indices[indices < end]


def _covering(shape: list[int], touched: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows that share blocks of codes with the touched ones, their scales, and the touched among them."""
    # Sixteen short rows make a whole number of blocks.
    together = 1 if has_scales_by_row(shape) else 16
    blocks = (together * product(shape[1:]) + 15) // 16
    bands, band_of = torch._unique(touched // together, True, True)
    rows, scales = _runs(bands, together, shape[0]), _runs(bands, blocks, product(scales_shape(shape)))
    return rows, scales, band_of * together + touched % together


def _step_rows(update: Update, streams: list[Stream], grad: Tensor, seed: int) -> None:
    """Converts only the rows that a sparse gradient touches."""
    places, shape = list(grad._indices().unbind(0)), list(grad.size())
    rows, blocks, among = places[0], places[0], places[0]
    if any([stream.scales is not None for stream in streams]):
        rows, blocks, among = _covering(shape, places[0])
    at, within = _indexing(places), _indexing([among] + places[1:])
    parts: list[Stream] = []
    decoded: list[Tensor] = []
    columns: list[list[Tensor]] = []
    for column, stream in enumerate(streams):
        scales = stream.scales
        if scales is not None:
            scales = scales.view(-1).index_select(0, blocks).view(scales_shape([len(rows)] + shape[1:]))
            values = stream.values.index_select(0, rows)
        else:
            values = grad._values() if column == 1 else torch.ops.aten.index(stream.values, at)
        parts.append(Stream(values, scales, stream.random, stream.hashed_name))
        decoded.append(read(parts[-1], _working_dtype(streams)) if _converts(streams, column) else values)
        columns.append([decoded[-1] if scales is None else torch.ops.aten.index(decoded[-1], within)])
    update.run(columns)
    for column, (stream, part, values) in enumerate(zip(streams, parts, decoded)):
        scales, part_scales = stream.scales, part.scales
        if column == 1 or not update.writes:
            pass
        elif scales is not None and part_scales is not None:
            values.index_put_(within, columns[column][0])
            write_at_random(part, values, _counters(stream, [rows], seed))
            stream.values.index_copy_(0, rows, part.values)
            scales.view(-1).index_copy_(0, blocks, part_scales.view(-1))
        else:
            if stream.random:
                write_at_random(part, values, _counters(stream, places, seed))
            stream.values.index_put_(at, (part.values if stream.random else values).to(part.values.dtype))


@interface
class Converter(Protocol):
    """`Compact`, which would triple the time that every optimizer's first steps take if it were inlined."""

    def step_one(self, update: Update, store: Store, index: int, row: list[Tensor]) -> bool:
        pass

    def step_together(
        self, update: Update, store: Store, indices: list[int], rows: list[list[Tensor]]
    ) -> None:
        pass

    def step_pack(self, update: Update, indices: list[int], sizes: list[int], row: list[Tensor]) -> None:
        pass


class Compact:
    def __init__(self) -> None:
        pass

    def step_one(self, update: Update, store: Store, index: int, row: list[Tensor]) -> bool:
        """False if there is nothing to convert, and then it leaves the step to the caller."""
        streams = _streams_of(update, row, store.state[index])
        if not any([_converts(streams, column) for column in range(len(streams))]):
            return False
        seed, grad = update.seed_of(index), row[1]
        if grad.is_sparse and grad.sparse_dim() > 0:
            if update.options.get("coalesce_grad", 1.0) != 0.0:
                grad = widened(grad).coalesce()
            _step_rows(update, streams, grad, seed)
        else:
            if grad.is_sparse:
                streams[1] = stream_of("", widened(grad._values()).sum(0), None, False)
            if is_elementwise(store.traits):
                _step_parts(update, streams, seed)
            else:
                _step_whole(update, [streams], [seed])
        return True

    def step_together(
        self, update: Update, store: Store, indices: list[int], rows: list[list[Tensor]]
    ) -> None:
        streams = [_streams_of(update, row, store.state[index]) for index, row in zip(indices, rows)]
        _step_whole(update, streams, [update.seed_of(index) for index in indices])

    def step_pack(self, update: Update, indices: list[int], sizes: list[int], row: list[Tensor]) -> None:
        """Each member draws the random bits that it would draw alone."""
        streams, device = _streams_of(update, row, None), row[0].device
        results = _run_converted(update, streams)
        owners = torch.repeat_interleave(torch.tensor(sizes), output_size=len(row[0])).to(device)
        seeds = [update.seed_of(index) for index in indices]
        offsets = counters_at(torch.arange(len(row[0]), dtype=torch.int32, device=device), seeds[0], 0)
        for stream, result in zip(streams, results):
            if result is not None and stream.random:
                firsts: list[int] = []
                start = 0
                for seed, size in zip(seeds, sizes):
                    firsts.append(first_counter(seed, stream.hashed_name, -start))
                    start += size
                counters = torch.tensor(firsts, dtype=torch.int32, device=device).index_select(0, owners)
                write_at_random(stream, result, counters.add_(offsets))
            elif result is not None:
                stream.values.copy_(result)


def converter() -> Converter:
    """An attribute has the type of its first value, whatever its annotation says."""
    return Compact()
