"""Dicts that notice writes, so that a step need not look through `opt.state` for edits."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

_WRITES = ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update")


class Flag:
    raised = False


def _raising(write: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.flag.raised = True
        return write(self, *args, **kwargs)

    return method


class Entry(dict[str, Any]):
    """One parameter's state. Copies and pickles are plain dicts."""

    flag = Flag()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class State(defaultdict[Any, Any]):
    """`opt.state`. Copies and pickles are plain defaultdicts."""

    flag = Flag()

    def __missing__(self, key: Any) -> Entry:
        entry = self[key] = Entry()
        entry.flag = self.flag
        return entry

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    def copy(self) -> Any:
        return defaultdict(dict, self)

    __copy__ = copy


for _class in (Entry, State):
    for _name in _WRITES:
        setattr(_class, _name, _raising(getattr(dict, _name)))
