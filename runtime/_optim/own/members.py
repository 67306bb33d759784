"""Divides a user's class into the rule, which is compiled, and the rest, which the optimizer keeps."""

import ast
import inspect
import itertools
import textwrap
from typing import Any

from scriptoptim._optim import settings
from scriptoptim._optim.base import Optimizer

# What the engine calls.
_ENTRY_POINTS = ("__init__", "init", "update", "_advance_groups", "_measure_all", "_moved_weights")
_DECLARATIONS = ("scalars", "ranges", "weights", "never_negative", "sparse")


class _Rule:
    def __init__(self) -> None:
        pass


def members_of(cls: type) -> dict[str, Any]:
    """Those that the user wrote, also where the class derives from the optimizer of another rule."""

    def is_ours(base: type) -> bool:
        return (
            "_spec" in vars(base) or base.__module__.startswith("scriptoptim.") or base in Optimizer.__mro__
        )

    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if not is_ours(base):
            members.update(vars(base))
    return members


def _function_of(member: Any) -> Any:
    function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    return function if inspect.isfunction(function) else None


def _used_on_self(function: Any) -> list[str]:
    try:
        # An `if` takes any indentation, also of a method with lines of a string at the margin.
        source = inspect.getsource(function)
        tree = ast.parse("if True:\n" + textwrap.indent(source, " "))
    except (OSError, SyntaxError):  # The compiler will say that it needs the source.
        return []
    receiver = function.__code__.co_varnames[:1]
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return [node.attr for node in attributes if getattr(node.value, "id", None) in receiver]


def _compiled(members: dict[str, Any]) -> set[str]:
    found, waiting = set(), list(_ENTRY_POINTS)
    while waiting:
        name = waiting.pop()
        if name not in found and (function := _function_of(members.get(name))):
            found.add(name)
            waiting += _used_on_self(function)
    return found


def scriptable(cls: type, defaults: dict[str, float]) -> type:
    """A class that passes for `_Rule`, with the attributes of `cls` and the methods that the engine reaches.

    torch wants a class's source as well as its methods', and in a notebook only the methods have one.
    """
    own = members_of(cls)
    compiled = _compiled(own)
    members = {key: value for key, value in vars(_Rule).items() if key not in ("__dict__", "__weakref__")}
    for key, value in own.items():
        if key in compiled or not (key.startswith("__") or _function_of(value) or callable(value)):
            members[key] = value
    members["__qualname__"] = _Rule.__qualname__
    members["_defaults"] = defaults
    return type(cls.__name__, (), members)


def ignored_overrides(cls: type, rule: type) -> set[str]:
    """What a class that derives from an optimizer, and has no decorator, would change in its rule."""
    compiled = {key for key, value in vars(rule).items() if _function_of(value) and not key.startswith("__")}
    undecorated = itertools.takewhile(lambda base: "_spec" not in vars(base), cls.__mro__)
    return {key for base in undecorated for key in vars(base)} & {*compiled, *_DECLARATIONS}


def hidden_by_accident(cls: type, base: type) -> dict[str, Any]:
    """The members of `base` that `cls` has namesakes of. Only a public method is meant as an override."""
    own = members_of(cls)
    compiled = _compiled(own)
    return {
        key: inspect.getattr_static(base, key)
        for key, value in own.items()
        if hasattr(base, key)
        and key not in settings.NAMES
        and not key.startswith("__")
        and (key in compiled or key.startswith("_") or not _function_of(value))
    }
