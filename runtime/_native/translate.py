"""Turns the inlined graph of a rule's `update` into a program, for a parameter of some number of dimensions.

The graph is run on symbols. A list of the batch stands for its entry for one parameter, so a foreach operator
and a turn of a loop over the batch come to the same.
"""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from scriptoptim._native import operators, running, shapes
from scriptoptim._native.builder import GRAD, NUMBERS, PARAM, SHARED, Cell, Choice, cells_of, flag
from scriptoptim._native.graphs import FOREACH
from scriptoptim._native.loops import with_counted_loops
from scriptoptim._native.program import Node, Program, Stream, Type
from scriptoptim._native.shapes import Shape
from scriptoptim._native.tensors import STACKED, Tensors, Unsupported, Value, known

# The shape of each entry of state, or None for one that a kernel cannot hold. Others have the parameter's.
StateShapes = dict[str, Shape | None]

_MOST_TURNS = 16
# Python's functions of a list of numbers, and what each does with two.
_FOLDS = {
    "aten::sum": "aten::add",
    **dict.fromkeys(("prim::max", "aten::any"), "prim::max"),
    **dict.fromkeys(("prim::min", "aten::all"), "prim::min"),
}


@dataclass(frozen=True)
class _Named:
    """A container, the number of tensors, a loop's index over them, the first tensor, or no known value."""

    name: str


@dataclass(frozen=True)
class _Each:
    """A list with an entry for each tensor of the batch."""

    entry: Value | Node


@dataclass
class _Growing:
    """A list that began empty. A loop over the batch may fill it."""

    guard: object
    # Whether a turn of such a loop has made it, for itself.
    own: bool
    items: list[Any] = field(default_factory=list)
    each: _Each | None = None
    # Whether the loop that is being walked has looked at it as a whole.
    seen: bool = False


_COUNT, _INDEX, _UNSET, _LAST = _Named("count"), _Named("index"), _Named("unset"), _Named("last")


@functools.cache
def _argument_names(schema: str) -> list[str]:
    return [argument.name for argument in torch._C.parse_schema(schema).arguments]


