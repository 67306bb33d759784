"""Rewrites the constructs that TorchScript compiles to something other than what they mean in Python."""

import ast
import builtins
import contextlib
import inspect
import math
import threading
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch.jit import frontend

# TorchScript takes `%=` for `fmod`, lacks `//=`, and for the others makes a new tensor.
_IN_PLACE: dict[type, str] = {
    ast.Pow: "pow_",
    ast.Mod: "remainder_",
    ast.FloorDiv: "floor_divide_",
    ast.BitAnd: "bitwise_and_",
    ast.BitOr: "bitwise_or_",
    ast.BitXor: "bitwise_xor_",
}
_BOOL = 11  # In script a dtype is a number.
_lock = threading.RLock()


def _call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name), list(args), [])


def _is_tensor(value: ast.expr) -> ast.Call:
    return _call("isinstance", value, ast.Name("Tensor"))


def _is_number(value: ast.expr) -> ast.Call:
    return _call("isinstance", value, ast.Tuple([ast.Name("int"), ast.Name("float")]))


def _is_pure(*expressions: ast.AST) -> bool:
    """Whether they surely write nothing, so that a rewrite may repeat them or change their order."""

    def only_reads(call: ast.Call) -> bool:
        match call.func:
            case ast.Name(name):
                return hasattr(builtins, name)
            case ast.Attribute(receiver, name) if ast.unparse(receiver) != "self" and not name.endswith("_"):
                return name == "get" or any(hasattr(owner, name) for owner in (torch.Tensor, torch, math))
        return False

    calls = [node for each in expressions for node in ast.walk(each) if isinstance(node, ast.Call)]
    return all(only_reads(call) and all(given.arg != "out" for given in call.keywords) for call in calls)


def _conditions(node: ast.AST) -> Iterator[ast.AST]:
    """A test, and those of its parts that count only as true or false."""
    yield node
    if isinstance(node, ast.BoolOp | ast.UnaryOp):
        for child in ast.iter_child_nodes(node):
            yield from _conditions(child)


class _Rewriter(ast.NodeTransformer):
    """The compiler decides each `isinstance` from the types, and compiles only the branch that holds."""

    def __init__(self, tree: ast.AST, function: FunctionType) -> None:
        self.extremes = {"min", "max"}.difference(function.__globals__, function.__code__.co_freevars)
        tests = (node.test for node in ast.walk(tree) if hasattr(node, "test"))
        self.conditions = {part for test in tests for part in _conditions(test)}

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        self.generic_visit(node)
        if type(node.op) not in _IN_PLACE or not _is_pure(node.target):
            return node
        target, value = node.target, node.value
        in_place = ast.Call(ast.Attribute(target, _IN_PLACE[type(node.op)]), [value], [])
        plain = ast.BinOp(target, node.op, value)
        branch = ast.If(_is_tensor(target), [ast.Assign([target], in_place)], [ast.Assign([target], plain)])
        return ast.fix_missing_locations(ast.copy_location(branch, node))

    def visit_Assign(self, node: ast.Assign) -> ast.stmt | list[ast.stmt]:
        """In TorchScript, `x[mask] = 0.5` fails if x has no dimensions."""
        self.generic_visit(node)
        target, *others = node.targets
        if others or not isinstance(target, ast.Subscript) or not _is_pure(target.value, node.value):
            return node
        if isinstance(target.slice, ast.Constant | ast.Slice | ast.Tuple | ast.List):
            return node
        tensor, mask = target.value, ast.Name(f"_{node.lineno}_{node.col_offset}")
        once, target.slice = ast.Assign([mask], target.slice), mask
        is_mask = ast.Compare(ast.Attribute(mask, "dtype"), [ast.Eq()], [ast.Constant(_BOOL)])
        fits = ast.Call(ast.Attribute(mask, "is_same_size"), [tensor], [])
        branch: ast.stmt = ast.Expr(ast.Call(ast.Attribute(tensor, "masked_fill_"), [mask, node.value], []))
        for test in (fits, is_mask, _is_number(node.value), _is_tensor(tensor), _is_tensor(mask)):
            branch = ast.If(test, [branch], [node])
        return [ast.fix_missing_locations(ast.copy_location(each, node)) for each in (once, branch)]

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        """Of numbers, `x or 2.0` is one of the two in Python, and True in TorchScript."""
        self.generic_visit(node)
        if node in self.conditions or not _is_pure(node):
            return node
        *others, result = (_call("float", value) for value in node.values)
        chosen: ast.expr = result
        for value in reversed(others):
            chosen = ast.IfExp(value, *((value, chosen) if isinstance(node.op, ast.Or) else (chosen, value)))
        for operand in reversed(node.values):
            chosen = ast.IfExp(_is_number(operand), chosen, node)
        return ast.fix_missing_locations(ast.copy_location(chosen, node))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        """TorchScript lacks `+x`."""
        self.generic_visit(node)
        return node.operand if isinstance(node.op, ast.UAdd) else node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        # Beside a NaN, as an option of None is, Python gives the first number and TorchScript the last.
        if ast.unparse(node.func) in self.extremes and len(node.args) == 2 and _is_pure(node):
            node.args.reverse()
        return node


@contextlib.contextmanager
def pythons_meaning() -> Iterator[None]:
    """Holds for the user's functions that this thread compiles meanwhile.

    It stands between torch's parser and its compiler, the one place that every function which a rule calls
    passes through. Only the tree changes, so messages still quote the user's own lines.
    """
    thread = threading.get_ident()

    def parse_and_rewrite(function: Any) -> Any:
        parsed = parse(function)
        package = str(function.__module__).partition(".")[0]
        if threading.get_ident() == thread and package not in ("torch", "scriptoptim"):
            _Rewriter(parsed.ast, inspect.unwrap(function)).visit(parsed.ast)
        return parsed

    with _lock:
        parse = vars(frontend)["parse_def"]
        vars(frontend)["parse_def"] = parse_and_rewrite
        try:
            yield
        finally:
            vars(frontend)["parse_def"] = parse
