"""Brings many tensors' shards to one rank each, and back, in one collective for each mesh dimension."""

import itertools
import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from scriptoptim._optim.shards.spreads import Spread, cut_dim
from scriptoptim.scripted.state.shards import chunk_length

Outline = tuple[list[int], torch.dtype]
_ALIGNMENT = 16


class Piece(NamedTuple):
    """This rank's part of a tensor, and the place on the mesh of the rank that is to have the whole."""

    shard: Tensor
    spread: Spread
    owner: tuple[int, ...]


def _buffer(outlines: list[list[Outline]], device: str) -> tuple[Tensor, list[int], list[list[Tensor]]]:
    """Bytes for these tensors of each rank, how many each rank has, and the tensors."""
    sizes = [[math.prod(shape) * dtype.itemsize for shape, dtype in own] for own in outlines]
    padded = [[size + -size % _ALIGNMENT for size in own] for own in sizes]
    flat = torch.empty(sum(map(sum, padded)), dtype=torch.uint8, device=device)
    starts = itertools.accumulate(itertools.chain(*padded), initial=0)
    views = [
        [
            flat.narrow(0, next(starts), size).view(dtype).view(shape)
            for size, (shape, dtype) in zip(*pair, strict=True)
        ]
        for pair in zip(sizes, outlines, strict=True)
    ]
    return flat, list(map(sum, padded)), views


class Exchange:
    """`hops` are the mesh's dimensions, in the order in which they cut the tensors."""

    def __init__(self, mesh: DeviceMesh, hops: tuple[int, ...]) -> None:
        self.mesh, self.hops, self.place = mesh, hops, tuple(mesh.get_coordinate() or ())

    def _swap(
        self, hop: int, outgoing: list[list[Tensor]], incoming: list[list[Outline]]
    ) -> list[list[Tensor]]:
        """Both are by rank along that dimension."""
        device = self.mesh.device_type  # An offloaded shard is elsewhere.
        sent, sent_sizes, places = _buffer(
            [[(list(t.shape), t.dtype) for t in own] for own in outgoing], device
        )
        for place, tensor in zip(itertools.chain(*places), itertools.chain(*outgoing), strict=True):
            place.copy_(tensor)
        received, sizes, tensors = _buffer(incoming, device)
        dist.all_to_all_single(received, sent, sizes, sent_sizes, group=self.mesh.get_group(hop))
        return tensors

    def _outline(self, piece: Piece, level: int, rank: int) -> Outline:
        """Of the part that this rank would have after `level` + 1 cuts, if it were `rank` in the last."""
        shape = list(piece.spread.shape)
        for hop in self.hops[: level + 1]:
            if (dim := cut_dim(piece.spread.placements[hop])) is not None:
                place = rank if hop == self.hops[level] else self.place[hop]
                shape[dim] = chunk_length(shape[dim], self.mesh.size(hop), place)
        return shape, piece.shard.dtype

    def gather(self, pieces: list[Piece]) -> dict[int, Tensor]:
        """The wholes that this rank owns, by their places in `pieces`."""
        held = {number: piece.shard for number, piece in enumerate(pieces)}
        for level, hop in reversed(list(enumerate(self.hops))):
            ranks = range(self.mesh.size(hop))
            dims = {number: cut_dim(pieces[number].spread.placements[hop]) for number in held}
            cut = {number: dim for number, dim in dims.items() if dim is not None}
            outgoing = [[held[n] for n in cut if pieces[n].owner[hop] == rank] for rank in ranks]
            held = {n: tensor for n, tensor in held.items() if pieces[n].owner[hop] == self.place[hop]}
            if cut:
                mine = [number for number in cut if number in held]
                parts = self._swap(
                    hop, outgoing, [[self._outline(pieces[n], level, r) for n in mine] for r in ranks]
                )
                held.update(
                    (n, torch.cat(own, cut[n])) for n, own in zip(mine, zip(*parts, strict=True), strict=True)
                )
        return {number: whole.to(pieces[number].shard.device) for number, whole in held.items()}

    def scatter(self, wholes: dict[int, Tensor], pieces: list[Piece]) -> None:
        """Writes the shards."""
        held = wholes
        for level, hop in enumerate(self.hops):
            ranks, later = range(self.mesh.size(hop)), self.hops[level + 1 :]
            outgoing: list[list[Tensor]] = [[] for _ in ranks]
            for number, tensor in sorted(held.items()):
                dim = cut_dim(pieces[number].spread.placements[hop])
                lengths = (
                    [chunk_length(tensor.size(dim), len(ranks), r) for r in ranks] if dim is not None else []
                )
                for rank, part in enumerate(
                    [tensor] * len(ranks) if dim is None else tensor.split(lengths, dim)
                ):
                    outgoing[rank].append(part)
            coming = [
                n for n, piece in enumerate(pieces) if all(piece.owner[h] == self.place[h] for h in later)
            ]
            by_rank = [[number for number in coming if pieces[number].owner[hop] == rank] for rank in ranks]
            outlines = [[self._outline(pieces[n], level, self.place[hop]) for n in own] for own in by_rank]
            parts = self._swap(hop, outgoing, outlines) if coming else []
            held = dict(zip(itertools.chain(*by_rank), itertools.chain(*parts), strict=True))
        for number, part in held.items():
            pieces[number].shard.copy_(part)
