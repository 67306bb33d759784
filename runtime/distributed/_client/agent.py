"""The process's RPC agent, which all its connections to servers share.

`init_rpc` and a graceful `shutdown` send Python calls to every peer, so the agent is built directly, on a
store of its own. Worker ids mean something in this process only: it tells each server what it calls it.
"""

import atexit
import contextlib
import os
import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
from torch.distributed import rpc

_NAME = "trainer"
_LAST_WORKER_ID = 32767
_SIOCGIFADDR = 0x8915

# Also held while a call is sent: torch does not lock the table of peers when they can come and go.
lock = threading.RLock()
_current: "Agent | None" = None


def _interface_of(host: str) -> str | None:
    import fcntl  # Not on Windows, which has no RPC either.

    if host == "::1":
        return "lo"
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == host:
                    return name
    return None


@contextlib.contextmanager
def _listening_on(host: str) -> Iterator[None]:
    """TensorPipe would listen on the host name's address, which is public even if the server is local."""
    interface = None if "TP_SOCKET_IFNAME" in os.environ else _interface_of(host)
    if interface is not None:
        os.environ["TP_SOCKET_IFNAME"] = interface
    try:
        yield
    finally:
        if interface is not None:
            del os.environ["TP_SOCKET_IFNAME"]


class Agent:
    def __init__(self, host: str) -> None:
        # An earlier init_rpc has fixed another id, which serves as well.
        with contextlib.suppress(RuntimeError):
            dist_autograd._init(0)
        # Each of the agent's threads does this as it starts. In a forked process, two doing it first abort.
        first = threading.Thread(target=torch.init_num_threads)
        first.start()
        first.join()
        self._store = dist.HashStore()
        options = rpc.TensorPipeRpcBackendOptions(
            num_worker_threads=4, _transports=["uv"], _channels=["cma", "basic"]
        )
        with _listening_on(host):
            self._agent: Any = rpc.TensorPipeAgent(self._store, _NAME, 0, None, options, {}, [])
            rpc.api._init_rpc_states(self._agent)
        self.address = self._store.get(f"addrs/{_NAME}").decode().removeprefix("uv://")
        self.process = os.getpid()
        self._timeouts: dict[int, float] = {}
        self._last_id = 0
        self._healthy = True
        atexit.register(self._shut_down)

    def add(self, url: str, timeout: float) -> "rpc.WorkerInfo":
        # The agent keeps one pipe for each id until it shuts down, so none is used twice.
        if self._last_id == _LAST_WORKER_ID:
            raise RuntimeError(f"this process has made {_LAST_WORKER_ID} connections; close them all first")
        self._last_id += 1
        worker = rpc.WorkerInfo(f"server{self._last_id}", self._last_id)
        self._store.set(f"addrs/{worker.name}", url)
        self._agent._update_group_membership(worker, [], {}, True)
        self._timeouts[worker.id] = timeout
        self._apply_timeouts()
        return worker

    def remove(self, worker: "rpc.WorkerInfo", healthy: bool) -> None:
        del self._timeouts[worker.id]
        self._healthy &= healthy
        if self._timeouts:
            self._apply_timeouts()
        else:
            self._shut_down()

    def _apply_timeouts(self) -> None:
        # Backward passes take the agent's.
        rpc._set_rpc_timeout(max(self._timeouts.values()))

    def _shut_down(self) -> None:
        global _current
        if _current is not self or self.process != os.getpid():
            return
        _current = None
        atexit.unregister(self._shut_down)
        if self._healthy:
            # This keeps torch from logging each pipe that closes, but would wait for a server that hangs.
            self._agent.join(shutdown=True, timeout=0)
        rpc.shutdown(graceful=False)
        del self._agent


def check_available() -> None:
    if _current is None and rpc._is_current_rpc_agent_set():
        raise RuntimeError(
            "init_rpc owns this process's RPC agent, and connect needs its own; call rpc.shutdown() first"
        )
    if _current is not None and _current.process != os.getpid():
        raise RuntimeError("RPC does not survive a fork; start this process with 'spawn', or connect later")


def shared(host: str) -> Agent:
    """The agent, started on the interface of the local address `host` if there is none. Hold `lock`."""
    global _current
    check_available()
    if _current is None:
        _current = Agent(host)
    return _current
