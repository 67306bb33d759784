"""Lets torch swap a parameter's contents, which it refuses while an engine holds the parameter."""

from typing import Any

import torch
from torch import Tensor


def _outline(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


class AliasedEngine:
    """Stands in for the engine, which gets tensors that share the parameters' memory and versions."""

    def __init__(self, engine: Any, params: list[Tensor]) -> None:
        self.local = engine
        self._params = params
        self._outlines: list[tuple[Any, ...]] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.local, name)

    def _stepped(self) -> list[Tensor]:
        return self._params

    def _aliases(self) -> list[Tensor]:
        with torch._C.DisableTorchFunctionSubclass():  # A lazy parameter refuses nearly every call.
            return [tensor.detach() for tensor in self._stepped()]

    def follow(self) -> None:
        """Gives the engine new aliases if a parameter has changed under the old ones."""
        with torch._C.DisableTorchFunctionSubclass():
            outlines = list(map(_outline, self._stepped()))
        if outlines != self._outlines:
            self.local._swap_params(self._aliases())
            self._outlines = outlines

    def hand_over(self) -> None:
        """Gives the engine the parameters themselves, as a job needs them, until the next `follow`."""
        self._outlines = None
        with torch._C.DisableTorchFunctionSubclass():
            self.local._swap_params(self._params)

    def _set_params(self, params: list[Tensor], *rest: Any) -> Tensor:
        self._params, self._outlines = params, None
        table: Tensor = self.local._set_params(self._aliases(), *rest)
        return table

    def _step(
        self, grads: list[Any], sum_of_squares: float | None, grad_scale: float, bump_versions: bool
    ) -> bool:
        stepped: bool = self.local._step(grads, sum_of_squares, grad_scale, bump_versions)
        return stepped

    def _step_from_grad(self) -> int:
        self._step([param.grad for param in self._params], None, 1.0, True)
        revision: int = self.local._revision()
        return revision
