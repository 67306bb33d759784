"""DTensor parameters, as FSDP2 makes them. The engine steps this rank's shards; the program sees DTensors.

Importing DTensor is slow, so the mirror imports this module only once it has met one.
"""

import json
import math
import operator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

from scriptoptim.scripted.batch import Traits


def check(traits: Traits, params: list[Tensor]) -> None:
    for index, param in enumerate(params):
        if isinstance(param, DTensor):
            if not traits.elementwise:
                raise ValueError(
                    f"{traits.name} needs whole tensors, but parameter {index} is a DTensor: only rules that "
                    "work element by element, such as AdamW, can step a shard"
                )
            if any(placement.is_partial() for placement in param.placements):
                raise ValueError(
                    f"parameter {index} is a DTensor with a partial placement, which cannot be stepped"
                )


def _local(param: Tensor) -> Tensor:
    return param._local_tensor if isinstance(param, DTensor) else param


def _shard_of(value: Tensor, param: Tensor, label: str) -> Tensor:
    """The part of a gradient or a state that belongs to this rank's part of `param`. A plain one is whole."""
    if not isinstance(param, DTensor):
        if isinstance(value, DTensor):
            raise ValueError(f"{label} is a DTensor, but the parameter is a plain tensor")
        return value
    # Shards can look alike on some ranks only, and all must raise.
    if value.shape != param.shape:
        raise ValueError(
            f"{label} has shape {list(value.shape)}, but the parameter has shape {list(param.shape)}"
        )
    if not isinstance(value, DTensor):
        value = distribute_tensor(value.detach(), param.device_mesh, param.placements, src_data_rank=None)
    elif value.device_mesh != param.device_mesh:
        raise ValueError(f"{label} is on {value.device_mesh}, but the parameter is on {param.device_mesh}")
    elif value.placements != param.placements:
        value = value.redistribute(placements=param.placements)
    return _local(value)


def _spread_like(shard: Tensor, param: Tensor) -> Tensor:
    if not isinstance(param, DTensor):
        return shard
    return DTensor.from_local(
        shard, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
    )


class ShardedEngine:
    """Stands in for the engine, and converts the tensors that go in and out."""

    def __init__(self, engine: Any, params: list[Tensor]) -> None:
        self.local = engine
        recipe = json.loads(engine.describe())
        self._measures = recipe["max_grad_norm"] is not None or recipe["skip_nonfinite"]
        self._params = self._shards = params
        # For each mesh, its parameters' positions by the number of ranks that hold each element.
        self._copies: dict[DeviceMesh, dict[int, list[int]]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.local, name)

    def _set_params(self, params: list[Tensor], *rest: Any) -> None:
        self._params, self._shards, self._copies = params, list(map(_local, params)), {}
        self.local._set_params([shard.detach() for shard in self._shards], *rest)
        meshes = [param.device_mesh for param in params if isinstance(param, DTensor)]
        for index, param in enumerate(params if meshes else []):
            if isinstance(param, DTensor):
                mesh = param.device_mesh
                sizes = zip(mesh.shape, param.placements, strict=True)
                copies = math.prod(size for size, placement in sizes if placement.is_replicate())
            else:
                mesh, copies = meshes[0], meshes[0].size()
            self._copies.setdefault(mesh, {}).setdefault(copies, []).append(index)

    def _follow_params(self) -> None:
        """FSDP2 replaces a shard when it pads it again, as after loading a state dict."""
        shards = list(map(_local, self._params))
        if not all(map(operator.is_, shards, self._shards)):
            self.local.bind([shard.detach() for shard in shards])
            self._shards = shards

    def _state_shards(self, index: int, state: dict[str, Tensor]) -> dict[str, Tensor]:
        param = self._params[index]
        return {
            key: _shard_of(value, param, f"state '{key}' of parameter {index}")
            for key, value in state.items()
        }

    def _adopt(self, indices: list[int], states: list[dict[str, Tensor]], *rest: Any) -> None:
        self.local._adopt(indices, list(map(self._state_shards, indices, states)), *rest)

    def _load(self, states: list[dict[str, Tensor]], *rest: Any) -> None:
        self.local._load([self._state_shards(*entry) for entry in enumerate(states)], *rest)

    def _get_tensors(self) -> tuple[list[dict[str, Tensor]], Tensor]:
        states, scalars = self.local._get_tensors()
        # The portable kernel lays small states side by side, but deepcopy fails on a DTensor with an offset.
        pooled = [i for i, state in enumerate(states) if any(map(Tensor.storage_offset, state.values()))]
        if pooled:
            for index in pooled:
                states[index] = {key: shard.clone() for key, shard in states[index].items()}
            self.local._adopt(pooled, [states[index] for index in pooled], scalars[pooled].tolist())
        pairs = zip(states, self._params, strict=True)
        return [
            {key: _spread_like(shard, param) for key, shard in state.items()} for state, param in pairs
        ], scalars

    def _step_from_grad(self) -> int:
        self._step([param.grad for param in self._params], None, 1.0, True)
        revision: int = self.local._revision()
        return revision

    def _step(
        self, grads: list[Any], sum_of_squares: float | None, grad_scale: float, bump_versions: bool
    ) -> bool:
        self._follow_params()
        shards = grads.copy()
        # The engine refuses a list of the wrong length, and what is no tensor.
        for index, (grad, param) in enumerate(zip(grads, self._params, strict=False)):
            if isinstance(grad, Tensor):
                shards[index] = _shard_of(grad, param, f"gradient {index}")
        if sum_of_squares is None and self._measures and self._copies and len(shards) == len(self._params):
            sum_of_squares = sum(self._sum_of_squares(mesh, shards) for mesh in self._copies)
        stepped: bool = self.local._step(shards, sum_of_squares, grad_scale, bump_versions)
        if stepped and bump_versions:
            # A DTensor counts its versions apart from its shard.
            pairs = zip(self._params, grads, strict=True)
            torch.autograd.graph.increment_version([param for param, grad in pairs if grad is not None])
        return stepped

    def _sum_of_squares(self, mesh: DeviceMesh, grads: list[Tensor | None]) -> float:
        """Over the whole mesh, replicas included, so that all its ranks clip and skip alike."""
        own = 0.0
        for copies, indices in self._copies[mesh].items():
            chosen = set(indices)
            own += (
                self.local._measure([grad if i in chosen else None for i, grad in enumerate(grads)]) / copies
            )
        if mesh.get_coordinate() is None:
            return own
        total = torch.tensor([own], dtype=torch.float64, device=mesh.device_type)
        for group in mesh.get_all_groups():
            dist.all_reduce(total, group=group)
        return total.item()
