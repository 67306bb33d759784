"""Finds what one turn of a loop over the batch adds to a running sum, or offers to a running maximum."""

import math

from scriptoptim._native.builder import Builder
from scriptoptim._native.program import Node, Type

_KINDS = {
    **dict.fromkeys(("aten::add", "add", "aten::sub", "sub", "fma"), "add"),
    **dict.fromkeys(("prim::max", "maximum"), "maximum"),
    **dict.fromkeys(("prim::min", "minimum"), "minimum"),
}
_NEUTRAL = {"add": 0.0, "maximum": -math.inf, "minimum": math.inf}
_NOWHERE: frozenset[int] = frozenset()


def after_loop(builder: Builder, start: Node, before: Node, after: Node, alone: bool) -> Node | None:
    """The value at the loop's end, if a turn takes it from `before` to `after` in one of those ways.

    With `alone`, the batch is taken to be this one tensor.
    """
    follows = {before}
    for node in builder.nodes[builder.nodes.index(before) :]:
        if not follows.isdisjoint(node.args):
            follows.add(node)
    steps = {_KINDS[node.op] for node in follows if node.op in _KINDS}
    if len(steps) != 1 or after.axes:
        return None
    kind = steps.pop()

    def op(name: str, *args: Node) -> Node:
        return builder.on_elements(_NOWHERE, name, *args)

    def term(node: Node) -> Node | None:
        if node is before:
            return builder.constant(_NEUTRAL[kind])
        chain = [i for i, arg in enumerate(node.args) if arg in follows]
        terms = [term(node.args[i]) for i in chain]
        if not terms or terms[0] is None or terms[-1] is None:
            return None
        if node.op == "select":
            return builder.select(node.args[0], terms[0], terms[-1]) if chain == [1, 2] else None
        allowed = [[2]] if node.op == "fma" else [[0]] if node.op.endswith("sub") else [[0], [1]]
        if node.op not in _KINDS or chain not in allowed:
            return None
        # Under the node's own guard, where its other arguments are computed.
        args = tuple(terms[0] if arg in follows else arg for arg in node.args)
        return builder.keep(Node(node.op, Type.FLOAT, args, guard=node.guard))

    own = term(after)
    if own is None:
        return None
    if not alone and kind == "minimum":
        own = op("neg", builder.gather("max", op("neg", own)))
    elif not alone:
        own = builder.gather("sum" if kind == "add" else "max", own)
    total = op(kind, start, own)
    return builder.add("aten::Int", Type.INT, total) if before.type is Type.INT else total
