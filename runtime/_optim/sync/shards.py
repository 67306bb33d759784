"""DTensor parameters, as FSDP2 makes them. The engine steps this rank's shards; user code sees DTensors.

Importing DTensor is slow, so the mirror imports this module only once it has met one.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from scriptoptim._optim.sync.aliases import Aliases
from scriptoptim._optim.sync.coded import coded_names
from scriptoptim.scripted.batch import Traits, is_elementwise
from scriptoptim.scripted.state.codes import (
    codes_fault,
    has_scales_by_row,
    is_worth_coding,
    scale_key,
    scales_shape,
)
from scriptoptim.scripted.state.streams import expanded, stream_of


def check(traits: Traits, params: list[Tensor], first: int) -> None:
    for index, param in enumerate(params, first):
        if isinstance(param, DTensor):
            if not is_elementwise(traits) or traits.starts_from_whole:
                raise ValueError(
                    f"{traits.name} needs whole tensors, but parameter {index} is a DTensor: only rules that "
                    "work element by element, such as AdamW, can step a shard"
                )
            if traits.sums_over_all:
                raise ValueError(
                    f"{traits.name} takes sums over all its parameters, but parameter {index} is a DTensor, "
                    "of which this rank has only a part"
                )
            if any(placement.is_partial() for placement in param.placements):
                raise ValueError(
                    f"parameter {index} is a DTensor with a partial placement, which cannot be stepped"
                )


def _local(param: Tensor) -> Tensor:
    return param._local_tensor if isinstance(param, DTensor) else param


class _Spread(NamedTuple):
    """How a tensor lies over a mesh."""

    shape: torch.Size
    placements: tuple[Placement, ...]


def _scales_spread(param: DTensor) -> _Spread | None:
    """Makes the shards' scales shards of the whole's. None if a block of codes would span two ranks."""
    shape, by_row = list(param.shape), has_scales_by_row(list(param.shape))
    # Rows have scales of their own, so only a cut along the dimension after them can split a block.
    along, pieces = int(by_row), 1
    placements: list[Placement] = []
    for size, placement in zip(param.device_mesh.shape, param.placements, strict=True):
        if type(placement) is Shard and placement.dim == along:
            pieces *= size
            placements.append(Shard(1))
        elif placement.is_replicate() or (by_row and getattr(placement, "dim", None) == 0):
            placements.append(placement)
        else:
            return None
    if pieces > 1 and (shape[along] % pieces or math.prod(shape[along:]) // pieces % 16):
        return None
    return _Spread(torch.Size(scales_shape(shape)), tuple(placements))


def _shard_of(value: Tensor, param: Tensor, label: str, spread: _Spread | None = None) -> Tensor:
    """The part of a gradient or a state that belongs to this rank's part of `param`. A plain one is whole."""
    if not isinstance(param, DTensor):
        if isinstance(value, DTensor):
            raise ValueError(f"{label} is a DTensor, but the parameter is a plain tensor")
        return value
    shape, placements = spread or (param.shape, param.placements)
    # Shards can look alike on some ranks only, and all must raise.
    if value.shape != shape:
        wanted = "should have" if spread else "the parameter has"
        raise ValueError(f"{label} has shape {list(value.shape)}, but {wanted} shape {list(shape)}")
    if not isinstance(value, DTensor):
        value = distribute_tensor(value.detach(), param.device_mesh, placements, src_data_rank=None)
        return _local(value).to(_local(param).device)
    if value.device_mesh != param.device_mesh:
        raise ValueError(f"{label} is on {value.device_mesh}, but the parameter is on {param.device_mesh}")
    elif value.placements != placements:
        value = value.redistribute(placements=placements)
    return _local(value)


def _gradient_shards(grads: list[Any], params: list[Tensor]) -> list[Any]:
    shards = grads.copy()
    # The engine refuses a list of the wrong length, and what is no tensor.
    for index, (grad, param) in enumerate(zip(grads, params, strict=False)):
        if isinstance(grad, Tensor):
            shards[index] = _shard_of(grad, param, f"gradient {index}")
    return shards


