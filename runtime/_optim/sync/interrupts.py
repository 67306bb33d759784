"""Keeps Ctrl-C from leaving a change half made."""

from collections.abc import Callable

from scriptoptim.scripted import jit


def to_the_end(change: Callable[[], object]) -> None:
    """If an exception cuts `change` short, runs it again from its start, and then raises."""
    try:
        change()
    except jit.Error:  # The engine has refused, and changed nothing.
        raise
    except Exception:  # Perhaps a signal handler's.
        change()
        raise
    except BaseException:
        to_the_end(change)
        raise
