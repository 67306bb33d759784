"""Which tensors the engine gets for the parameters and state that user code holds."""

import sys
from typing import Any

import torch
from torch import Tensor

from scriptoptim.scripted.state.shards import Shard


class Direct:
    """The very same."""

    def stepped(self, params: list[Tensor]) -> list[Tensor]:
        return params

    def outlines(self, params: list[Tensor]) -> list[Any]:
        """They change when the engine needs `stepped` anew."""
        return []

    def shards(self, params: list[Tensor]) -> dict[int, Shard]:
        return {}

    def shown(self, tensor: Tensor, param: Tensor) -> Tensor:
        """One of the engine's that is like its parameter, for user code."""
        return tensor

    def into_engine(self, index: int, param: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return state

    def out_of_engine(self, index: int, param: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return state


class Aliases(Direct):
    """Tensors that share the parameters' memory and versions, since torch cannot swap what an engine
    holds."""

    def local(self, param: Tensor) -> Tensor:
        return param

    def stepped(self, params: list[Tensor]) -> list[Tensor]:
        with torch._C.DisableTorchFunctionSubclass():  # A lazy parameter refuses nearly every call.
            return [tensor.detach() for tensor in map(self.local, params)]

    def outlines(self, params: list[Tensor]) -> list[Any]:
        with torch._C.DisableTorchFunctionSubclass():
            return [(t.data_ptr(), t.shape, t.stride(), t.dtype, t.device) for t in map(self.local, params)]


DIRECT, ALIASES = Direct(), Aliases()


def has_shards(params: list[Tensor]) -> bool:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return dtensor is not None and any(issubclass(kind, dtensor) for kind in set(map(type, params)))
