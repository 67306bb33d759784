"""One trainer's connection to one server: the join, calls, and their errors. See cpp/server/admission.h."""

import contextlib
import os
import re
import select
import socket
import time
from collections.abc import Callable
from typing import Any

from torch.distributed import rpc

from scriptoptim.distributed import _calls
from scriptoptim.distributed._client import agent
from scriptoptim.distributed._client.packing import Packing

_RAISED = {error.__name__: error for error in (ValueError, TypeError, KeyError, IndexError)}
_STEPS = (_calls.push, _calls.prepare_push, _calls.step, _calls.commit)
# A call can fail just before the server's reason arrives on the other socket.
_REASON_WAIT_MS = 200


class ServerError(ConnectionError, RuntimeError):
    """A server refused the trainer, was lost or did not answer. A RuntimeError too, as torch's own are."""


def split_address(address: str) -> tuple[str, int]:
    if not isinstance(address, str):
        raise TypeError(f"an address must be a string, not {type(address).__name__}")
    found = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", address)
    if found is None or not 0 < int(found[3]) < 2**16:
        raise ValueError(f"the address '{address}' is not HOST:PORT")
    return found[1] or found[2], int(found[3])


def _open_control(address: str, deadline: float) -> socket.socket:
    """Waits for the port to open, as the server may still be loading."""
    while True:
        try:
            control = socket.create_connection(split_address(address), max(deadline - time.monotonic(), 0.05))
            # Retried on loopback, a connection to a free port can end up connected to itself.
            if control.getsockname() != control.getpeername():
                return control
            control.close()
        except ConnectionError:
            if time.monotonic() + 0.05 > deadline:
                raise
            time.sleep(0.05)


def _read_line(control: socket.socket) -> str:
    with control.makefile("rb", buffering=0) as stream:
        return stream.readline(4096).decode(errors="replace").strip()


class Connection:
    def __init__(self, address: str, token: bytes, timeout: float) -> None:
        self.address = address
        self._timeout = timeout
        self._closed = False
        self._healthy = True
        self._reason: str | None = None
        with contextlib.ExitStack() as undo:
            try:
                self._control = undo.enter_context(_open_control(address, time.monotonic() + timeout))
                port, ticket = self._greet(token)
                here, there = self._control.getsockname()[0], self._control.getpeername()[0]
            except OSError as error:
                raise ServerError(f"cannot join the server at {address}: {error.strerror or error}") from None
            with agent.lock:
                self._agent = agent.shared(here)
                url = f"uv://[{there}]:{port}" if ":" in there else f"uv://{there}:{port}"
                self._worker = self._agent.add(url, timeout)
            undo.callback(self.close)
            self.identity, outlines = self.call(_calls.join, ticket, self._worker.id, self._agent.address)
            self.packing = Packing(outlines)
            undo.pop_all()

    def _greet(self, token: bytes) -> tuple[int, str]:
        self._control.sendall(f"scriptoptim {_calls.VERSION} {token.hex()}\n".encode())
        answer = _read_line(self._control)
        if admitted := re.fullmatch(r"ok ([0-9]{1,5}) (\w+)", answer):
            return int(admitted[1]), admitted[2]
        refused = answer.startswith("error ")
        raise OSError(
            answer.removeprefix("error ") if refused else "it does not answer as scriptoptim-run does"
        )

    def start(self, call: Callable[..., Any], *args: Any) -> Callable[[], Any]:
        """Sends a call. The result waits for its answer."""
        with agent.lock:
            if self._closed:
                raise RuntimeError(f"the connection to {self.address} is closed")
            agent.check_available()
            # What rpc_async comes to, without its look-ups, which are a tenth of a small call.
            name = _calls.script_name(call)
            future = rpc._invoke_rpc_torchscript(self._worker.name, name, args, {}, self._timeout, False)

        def wait() -> Any:
            try:
                return future.wait()
            except RuntimeError as error:
                raise self._translate(str(error), call) from None

        return wait

    def call(self, call: Callable[..., Any], *args: Any) -> Any:
        return self.start(call, *args)()

    def _translate(self, text: str, call: Callable[..., Any]) -> Exception:
        if raised := re.match(r"(\w+(?:Error|Exception)): (.*)", text):
            return _RAISED.get(raised[1], RuntimeError)(f"the server at {self.address}: {raised[2]}")
        self._healthy = False
        doubt = "; the step may or may not have been applied" if call in _STEPS else ""
        if "RPC ran for more than set timeout" in text:
            return ServerError(f"the server at {self.address} did not answer in {self._timeout:g} s{doubt}")
        return ServerError(f"lost the server at {self.address}: {self.why_lost() or text}{doubt}")

    def why_lost(self) -> str | None:
        """Why the server has ended the connection, or None if it has not."""
        with agent.lock:
            if self._reason is None and not self._closed:
                watcher = select.poll()
                watcher.register(self._control, select.POLLIN)
                if watcher.poll(_REASON_WAIT_MS):
                    self._reason = "the connection was closed"
                    with contextlib.suppress(OSError):
                        self._reason = _read_line(self._control).removeprefix("error ") or self._reason
            return self._reason

    def leave_agent(self) -> None:
        with agent.lock:
            if not self._closed:
                self._closed = True
                self._agent.remove(self._worker, self._healthy)

    def close(self) -> None:
        with self._control:
            self.leave_agent()
            # A forked child, such as a DataLoader's worker, must neither keep the connection nor end it.
            if self._agent.process == os.getpid():
                with contextlib.suppress(OSError):
                    self._control.shutdown(socket.SHUT_RDWR)