class _Translation(Tensors):
    def __init__(self, graph: torch.Graph, rank: int, state_shapes: StateShapes) -> None:
        super().__init__(rank)
        _, batch, options = graph.inputs()
        self.graph, self.shape, self.state_shapes = graph, shapes.of_param(rank), state_shapes
        self.values: dict[int, Any] = {batch.unique(): _Named("batch"), options.unique(): _Named("options")}
        self.state: dict[str, Value] = {}
        # What the graph computes before it sets `batch.totals` is a sum that any part of a batch can take.
        self.measuring = graph.findNode("prim::SetAttr") is not None  # type: ignore[attr-defined]
        self.totals: list[Node] = []
        self.sets_scalars_in_a_loop = False
        self.block(graph)

    def program(self) -> Program:
        def stream(cell: Cell, shape: Shape) -> Stream:
            load, result = self.loads[cell], self.read(cell)
            if result.type is not Type.ELEMENT:
                result = load if result is self.first(cell) else self.add("copy", Type.ELEMENT, result)
            read = self.constant(True) if cell == PARAM else self.read(flag("read", cell))
            written = self.read(flag("written", cell))
            return Stream(load, result, read, written, None if shape == self.shape else shape)

        return Program(
            self.graph,
            self.nodes,
            stream(PARAM, self.shape),
            self.loads[GRAD],
            {key: stream(Cell("state", key), value.shape) for key, value in self.state.items()},
            {cell.name: node for cell, node in self.cells.items() if cell.kind == "scalar"},
            self.totals,
            self.needs_rank,
            self.needs_contiguous,
            self.needs_floats,
            self.sets_scalars_in_a_loop,
        )

    def get(self, value: torch.Value) -> Any:
        found = self.values.get(value.unique(), _Named("rule"))
        return found.each or found.items.copy() if isinstance(found, _Growing) else found

    def bind(self, values: Any, results: list[Any]) -> None:
        self.values.update(zip((value.unique() for value in values), results, strict=False))

    def block(self, block: torch.Graph | torch.Block) -> list[Any]:
        for node in block.nodes():
            self.source, kind = node, node.kind()
            inputs = [self.get(value) for value in node.inputs()]
            for value in node.inputs() if kind not in ("aten::append", "aten::__getitem__") else ():
                if isinstance(growing := self.values.get(value.unique()), _Growing):
                    growing.seen = True
            try:
                if kind in ("prim::If", "prim::Loop"):
                    results = (self.branch if kind == "prim::If" else self.loop)(node, *inputs)
                else:
                    result = self.node(node, inputs)
                    unpacks = kind.endswith("Unpack") or (node.outputsSize() > 1 and isinstance(result, list))
                    results = result if unpacks else [result]
            # The others come of an overload that takes other arguments than the one that is covered.
            except (Unsupported, LookupError, AttributeError, TypeError):
                self.source = node
                name = kind.replace(FOREACH, "torch._foreach_")
                raise self.refusal("it has a loop" if kind == "prim::Loop" else f"it uses {name}") from None
            self.bind(node.outputs(), results)
        return [self.get(value) for value in block.outputs()]

    def node(self, node: torch.Node, inputs: list[Any]) -> Any:
        kind = node.kind()
        for meaning in (self.of_script, self.of_batch, self.of_lists):
            if (result := meaning(node, inputs)) is not NotImplemented:
                return result
        inputs = [self.gather("sum", self.constant(1.0)) if value == _COUNT else value for value in inputs]
        if kind.startswith(FOREACH):
            return self.foreach(node, inputs)
        result = str(node.output().type()) if node.outputsSize() == 1 else ""
        of_numbers = inputs and all(isinstance(value, Node) for value in inputs)
        if of_numbers and result in (*NUMBERS, "number", "Scalar"):
            return self.on_numbers(kind, NUMBERS.get(result, Type.FLOAT), inputs)
        stacked = any(isinstance(value, Value) and value.shape == STACKED for value in inputs)
        if "::" not in node.schema() or (stacked and self.for_each):
            raise Unsupported
        if not all(value is None or isinstance(value, Value | Node | list | str) for value in inputs):
            raise Unsupported
        given = dict(zip(_argument_names(node.schema()), inputs, strict=False))
        return self.call(kind.partition("::")[2], given)

    def on_numbers(self, kind: str, type: Type, args: list[Node]) -> Node:
        if kind in operators.FOLDED and all(
            arg.op == "constant" and arg.type is not Type.FLOAT for arg in args
        ):
            return self.constant(operators.FOLDED[kind](*map(known, args)))
        if kind == "aten::mul" and all(arg.op == "size" for arg in args) and not args[0].span & args[1].span:
            return self.size(args[0].span | args[1].span)
        return self.add(kind, type, *args)

    def literal(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.literal(item) for item in value]
        if isinstance(value, torch.Tensor):
            if value.numel() != 1 or not value.is_floating_point():
                raise Unsupported
            return self.new(self.constant(float(value)), ((),) * value.dim())
        return self.constant(value) if isinstance(value, int | float) else value

    def of_script(self, node: torch.Node, inputs: list[Any]) -> Any:
        match node.kind(), inputs:
            case "prim::Constant", _:
                return self.literal(node.output().toIValue())
            case "prim::Uninitialized", _:
                return _UNSET
            case "aten::__is__" | "aten::__isnot__", [None | Node() | Value() | list() as value, None]:
                return self.constant((value is None) == (node.kind() == "aten::__is__"))
            # As `torch.norm` asks it.
            case "prim::type", ["device"]:
                return _Named("device type")
            case "aten::__contains__", [list(types), _Named("device type")] if {"cpu", "cuda"} <= set(types):
                return self.constant(True)
            case "prim::unchecked_cast", [value]:
                return value
            case "prim::TupleConstruct", _:
                return inputs
            case "prim::TupleUnpack" | "prim::ListUnpack", [list(items)] if len(items) == node.outputsSize():
                return items
            case "prim::GetAttr", _ if node.output().type().kind() == "ClassType":
                return _Named("rule")
        return NotImplemented

    def of_batch(self, node: torch.Node, inputs: list[Any]) -> Any:
        match node.kind(), inputs:
            case "prim::GetAttr", [_Named("batch")]:
                name = node.s("name")
                if name in ("params", "grads"):
                    return _Each(Value(Cell("batch", name), self.shape))
                return self.input("step", Type.FLOAT) if name == "step" else _Named(name)
            case "prim::SetAttr", [_Named("batch"), list(totals)] if node.s("name") == "totals":
                # Before format 3 a rule added its terms up itself.
                terms = [
                    self.call("item", {"a": total.entry}) if isinstance(total, _Each) else total
                    for total in totals
                ]
                self.totals, self.measuring = terms, False
                return None
            # Nothing is written meanwhile, so neither the number of dimensions nor the strides matter.
            case "aten::reshape", [Value() as tensor, [Node("constant", value=-1)]] if self.measuring:
                return replace(tensor, shape=(shapes.merged(tensor.shape),))
            case "aten::__getitem__", [_Named("state"), str(key)]:
                return _Each(self.entry_of_state(key))
            case "aten::__getitem__", [_Named("options"), str(key)]:
                return self.input("option", Type.FLOAT, key)
            case "aten::__getitem__", [_Named("scalars"), str(key)]:
                return self.read(Cell("scalar", key))
            case "aten::_set_item", [_Named("scalars"), str(key), Node() as value]:
                self.sets_scalars_in_a_loop |= self.for_each
                return self.write(Cell("scalar", key), value)
        return NotImplemented

    def entry_of_state(self, key: str) -> Value:
        cell = Cell("state", key)
        if key not in self.state:
            shape = self.state_shapes.get(key, self.shape)
            if shape is None:
                raise self.refusal(f"its state '{key}' is not floats for each element, row, column or tensor")
            self.declare(cell, self.all_axes if shape == self.shape else shapes.axes_of(shape))
            self.state[key] = Value(cell, shape)
        self.cells[flag("read", cell)] = self.constant(True)
        return self.state[key]

    def of_lists(self, node: torch.Node, inputs: list[Any]) -> Any:
        kind = node.kind()
        match kind, inputs:
            case "prim::ListConstruct", _:
                return inputs or _Growing(self.guard, self.for_each)
            case "aten::append", [_, item]:
                return self.append(self.values[node.inputsAt(0).unique()], item)
            case "aten::list" | "aten::copy", [_Each() | list() as same]:
                return same
            case "aten::len", [_Each()]:
                return _COUNT
            case "aten::len", [list(items)]:
                return self.constant(len(items))
            # `zip` and `enumerate` take the least of their lengths, and the latter's is 2^63 - 1.
            case "prim::min", [list(items)] if _COUNT in items:
                if all(item == _COUNT or known(item) >= 2**62 for item in items):
                    return _COUNT
            case "aten::__range_length" | "aten::__derive_index", [a, b, step] if b == _COUNT or a == _INDEX:
                if known(a if b == _COUNT else b) == 0 and known(step) == 1:
                    return _COUNT if b == _COUNT else _INDEX
            case "aten::eq" | "aten::ne" | "aten::gt", [_Named("count"), Node("constant", value=0)]:
                return self.constant(kind != "aten::eq")  # A batch is never empty.
            case "aten::__getitem__", [_Each(entry), _Named("index")]:
                return entry
            # `params[i] -= x` ends by putting the same tensor back.
            case "aten::_set_item", [_Each(Value() as entry), _Named("index"), item] if item == entry:
                return None
            case "aten::__getitem__", [_Each(Value(mask=False)), Node("constant", value=0)]:
                return _Named("first")
            case "prim::dtype" | "prim::device" | "aten::dim", [_Named("first")]:
                return self.call(kind.partition("::")[2], {"a": Value(PARAM, self.shape)})
            case "aten::__getitem__" | "prim::TupleIndex", [list(items), index]:
                if -len(items) <= known(index) < len(items):
                    return items[known(index)]
            case "aten::slice", [list(items), *bounds]:
                return items[slice(*(bound and known(bound) for bound in bounds))]
            case "aten::add", [list(a), list(b)]:
                return a + b
            case "aten::mul", [list(items), times]:
                return items * known(times)
            case "aten::stack", [_Each(Value(shape=()) as entry), _] if not self.for_each:
                number = self.call("item", {"a": entry})
                return replace(entry, cell=self.new_cell(SHARED, number), shape=STACKED)
            case "aten::unbind", [Value() as stacked, dim] if stacked.shape == STACKED and known(dim) in (
                0,
                -1,
            ):
                return _Each(replace(stacked, shape=()))
            case _, [_Each(Node() as entry)] if kind in _FOLDS and not self.for_each:
                return self.over_batch(kind, entry)
            case _, [[Node(), *_] as items] if kind in _FOLDS:
                type = NUMBERS[str(node.output().type())]
                # The earlier number goes second, so that it stays beside a NaN.
                return functools.reduce(lambda a, b: self.on_numbers(_FOLDS[kind], type, [b, a]), items)
        return NotImplemented

    def over_batch(self, kind: str, entry: Node) -> Node:
        if kind in ("prim::min", "aten::all"):
            negated = self.gather("max", self.add("aten::neg", Type.FLOAT, entry))
            total = self.add("aten::neg", Type.FLOAT, negated)
        else:
            total = self.gather("sum" if kind == "aten::sum" else "max", entry)
        return self.add("aten::Bool", Type.BOOL, total) if kind in ("aten::any", "aten::all") else total

    def append(self, target: Any, item: Any) -> None:
        if not isinstance(target, _Growing) or target.each or target.guard != self.guard:
            raise Unsupported
        if target.own or not self.for_each:
            target.items.append(item)
        elif not target.items and isinstance(item, Value | Node):
            target.each = _Each(item)
        else:
            raise Unsupported

    def foreach(self, node: torch.Node, inputs: list[Any]) -> _Each:
        if self.for_each:
            raise Unsupported
        name, names = node.kind().removeprefix(FOREACH), _argument_names(node.schema())
        if any(isinstance(value, list) or getattr(value, "shape", None) == STACKED for value in inputs):
            raise self.refusal(
                "it passes a foreach operator something other than the batch's lists and numbers"
            )
        entries = [value.entry if isinstance(value, _Each) else value for value in inputs]
        given: dict[str, Any] = {
            "other" if key == "scalar" else key: entry for key, entry in zip(names, entries, strict=True)
        }
        # Each entry of such a list is the same tensor, which would be written once for each.
        if name.endswith("_") and any(cell.kind == SHARED for cell in cells_of(given["self"].cell)):
            raise Unsupported
        self.for_each = True
        try:
            return _Each(self.call("linalg_vector_norm" if name == "norm" else name, given))
        finally:
            self.for_each = False

    # Control flow.

    def branch(self, node: torch.Node, condition: Any) -> list[Any]:
        if not isinstance(condition, Node):
            raise Unsupported
        blocks = list(node.blocks())
        if condition.op == "constant":
            return self.block(blocks[not condition.value])
        guard, before = self.guard, self.cells
        ends, results = [], []
        for holds, block in zip((True, False), blocks, strict=True):
            self.guard, self.cells = (*guard, (condition, holds)), before.copy()
            results.append(self.block(block))
            ends.append(self.cells)
        self.guard, self.source = guard, node
        self.merge(condition, ends[0])
        return [self.choose(condition, *pair) for pair in zip(*results, strict=True)]

    def choose(self, condition: Node, if_true: Any, if_false: Any) -> Any:
        match if_true, if_false:
            case (_Named("unset"), _) | (_, _Named("unset")):  # One branch has returned early.
                return if_false if if_true is _UNSET else if_true
            case _ if if_true == if_false:
                return if_true
            case Node(), Node():
                return self.select(condition, if_true, if_false)
            case _Each(a), _Each(b):
                return _Each(self.choose(condition, a, b))
            case Value(a, shape, mask), Value(b) if (shape, mask) == (if_false.shape, if_false.mask):
                return Value(Choice(condition, a, b), shape, mask, if_true.integer or if_false.integer)
            case list(), list() if len(if_true) == len(if_false):
                return [self.choose(condition, *pair) for pair in zip(if_true, if_false, strict=True)]
        raise self.refusal("it chooses by an `if` between things of different kinds or shapes")

    def turn(self, node: torch.Node, index: Any, carried: list[Any]) -> list[Any]:
        (body,) = node.blocks()
        self.bind(body.inputs(), [index, *carried])
        goes_on, *ends = self.block(body)
        if known(goes_on) is not True:
            raise Unsupported
        return ends

    def loop(self, node: torch.Node, count: Any, begins: Any, *starts: Any) -> list[Any]:
        if known(begins) is not True:
            raise Unsupported
        if count == _COUNT and not self.for_each:
            self.for_each = True
            return self.loop_over_batch(node, list(starts))
        if known(count) > _MOST_TURNS:
            raise Unsupported
        carried = list(starts)
        for index in range(known(count)):
            carried = self.turn(node, self.constant(index), carried)
        return carried

    def loop_over_batch(self, node: torch.Node, starts: list[Any]) -> list[Any]:
        """What one turn leaves to the next must be a running sum, maximum or minimum that no turn reads."""
        cells = self.cells
        lists = [value for value in self.values.values() if isinstance(value, _Growing) and not value.each]
        # What the loop carries, by cell or by position: as it begins, and as the last turn has left it.
        firsts: dict[Cell | int, Node | None] = {}
        befores: dict[Cell | int, Node] = {}
        carried = starts.copy()
        while True:
            self.cells = cells | {key: before for key, before in befores.items() if isinstance(key, Cell)}
            for growing in lists:
                growing.each, growing.seen = None, False
            for key, before in befores.items():
                if isinstance(key, int):
                    carried[key] = self.like(starts[key], before)
            ends = self.turn(node, _INDEX, carried)
            news: list[Cell | int] = [c for c in cells if c.kind == SHARED and self.cells[c] is not cells[c]]
            news += [i for i, (start, end) in enumerate(zip(starts, ends, strict=True)) if start != end]
            news = [key for key in news if key not in firsts]
            if not news:
                break
            # Again, with a symbol for each. That may show more, which only later turns change.
            self.cells, self.source = cells, node
            for key in news:
                start = cells[key] if isinstance(key, Cell) else starts[key]
                firsts[key] = first = self.node_of(start) if isinstance(start, Value | Node) else None
                if first:
                    befores[key] = self.add("carried", first.type, next(self.serial), axes=first.axes)
                elif isinstance(key, int):
                    carried[key] = _LAST
        self.for_each, self.source = False, node
        if any(growing.each and growing.seen for growing in lists):
            raise self.refusal("its loop reads a list that it has not yet filled")
        results = starts.copy()
        for key, first in firsts.items():
            end = self.read(key) if isinstance(key, Cell) else ends[key]
            total = first and running.after_loop(self, first, befores[key], self.node_of(end), self.measuring)
            if isinstance(key, int):
                results[key] = self.like(end, total) if total else _LAST
            elif total:
                self.cells[key] = total
            else:
                raise Unsupported
        return results

    def like(self, model: Value | Node, node: Node) -> Value | Node:
        """A new tensor that holds the node, if `model` is a tensor."""
        return replace(model, cell=self.new(node, model.shape).cell) if isinstance(model, Value) else node


def translate(graph: torch.Graph, rank: int, state_shapes: StateShapes) -> Program:
    """Raises NoKernel, with the line that stood in the way."""
    return _Translation(with_counted_loops(graph), rank, state_shapes).program()
