"""Runs a rule on tensors as they come: halves, complex numbers, master weights, scaled gradients."""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.protocols import Fused, Rule
from scriptoptim.scripted.tensors import as_real, is_half, widened


def _same_dense_strides(columns: list[list[Tensor]]) -> bool:
    """torch's fused CPU operators walk memory in order and check nothing."""
    for grad in columns[1]:
        if grad.is_neg():
            return False
    for row, param in enumerate(columns[0]):
        if not param.is_contiguous():
            if param.dim() != 4 or not param.is_contiguous(memory_format=torch.channels_last):
                return False
            for column in columns:
                if not column[row].is_contiguous(memory_format=torch.channels_last):
                    return False
        else:
            for column in columns:
                if not column[row].is_contiguous():
                    return False
    return True


class Update:
    """One batch's step, taken a part at a time.

    A part is given as columns that line up: parameters, gradients, then the state in the order of `keys`.
    """

    def __init__(
        self,
        rule: Rule,
        fused: Fused | None,
        keys: list[str],
        options: dict[str, float],
        scalar_names: list[str],
        scalars: list[float],
        factor: float,
    ) -> None:
        self.rule = rule
        self.fused = fused
        self.keys = keys
        self.options = options
        self.factor = -factor if options.get("maximize", 0.0) != 0.0 else factor
        self.step = scalars[0] + 1.0
        self.before = {scalar_names[i]: scalars[i] for i in range(1, len(scalars))}
        self.after = self.before

    def scalars(self) -> list[float]:
        return [self.step] + list(self.after.values())

    def needs_no_temporaries(self, columns: list[list[Tensor]]) -> bool:
        fused = self.fused
        return (
            fused is not None
            and fused.takes(columns[0][0])
            and self.factor == 1.0
            and not is_half(columns[0][0])
            and _same_dense_strides(columns)
        )

    def run(self, columns: list[list[Tensor]]) -> None:
        sample = columns[0][0]
        work = columns.copy()
        if is_half(sample):
            work = [[widened(tensor) for tensor in column] for column in columns]
        elif sample.is_complex():
            work = [[as_real(tensor) for tensor in column] for column in columns]
        if self.factor != 1.0:
            work[1] = list(torch._foreach_mul(work[1], self.factor))
        state = {key: work[2 + i] for i, key in enumerate(self.keys)}
        if "master_param" in state:
            work[0] = state.pop("master_param")
            for param, master in zip(columns[0], work[0]):
                # Where someone else has written the parameter, their value wins.
                master.copy_(torch.where(master.to(param.dtype) == param, master, param))

        batch = Batch(work[0], work[1], state, self.before.copy(), self.step)
        fused = self.fused
        if fused is not None and fused.takes(sample) and _same_dense_strides(work):
            fused.update(batch, self.options)
        else:
            self.rule.update(batch, self.options)
        self.after = batch.scalars

        if is_half(sample):
            for i, column in enumerate(columns):
                if i != 1:
                    for stored, computed in zip(column, work[i]):
                        if is_half(stored):
                            stored.copy_(computed)
