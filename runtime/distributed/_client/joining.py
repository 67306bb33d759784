"""Reaches a server and shows it the token. See cpp/server/admission.h and token.h."""

import contextlib
import os
import re
import socket
import struct
import sys
import time

PROTOCOL = 2
_CREDENTIALS = struct.Struct("iII")


def split_address(address: str) -> tuple[str, int]:
    if not isinstance(address, str):
        raise TypeError(f"an address must be a string, not {type(address).__name__}")
    found = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", address)
    if found is None or not 0 < int(found[3]) < 2**16:
        raise ValueError(f"the address '{address}' is not HOST:PORT")
    return found[1] or found[2], int(found[3])


def _reach(address: str, deadline: float) -> socket.socket:
    """Waits for the port to open, as the server may still be loading."""
    while True:
        try:
            opened = socket.create_connection(split_address(address), max(deadline - time.monotonic(), 0.05))
            # Retried on loopback, a connection to a free port can end up connected to itself.
            if opened.getsockname() != opened.getpeername():
                return opened
            opened.close()
        except ConnectionError:
            if time.monotonic() + 0.05 > deadline:
                raise
            time.sleep(0.05)


def _read_line(connection: socket.socket) -> str:
    with connection.makefile("rb", buffering=0) as stream:
        return stream.readline(4096).decode(errors="replace").strip()


def _find_token(server: socket.socket) -> str:
    """The one that the server has made for its user, or "" if that is somebody else or it has made none."""
    if sys.platform != "linux":
        return ""
    host, port = server.getpeername()[:2]
    with socket.socket(socket.AF_UNIX) as desk:
        desk.settimeout(server.gettimeout())
        try:
            desk.connect(f"\0scriptoptim/[{host}]:{port}" if ":" in host else f"\0scriptoptim/{host}:{port}")
        except ConnectionRefusedError:
            return ""
        # Another user's server must not get this trainer's gradients either.
        _, user, _ = _CREDENTIALS.unpack(
            desk.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        )
        return _read_line(desk) if user == os.geteuid() else ""


def join(address: str, token: bytes | None, timeout: float) -> socket.socket:
    """A blocking socket that the server has admitted. Raises OSError."""
    with contextlib.ExitStack() as undo:
        server = undo.enter_context(_reach(address, time.monotonic() + timeout))
        shown = _find_token(server) if token is None else token.hex()
        server.sendall(f"scriptoptim {PROTOCOL} {shown}\n".encode())
        answer = _read_line(server)
        if answer.startswith("error "):
            raise OSError(answer.removeprefix("error "))
        # No server admits a trainer with no token.
        if answer != "ok" or not shown:
            raise OSError("it does not answer as scriptoptim-run does")
        server.settimeout(None)
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        undo.pop_all()
    return server
