"""Dicts that notice how they are used, so that a step need not look through `opt.state` for edits."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

_WRITES = ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update")
# With `__iter__` overridden, `dict(entry)` and `{**entry}` come through `__getitem__`.
_READS = ("__getitem__", "__iter__", "__or__", "__ror__", "copy", "get", "items", "values")


class Watch:
    """What `opt.state` and its entries report to. It does not keep the optimizer alive."""

    def __init__(self, open_entry: Callable[["Entry"], None] | None = None) -> None:
        self.edited = False
        self.open_entry = open_entry and weakref.WeakMethod(open_entry)


class Entry(dict[str, Any]):
    """One parameter's state. Copies and pickles are plain dicts."""

    watch = Watch()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(dict.items(self))


class Resting(Entry):
    """An entry that reports its next use, which makes it an `Entry`."""


class Unread(Resting):
    """An entry whose tensors no program has had, and so cannot have moved."""


class State(defaultdict[Any, Any]):
    """`opt.state`. Copies and pickles are plain defaultdicts."""

    watch = Watch()

    def __missing__(self, key: Any) -> Entry:
        entry = self[key] = Entry()
        entry.watch = self.watch
        return entry

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    def copy(self) -> Any:
        return defaultdict(dict, self)

    __copy__ = copy


def peek(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that leaves an unread entry unread."""
    return dict(dict.items(entry) if isinstance(entry, dict) else entry)


def _noting_edit(write: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.watch.edited = True
        return write(self, *args, **kwargs)

    return method


def _opening(name: str) -> Callable[..., Any]:
    def method(self: Entry, *args: Any, **kwargs: Any) -> Any:
        if open_entry := self.watch.open_entry and self.watch.open_entry():
            open_entry(self)
        self.__class__ = Entry
        return getattr(self, name)(*args, **kwargs)

    return method


for _name in _WRITES:
    for _class in (Entry, State):
        setattr(_class, _name, _noting_edit(getattr(dict, _name)))
for _name in (*_WRITES, *_READS):
    setattr(Resting, _name, _opening(_name))
