"""Runs a rule on tensors as they come: halves, complex numbers, master weights, scaled gradients."""

import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.jit import interface
from scriptoptim.scripted.protocols import Fused, FusedNumbers, Protocol, Rule
from scriptoptim.scripted.state.rounding import seed_of
from scriptoptim.scripted.state.store import Store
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


def fuses_as_stored(columns: list[list[Tensor]]) -> bool:
    """On CUDA the fused operators take halves too, and compute in float32, if all have one dtype."""
    param = columns[0][0]
    alike = all([column[0].dtype == param.dtype for column in columns])
    return alike and (param.is_cuda or not is_half(param)) and _same_dense_strides(columns)


def bump_version(param: Tensor) -> None:
    """torch's fused operators leave it as it was."""
    param.as_strided([0], [1]).zero_()


def _widened(column: list[Tensor]) -> list[Tensor]:
    """On a GPU, one launch converts dozens of tensors."""
    if not (column[0].is_cuda and all([is_half(tensor) for tensor in column])):
        return [widened(tensor) for tensor in column]
    copies = [torch.empty_like(tensor, dtype=torch.float32) for tensor in column]
    torch._foreach_copy_(copies, column)
    return copies


def _follow_edits(params: list[Tensor], masters: list[Tensor]) -> None:
    """Where someone else has written a parameter, their value replaces its master copy's."""
    stored, kept = torch._C._nn.flatten_dense_tensors(params), torch._C._nn.flatten_dense_tensors(masters)
    merged = torch.where(kept.to(stored.dtype) == stored, kept, stored.float())
    torch._foreach_copy_(masters, torch._C._nn.unflatten_dense_tensors(merged, masters))


@interface
class Parts(Protocol):
    """`RuleCalls`, which would be most of the portable kernel's graph if each of its calls were inlined."""

    def scalars(self) -> list[float]:
        pass

    def needs_no_temporaries(self, columns: list[list[Tensor]]) -> bool:
        pass

    def run(self, columns: list[list[Tensor]], writes: bool) -> None:
        pass

    def run_fused(self, columns: list[list[Tensor]]) -> None:
        pass


class RuleCalls:
    """A piece of work is columns that line up: parameters, gradients, then the state, ordered by `keys`.

    The rule gets the gradients times `factor`, and over `divisor` if there is one.
    """

    def __init__(
        self,
        rule: Rule,
        fused: Fused | None,
        store: Store,
        group: int,
        keys: list[str],
        row: Tensor,
        factor: float,
        divisor: Tensor | None,
    ) -> None:
        scalars: list[float] = row.tolist()
        self.rule = rule
        self.fused = fused
        self.keys = keys
        self.options = store.options[group]
        self.first_position = store.first_position
        self.factor = -factor if self.options.get("maximize", 0.0) != 0.0 else factor
        self.divisor = divisor
        self.scales = self.factor != 1.0 or divisor is not None
        self.step = scalars[0] + 1.0
        self.before = {store.traits.scalar_names[i]: scalars[i] for i in range(1, len(scalars))}
        self.after = self.before

    def scalars(self) -> list[float]:
        return [self.step] + list(self.after.values())

    def is_fused_as_stored(self, columns: list[list[Tensor]]) -> bool:
        fused = self.fused
        return fused is not None and fused.takes(columns[0][0]) and fuses_as_stored(columns)

    def needs_no_temporaries(self, columns: list[list[Tensor]]) -> bool:
        return not self.scales and self.is_fused_as_stored(columns)

    def run_fused(self, columns: list[list[Tensor]]) -> None:
        """For real, contiguous tensors that need no temporaries. It checks nothing."""
        fused, state = self.fused, {key: columns[2 + i] for i, key in enumerate(self.keys)}
        assert fused is not None
        batch = Batch(columns[0], columns[1], state, self.before.copy(), self.step)
        fused.update(batch, self.options, FusedNumbers(columns[0][:0], None, None, None))
        self.after = batch.scalars

    def run(self, columns: list[list[Tensor]], writes: bool) -> None:
        sample, work = columns[0][0], columns.copy()
        fused_halves = is_half(sample) and self.is_fused_as_stored(columns)
        widens = is_half(sample) and not fused_halves
        mastered = "master_param" in self.keys
        if widens:
            work = [column if i == 0 and mastered else _widened(column) for i, column in enumerate(columns)]
        elif sample.is_complex():
            work = [[as_real(tensor) for tensor in column] for column in columns]
        elif not fused_halves and any([grad.dtype != sample.dtype for grad in columns[1]]):
            work[1] = _widened(columns[1])
        state = {key: work[2 + i] for i, key in enumerate(self.keys)}
        if mastered:
            work[0] = state.pop("master_param")
            _follow_edits(columns[0], work[0])

        divisor, in_the_operator = self.divisor, self.divisor
        if divisor is not None:
            divisor = (divisor if self.factor == 1.0 else divisor / self.factor).to(sample.device)
        if fused_halves and self.scales:  # Scaled here, they would be rounded once more.
            inverse = 1.0 / self.factor if self.factor != 0.0 else math.inf
            in_the_operator = (
                sample.new_full([], inverse, dtype=torch.float32) if divisor is None else divisor
            )
        else:
            in_the_operator = None
            if divisor is not None:
                work[1] = list(torch._foreach_div(work[1], divisor.to(work[1][0].dtype)))
            elif self.scales:
                work[1] = list(torch._foreach_mul(work[1], self.factor))

        batch, fused = Batch(work[0], work[1], state, self.before.copy(), self.step), self.fused
        if fused is not None and fused.takes(sample) and _same_dense_strides(work):
            fused.update(batch, self.options, FusedNumbers(work[0][:0], None, in_the_operator, None))
        else:
            self.rule.update(batch, self.options)
        self.after = batch.scalars

        if widens and writes:
            for i, column in enumerate(columns):
                if i != 1 and any([is_half(stored) for stored in column]):
                    torch._foreach_copy_(column, work[i])


def _as_interface(parts: Parts) -> Parts:
    return parts


class Update:
    """One batch's step, taken a part at a time."""

    def __init__(self, calls: RuleCalls) -> None:
        self.parts = _as_interface(calls)
        self.has_fused = calls.fused is not None
        self.keys = calls.keys
        self.options = calls.options
        self.scales = calls.scales
        self.first_position = calls.first_position
        self.step = calls.step
        # Off for a rule that only reads.
        self.writes = True
        self.stochastic = self.options.get("stochastic_rounding", 0.0) != 0.0
        # Whether some tensors may have to go through `compact`.
        self.compact = self.stochastic or self.options.get("state_dtype", 0.0) != 0.0

    def seed_of(self, index: int) -> int:
        return seed_of(self.step, self.first_position + index)

    def run(self, columns: list[list[Tensor]]) -> None:
        self.parts.run(columns, self.writes)
