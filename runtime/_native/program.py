"""A rule as a pure, typed program for one parameter: what lies between its graph and a kernel's text.

There are no statements. Writes in place and `if`s have become values, so a pass needs no order but that of
`Program.nodes`, in which every node follows its arguments.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from scriptoptim._native.graphs import place_of
from scriptoptim._native.shapes import Axes, Shape

# Over a tensor's elements, and over the numbers that the batch's tensors give.
REDUCTIONS = ("reduce_sum", "reduce_max")
GATHERS = ("batch_sum", "batch_max")


class Type(enum.Enum):
    FLOAT = "float"
    INT = "int"
    BOOL = "bool"
    # The only type that differs from element to element. A tensor of one number is a FLOAT.
    ELEMENT = "element"


@dataclass(frozen=True, eq=False)
class Node:
    """`op` is an operator of `operators`, "select", a reduction, a gather, or an input that `value` names.

    The inputs are "constant", "option", "scalar", "step", "load", "size" and "dtype".
    """

    op: str
    type: Type
    args: tuple["Node", ...] = ()
    value: str | float | None = None
    # The conditions under which anything reads it, with the value that each then has.
    guard: tuple[tuple["Node", bool], ...] = ()
    # The parameter's axes along which it varies.
    axes: Axes = frozenset()
    # The axes that a reduction's argument spans, or whose lengths a "size" multiplies.
    span: Axes = frozenset()
    source: torch.Node | None = None

    def inputs(self) -> Iterator["Node"]:
        yield from self.args
        yield from (condition for condition, _ in self.guard)

    @property
    def place(self) -> str:
        """The user's line that it came from."""
        return place_of(self.source)


@dataclass(frozen=True)
class Stream:
    """One tensor of a parameter: itself or an entry of its state."""

    load: Node
    result: Node
    # Whether a step reads it and writes it, which may depend on the options.
    read: Node
    written: Node
    # None for the parameter's own.
    shape: Shape | None = None


@dataclass(frozen=True)
class Program:
    graph: torch.Graph  # Keeps the nodes' sources alive.
    nodes: list[Node]
    param: Stream
    grad: Node
    state: dict[str, Stream]
    # The new values of the scalars that the rule sets.
    scalars: dict[str, Node]
    # This parameter's share of each sum over all groups.
    totals: list[Node]
    # Whether it holds only for parameters of this many dimensions, contiguous ones, and those not in float64.
    needs_rank: bool
    needs_contiguous: bool
    needs_floats: bool
    sets_scalars_in_a_loop: bool

    def results(self) -> Iterator[Node]:
        for stream in (self.param, *self.state.values()):
            yield from (stream.result, stream.read, stream.written)
        yield from (*self.scalars.values(), *self.totals)
