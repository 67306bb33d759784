"""One trainer's connection to one server: calls, and their errors. cpp/server/methods.h has the methods."""

import os
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed.autograd as dist_autograd

from scriptoptim.distributed._client.joining import join
from scriptoptim.distributed._client.link import LOST, Call, Link
from scriptoptim.distributed._client.message import Request
from scriptoptim.distributed._client.packing import Packing

_RAISED = {error.__name__: error for error in (ValueError, TypeError, KeyError, IndexError)}
_STEPS = ("step", "commit")


class ServerError(ConnectionError, RuntimeError):
    """A server refused the trainer, was lost or did not answer. A RuntimeError too, as torch's own are."""


def _has_ended(context_id: int) -> bool:
    try:
        dist_autograd._is_valid_context(context_id)
    except RuntimeError:
        return True
    return False


class Connection:
    def __init__(self, address: str, token: bytes | None, timeout: float) -> None:
        self.address = address
        # The contexts of distributed autograd for which the server holds something.
        self.contexts: set[int] = set()
        # The message of the latest ServerError.
        self.failure: str | None = None
        self._timeout = timeout
        try:
            self._link = Link(join(address, token, timeout))
        except OSError as error:
            raise ServerError(f"cannot join the server at {address}: {error.strerror or error}") from None
        self.close = weakref.finalize(self, self._link.close)
        try:
            self.identity, outlines = self.call("join")
        except BaseException as error:
            self.close()
            raise ServerError(f"cannot join: {error}") if type(error) is RuntimeError else error from None
        self.packing = Packing(outlines)

    def call(self, name: str, *args: Any) -> Any:
        return self.ask(Request(name, *args))

    def ask(self, request: Request) -> Any:
        return succeeded(attempt([self], [request]))[0]

    def start(self, request: Request) -> Call:
        if not self.close.alive:
            raise RuntimeError(f"the connection to {self.address} is closed")
        if self._link.process != os.getpid():
            raise RuntimeError(
                f"the connection to {self.address} belongs to the parent process; connect again"
            )
        # torch tells nobody but its own RPC agent that a context has ended.
        if self.contexts and (ended := list(filter(_has_ended, list(self.contexts)))):
            self.contexts.difference_update(ended)
            self._link.submit(Request("release", ended))
        return self._link.submit(request)

    def outcome(self, call: Call, since: float) -> Any:
        """The call's result, or the exception to raise."""
        if not call.pending.acquire(timeout=max(since + self._timeout - time.monotonic(), 0)):
            failure = f"the server at {self.address} did not answer in {self._timeout:g} s"
        elif call.answer[0] == LOST:
            failure = f"lost the server at {self.address}: {call.answer[1]}"
        elif call.answer[0]:
            return _RAISED.get(call.answer[0], RuntimeError)(
                f"the server at {self.address}: {call.answer[1]}"
            )
        else:
            return call.answer[1]
        doubt = "; the step may or may not have been applied" if call.request.name in _STEPS else ""
        self.failure = failure + doubt
        return ServerError(self.failure)


def attempt(connections: Sequence[Connection], requests: Sequence[Request]) -> list[Any]:
    """Calls all in parallel, and gives each one's result or exception."""
    calls: list[Call] = []
    since = time.monotonic()
    try:
        for connection, request in zip(connections, requests, strict=True):
            calls.append(connection.start(request))
        return [connection.outcome(call, since) for connection, call in zip(connections, calls, strict=True)]
    finally:
        # A commit holds no tensors, and must reach every server if it reaches one.
        for call in calls:
            call.is_wanted = call.request.name == "commit"


def succeeded(outcomes: list[Any]) -> list[Any]:
    """Raises the first exception among them."""
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def call_all(connections: Sequence[Connection], name: str, *args: Any) -> list[Any]:
    return succeeded(attempt(connections, [Request(name, *args)] * len(connections)))
