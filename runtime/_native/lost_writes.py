"""Finds the writes in a rule that TorchScript deletes.

The compiler does not see that an in-place foreach operator changes a list's elements, so it takes such a call
on a list built nearby for dead code. It is gone before there is a graph to look at: the source must say
what was there.
"""

import ast
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from types import FunctionType

import torch

from scriptoptim._native.errors import InvalidRule
from scriptoptim._native.graphs import Line, all_nodes, line_of

_IN_PLACE = re.compile(r".*\b_foreach_\w+_")


def _is_built(node: ast.AST, names: set[str]) -> bool:
    """Whether it may be a new list of tensors that are in other lists too."""
    match node:
        case ast.List() | ast.ListComp() | ast.BinOp() | ast.Subscript(slice=ast.Slice()):
            return True
        case ast.Call(func=ast.Attribute(attr="copy")):
            return True
        case ast.IfExp(body=one, orelse=other):
            return _is_built(one, names) or _is_built(other, names)
        case ast.Call(func=ast.Name() | ast.Attribute(value=ast.Name("self"))):  # `list`, or the rule's own.
            return True
    return isinstance(node, ast.Name) and node.id in names


def _names_of_built(target: ast.expr, value: ast.expr, names: set[str]) -> set[str]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        pairs = zip(target.elts, value.elts, strict=False)
        return {name for pair in pairs for name in _names_of_built(*pair, names)}
    return {ast.unparse(target)} if _is_built(value, names) else set()


def _is_compiled(function: FunctionType) -> bool:
    """From its source, as part of the rule."""
    return str(function.__module__).partition(".")[0] != "torch" and not torch._jit_internal.is_ignored_fn(
        function
    )


def _writes(function: FunctionType, rule: type, built: set[str]) -> Iterator[tuple[Line, bool]]:
    """Each in-place foreach call, once for each way to it, and whether it is on a built list."""
    lines, first = inspect.getsourcelines(function)
    indented = lines[0][0].isspace()
    nodes = list(ast.walk(ast.parse("if 1:\n" * indented + "".join(lines))))
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                built |= _names_of_built(target, node.value, built)
    scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals, "self": rule}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name, row = ast.unparse(call.func), call.lineno - 1 - indented
        if _IN_PLACE.fullmatch(name) and call.args:
            line = Line(function.__code__.co_filename, first + row, lines[row].strip())
            yield line, _is_built(call.args[0], built)
        root, *path = name.split(".")
        callee = scope.get(root)
        for part in path:
            callee = getattr(callee, part, None)
        if isinstance(callee, FunctionType) and _is_compiled(callee):
            names = callee.__code__.co_varnames[root == "self" :]
            given = dict(zip(names, call.args, strict=False)) | {str(k.arg): k.value for k in call.keywords}
            yield from _writes(callee, rule, {key for key, value in given.items() if _is_built(value, built)})


def check_writes(rule: type, graph: torch.Graph) -> None:
    """Raises InvalidRule if the inlined graph of the rule's `update` has lost a write, or will."""
    writes = list(_writes(rule.update, rule, set()))  # type: ignore[attr-defined]
    suspects = [line for line, on_built in writes if on_built]
    if not suspects:
        return
    graph = graph.copy()
    torch._C._jit_pass_peephole(graph)
    torch._C._jit_pass_dce_graph(graph)
    written = Counter(line[:2] for line, _ in writes)
    kept = Counter(
        line[:2] for n in all_nodes(graph) if _IN_PLACE.fullmatch(n.kind()) and (line := line_of(n))
    )
    for line in suspects:
        if kept[line[:2]] < written[line[:2]]:
            raise InvalidRule(
                f"it calls an in-place foreach operator on a list that it built{line}, which TorchScript "
                "deletes as dead code; loop over the list, or use the batch's own"
            )
