"""Small facts about TorchScript graphs."""

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from scriptoptim.scripted.jit import ScriptModule, optimized_execution

FOREACH = "aten::_foreach_"
_TORCH = os.path.dirname(torch.__file__) + os.sep


def inlined(engine: ScriptModule, method: str) -> torch.Graph:
    with optimized_execution(True):  # Inlining takes each callee as optimised, if the caller has that on.
        graph: torch.Graph = engine._c._get_method(method).inlined_graph
    return graph


def update_graph(engine: ScriptModule) -> torch.Graph:
    """The rule's `update`, with all that it calls inlined."""
    return inlined(engine, "_update")


def all_nodes(block: torch.Graph | torch.Block) -> Iterator[torch.Node]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from all_nodes(inner)


def schema_of(node: torch.Node) -> torch.FunctionSchema | None:
    """None for what is no operator, such as a branch or the making of a list."""
    return torch._C.parse_schema(node.schema()) if "::" in node.schema() else None


def constant_of(value: torch.Value) -> Any:
    """None also if it is no constant."""
    return value.toIValue() if value.node().kind() == "prim::Constant" else None


class Line(NamedTuple):
    file: str
    number: int
    code: str

    def __str__(self) -> str:
        return f" ({self.file}, line {self.number}: {self.code})"


def line_of(node: torch.Node) -> Line | None:
    """The line that a node was compiled from."""
    text = str(node.sourceRange())
    where, code = re.search(r'File "(.+)", line (\d+)', text), re.search(r"(.*)\n\s*~+( <--- HERE)?\n", text)
    return Line(where[1], int(where[2]), code[1].strip()) if where and code else None


def place_of(node: torch.Node | None) -> str:
    """The user's line. A node that has none, or one of torch's own, goes by the one that takes its result."""
    found = None
    while node is not None:
        line = line_of(node)
        if line and not line.file.startswith(_TORCH):
            return str(line)
        found = found or line
        users = (use.user for value in node.outputs() for use in value.uses())
        node = next(users, None)
        if node is not None and node.kind() == "prim::Return":
            node = node.owningBlock().owningNode()
    return str(found or "")
