"""Makes `fork` wait for other threads' steps, so that the child gets whole state and free locks."""

import os
import threading
import weakref
from typing import Any

# Whatever has the methods `_hold()` and `_release(in_child)`, in the order in which they are held.
_guarded: "weakref.WeakKeyDictionary[Any, None]" = weakref.WeakKeyDictionary()
_held: list[Any] = []
# Two threads may fork at once.
_turn = threading.Lock()


def guard(holder: Any) -> None:
    _guarded[holder] = None


def _hold_all() -> None:
    _turn.acquire()
    for holder in list(_guarded):
        holder._hold()
        _held.append(holder)


def _release_all(in_child: bool) -> None:
    while _held:
        _held.pop()._release(in_child)
    _turn.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_all,
        after_in_parent=lambda: _release_all(False),
        after_in_child=lambda: _release_all(True),
    )
