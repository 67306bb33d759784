"""The signatures of the server's methods, version 1 of the protocol.

An RPC to a script function sends its name and typed arguments, and no Python. The server dispatches on
that name (cpp/server/methods.h), so these bodies never run. The name holds this module's, which is why
this file is not in `_client` and must not move.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from scriptoptim.scripted import jit

VERSION = 1


def join(ticket: str, worker_id: int, address: str) -> tuple[str, list[Tensor]]:
    raise NotImplementedError


def pull() -> tuple[list[Tensor], list[int], list[int]]:
    raise NotImplementedError


def pull_average() -> tuple[list[Tensor], list[int], list[int]]:
    raise NotImplementedError


def push(tensors: list[Tensor], counts: list[int], indices: list[int]) -> bool:
    raise NotImplementedError


def step(context_id: int) -> bool:
    raise NotImplementedError


def prepare_push(tensors: list[Tensor], counts: list[int], indices: list[int]) -> float:
    raise NotImplementedError


def prepare_step(context_id: int) -> float:
    raise NotImplementedError


def commit(sum_of_squares: float) -> bool:
    raise NotImplementedError


def forward(args: list[Any], kwargs: dict[str, Any], grad_enabled: bool) -> Any:
    raise NotImplementedError


def get_option(group: int, name: str) -> float:
    raise NotImplementedError


def set_option(group: int, name: str, value: float) -> None:
    raise NotImplementedError


def report(metric: float) -> None:
    raise NotImplementedError


def describe() -> tuple[str, str]:
    raise NotImplementedError


def checkpoint() -> None:
    raise NotImplementedError


@functools.cache
def script_name(call: Callable[..., Any]) -> str:
    """Compiles `call`, and returns the name under which torch finds its signature."""
    return str(jit.script(call).qualified_name)
