"""Runs an eager model in either mode, and leaves no trace of that."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def held_in_evaluation(model: nn.Module) -> list[nn.Module]:
    """The parts that user code has taken out of training mode on purpose.

    Those are single layers, such as a batch norm, and frozen parts. Any other in evaluation mode is as
    `from_pretrained` has left it.
    """
    held: list[nn.Module] = []
    for child in model.children() if model.training else ():
        if child.training:
            held += held_in_evaluation(child)
        elif not (any(True for _ in child.children()) and any(p.requires_grad for p in child.parameters())):
            held.append(child)
    return held


def tensors_of(*owners: nn.Module) -> list[Tensor]:
    return list(dict.fromkeys(t for owner in owners for t in (*owner.parameters(), *owner.buffers())))


class Before:
    """Modules, and every random generator, as they were. Each run starts from there, and goes back there."""

    def __init__(self, *owners: nn.Module) -> None:
        self.owners = owners
        self.held = [part for owner in owners for part in held_in_evaluation(owner)]
        modules = [module for owner in owners for module in owner.modules()]
        self.modes = {module: module.training for module in modules}
        # A module keeps its parameters, buffers and submodules in dicts among its attributes.
        dicts: list[Any] = [vars(module) for module in modules]
        dicts += [value for own in dicts for value in own.values() if isinstance(value, dict | list)]
        self.containers: list[tuple[Any, Any]] = [(own, own.copy()) for own in dicts]
        self.values = {tensor: tensor.detach().clone() for tensor in tensors_of(*owners)}
        self.gpus = sorted({tensor.device.index for tensor in self.values if tensor.is_cuda})

    def generators(self) -> list[Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self.gpus)]

    @contextlib.contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        python, numpy = random.getstate(), np.random.get_state()
        try:
            with torch.random.fork_rng(self.gpus), torch.inference_mode(False), torch.enable_grad():
                for owner in self.owners:
                    owner.train(training)
                for part in self.held:
                    part.eval()
                yield
            if python != random.getstate() or str(numpy) != str(np.random.get_state()):
                raise ValueError(
                    "the model draws from Python's or numpy's generator, and a job would repeat one draw "
                    "for ever: draw with torch"
                )
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            self._put_back()

    def _put_back(self) -> None:
        for own, contents in self.containers:
            own.clear()
            (own.update if isinstance(own, dict) else own.extend)(contents)
        for module, training in self.modes.items():
            module.training = training
        for tensor, values in self.values.items():
            if tensor.layout == torch.strided and not torch.equal(tensor, values):
                tensor.data.copy_(values)
