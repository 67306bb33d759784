"""How a user's rule is refused."""

import contextlib
from collections.abc import Iterator


class Fault(Exception):
    """What is wrong with the rule, and what to write instead."""


@contextlib.contextmanager
def refusing(name: str) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise ValueError(f"the rule {name} is not valid: {fault}") from None
