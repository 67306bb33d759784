"""The thread that talks to one server.

Callers only wait for it, so neither a time-out nor Ctrl-C leaves half a message on the socket, a signal
handler may make calls of its own, and several servers are served at once.
"""

import contextlib
import os
import queue
import socket
import threading
from typing import Any

from scriptoptim.distributed._client.message import Request, receive

# The class of an answer after which the connection is of no more use.
LOST = "ConnectionError"


class Call:
    def __init__(self, request: Request) -> None:
        self.request = request
        # Once it is false, the caller may write to the request's tensors.
        self.is_wanted = True
        # The class of an error or else "", and a value.
        self.answer: tuple[str, Any] = LOST, "the call was given up"
        # Released when the answer is there. An Event takes several times as long.
        self.pending = threading.Lock()
        self.pending.acquire()


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self.process = os.getpid()
        # Why the connection has ended, once it has.
        self.lost: str | None = None
        self._socket = connection
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="scriptoptim-connect", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> Call:
        self._calls.put(call := Call(request))
        return call

    def close(self) -> None:
        with self._socket:
            # A forked child, such as a DataLoader's worker, must not end its parent's connection.
            if self.process == os.getpid():
                self.lost = self.lost or "the cluster was closed"
                self._calls.put(None)
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
                if self._thread is not threading.current_thread():
                    self._thread.join()

    def _work(self) -> None:
        while (call := self._calls.get()) is not None:
            if self.lost is None and call.is_wanted:
                try:
                    self._exchange(call)
                except Exception as error:
                    self.lost = self.lost or getattr(error, "strerror", None) or str(error) or repr(error)
            if self.lost is not None and call.answer[0] == LOST:
                call.answer = LOST, self.lost
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
            call.pending.release()
            del call  # With its tensors, while this waits for the next.

    def _exchange(self, call: Call) -> None:
        # A server that has hung up in the middle of a request may have said why.
        with contextlib.suppress(ConnectionError):
            if not call.request.send(self._socket, lambda: call.is_wanted):
                return
        call.answer = receive(self._socket)
        if call.answer[0] == LOST:
            raise ConnectionError(call.answer[1])
