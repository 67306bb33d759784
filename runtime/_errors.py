"""Turns an exception raised in script back into the plain one."""

import builtins
import contextlib
import re
from collections.abc import Iterator

from scriptoptim.scripted import jit

_RAISED = re.compile(r"^(?:builtins\.)?(\w+(?:Error|Exception)): ", re.MULTILINE)


def plain(error: Exception) -> Exception:
    """What the script raised, without the interpreter's traceback."""
    *_, name, message = ["RuntimeError", *_RAISED.split(str(error))]
    kind: type[Exception] = getattr(builtins, name, RuntimeError)
    return kind(message.strip())


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except jit.Error as error:
        raise plain(error) from None
