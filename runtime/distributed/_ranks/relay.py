"""Carries the values and exceptions of a group's first rank to the others."""

import contextlib
import pickle
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from scriptoptim.distributed._ranks import groups

_T = TypeVar("_T")

# Receivers must know a broadcast's size beforehand. What does not fit takes a second one.
_FRAME = 16384
_HEADER = 8
_END = "the end of the objective"
_SIDE_GROUP = "scriptoptim_tuning"


class OutOfStep(RuntimeError):
    """Ranks made different calls."""


def cpu_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """`group`, or the world, or a Gloo twin of a world that cannot send CPU tensors."""
    chosen = groups.resolve(group)
    if "cpu" in groups.device_types(chosen):
        return chosen
    if group is not None:
        raise ValueError(
            f"the group's back end is '{dist.get_backend_config(group)}', which cannot send CPU tensors: "
            "pass one made by new_group(ranks, backend='gloo')"
        )
    # torch's own table holds the twin, and drops it with the world.
    for known in dist.distributed_c10d._world.pg_map:
        if known.group_desc == _SIDE_GROUP:
            return known
    twin: dist.ProcessGroup = dist.new_group(backend="gloo", group_desc=_SIDE_GROUP)
    return twin


def freeze(error: BaseException) -> bytes:
    """Bytes for `thaw`, even if the exception does not survive pickling."""
    trace = "".join(traceback.format_exception(error))
    kinds = [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
    forms = [pickled for form in (error, *kinds) if (pickled := _pickled(form)) is not None]
    return pickle.dumps((forms, str(error), trace))


def _pickled(value: object) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def thaw(frozen: bytes, rank: int) -> BaseException:
    """The exception itself or, failing that, its message in the nearest class that this rank has."""
    forms, message, trace = pickle.loads(frozen)
    error: BaseException = RuntimeError(message)
    for form in forms:
        with contextlib.suppress(Exception):
            loaded: Any = pickle.loads(form)
            # Not by calling the class: its __init__ may be why the exception did not load.
            error = loaded if isinstance(loaded, BaseException) else loaded.__new__(loaded, message)
            break
    error.__cause__ = RuntimeError(f"on rank {rank}:\n{trace}")
    return error


class Relay:
    """One run of messages from the first rank. Each has a subject, so that ranks out of step find out."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = cpu_group(group)
        self.leads = self.group.rank() == 0
        self._leader = dist.get_global_rank(self.group, 0)
        self._ended = False

    def gather(self, value: _T) -> dict[int, _T]:
        return groups.gather(value, self.group)

    def share(self, subject: str, compute: Callable[[], Any]) -> Any:
        """Calls `compute` on the first rank. Every rank returns its value or raises its exception."""
        if self.leads and not self._ended:
            try:
                value = compute()
                body = pickle.dumps(value)
            except BaseException as error:
                self._send(subject, False, freeze(error))
                raise
            self._send(subject, True, body)
            return value

        heard, succeeded, body = (_END, True, b"") if self._ended else self._receive()
        if heard != subject:
            places = f"rank {dist.get_rank()} is at {subject}, but rank {self._leader} at {heard}"
            raise OutOfStep(f"ranks are out of step: {places}")
        if not succeeded:
            raise thaw(body, self._leader)
        return pickle.loads(body)

    def finish(self) -> None:
        """Brings the ranks back in step: one that stopped early listens until the first rank stops too."""
        if self.leads:
            self._send(_END, True, b"")
            self._ended = True
        while not self._ended:
            self._receive()

    def _send(self, subject: str, succeeded: bool, body: bytes) -> None:
        message = pickle.dumps((subject, succeeded, body))
        data = len(message).to_bytes(_HEADER, "little") + message
        self._broadcast(bytearray(data[:_FRAME].ljust(_FRAME, b"\0")))
        if len(data) > _FRAME:
            self._broadcast(bytearray(data[_FRAME:]))

    def _receive(self) -> tuple[str, bool, bytes]:
        data = self._broadcast(bytearray(_FRAME))
        missing = _HEADER + int.from_bytes(data[:_HEADER], "little") - _FRAME
        if missing > 0:
            data = data + self._broadcast(bytearray(missing))
        subject, succeeded, body = pickle.loads(data[_HEADER:])
        self._ended = subject == _END
        return subject, succeeded, body

    def _broadcast(self, data: bytearray) -> bytearray:
        dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), self._leader, self.group)
        return data
