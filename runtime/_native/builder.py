"""Makes a program's nodes, and keeps track of what each thing that a rule can write holds."""

import itertools
from dataclasses import dataclass

import torch

from scriptoptim._native.errors import NoKernel
from scriptoptim._native.graphs import place_of
from scriptoptim._native.program import Node, Type
from scriptoptim._native.shapes import Axes

NUMBERS = {"float": Type.FLOAT, "int": Type.INT, "bool": Type.BOOL}


@dataclass(frozen=True)
class Cell:
    """A tensor's memory or a scalar. Or a flag that says whether one has been read or written."""

    kind: str
    name: str


@dataclass(frozen=True)
class Choice:
    """The tensor that an `if` gave, which is one of two and no copy of it."""

    condition: Node
    if_true: "Cell | Choice"
    if_false: "Cell | Choice"


PARAM, GRAD = Cell("batch", "params"), Cell("batch", "grads")
# The kinds of the tensors that a rule makes: one for each parameter, or one for the whole batch.
OWN, SHARED = "own", "shared"


def flag(kind: str, stream: Cell) -> Cell:
    return Cell(f"{kind} {stream.kind}", stream.name)


def cells_of(source: Cell | Choice) -> list[Cell]:
    return [source] if isinstance(source, Cell) else cells_of(source.if_true) + cells_of(source.if_false)


class Builder:
    def __init__(self, rank: int) -> None:
        # A parameter with no dimensions has an axis all the same, so that its element is no mere number.
        self.all_axes = frozenset(range(max(rank, 1)))
        self.nodes: list[Node] = []
        self.inputs: dict[object, Node] = {}
        # What each cell holds, if not what it began with.
        self.cells: dict[Cell, Node] = {}
        self.loads: dict[Cell, Node] = {}
        self.firsts: dict[Cell, Node] = {}
        self.guard: tuple[tuple[Node, bool], ...] = ()
        self.source: torch.Node | None = None
        self.serial = itertools.count()
        self.declare(PARAM, self.all_axes)
        self.declare(GRAD, self.all_axes)

    def refusal(self, reason: str) -> NoKernel:
        return NoKernel(reason + place_of(self.source))

    # Nodes.

    def keep(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def input(self, op: str, type: Type, value: str | float | None = None, span: Axes = frozenset()) -> Node:
        key = op, type, repr(value), span
        if key not in self.inputs:
            self.inputs[key] = self.keep(Node(op, type, value=value, span=span))
        return self.inputs[key]

    def constant(self, value: float) -> Node:
        return self.input("constant", NUMBERS[type(value).__name__], value)

    def size(self, axes: Axes) -> Node:
        return self.input("size", Type.INT, span=axes) if axes else self.constant(1)

    def add(
        self, op: str, type: Type, *args: Node | float, axes: Axes = frozenset(), span: Axes = frozenset()
    ) -> Node:
        nodes = tuple(arg if isinstance(arg, Node) else self.constant(arg) for arg in args)
        return self.keep(Node(op, type, nodes, None, self.guard, axes, span, self.source))

    def on_elements(self, axes: Axes, op: str, *args: Node | float) -> Node:
        axes = axes.union(*(arg.axes for arg in args if isinstance(arg, Node)))
        return self.add(op, Type.ELEMENT if axes else Type.FLOAT, *args, axes=axes)

    def reduce(self, kind: str, node: Node, span: Axes, kept: Axes) -> Node:
        if span == kept:
            return node
        return self.add(f"reduce_{kind}", Type.ELEMENT if kept else Type.FLOAT, node, axes=kept, span=span)

    def gather(self, kind: str, node: Node) -> Node:
        return self.keep(Node(f"batch_{kind}", Type.FLOAT, (node,), source=self.source))

    def select(self, condition: Node, if_true: Node, if_false: Node) -> Node:
        if if_true is if_false:
            return if_true
        axes = if_true.axes | if_false.axes
        kind = Type.ELEMENT if axes else if_true.type if if_true.type is if_false.type else Type.FLOAT
        return self.add("select", kind, condition, if_true, if_false, axes=axes)

    # Cells.

    def declare(self, stream: Cell, axes: Axes) -> None:
        load = self.keep(Node("load", Type.ELEMENT, value=f"{stream.kind} {stream.name}", axes=axes))
        self.loads[stream] = load
        # One number of state is fetched as the sum of its one element.
        self.firsts[stream] = load if axes else self.keep(Node("reduce_sum", Type.FLOAT, (load,)))

    def new_cell(self, kind: str, value: Node) -> Cell:
        cell = Cell(kind, str(next(self.serial)))
        self.cells[cell] = value
        return cell

    def first(self, cell: Cell) -> Node:
        if cell.kind == "scalar":
            return self.input("scalar", Type.FLOAT, cell.name)
        return self.firsts.get(cell) or self.constant(False)

    def read(self, source: Cell | Choice) -> Node:
        if isinstance(source, Choice):
            return self.select(source.condition, self.read(source.if_true), self.read(source.if_false))
        return self.cells.get(source) or self.first(source)

    def write(self, target: Cell | Choice, value: Node) -> None:
        if isinstance(target, Choice):
            before = self.cells.copy()
            self.write(target.if_true, value)
            if_true, self.cells = self.cells, before
            self.write(target.if_false, value)
            self.merge(target.condition, if_true)
            return
        if target == GRAD:
            raise self.refusal("it writes batch.grads in place")
        if target in self.loads:
            axes = self.loads[target].axes
            if not value.axes <= axes:
                raise self.refusal("it writes many numbers into a tensor of one")
            value = value if value.axes == axes else self.on_elements(axes, "copy", value)
            self.cells[flag("written", target)] = self.constant(True)
        self.cells[target] = value

    def merge(self, condition: Node, if_true: dict[Cell, Node]) -> None:
        """The cells as they are hold only if `condition` does not."""
        for cell in if_true | self.cells:
            # A tensor made in one branch is reached only through that branch.
            made = cell.kind in (OWN, SHARED)
            absent = (if_true.get(cell) or self.cells[cell]) if made else self.first(cell)
            self.cells[cell] = self.select(condition, if_true.get(cell, absent), self.cells.get(cell, absent))
