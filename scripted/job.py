"""The module that a training job's artifact holds."""

from typing import Any

import torch
from torch import Tensor, nn

from scriptoptim.scripted.engine import FORMAT, Engine
from scriptoptim.scripted.jit import export


class GradEnabled:
    """`torch.enable_grad`, which does not script."""

    def __init__(self) -> None:
        self.before = False

    def __enter__(self) -> None:
        self.before = torch.is_grad_enabled()
        torch.set_grad_enabled(True)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        torch.set_grad_enabled(self.before)


def loss_in(output: dict[str, Tensor]) -> Tensor:
    if "loss" not in output:
        raise ValueError(
            "the job was saved with no loss, and the model gives none: the batch may lack its labels"
        )
    return output["loss"]


class Job(nn.Module):
    """A model, its loss and its optimizer.

    `forward` and `_loss` follow the model's signature, so a subclass is written for each model.
    """

    host_state: dict[str, Tensor]
    # For each key of the eager model's state dict, the path of its tensor in `model`.
    weight_names: dict[str, str]
    # By the paths in `model`, of the buffers as they were before the first step.
    buffer_digests: dict[str, str]

    def __init__(
        self,
        engine: Engine,
        model: nn.Module,
        criterion: nn.Module,
        searches: bool,
        weight_names: dict[str, str],
        buffer_digests: dict[str, str],
        is_stuck_in_training: bool,
        frozen_draw: str,
    ) -> None:
        super().__init__()
        self.format = FORMAT
        self.host_state = {}
        self.engine = engine
        self.model = model
        self.criterion = criterion
        self.searches = searches
        self.weight_names = weight_names
        self.buffer_digests = buffer_digests
        self.averaged_by_mode = False
        # Of a user's own trace, whose mode is a constant. The runner can undo that, but for a random operator
        # that has no mode, which `frozen_draw` names.
        self.is_stuck_in_training = is_stuck_in_training
        self.frozen_draw = frozen_draw

    def _choose_weights(self) -> None:
        """Evaluation mode runs at `eval_params()`, as the runner's `predict` does."""
        if self.is_stuck_in_training and not self.training:
            raise RuntimeError(
                "the model is a trace of training mode, which eval() cannot change: save the eager model, "
                + "with example=batch"
            )
        if not self.training or self.averaged_by_mode:
            self.engine.use_average(not self.training)
            self.averaged_by_mode = not self.training

    @export
    def loss(self, batch: list[Tensor]) -> Tensor:
        self._choose_weights()
        loss: Tensor = self._loss(batch)  # type: ignore[operator]
        return loss

    @export
    def gradients(self, batch: list[Tensor]) -> tuple[Tensor, list[Tensor | None]]:
        self.use_average(False)
        with GradEnabled():
            loss = self._loss(batch)  # type: ignore[operator]
            grads = self._gradients_of(loss)
        return loss.detach(), grads

    @export
    def train_step(self, batch: list[Tensor]) -> Tensor:
        loss, grads = self.gradients(batch)
        if self.searches:
            again = self._search(float(loss), grads, True)
            while again:
                later, grads = self.gradients(batch)
                again = self._search(float(later), grads, False)
        else:
            self.step(grads)
        return loss

    def _gradients_of(self, loss: Tensor) -> list[Tensor | None]:
        if loss.numel() != 1:
            raise ValueError(f"the loss has shape {list(loss.size())}, but must be a scalar")
        params = self.engine.params()
        trainable: list[Tensor] = []
        for param in params:
            if param.requires_grad:
                trainable.append(param)
        if len(trainable) == 0 or not loss.requires_grad:
            raise RuntimeError("the loss does not depend on any parameter that requires a gradient")
        found = torch.autograd.grad([loss], trainable, allow_unused=True)
        grads: list[Tensor | None] = []
        position, used = 0, False
        for param in params:
            if param.requires_grad:
                grad = found[position]
                grads.append(grad)
                used = used or grad is not None
                position += 1
            else:
                grads.append(None)
        if not used:
            raise RuntimeError(
                "the loss depends on none of the optimizer's parameters: after copying or converting a job, "
                + "bind() it to its model's parameters"
            )
        return grads

    @export
    def step(self, grads: list[Tensor | None]) -> bool:
        return self.engine.step(grads)

    @export
    def params(self) -> list[Tensor]:
        return self.engine.params()

    @export
    def eval_params(self) -> list[Tensor]:
        return self.engine.eval_params()

    @export
    def use_average(self, on: bool) -> None:
        self.engine.use_average(on)
        self.averaged_by_mode = False

    @export
    def grad_norm(self) -> Tensor | None:
        return self.engine.grad_norm()

    @export
    def bind(self, params: list[Tensor]) -> None:
        self.engine.bind(params)

    @export
    def get_option(self, group: int, name: str) -> float:
        return self.engine.get_option(group, name)

    @export
    def set_option(self, group: int, name: str, value: float) -> None:
        self.engine.set_option(group, name, value)

    @export
    def get_state(self) -> dict[str, Tensor]:
        return self.engine.get_state()

    @export
    def set_state(self, state: dict[str, Tensor]) -> None:
        self.engine.set_state(state)

    @export
    def report(self, metric: float) -> None:
        self.engine.report(metric)

    @export
    def describe(self) -> str:
        return self.engine.describe()

    @export
    def _measure(self, grads: list[Tensor | None]) -> float:
        return self.engine._measure(grads)

    @export
    def _step(
        self, grads: list[Tensor | None], sum_of_squares: float | None, grad_scale: float, bump_versions: bool
    ) -> bool:
        return self.engine._step(grads, sum_of_squares, grad_scale, bump_versions)

    @export
    def _search(self, loss: float, grads: list[Tensor | None], first: bool) -> bool:
        return self.engine._search(loss, grads, first)
