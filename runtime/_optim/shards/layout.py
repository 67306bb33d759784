"""The engine holds this rank's part of each parameter and of its state. User code sees DTensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from scriptoptim._optim.engines import template_of
from scriptoptim._optim.shards import spreads
from scriptoptim._optim.shards.spreads import Spread, as_dtensor, cut_dim, cutting, hops, local
from scriptoptim._optim.shards.ways import way_of
from scriptoptim._optim.spec import Spec
from scriptoptim._optim.sync.aliases import Aliases
from scriptoptim._optim.sync.coded import coded_names
from scriptoptim.scripted.batch import is_elementwise
from scriptoptim.scripted.state.codes import codes_fault, is_worth_coding, scale_key
from scriptoptim.scripted.state.shards import Shard
from scriptoptim.scripted.state.streams import expanded, stream_of


def check_like(value: Tensor, param: Tensor, label: str, spread: Spread | None = None) -> None:
    if not isinstance(param, DTensor):
        if isinstance(value, DTensor):
            raise ValueError(f"{label} is a DTensor, but the parameter is a plain tensor")
    # Shards can look alike on some ranks only, and all must raise.
    elif value.shape != (shape := spread.shape if spread else param.shape):
        wanted = "the parameter has" if shape == param.shape else "should have"
        raise ValueError(f"{label} has shape {list(value.shape)}, but {wanted} shape {list(shape)}")
    elif isinstance(value, DTensor) and value.device_mesh != param.device_mesh:
        raise ValueError(f"{label} is on {value.device_mesh}, but the parameter is on {param.device_mesh}")


def shard_of(value: Tensor, param: Tensor, spread: Spread | None = None) -> Tensor:
    """The part of a gradient or a state that belongs to this rank's part of `param`. A plain one is whole."""
    if not isinstance(param, DTensor):
        return value
    placements = spread.placements if spread else param.placements
    if not isinstance(value, DTensor):
        value = distribute_tensor(value.detach(), param.device_mesh, placements, src_data_rank=None)
        return local(value).to(local(param).device)
    return local(value if value.placements == placements else value.redistribute(placements=placements))


def on_shards(function: Callable[..., Tensor], param: Tensor, *tensors: Tensor) -> Tensor:
    return as_dtensor(function(*map(local, (param, *tensors))), param)


def _decoded(codes: Tensor, scales: Tensor, name: str, index: int) -> Tensor:
    codes, scales = (t.full_tensor() if isinstance(t, DTensor) else t for t in (codes, scales))
    if fault := codes_fault(codes, scales, name):
        raise ValueError(f"state '{name}' of parameter {index} {fault}")
    return expanded(stream_of(name, codes, scales, False), codes, torch.float32)


class Shards(Aliases):
    """Those of one part."""

    def __init__(self, spec: Spec, editor: Any) -> None:
        self.spec, self.editor = spec, editor
        self.is_elementwise = is_elementwise(template_of(spec).traits)
        # The whole shapes of entries, by their parameter's. An entry may outlast the option that made it.
        self.shapes: dict[torch.Size, dict[str, list[int]]] = {}

    def local(self, param: Tensor) -> Tensor:
        return local(param)

    def shown(self, tensor: Tensor, param: Tensor) -> Tensor:
        return as_dtensor(tensor, param)

    def _shard(self, param: DTensor) -> Shard:
        mesh, cuts = param.device_mesh, []
        if not self.is_elementwise and (place := mesh.get_coordinate()) is not None:
            cut = [hop for hop in hops(mesh, param.placements) if not param.placements[hop].is_replicate()]
            cuts = [(mesh.size(hop), place[hop]) for hop in cut]
        codable = is_worth_coding(list(param.shape)) and spreads.of_scales(param) is not None
        return Shard(list(param.shape), codable, way_of(self.spec, param).dims, cuts)

    def shards(self, params: list[Tensor]) -> dict[int, Shard]:
        return {index: self._shard(param) for index, param in enumerate(params) if isinstance(param, DTensor)}

    def _spread(self, param: DTensor, name: str, shape: torch.Size) -> Spread:
        """As `own_shape` in scripted/state/shards.py cuts it."""
        if self.is_elementwise or shape == param.shape:
            return spreads.spread_of(param)
        if (axes := way_of(self.spec, param).dims.get(name)) is None:
            return Spread(shape, tuple(cutting(each, 0 if shape else None) for each in param.placements))
        dims = {axis: dim for dim, axis in enumerate(axes)}
        return Spread(shape, tuple(cutting(each, dims.get(cut_dim(each))) for each in param.placements))  # type: ignore[arg-type]

    def spreads(self, index: int, param: DTensor, state: dict[str, Tensor]) -> dict[str, Spread]:
        """Of entries as the engine has them."""
        shapes = self.shapes.setdefault(param.shape, {})
        if state and not self.is_elementwise:
            shapes.update(self.editor.whole_shapes(index))
        found = {key: self._spread(param, key, torch.Size(shapes.get(key, param.shape))) for key in state}
        scales = spreads.of_scales(param)
        return found | {scale_key(name): scales for name in coded_names(state) if scales}

    def into_engine(self, index: int, param: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
        found: dict[str, Spread] = {}
        if isinstance(param, DTensor):
            state, scales = state.copy(), spreads.of_scales(param)
            for name in coded_names(state) if scales is None else ():
                state[name] = _decoded(state[name], state.pop(scale_key(name)), name, index)
            found = {key: self._spread(param, key, value.shape) for key, value in state.items()}
            found |= {scale_key(name): scales for name in coded_names(state) if scales}
            self.shapes.setdefault(param.shape, {}).update((key, list(s.shape)) for key, s in found.items())
        for key, value in state.items():
            check_like(value, param, f"state '{key}' of parameter {index}", found.get(key))
        return {key: shard_of(value, param, found.get(key)) for key, value in state.items()}

    def out_of_engine(self, index: int, param: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
        found = self.spreads(index, param, state) if isinstance(param, DTensor) else {}
        return {key: as_dtensor(shard, param, found.get(key)) for key, shard in state.items()}
