"""`connect`: a trainer's view of one or more parameter servers."""

import contextlib
import json
import math
import numbers
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch.distributed.autograd as dist_autograd
from torch import Tensor

from scriptoptim.distributed._client import agreement, autograd
from scriptoptim.distributed._client.connection import Connection, ServerError, attempt, call_all, succeeded
from scriptoptim.distributed._client.joining import split_address
from scriptoptim.distributed._client.message import Request

# In seconds. A socket counts its time-out in milliseconds, in 32 bits.
_LONGEST = 2e6


class Server:
    """One server of a cluster."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __repr__(self) -> str:
        return f"<server at {self._connection.address}>"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the server's model. In a `dist_autograd.context()` the call is part of the backward pass."""
        return autograd.forward(self._connection, args, kwargs)

    def describe(self) -> dict[str, Any]:
        """The artifact's `describe()`, and under "server" its trainers, contexts and any checkpoint error."""
        return dict(json.loads(self._connection.call("describe")))

    def get_option(self, group: int, name: str) -> float:
        return float(self._connection.call("get_option", group, name))

    def set_option(self, group: int, name: str, value: float) -> None:
        self._connection.call("set_option", group, name, float(value))

    def report(self, metric: float) -> None:
        """Gives a metric to a schedule that needs one."""
        self._connection.call("report", float(metric))


class Cluster:
    """The servers that `connect` has joined. Its methods call them all in parallel. Threads may share it."""

    def __init__(self, connections: list[Connection], seats: list[list[int]]) -> None:
        self._connections = connections
        self._seats = seats
        self._servers = [Server(connection) for connection in connections]
        # A server holds one prepared step for each connection.
        self._stepping = threading.Lock()

    def __len__(self) -> int:
        return len(self._servers)

    def __getitem__(self, index: int) -> Server:
        return self._servers[index]

    def __iter__(self) -> Iterator[Server]:
        return iter(self._servers)

    def pull(self, *, average: bool = False) -> list[Tensor]:
        """A CPU copy of every server's parameters, in the order of the addresses.

        With `average`, the weights to evaluate and deploy, which differ for a rule such as ScheduleFreeAdamW.
        """
        answers = call_all(self._connections, "pull_average" if average else "pull")
        pairs = zip(self._connections, answers, strict=True)
        return [param for connection, packed in pairs for param in connection.packing.unpack(packed)]

    def push(self, grads: Iterable[Tensor | None]) -> bool:
        """One step on every server, with an entry for each parameter of `pull`. False if it was skipped."""
        if isinstance(grads, Tensor):
            raise TypeError("grads is a tensor, but must be a list with one entry for each parameter")
        grads = list(grads)
        if len(grads) != (wanted := sum(len(connection.packing) for connection in self._connections)):
            raise ValueError(f"got {len(grads)} gradients, but the servers hold {wanted} parameters")
        packed, first = [], 0
        for connection in self._connections:
            packed.append(connection.packing.pack(grads[first : first + len(connection.packing)], first))
            first += len(connection.packing)
        return self._step(packed)

    def step(self, context_id: int) -> bool:
        """One step on every server, with the gradients that it has in this context. False if skipped."""
        dist_autograd._is_valid_context(context_id)
        return self._step([context_id] * len(self))

    def checkpoint(self) -> None:
        """Returns once each server has its `--checkpoint` file on disk."""
        call_all(self._connections, "checkpoint")

    def close(self) -> None:
        for connection in self._connections:
            connection.close()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        # `dist_autograd.backward` keeps only the text of an error.
        for connection in self._connections if type(error) is RuntimeError else ():
            if connection.failure is not None and connection.failure in str(error):
                raise ServerError(connection.failure) from error

    def _step(self, sources: Sequence[Any]) -> bool:
        """`sources` has each server's packed gradients, or the context that holds them."""
        if len(self) == 1:
            return bool(self._connections[0].call("step", sources[0]))
        requests = [Request("prepare", *own) for own in zip(sources, self._seats, strict=True)]
        with self._stepping:
            shares = attempt(self._connections, requests)
            ready = [
                own for own, share in zip(self._connections, shares, strict=True) if type(share) is float
            ]
            if len(ready) < len(self):
                attempt(ready, [Request("withdraw")] * len(ready))
            return all(call_all(self._connections, "commit", sum(succeeded(shares))))


def connect(
    addresses: str | Iterable[str],
    token: str | bytes | None = None,
    timeout: float = 60.0,
    *,
    regroup: bool = False,
) -> Cluster:
    """Joins the `scriptoptim-run serve` processes at one "HOST:PORT" or several.

    `token` is the text of their `--token-file`, if they have one. `timeout`, in seconds, bounds the wait
    for a server to start, and each call. Servers that have not taken the same steps in this order are
    refused; `regroup` makes them one cluster from here on.
    """
    addresses = [addresses] if isinstance(addresses, str) else list(addresses)
    if not addresses:
        raise ValueError("connect needs at least one address")
    for address in addresses:
        split_address(address)
    if not isinstance(token, str | bytes | None):
        raise TypeError(f"token must be the text of the token file, not {type(token).__name__}")
    if not isinstance(timeout, numbers.Real) or math.isnan(timeout) or timeout <= 0:
        raise ValueError(f"timeout is {timeout!r}, but must be a positive number of seconds")
    secret = None if token is None else (token.encode() if isinstance(token, str) else token).strip()

    joined: dict[str, Connection] = {}
    with contextlib.ExitStack() as undo:
        for address in addresses:
            connection = Connection(address, secret, min(float(timeout), _LONGEST))
            undo.callback(connection.close)
            if (earlier := joined.setdefault(connection.identity, connection)) is not connection:
                raise ValueError(f"{earlier.address} and {address} are the same server")
        seats = agreement.seats(list(joined.values()), regroup)
        autograd.allow_contexts()
        undo.pop_all()
    return Cluster(list(joined.values()), seats)
