"""Runs a rule on tensors as they come: halves, complex numbers, master weights, scaled gradients."""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.jit import interface
from scriptoptim.scripted.protocols import Fused, Protocol, Rule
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


@interface
class Parts(Protocol):
    """`RuleCalls`, which would be most of the portable kernel's graph if each of its calls were inlined."""

    def scalars(self) -> list[float]:
        pass

    def needs_no_temporaries(self, columns: list[list[Tensor]]) -> bool:
        pass

    def run(self, columns: list[list[Tensor]], writes: bool) -> None:
        pass


class RuleCalls:
    """A part is given as columns that line up: parameters, gradients, then the state, ordered by `keys`."""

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

    def fuses_as_stored(self, columns: list[list[Tensor]]) -> bool:
        """On CUDA the fused operators take halves too, and compute in float32, if all have one dtype."""
        param = columns[0][0]
        if not is_half(param):
            return not is_half(columns[1][0])
        return param.is_cuda and all([all([t.dtype == param.dtype for t in column]) for column in columns])

    def needs_no_temporaries(self, columns: list[list[Tensor]]) -> bool:
        fused = self.fused
        return (
            fused is not None
            and fused.takes(columns[0][0])
            and self.factor == 1.0
            and self.fuses_as_stored(columns)
            and _same_dense_strides(columns)
        )

    def run(self, columns: list[list[Tensor]], writes: bool) -> None:
        sample = columns[0][0]
        work = columns.copy()
        widens = is_half(sample) and not self.needs_no_temporaries(columns)
        if widens:
            work = [[widened(tensor) for tensor in column] for column in columns]
        elif sample.is_complex():
            work = [[as_real(tensor) for tensor in column] for column in columns]
        elif any([grad.dtype != sample.dtype for grad in columns[1]]):
            work[1] = [widened(grad) for grad in columns[1]]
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

        if widens and writes:
            for i, column in enumerate(columns):
                if i != 1:
                    for stored, computed in zip(column, work[i]):
                        if is_half(stored):
                            stored.copy_(computed)


def _as_interface(parts: Parts) -> Parts:
    return parts


class Update:
    """One batch's step, taken a part at a time."""

    def __init__(self, calls: RuleCalls) -> None:
        self.parts = _as_interface(calls)
        self.has_fused = calls.fused is not None
        self.keys = calls.keys
        self.options = calls.options
        self.factor = calls.factor
        self.step = calls.step
        # Off for a rule that only reads.
        self.writes = True
        self.stochastic = self.options.get("stochastic_rounding", 0.0) != 0.0
        # Whether some tensors may have to go through `compact`.
        self.compact = self.stochastic or self.options.get("state_dtype", 0.0) != 0.0

    def run(self, columns: list[list[Tensor]]) -> None:
        self.parts.run(columns, self.writes)
