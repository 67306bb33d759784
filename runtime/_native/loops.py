"""Gives a `for` loop its count back. With `continue` or `break` in it, TorchScript makes it a `while`."""

import torch

from scriptoptim._native.graphs import all_nodes, constant_of


def _operands(value: torch.Value, kind: str) -> list[torch.Value]:
    return list(value.node().inputs()) if value.node().kind() == kind else []


def _restore(loop: torch.Node) -> None:
    """From `while i < count and goes_on: ...; i += 1`, where `i` begins at 0."""
    (body,) = loop.blocks()
    (most, begins, *starts), (index, *carried), (condition, *ends) = (
        loop.inputs(),
        body.inputs(),
        body.outputs(),
    )
    both = _operands(condition, "aten::__and__")
    within = _operands(both[0], "aten::lt") if both else []
    if not within or within[0] not in ends or constant_of(most) != 2**63 - 1 or index.uses():
        return
    (following, count), k = within, ends.index(within[0])
    added, tested = _operands(following, "aten::add"), _operands(begins, "aten::gt")
    counts = added[:1] == [carried[k]] and constant_of(added[1]) == 1 and constant_of(starts[k]) == 0
    fixed = count not in carried and count.node() not in list(all_nodes(body))
    entered = (tested[:1] == [count] and constant_of(tested[1]) == 0) or (constant_of(count) or 0) > 0
    if not (counts and fixed and entered) or loop.outputsAt(k).uses():
        return
    loop.replaceInput(0, count)
    body.returnNode().replaceInput(0, both[1])
    carried[k].replaceAllUsesWith(index)
    body.returnNode().removeInput(1 + k)
    body.paramNode().eraseOutput(1 + k)
    loop.removeInput(2 + k)
    loop.eraseOutput(k)
    for value in (condition, both[0], following):
        if not value.uses():
            value.node().destroy()


def with_counted_loops(graph: torch.Graph) -> torch.Graph:
    graph = graph.copy()
    for loop in [node for node in all_nodes(graph) if node.kind() == "prim::Loop"]:
        _restore(loop)
    return graph
