"""Rewrites a rule with reductions for a shard, as several rules that need no other rank.

A reduction that runs across the shards becomes an entry of state. The rule of each round writes this
shard's part of some such totals, which the ranks then add up, and the last reads them and steps.
Each is an ordinary rule, so it gets both kernels and every format of state.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from scriptoptim._native import operators
from scriptoptim._native.errors import NoKernel
from scriptoptim._native.program import REDUCTIONS, Node, Program, Stream, Type
from scriptoptim._native.shapes import Axes
from scriptoptim._native.stages import Stages

_ON_TENSORS = {
    "copy": "{0}.clone()",
    "where": "torch.where({0} != 0.0, {1}, {2})",
    "fma": "{0} * {1} + {2}",
    "lerp": "{0} + {2} * ({1} - {0})",
    "at_least": "torch.maximum({0}, {1})",
    "at_most": "torch.minimum({0}, {1})",
}
_CASTS = {"aten::Float": "float", "aten::Int": "int", "aten::Bool": "bool"}
_INPUTS = ("constant", "option", "scalar", "step", "size", "dtype")

_RULE = """\
import math

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch


class Round:
    scalars = {scalars}
    _only_measures = {only_measures}

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        p = param
        state: dict[str, Tensor] = {{}}
{init}
        return state

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        for i, p in enumerate(batch.params):
{update}
"""


class Total(NamedTuple):
    name: str
    round: int
    is_sum: bool
    # The parameter's axes that it varies along, and those that it runs over.
    kept: Axes
    over: Axes


class Rounds(NamedTuple):
    # Modules that define a class `Round`. Empty if a shard needs nothing of the others.
    sources: tuple[str, ...]
    totals: tuple[Total, ...]
    # The rules' last scalars are the products of the whole tensor's lengths along these axes.
    sizes: tuple[Axes, ...]


def _literal(value: object) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return "math.nan" if math.isnan(value) else "math.inf" if value > 0 else "(-math.inf)"
    return f"({value!r})"


class _Writer:
    """The text of one rule. Its tensors keep all the parameter's dimensions, or have none."""

    def __init__(self, program: Program, totals: dict[Node, Total], sizes: list[Axes]) -> None:
        self.program, self.totals, self.sizes = program, totals, sizes
        self.all_axes = program.grad.axes
        self.numbers = {node: index for index, node in enumerate(program.nodes)}
        self.lines: list[str] = []
        self.scopes: list[set[Node]] = [set()]
        # What each node needs whichever way the selects go, and the nodes that are tensors in the text.
        self.needs: dict[Node, set[Node]] = {}
        self.tensors: set[Node] = set()
        for node in program.nodes:
            needs = [self.needs[arg] for arg in node.args] if node not in totals else []
            if node.op == "select":
                needs = [needs[0], needs[1] & needs[2]]
                is_tensor = node.type is Type.ELEMENT or not self.tensors.isdisjoint(node.args[1:])
            else:
                is_tensor = node.op not in _INPUTS and "::" not in node.op
            self.needs[node] = {node}.union(*needs)
            self.tensors.update([node] * is_tensor)

    def line(self, text: str) -> None:
        self.lines.append("    " * (2 + len(self.scopes)) + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(head)
        self.scopes.append(set())
        yield
        self.scopes.pop()

    def zeros(self, axes: Axes) -> str:
        if axes == self.all_axes:
            return "torch.zeros_like(p)"
        lengths = (f"p.size({axis})" if axis in axes else "1" for axis in sorted(self.all_axes) if axes)
        return f"p.new_zeros([{', '.join(lengths)}])"

    def variable(self, node: Node) -> str:
        for needed in sorted(self.needs[node], key=self.numbers.__getitem__):
            if not any(needed in scope for scope in self.scopes):
                self.define(needed, f"v{self.numbers[needed]}")
                self.scopes[-1].add(needed)
        return f"v{self.numbers[node]}"

    def number(self, node: Node) -> str:
        name = self.variable(node)
        return f"float({name})" if node in self.tensors else name

    def tensor(self, node: Node, axes: Axes = frozenset()) -> str:
        """Spread over `axes` too."""
        name = self.variable(node)
        if node not in self.tensors:  # On the CPU, where it costs a GPU no launch.
            name = f"torch.scalar_tensor(float({name}), dtype=torch.float64)"
        return name if axes <= node.axes else f"({name} + {self.zeros(axes)})"

    def reduced(self, node: Node, terms: str) -> str:
        name = "sum" if node.op == "reduce_sum" else "amax"
        return f"{terms}.{name}({sorted(node.span - node.axes)}, True)" if node.axes else f"{terms}.{name}()"

    def define(self, node: Node, name: str) -> None:
        if node.op != "select":
            return self.line(f"{name} = {self.expression(node)}")
        for head, value in zip((f"if {self.number(node.args[0])}:", "else:"), node.args[1:], strict=True):
            with self.block(head):
                if node in self.tensors:
                    self.line(f"{name} = {self.tensor(value, node.axes)}")
                else:
                    self.line(f"{name} = {node.type.value}({self.number(value)})")

    def expression(self, node: Node) -> str:
        match node.op:
            case _ if node in self.totals:
                return f"batch.state[{self.totals[node].name!r}][i]"
            case "constant":
                return _literal(node.value)
            case "option" | "scalar":
                return f"{'options' if node.op == 'option' else 'batch.scalars'}[{node.value!r}]"
            case "step" | "dtype":
                return "batch.step" if node.op == "step" else "p.dtype"
            case "size" if node.span in self.sizes:
                return f"int(batch.scalars['whole size {self.sizes.index(node.span)}'])"
            case "size":
                return " * ".join(f"p.size({axis})" for axis in sorted(node.span))
            case "load":
                kind, _, key = str(node.value).partition(" ")
                return f"batch.state[{key!r}][i]" if kind == "state" else f"batch.{key}[i]"
            case "reduce_sum" | "reduce_max":
                return self.reduced(node, self.tensor(node.args[0], node.span))
            case _ if node.op in operators.ON_NUMBERS:
                function = _CASTS.get(node.op) or "torch.ops." + node.op.replace("::", ".")
                return f"{node.type.value}({function}({', '.join(map(self.number, node.args))}))"
            case _ if node.op not in operators.ON_ELEMENTS:
                raise NoKernel(f"it uses {node.op}{node.place}")
        args = list(map(self.tensor, node.args))
        text = (
            _ON_TENSORS[node.op].format(*args)
            if node.op in _ON_TENSORS
            else f"torch.{node.op}({', '.join(args)})"
        )
        if node.op in (*operators.COMPARISONS, "where"):
            text += ".to(p.dtype)" if node.axes else ".to(torch.float64)"
        is_narrower = node.axes != frozenset().union(*(arg.axes for arg in node.args))
        return f"{text} + {self.zeros(node.axes)}" if is_narrower else text

    def measure(self, node: Node, guard: tuple[tuple[Node, bool], ...]) -> None:
        if guard:
            with self.block(f"if {'not ' * (not guard[0][1])}{self.number(guard[0][0])}:"):
                return self.measure(node, guard[1:])
        self.line(f"terms{(number := self.numbers[node])} = {self.tensor(node.args[0], node.span)}")
        write = f"{self.expression(node)}.copy_({self.reduced(node, f'terms{number}')})"
        self.line(write if node.op == "reduce_sum" else f"if terms{number}.numel() > 0: {write}")

    def step(self) -> None:
        """All the results come before the first write."""
        streams = [s for s in (self.program.param, *self.program.state.values()) if s.result is not s.load]
        for place, stream in enumerate(streams):
            if stream.written.op != "constant":
                self.line(f"new{place} = {self.zeros(frozenset())}.expand_as({self.like(stream)})")
            with self.if_written(stream):
                may_be_a_load = stream.result.op in ("select", "load")
                self.line(f"new{place} = {self.tensor(stream.result)}" + ".clone()" * may_be_a_load)
        scalars = {key: self.number(node) for key, node in self.program.scalars.items()}
        for place, text in enumerate(scalars.values()):
            self.line(f"scalar{place} = float({text})")
        for place, stream in enumerate(streams):
            with self.if_written(stream):
                self.line(f"{self.expression(stream.load)}.copy_(new{place})")
        for place, key in enumerate(scalars):
            self.line(f"batch.scalars[{key!r}] = scalar{place}")

    def like(self, stream: Stream) -> str:
        return "p" if stream.load.axes == self.all_axes else self.zeros(stream.load.axes)

    @contextmanager
    def if_written(self, stream: Stream) -> Iterator[None]:
        if stream.written.op == "constant":
            yield
        else:
            with self.block(f"if {self.number(stream.written)}:"):
                yield

    def source(self, scalars: dict[str, float], only_measures: bool) -> str:
        shaped = {key: s.load.axes for key, s in self.program.state.items() if s.shape is not None}
        shaped |= {total.name: node.axes for node, total in self.totals.items()}
        init = [f"state[{key!r}] = {self.zeros(axes)}" for key, axes in shaped.items()]
        if any(axes and axes != self.all_axes for node in self.numbers for axes in (node.axes, node.span)):
            init.insert(0, f"assert p.dim() == {len(self.all_axes)}")
        return _RULE.format(
            scalars=dict.fromkeys([*scalars, *(f"whole size {i}" for i in range(len(self.sizes)))], 0.0),
            only_measures=only_measures,
            init="\n".join(" " * 8 + line for line in init),
            update="\n".join(self.lines),
        )


def rounds_of(program: Program, sharded: Axes, scalars: dict[str, float]) -> Rounds:
    """`sharded` are the axes along which the parameter is cut. Raises NoKernel for an unknown operator."""
    crossing = [node for node in program.nodes if node.op in REDUCTIONS and (node.span - node.axes) & sharded]
    sizes = list(dict.fromkeys(n.span for n in program.nodes if n.op == "size" and n.span & sharded))
    if not crossing and not sizes:
        return Rounds((), (), ())
    stage_of = Stages(program).stage_of
    stages = sorted(set(map(stage_of, crossing)))
    totals = {
        node: Total(
            f"total {i}",
            stages.index(stage_of(node)),
            node.op == "reduce_sum",
            node.axes,
            node.span - node.axes,
        )
        for i, node in enumerate(crossing)
    }
    writers = [_Writer(program, totals, sizes) for _ in range(len(stages) + 1)]
    for node, total in totals.items():
        writers[total.round].measure(node, node.guard)
    writers[-1].step()
    sources = tuple(writer.source(scalars, writer is not writers[-1]) for writer in writers)
    return Rounds(sources, tuple(totals.values()), tuple(sizes))
