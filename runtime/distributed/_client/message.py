"""Requests and answers on a socket. See cpp/server/message.h."""

import ctypes
import socket
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scriptoptim.distributed._client.values import decode, encode

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_SIZES = struct.Struct("<QQ")
# Linux's IOV_MAX.
_MOST_BLOCKS = 1024
# A tensor has no buffer interface without NumPy. One type for all sizes, as ctypes is slow to make one.
_Memory = ctypes.c_char * 2**48


def _memory_of(dense: Tensor) -> memoryview:
    """It does not keep the tensor alive."""
    return memoryview(_Memory.from_address(dense.data_ptr()))[: dense.nbytes]


def _move(move: Callable[[list[memoryview]], int], blocks: list[memoryview]) -> None:
    blocks, first = [block for block in blocks if block], 0
    while first < len(blocks):
        if (moved := move(blocks[first : first + _MOST_BLOCKS])) == 0:
            raise ConnectionError("the connection was closed")
        while first < len(blocks) and moved >= len(blocks[first]):
            moved -= len(blocks[first])
            first += 1
        if moved:
            blocks[first] = blocks[first][moved:]


def check_sendable(tensor: Tensor, name: str) -> None:
    if tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else "on the meta device"
    elif tensor.layout not in (torch.strided, torch.sparse_coo):
        kind = str(tensor.layout)
    elif not tensor.is_sparse and tensor.numel() > 0 and tensor.data_ptr() == 0:
        kind = f"a {type(tensor).__name__} with no memory of its own"
    else:
        return
    raise ValueError(f"{name} is {kind}, but must be a dense or sparse COO tensor with values")


class Request:
    """A call that is ready to go. With `tracked`, the server is told which tensors require grad."""

    def __init__(self, name: str, *args: Any, tracked: bool = False) -> None:
        self.name = name
        self.tensors: list[Tensor] = []
        self._dense: list[Tensor] = []
        self._body = encode(args, self.tensors)
        for tensor in self.tensors:
            check_sendable(tensor, f"an argument of {name}")
        outlines = [self._outline(each.detach(), tracked and each.requires_grad) for each in self.tensors]
        self._head = encode((name, tuple(outlines)), [])

    def _outline(self, tensor: Tensor, requires_grad: bool) -> tuple[Any, ...]:
        if tensor.is_sparse:
            parts = self._outline(tensor._indices(), False), self._outline(tensor._values(), False)
            return requires_grad, "sparse", list(tensor.shape), tensor.is_coalesced(), *parts
        tensor = tensor.cpu()
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            # A clone has no gaps, and keeps an order such as channels_last, which the native kernel needs.
            tensor = tensor.clone()
        self._dense.append(tensor)
        return requires_grad, _NAMES[tensor.dtype], list(tensor.shape), list(tensor.stride())

    def send(self, connection: socket.socket, is_wanted: Callable[[], bool]) -> bool:
        """False if the server was told to drop it, as the caller may have refilled its tensors meanwhile."""
        start = _SIZES.pack(len(self._head), len(self._body)) + self._head + self._body
        blocks = [memoryview(start), *map(_memory_of, self._dense)]
        _move(lambda some: connection.sendmsg(some, (), socket.MSG_MORE | socket.MSG_NOSIGNAL), blocks)
        whole = is_wanted()
        connection.sendall(bytes([whole]), socket.MSG_NOSIGNAL)
        return whole


def _make(outline: tuple[Any, ...], dense: list[Tensor]) -> Tensor:
    """Appends to `dense` the tensors that have yet to be filled."""
    requires_grad, dtype, shape, *rest = outline
    if dtype == "sparse":
        parts = _make(rest[1], dense), _make(rest[2], dense)
        tensor = torch.sparse_coo_tensor(*parts, shape, is_coalesced=rest[0], check_invariants=False)
    else:
        tensor = torch.empty_strided(shape, rest[0], dtype=DTYPES[dtype], device="cpu")
        if tensor.untyped_storage().nbytes() != tensor.nbytes:
            raise ValueError("a tensor's strides do not fit its shape")
        dense.append(tensor)
    return tensor.requires_grad_() if requires_grad else tensor


def receive(connection: socket.socket) -> tuple[str, Any]:
    """The class of the answer's error or else "", and its value."""

    def fill(*blocks: memoryview) -> None:
        _move(lambda some: connection.recvmsg_into(some, 0, socket.MSG_WAITALL)[0], list(blocks))

    fill(sizes := memoryview(bytearray(_SIZES.size)))
    head_size, body_size = _SIZES.unpack(sizes)
    fill(values := memoryview(bytearray(head_size + body_size)))
    error, outlines = decode(bytes(values[:head_size]), [])
    dense: list[Tensor] = []
    tensors = [_make(outline, dense) for outline in outlines]
    fill(*map(_memory_of, dense), memoryview(bytearray(1)))
    return error, decode(bytes(values[head_size:]), tensors)
