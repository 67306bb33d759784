"""Cuts a program at its reductions into stages, and each stage into passes over memory.

The numbers of a program are worked out anew before each stage, from the results of the earlier ones. A pass
runs over all elements, or over fewer axes: each row, say. What it needs of its own extent it computes, again
if need be, and what has fewer axes it gets from a small array that an earlier pass has filled. Only the last
passes write to the parameter and its state, so nothing of the parameter's size is ever kept.
"""

from dataclasses import dataclass, field

from scriptoptim._native.program import GATHERS, REDUCTIONS, Node, Program, Stream, Type
from scriptoptim._native.shapes import Axes


@dataclass
class Pass:
    stage: int
    axes: Axes
    nodes: list[Node] = field(default_factory=list)
    # What it takes from arrays, and what it reduces or keeps in one.
    inputs: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    writes: list[Stream] = field(default_factory=list)


class Stages:
    def __init__(self, program: Program) -> None:
        self._schedule(program.nodes)
        self.numbers = [node for node in program.nodes if node.type is not Type.ELEMENT]
        self.arrays: list[Node] = []
        # What passes take from the numbers: those that they compute with, and conditions that they test.
        self.coefficients: list[Node] = []
        self.branches: list[Node] = []
        self._passes: dict[tuple[bool, int, Axes], Pass] = {}
        for node in self.numbers:
            if node.op in REDUCTIONS:
                self._produce(node)
        for stream in (program.param, *program.state.values()):
            if stream.result is not stream.load:
                writing = self._pass(True, self.last, stream.load.axes)
                self._compute(writing, stream.result)
                writing.writes.append(stream)

        order = sorted(self._passes, key=lambda key: (*key[:2], len(key[2]), sorted(key[2])))
        self.passes = [self._passes[key] for key in order]
        position = {node: index for index, node in enumerate(program.nodes)}
        for each in self.passes:
            each.nodes.sort(key=position.__getitem__)

    def _schedule(self, nodes: list[Node]) -> None:
        """Each node comes as late as it can, but a reduction joins an earlier pass if that saves its own."""
        depth: dict[Node, int] = {}
        for node in nodes:
            depth[node] = max((depth[arg] for arg in node.inputs()), default=0) + self._waits(node)
        self.last = max(depth.values())
        self.needed_at = dict.fromkeys(nodes, self.last)
        reductions = [node for node in nodes if node.op in REDUCTIONS]
        for stage in range(self.last + 1):
            for node in reversed(nodes):
                for arg in node.inputs():
                    self.needed_at[arg] = min(self.needed_at[arg], self.stage_of(node))
            # A whole pass moves or none of it, since apart they might read the same stream twice.
            for span in dict.fromkeys(node.span for node in reductions):
                alike = [node for node in reductions if node.span == span]
                moving = [node for node in alike if self.stage_of(node) == stage]
                earlier = max(
                    (self.stage_of(node) for node in alike if self.stage_of(node) < stage), default=-1
                )
                if all(depth[node] <= earlier + 1 for node in moving):
                    self.needed_at.update(dict.fromkeys(moving, earlier + 1))

    @staticmethod
    def _waits(node: Node) -> bool:
        return node.op in (*REDUCTIONS, *GATHERS)

    def stage_of(self, node: Node) -> int:
        return self.needed_at[node] - self._waits(node)

    def _pass(self, writes: bool, stage: int, axes: Axes) -> Pass:
        return self._passes.setdefault((writes, stage, axes), Pass(stage, axes))

    def _produce(self, node: Node) -> None:
        reduces = node.op in REDUCTIONS
        maker = self._pass(False, self.stage_of(node), node.span if reduces else node.axes)
        self._compute(maker, node.args[0] if reduces else node)
        maker.outputs.append(node)

    def _test(self, condition: Node) -> None:
        if condition not in self.branches:
            self.branches.append(condition)

    def _compute(self, within: Pass, root: Node) -> None:
        waiting = [root]
        while waiting:
            node = waiting.pop()
            if node.type is not Type.ELEMENT:
                if node.op != "constant" and node not in self.coefficients:
                    self.coefficients.append(node)
            elif node in within.nodes or node in within.inputs:
                pass
            elif node.op in REDUCTIONS or node.axes != within.axes:
                within.inputs.append(node)
                if node not in self.arrays:
                    self.arrays.append(node)
                    self._produce(node)
            else:
                within.nodes.append(node)
                selects = node.op == "select"
                for condition in (*(condition for condition, _ in node.guard), *node.args[:selects]):
                    self._test(condition)
                waiting += reversed(node.args[selects:])
