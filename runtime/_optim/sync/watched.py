"""Dicts that count the writes to them, so that a step need not look through `opt.state` for edits."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any


class Watch:
    """What `opt.state` and its entries report to."""

    writes = 0


class Entry(dict[str, Any]):
    """One parameter's state. Copies and pickles are plain dicts."""

    __slots__ = ("watch",)
    watch: Watch

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class State(defaultdict[Any, Any]):
    """`opt.state`. Copies and pickles are plain defaultdicts."""

    watch = Watch()

    def new_entry(self, contents: Any = ()) -> Entry:
        entry = Entry(contents)
        entry.watch = self.watch
        return entry

    def watches(self, entry: Any) -> bool:
        return type(entry) is Entry and getattr(entry, "watch", None) is self.watch

    def __missing__(self, key: Any) -> Entry:
        entry = self[key] = self.new_entry()
        return entry

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    def copy(self) -> Any:
        return defaultdict(dict, self)

    __copy__ = copy


def _counted(write: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return write(self, *args, **kwargs)
        finally:  # Afterwards, or a step on another thread could take note before the write.
            getattr(self, "watch", State.watch).writes += 1

    return method


for _name in ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update"):
    for _class in (Entry, State):
        setattr(_class, _name, _counted(getattr(dict, _name)))
