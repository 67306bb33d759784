"""Turns a user's small function, or generated text, into something that TorchScript compiles.

TorchScript refuses what a schedule's function or a loss usually is: a lambda or a partial, with no
annotations, that reads numbers from outside and returns an int on one path and a float on another.
"""

import ast
import functools
import hashlib
import inspect
import linecache
import math
import numbers
import sys
import uuid
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any


def define(name: str, source: str, namespace: dict[str, Any]) -> Any:
    """Runs `source` and returns its `name`. TorchScript compiles from text, which it finds in linecache."""
    filename = f"<scriptoptim {uuid.uuid4().hex}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {**namespace, "__name__": "scriptoptim.generated"}
    exec(compile(source, filename, "exec"), scope)
    return scope[name]


def define_module(source: str) -> ModuleType:
    """For a script class, whose text torch looks for through its module."""
    module = ModuleType(f"scriptoptim.generated{hashlib.sha256(source.encode()).hexdigest()[:16]}")
    module.__file__ = filename = f"{module.__name__}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    if sys.modules.setdefault(module.__name__, module) is module:
        exec(compile(source, filename, "exec"), vars(module))
    return sys.modules[module.__name__]


def rewrite(function: Callable[..., Any], types: list[str], to_float: bool) -> tuple[str, dict[str, Any]]:
    """Returns the source of a `def function` with arguments of these types, and the outer names it uses."""
    parameters = inspect.signature(function).parameters
    positional: tuple[Any, ...] = ()
    while isinstance(function, functools.partial):
        positional = function.args + positional
        function = function.func
    if inspect.ismethod(function):
        positional = (function.__self__, *positional)
        function = function.__func__
    if not isinstance(function, FunctionType):
        raise ValueError(f"it is a {type(function).__name__}, not a function written in Python")
    arguments, defaulted = list(parameters)[: len(types)], list(parameters)[len(types) :]
    if len(arguments) < len(types) or any(
        parameters[name].default is inspect.Parameter.empty for name in defaulted
    ):
        raise ValueError(f"it must take the arguments ({', '.join(types)}) and need no others")

    bound = dict(zip(inspect.signature(function).parameters, positional, strict=False))
    bound |= {name: parameters[name].default for name in defaulted}
    outer = inspect.getclosurevars(function)
    namespace = {**function.__globals__, **outer.nonlocals, **bound}

    node = _definition(function)
    body = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
    nodes = [child for statement in body for child in ast.walk(statement)]
    assigned = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    rewriter = _Rewriter(namespace, assigned | set(arguments), to_float)
    prelude = [f"{name} = {_literal(bound[name])}" for name in sorted(assigned & bound.keys())]

    signature = ", ".join(f"{name}: {kind}" for name, kind in zip(arguments, types, strict=True))
    tree = ast.parse(f"def function({signature}): pass")
    definition = tree.body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.body = ast.parse("\n".join(prelude)).body + [rewriter.visit(statement) for statement in body]
    used = {n.id for n in ast.walk(definition) if isinstance(n, ast.Name)} - rewriter.local
    source = ast.unparse(ast.fix_missing_locations(tree)) + "\n"
    return source, {name: namespace[name] for name in sorted(used & namespace.keys())}


def _definition(function: FunctionType) -> ast.FunctionDef | ast.Lambda:
    code = function.__code__
    try:
        lines, _ = inspect.findsource(code)
    except OSError:
        raise ValueError("its source cannot be found; define it in a file") from None
    found: list[ast.FunctionDef | ast.Lambda] = []
    for node in ast.walk(ast.parse("".join(lines))):
        if isinstance(node, ast.Lambda | ast.FunctionDef):
            first_line = min(n.lineno for n in [node, *getattr(node, "decorator_list", [])])
            if (getattr(node, "name", "<lambda>"), first_line) == (code.co_name, code.co_firstlineno):
                found.append(node)
    if len(found) > 1 and hasattr(code, "co_positions"):
        # Several lambdas share the line. Ours is the innermost one whose body holds its instructions.
        starts = {(row, column) for row, _, column, end in code.co_positions() if row and column and end}
        found = [node for node in found if isinstance(node, ast.Lambda) and _holds(node.body, starts)]
        del found[:-1]
    if len(found) != 1:
        raise ValueError("its source cannot be told apart; define it on a line of its own")
    return found[0]


def _holds(body: ast.expr, positions: set[tuple[int, int]]) -> bool:
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return any(start <= position < end for position in positions)


def _literal(value: object) -> str | None:
    """Source for a plain value, or None for any other."""
    if isinstance(value, bool | str | None):
        return repr(value)
    if isinstance(value, numbers.Integral):
        return repr(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value)) if math.isfinite(value) else f"float('{float(value)}')"
    if isinstance(value, list | tuple) and all(isinstance(item, numbers.Real) for item in value):
        whole = all(isinstance(item, numbers.Integral) for item in value)
        return "[" + ", ".join(str(_literal(item if whole else float(item))) for item in value) + "]"
    return None


class _Rewriter(ast.NodeTransformer):
    """Replaces outer numbers by their present values, and can make every result a float."""

    def __init__(self, namespace: dict[str, Any], local: set[str], to_float: bool) -> None:
        self.namespace = namespace
        self.local = local
        self.to_float = to_float

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and self._is_outer(node):
            try:
                literal = _literal(eval(ast.unparse(node), dict(self.namespace)))
            except (NameError, AttributeError, LookupError):
                # The compiler reports it, with the place.
                literal = None
            if literal is not None:
                return ast.parse(literal, mode="eval").body
        node = self.generic_visit(node)
        if self.to_float and isinstance(node, ast.Return) and node.value is not None:
            node.value = _as_float(node.value)
        return node

    def _is_outer(self, node: ast.AST) -> bool:
        return not any(
            isinstance(child, ast.Call) or (isinstance(child, ast.Name) and child.id in self.local)
            for child in ast.walk(node)
        )


def _as_float(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.IfExp):
        return ast.IfExp(node.test, _as_float(node.body), _as_float(node.orelse))
    return ast.Call(ast.Name("float", ast.Load()), [node], [])
