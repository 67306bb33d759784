"""Steps the shards of a rule with reductions, and adds up their partial results between its rounds."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from scriptoptim._native.shapes import Axes
from scriptoptim._optim.shards.deputies import Grads, new_deputy, only, spec_of_round
from scriptoptim._optim.shards.spreads import cut_dim, local
from scriptoptim._optim.shards.ways import way_of
from scriptoptim._optim.sync.mirror import Mirror


class _Kind(NamedTuple):
    """Totals of one kind lie in one buffer."""

    round: int
    is_sum: bool
    mesh: DeviceMesh
    hops: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class _Family(NamedTuple):
    """Parameters whose rounds have the same rules."""

    deputies: list[Any]
    indices: list[int]
    # For every parameter of the part, the scalars that those rules have besides its own.
    sizes: Tensor


def _shape(shard: Tensor, axes: Axes) -> list[int]:
    """As the rounds' rules hold what varies along these axes."""
    return [length if axis in axes else 1 for axis, length in enumerate(shard.shape) if axes]


class Partials:
    """For one part, of `count` parameters."""

    def __init__(self, mirror: Mirror, phases: Any, params: dict[int, DTensor], count: int) -> None:
        self.phases, self.shards = phases, {index: local(param).detach() for index, param in params.items()}
        self.ways = {index: way_of(mirror.spec, param) for index, param in params.items()}
        self.families: dict[tuple[str, ...], _Family] = {}
        shapes: dict[_Kind, dict[tuple[int, str], list[int]]] = {}
        for index, param in params.items():
            rounds, shard = self.ways[index].rounds, self.shards[index]
            assert rounds is not None
            if rounds.sources not in self.families:
                specs = [spec_of_round(mirror.spec.name, source) for source in rounds.sources]
                # On a GPU the portable kernel would launch dozens of operators for each tensor.
                deputies = [new_deputy(mirror, spec, [shard], True) for spec in specs]
                sizes = torch.ones(count, len(rounds.sizes), dtype=torch.float64, device="cpu")
                self.families[rounds.sources] = _Family(deputies, [], sizes)
            self.families[rounds.sources].indices.append(index)
            for column, axes in enumerate(rounds.sizes):
                self.families[rounds.sources].sizes[index, column] = math.prod(map(param.size, axes))
            for total in rounds.totals:
                hops = tuple(hop for hop, each in enumerate(param.placements) if cut_dim(each) in total.over)
                dtype = torch.promote_types(shard.dtype, torch.float32)
                kind = _Kind(total.round, total.is_sum, param.device_mesh, hops, dtype, shard.device)
                shapes.setdefault(kind, {})[index, total.name] = _shape(shard, total.kept)
        self.buffers: dict[_Kind, Tensor] = {}
        self.totals: dict[int, dict[str, Tensor]] = {index: {} for index in params}
        for kind, own in shapes.items():
            lengths = list(map(math.prod, own.values()))
            self.buffers[kind] = torch.empty(sum(lengths), dtype=kind.dtype, device=kind.device)
            for ((index, name), shape), part in zip(
                own.items(), self.buffers[kind].split(lengths), strict=True
            ):
                self.totals[index][name] = part.view(shape)

    def _lend(self, family: _Family, deputy: Any, grads: Grads) -> Grads:
        indices = [index for index in family.indices if grads[index] is not None]
        states = dict(zip(indices, self.phases.in_use(indices), strict=True))
        for index, state in states.items():
            for key, axes in self.ways[index].axes.items():
                if key in state:
                    state[key] = state[key].view(_shape(self.shards[index], axes))
            state.update(self.totals[index])
        deputy.take({index: self.shards[index] for index in indices}, states, family.sizes)
        return only(grads, states)

    def _add_up(self, kind: _Kind, buffer: Tensor) -> None:
        sent = buffer.to(kind.mesh.device_type)  # An offloaded shard is elsewhere.
        if not kind.is_sum:  # A collective's maximum may drop a NaN.
            sent = torch.stack([sent, sent.isnan().to(sent.dtype)])
        for hop in kind.hops:
            operation = dist.ReduceOp.SUM if kind.is_sum else dist.ReduceOp.MAX
            dist.all_reduce(sent, operation, kind.mesh.get_group(hop))
        buffer.copy_(sent if kind.is_sum else sent[0].masked_fill(sent[1] > 0, math.nan))

    def step(self, grads: Grads, factor: float) -> tuple[int, int]:
        """Returns how many parameters each kernel has stepped."""
        for kind, buffer in self.buffers.items():
            buffer.fill_(0.0 if kind.is_sum else -math.inf)
        for number in sorted({kind.round for kind in self.buffers}):
            for family in self.families.values():
                for deputy in family.deputies[:-1][number : number + 1]:
                    deputy.apply_to(self._lend(family, deputy, grads), factor)
            for kind, buffer in self.buffers.items():
                if kind.round == number:
                    self._add_up(kind, buffer)
        natively, portably, table = 0, 0, self.phases.scalars()
        for family in self.families.values():
            deputy = family.deputies[-1]
            counts = deputy.apply_to(self._lend(family, deputy, grads), factor)
            natively, portably = natively + counts[0], portably + counts[1]
            table.copy_(deputy.scalars()[:, : table.size(1)])
        return natively, portably
