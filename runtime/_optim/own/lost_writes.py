"""Finds the writes in a rule that never happen. They are dead code, which is gone before there is a graph to
look at, so the source must say what was there.

TorchScript does not see that an in-place foreach operator changes a list's elements, and deletes such a call
on a list built nearby. And `p = p - x` or `p.sub(x)` writes nothing in Python either.
"""

import ast
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from types import FunctionType

import torch

from scriptoptim._native.graphs import Line, all_nodes, line_of
from scriptoptim._native.tensors import is_pointwise
from scriptoptim._optim.own.errors import Fault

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


def _nodes(function: FunctionType) -> dict[ast.stmt | ast.expr, Line]:
    """Its statements and expressions, in the order of the text."""
    lines, first = inspect.getsourcelines(function)
    indented = lines[0][0].isspace()
    tree = ast.parse("if 1:\n" * indented + "".join(lines))
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr)]
    rows = {node: node.lineno - 1 - indented for node in sorted(nodes, key=lambda node: node.lineno)}
    return {
        node: Line(function.__code__.co_filename, first + i, lines[i].strip()) for node, i in rows.items()
    }


def _writes(function: FunctionType, rule: type, built: set[str]) -> Iterator[tuple[Line, bool]]:
    """Each in-place foreach call, once for each way to it, and whether it is on a built list."""
    nodes = _nodes(function)
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                built |= _names_of_built(target, node.value, built)
    scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals, "self": rule}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name = ast.unparse(call.func)
        if _IN_PLACE.fullmatch(name) and call.args:
            yield nodes[call], _is_built(call.args[0], built)
        root, *path = name.split(".")
        callee = scope.get(root)
        for part in path:
            callee = getattr(callee, part, None)
        if isinstance(callee, FunctionType) and _is_compiled(callee):
            names = callee.__code__.co_varnames[root == "self" :]
            given = dict(zip(names, call.args, strict=False)) | {str(k.arg): k.value for k in call.keywords}
            yield from _writes(callee, rule, {key for key, value in given.items() if _is_built(value, built)})


def check_foreach_writes(rule: type, graph: torch.Graph) -> None:
    """Raises if the inlined graph of the rule's `update` has lost a write, or will."""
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
            raise Fault(
                f"it calls an in-place foreach operator on a list that it built{line}, which TorchScript "
                "deletes as dead code; loop over the list, or use the batch's own"
            )


# A role and a key, as `Thing` has them. Empty ones mark what is computed from the batch's tensors.
Origin = tuple[str, str]


def _origin(node: ast.AST, names: dict[str, Origin]) -> Origin | None:
    """Which of the batch's lists it is, or is an entry of."""
    match node:
        case ast.Name(name):
            return names.get(name)
        case ast.Attribute(attr="params" | "grads" as role):
            return role, ""
        case ast.Subscript(ast.Attribute(attr="state"), ast.Constant(str(key))):
            return "state", key
        case ast.Subscript(inner) | ast.Attribute(inner, "data"):
            return _origin(inner, names)
    return None


def _bound(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    """The names that an assignment or a loop binds, each with its own part of the value."""
    match target, value:
        case ast.Name(name), _:
            yield name, value
        case ast.Tuple([_, item]), ast.Call(ast.Name("enumerate"), [items]):
            yield from _bound(item, items)
        case ast.Tuple(targets), ast.Tuple(values) | ast.Call(ast.Name("zip"), values):
            for pair in zip(targets, values, strict=False):
                yield from _bound(*pair)


def _dropped_operator(node: ast.expr, names: dict[str, Origin]) -> str | None:
    """In a statement such as `m.mul_(0.9).add(g)`, the operator that lacks its underscore."""
    found = None
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        name, is_function = node.func.attr, ast.unparse(node.func.value) == "torch"
        has_twin = is_pointwise(name.removeprefix("_foreach_")) and hasattr(torch.ops.aten, name + "_")
        if has_twin and not any(keyword.arg == "out" for keyword in node.keywords):
            found = name
        node = node.args[0] if is_function and node.args else node.func.value
    return found if _origin(node, names) else None


def _check_method(method: FunctionType, changed: set[Origin]) -> None:
    names: dict[str, Origin] = {}
    for node, line in _nodes(method).items():
        if isinstance(node, ast.Expr) and (operator := _dropped_operator(node.value, names)):
            raise Fault(f"it drops the result of `{operator}`, which writes nothing{line}; use `{operator}_`")
        if not isinstance(node, ast.Assign | ast.For):
            continue
        pair = (node.target, node.iter) if isinstance(node, ast.For) else (node.targets[0], node.value)
        before = names.copy()
        for name, value in _bound(*pair):
            read = {origin for part in ast.walk(value) if (origin := _origin(part, before))}
            old = names.pop(name, ("", ""))
            if read:
                names[name] = _origin(value, before) or ("", "")
            if old[0] in ("params", "state") and old not in changed and {old} < read:
                subject = f"the state '{old[1]}'" if old[1] else "the parameters"
                raise Fault(
                    f"it writes nothing to {subject}, since it only gives the name `{name}` to a new tensor"
                    f"{line}; write in place, as with `{name}.copy_(...)` or `{name} -= ...`, "
                    "or use another name"
                )


def check_results_are_kept(rule: type, changed: set[Origin]) -> None:
    """`changed` has what the graph of `update` may write."""
    for member in vars(rule).values():
        if isinstance(member, FunctionType):
            _check_method(member, changed)
    if not changed:
        raise Fault("update writes nothing; change batch.params in place, as with `p -= x`")
