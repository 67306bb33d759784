"""`connect`: a trainer's view of one or more parameter servers."""

import contextlib
import json
import math
import numbers
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed.autograd as dist_autograd
from torch import Tensor
from torch.utils._pytree import tree_map_only

from scriptoptim.distributed import _calls
from scriptoptim.distributed._client import agent
from scriptoptim.distributed._client.connection import Connection, ServerError, split_address
from scriptoptim.distributed._client.packing import check_sendable, lone_bytes, unshared

# torch counts an RPC's time-out in milliseconds, in 32 bits, and takes 0 for none.
_SHORTEST, _LONGEST = 0.001, 2e6
# Copying more than this takes longer than a second call does.
_WORTH_COPYING = 2**20


def _for_sending(tensor: Tensor) -> Tensor:
    check_sendable(tensor, "an argument of forward")
    # Under no_grad torch would still expect a gradient back, and hold up the backward pass for it.
    return (tensor if torch.is_grad_enabled() else tensor.detach()).cpu()


class Server:
    """One server of a cluster."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __repr__(self) -> str:
        return f"<server at {self._connection.address}>"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the server's model. In a `dist_autograd.context()` the call is part of the backward pass."""
        sent = tree_map_only(Tensor, _for_sending, (list(args), kwargs))
        return self._connection.call(_calls.forward, *sent, torch.is_grad_enabled())

    def describe(self) -> dict[str, Any]:
        """The artifact's `describe()`, and under "server" its trainers, contexts and any checkpoint error."""
        artifact, server = self._connection.call(_calls.describe)
        return {**json.loads(artifact), "server": json.loads(server)}

    def get_option(self, group: int, name: str) -> float:
        return float(self._connection.call(_calls.get_option, group, name))

    def set_option(self, group: int, name: str, value: float) -> None:
        self._connection.call(_calls.set_option, group, name, float(value))

    def report(self, metric: float) -> None:
        """Gives a metric to a schedule that needs one."""
        self._connection.call(_calls.report, float(metric))


class Cluster:
    """The servers that `connect` has joined. Its methods call them all in parallel. Threads may share it."""

    def __init__(self, connections: list[Connection]) -> None:
        self._connections = connections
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
        call = _calls.pull_average if average else _calls.pull
        answers = zip(self._connections, self._call_all(call), strict=True)
        return [param for connection, packed in answers for param in connection.packing.unpack(packed)]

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
        # A server reads the tensors when it comes to them, which may be after a time-out, when the caller has
        # refilled them. So it gets copies, or steps only once told that they were read in time.
        if len(self) == 1 and lone_bytes(packed[0]) <= _WORTH_COPYING:
            return bool(self._connections[0].call(_calls.push, *unshared(packed[0])))
        return self._step_in_two(_calls.prepare_push, packed)

    def step(self, context_id: int) -> bool:
        """One step on every server, with the gradients that it has in this context. False if skipped."""
        dist_autograd._is_valid_context(context_id)
        if len(self) == 1:
            return bool(self._connections[0].call(_calls.step, context_id))
        return self._step_in_two(_calls.prepare_step, [(context_id,)] * len(self))

    def checkpoint(self) -> None:
        """Returns once each server has its `--checkpoint` file on disk."""
        self._call_all(_calls.checkpoint)

    def close(self) -> None:
        # The agent goes first, or it would log each server's hanging up as an error.
        for connection in self._connections:
            connection.leave_agent()
        for connection in self._connections:
            connection.close()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with contextlib.closing(self):
            # When a server dies under `dist_autograd.backward`, torch's error does not say which.
            if type(error) is RuntimeError and "tensorpipe" in str(error):
                for connection in self._connections:
                    if reason := connection.why_lost():
                        raise ServerError(f"lost the server at {connection.address}: {reason}") from error

    def _step_in_two(self, prepare: Callable[..., float], args: Sequence[tuple[Any, ...]]) -> bool:
        with self._stepping:
            sum_of_squares = sum(self._call_all(prepare, args))
            return all(self._call_all(_calls.commit, [(sum_of_squares,)] * len(self)))

    def _call_all(self, call: Callable[..., Any], args: Sequence[tuple[Any, ...]] = ()) -> list[Any]:
        """Waits for every server, even after one has failed, and then raises the first failure."""
        pairs = zip(self._connections, args or [()] * len(self), strict=True)
        results, errors = [], []
        for wait in [connection.start(call, *own) for connection, own in pairs]:
            try:
                results.append(wait())
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return results


def _check_shares(connection: Connection) -> None:
    described = Server(connection).describe()
    if described["server"].get("needs_all_parameters"):
        raise ValueError(
            f"the server at {connection.address} runs {described['rule']}, which takes sums over all "
            "parameters, so it cannot be one of several: serve the whole model from one"
        )


def connect(
    addresses: str | Iterable[str], token: str | bytes | None = None, timeout: float = 60.0
) -> Cluster:
    """Joins the `scriptoptim-run serve` processes at one "HOST:PORT" or several.

    `token` is the text of their `--token-file`. `timeout`, in seconds, bounds the wait for a server to
    start, and each call.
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
    secret = (token.encode() if isinstance(token, str) else token or b"").strip()
    with agent.lock:
        agent.check_available()

    joined: dict[str, Connection] = {}
    with contextlib.ExitStack() as undo:
        for address in addresses:
            connection = Connection(address, secret, min(max(float(timeout), _SHORTEST), _LONGEST))
            undo.callback(connection.close)
            if (earlier := joined.setdefault(connection.identity, connection)) is not connection:
                raise ValueError(f"{earlier.address} and {address} are the same server")
        if len(joined) > 1:
            for connection in joined.values():
                _check_shares(connection)
        undo.pop_all()
    return Cluster(list(joined.values()))