def _spread_like(shard: Tensor, param: Tensor, spread: _Spread | None = None) -> Tensor:
    if not isinstance(param, DTensor):
        return shard
    shape, placements = spread or (param.shape, param.placements)
    # `from_local` would move an offloaded shard to the mesh's device.
    meta = TensorMeta(shape, (shape[1], 1) if spread else param.stride(), shard.dtype)
    return DTensor(shard, DTensorSpec(param.device_mesh, placements, meta), requires_grad=False)


def on_shards(function: Callable[..., Tensor], param: Tensor, *tensors: Tensor) -> Tensor:
    return _spread_like(function(*map(_local, (param, *tensors))), param)


def _decoded(codes: Tensor, scales: Tensor, name: str, index: int) -> Tensor:
    codes, scales = (t.full_tensor() if isinstance(t, DTensor) else t for t in (codes, scales))
    if fault := codes_fault(codes, scales, name):
        raise ValueError(f"state '{name}' of parameter {index} {fault}")
    return expanded(stream_of(name, codes, scales, False), codes, torch.float32)


def _spreads(state: dict[str, Tensor], param: Tensor) -> dict[str, _Spread | None]:
    """For the scales of its 8-bit entries."""
    names = coded_names(state) if isinstance(param, DTensor) else []
    return {scale_key(name): _scales_spread(param) for name in names}  # type: ignore[arg-type]


class Shards(Aliases):
    """The engine gets this rank's part of each parameter and of its state."""

    def local(self, param: Tensor) -> Tensor:
        return _local(param)

    def codable(self, params: list[Tensor]) -> dict[int, bool]:
        return {
            index: is_worth_coding(list(param.shape)) and _scales_spread(param) is not None
            for index, param in enumerate(params)
            if isinstance(param, DTensor)
        }

    def into_engine(self, index: int, param: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
        state, spreads = state.copy(), _spreads(state, param)
        for name in coded_names(state) if None in spreads.values() else ():
            state[name] = _decoded(state[name], state.pop(scale_key(name)), name, index)
        return {
            key: _shard_of(value, param, f"state '{key}' of parameter {index}", spreads.get(key))
            for key, value in state.items()
        }

    def out_of_engine(self, param: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
        spreads = _spreads(state, param)
        return {key: _spread_like(shard, param, spreads.get(key)) for key, shard in state.items()}


SHARDS = Shards()


class ShardedStep:
    """The step of an engine with these parameters.

    Plain tensors beside DTensors are the same on every rank.
    """

    def __init__(self, engine: Any, params: list[Tensor]) -> None:
        self.engine, self.params = engine, params
        # For each mesh, its parameters' positions by the number of ranks that hold each element.
        self.copies: dict[DeviceMesh, dict[int, set[int]]] = {}
        first = next(param.device_mesh for param in params if isinstance(param, DTensor))
        for index, param in enumerate(params):
            mesh, copies = first, first.size()
            if isinstance(param, DTensor):
                mesh = param.device_mesh
                sizes = zip(mesh.shape, param.placements, strict=True)
                copies = math.prod(size for size, placement in sizes if placement.is_replicate())
            self.copies.setdefault(mesh, {}).setdefault(copies, set()).add(index)

    def __call__(self, grads: list[Any], grad_scale: float) -> None:
        shards, total = _gradient_shards(grads, self.params), None
        if self.engine._needs_norm() and len(shards) == len(self.params):
            total = sum(self._sum_of_squares(mesh, shards) for mesh in self.copies)
        if self.engine._step(shards, total, grad_scale, True):
            # A DTensor counts its versions apart from its shard.
            pairs = zip(self.params, grads, strict=True)
            torch.autograd.graph.increment_version([param for param, grad in pairs if grad is not None])

    def _sum_of_squares(self, mesh: DeviceMesh, grads: list[Tensor | None]) -> float:
        """Over the whole mesh, replicas included, so that all its ranks clip and skip alike."""
        own = 0.0
        for copies, chosen in self.copies[mesh].items():
            own += (
                self.engine._measure([grad if i in chosen else None for i, grad in enumerate(grads)]) / copies
            )
        if mesh.get_coordinate() is None:
            return own
        total = torch.tensor([own], dtype=torch.float64, device=mesh.device_type)
        for group in mesh.get_all_groups():
            dist.all_reduce(total, group=group)
        return total.item()
