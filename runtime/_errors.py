"""Turns an exception raised in script back into the plain one."""

import builtins
import re

from scriptoptim.scripted import jit

_RAISED = re.compile(r"^(?:builtins\.)?(\w+(?:Error|Exception)): ", re.MULTILINE)


def plain(error: Exception) -> Exception:
    """What the script raised, without the interpreter's traceback."""
    *_, name, message = ["RuntimeError", *_RAISED.split(str(error))]
    kind: type[Exception] = getattr(builtins, name, RuntimeError)
    return kind(message.strip())


class plain_errors:
    """Raises `plain` of what a script raises inside it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, jit.Error):
            raise plain(error) from None
