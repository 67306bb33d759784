"""The forms of our classes that DDP's `_register_fused_optim` and ZeRO's `overlap_with_ddp` look up."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_REGISTRY = "torch.distributed.optim.utils"


class Functional:
    """An optimizer for each parameter, since those two never say where an iteration ends."""

    def __init__(self, params: list[Tensor], make: Callable[..., Any]) -> None:
        self.param_group, self._make = {"params": params}, make
        self._optimizers: dict[Tensor, Any] = {}
        make([torch.zeros(2, 2)], in_backward=True)  # It refuses what needs all the gradients.

    def step_param(self, param: Tensor, grad: Tensor | None) -> None:
        if grad is None:
            return
        if param not in self._optimizers:
            self._optimizers[param] = self._make([param])
            getattr(self._optimizers[param], "train", lambda: None)()
        self._optimizers[param].step(grads=[grad])

    def step(self, gradients: list[Tensor | None]) -> None:
        for param, grad in zip(self.param_group["params"], gradients, strict=True):
            self.step_param(param, grad)


class Form:
    """torch's `DistributedOptimizer` looks there too, and would script a form that differs from its class.

    So this does not differ, and builds the class itself for that caller.
    """

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __ne__(self, other: object) -> bool:
        return other is not self.cls

    def __call__(self, params: Any, *args: Any, _allow_empty_param_list: bool = False, **kwargs: Any) -> Any:
        if not _allow_empty_param_list:
            return self.cls(params, *args, **kwargs)
        kwargs.pop("in_backward", None)
        return Functional(params, lambda own, **more: self.cls(own, *args, **kwargs, **more))


class _Registrar:
    """Importing torch's registry takes a second, so the classes wait here until someone else does."""

    def __init__(self) -> None:
        self.waiting: list[type] = []

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _REGISTRY or not self.waiting:
            return None
        waiting, self.waiting = self.waiting, []
        spec: Any = importlib.util.find_spec(name)
        run = spec.loader.exec_module

        def run_and_register(module: ModuleType) -> None:
            run(module)
            for cls in waiting:
                register(cls)

        spec.loader.exec_module = run_and_register
        return spec  # type: ignore[no-any-return]


_REGISTRAR = _Registrar()
sys.meta_path.insert(0, _REGISTRAR)


def register(cls: type) -> None:
    if registry := sys.modules.get(_REGISTRY):
        registry.register_functional_optim(cls, Form(cls))
    else:
        _REGISTRAR.waiting.append(cls)
