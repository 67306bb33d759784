"""Small facts about tensors."""

import torch
from torch import Tensor


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bfloat16 or tensor.dtype == torch.float16


def is_single_or_half(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 or is_half(tensor)


def in_inference_mode(any_tensor: Tensor) -> bool:
    """What is made in that mode cannot be written outside it. The argument keeps this from being folded."""
    return any_tensor.new_empty([0]).is_inference()


def is_steppable(tensor: Tensor) -> bool:
    return is_half(tensor) or tensor.dtype in [
        torch.float32,
        torch.float64,
        torch.complex64,
        torch.complex128,
    ]


def is_expanded(tensor: Tensor) -> bool:
    expanded = False
    if not tensor.is_contiguous():
        for dim in range(tensor.dim()):
            expanded = expanded or (tensor.stride(dim) == 0 and tensor.size(dim) > 1)
    return expanded


def widened(tensor: Tensor) -> Tensor:
    """The tensor in the precision that a step computes in."""
    return tensor.float() if is_half(tensor) else tensor


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def number(value: float) -> Tensor:
    # In script `torch.tensor` rounds floats to float32 on its way to float64.
    return torch.scalar_tensor(value, dtype=torch.float64)


def vector(values: list[float]) -> Tensor:
    if len(values) == 0:
        return torch.empty([0], dtype=torch.float64)
    return torch.stack([number(value) for value in values])


def is_small(tensor: Tensor) -> bool:
    """Whether calling an operator on it costs more than copying it next to its neighbours."""
    return (tensor.is_cpu or tensor.is_cuda) and 0 < tensor.numel() <= 4096 and tensor.is_contiguous()


def pack_limit(member: Tensor) -> int:
    """The most elements in a pack: on the CPU it stays in cache and wakes no threads; a GPU it fills."""
    return 32768 if member.is_cpu else 1048576


def stack_limit(matrix: Tensor) -> int:
    """The most elements in a stack: as many as stay in a CPU's cache, or as bound a GPU's temporaries."""
    return 524288 if matrix.is_cpu else 33554432


def dtype_name(tensor: Tensor) -> str:
    # In script a dtype is a bare number.
    names = {
        torch.float32: "float32",
        torch.float64: "float64",
        torch.float16: "float16",
        torch.bfloat16: "bfloat16",
        torch.complex32: "complex32",
        torch.complex64: "complex64",
        torch.complex128: "complex128",
        torch.bool: "bool",
        torch.uint8: "uint8",
        torch.int8: "int8",
        torch.int16: "int16",
        torch.int32: "int32",
        torch.int64: "int64",
    }
    return names.get(tensor.dtype, f"number {tensor.dtype}")


def difference(tensor: Tensor, wanted: Tensor, owner: str) -> str:
    """How `tensor` differs from `wanted` in shape, dtype or device, as the end of a sentence; or ""."""
    if tensor.size() != wanted.size():
        return f"has shape {list(tensor.size())}, but {owner} has shape {list(wanted.size())}"
    if tensor.dtype != wanted.dtype:
        return f"has dtype {dtype_name(tensor)}, but {owner} has dtype {dtype_name(wanted)}"
    if tensor.device != wanted.device:
        return f"is on {tensor.device}, but {owner} is on {wanted.device}"
    return ""
