"""Before a broadcast, ranks make sure that they hold the same things. If not, all raise the same error.

Tensors are read through `map`, whose loop is in C: with small tensors, this would otherwise be the main cost.
"""

import contextlib
import functools
import itertools
import operator
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from scriptoptim.distributed._ranks import groups

_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


@contextlib.contextmanager
def voting(
    tensors: list[Tensor], src: int, group: dist.ProcessGroup, buffer_size: int
) -> Iterator[tuple[list[int], tuple[Any, Tensor]]]:
    """Yields each tensor's kind, which is negative if it is sparse, and the vote as the script takes it.

    Each rank votes with a hash of what it holds. If they differ, every rank raises by the end of the block.
    """
    # 0 stands for a fault, of which the other ranks must hear before this one raises.
    mark, fault = 0, None
    try:
        _check_arguments(tensors, src, group, buffer_size)
        kinds, shapes = _survey(tensors, dist.get_rank() != src)
        # The hash of a tuple of ints, unlike that of a str, is the same in every process.
        mark = hash((src, buffer_size, tuple(kinds), shapes)) | 1
    except Exception as error:
        fault = error

    extremes = torch.tensor([mark, -mark], device=groups.home_device(group))
    work = dist.all_reduce(extremes, dist.ReduceOp.MAX, group, async_op=True)
    if fault is None:
        yield kinds, (work.boxed(), extremes)
    work.wait()
    if fault is not None or extremes.tolist() != [mark, -mark]:
        _raise_together(fault, group)
        compare(_facts(tensors, src, buffer_size), group)
        raise RuntimeError("ranks hash the same tensors differently: do they run different Pythons?")


def compare(facts: dict[str, object], group: dist.ProcessGroup) -> None:
    """Raises on every rank for the first subject on which they differ."""
    texts = {subject: str(value) for subject, value in facts.items()}
    (first, expected), *others = groups.gather(texts, group).items()
    for (subject, value), (rank, found) in itertools.product(expected.items(), others):
        if found[subject] != value:
            raise ValueError(
                f"ranks disagree on {subject}: {value} on rank {first}, but {found[subject]} on rank {rank}"
            )


@contextlib.contextmanager
def together(group: dist.ProcessGroup) -> Iterator[None]:
    """If the block raises on any rank, all raise at its end."""
    fault = None
    try:
        yield
    except Exception as error:
        fault = error
    _raise_together(fault, group)


def _raise_together(fault: Exception | None, group: dist.ProcessGroup) -> None:
    report = None if fault is None else (isinstance(fault, TypeError), str(fault))
    for rank, found in groups.gather(report, group).items():
        if found is not None:
            raise (TypeError if found[0] else ValueError)(f"on rank {rank}, {found[1]}") from fault


def check_src(src: int, group: dist.ProcessGroup) -> None:
    members = dist.get_process_group_ranks(group)
    if not isinstance(src, int) or src not in members:
        raise ValueError(
            f"src is {src!r}, but it must be the global rank of a member of the group: {members}"
        )


def _check_arguments(tensors: list[Tensor], src: int, group: dist.ProcessGroup, buffer_size: int) -> None:
    check_src(src, group)
    if not isinstance(buffer_size, int) or not 0 < buffer_size < 2**63:
        raise ValueError(f"buffer_size is {buffer_size!r}, but it must be a positive int, in bytes")
    if not isinstance(tensors, list):
        raise TypeError(f"tensors must be an iterable of tensors, not one {type(tensors).__name__}")
    if not all(map(_is_plain, set(map(type, tensors)))):
        index, kind = next(entry for entry in enumerate(map(type, tensors)) if not _is_plain(entry[1]))
        raise TypeError(f"entry {index} is a {kind.__name__}, not a plain tensor")


def _is_plain(kind: type) -> bool:
    """Whether this is a tensor class whose values lie in its own memory, unlike DTensor."""
    return issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


@functools.cache
def _kind(dtype: torch.dtype, layout: torch.layout, is_cpu: bool) -> int:
    """A number that is the same on every rank. It is even for the ordinary tensors of the CPU."""
    unusual = not is_cpu or layout != torch.strided or dtype in _QUANTIZED
    number = 2 * zlib.crc32(f"{dtype} {layout} {is_cpu}".encode()) + unusual
    return number if layout == torch.strided else -number


def _survey(tensors: list[Tensor], receiving: bool) -> tuple[list[int], tuple[torch.Size, ...]]:
    kinds = list(itertools.starmap(_kind, map(operator.attrgetter("dtype", "layout", "is_cpu"), tensors)))
    unusual = ["meta", "quantized", "mkldnn"] if any(kind % 2 for kind in set(kinds)) else []
    for name in ["nested", *unusual]:
        if any(found := list(map(operator.attrgetter(f"is_{name}"), tensors))):
            raise ValueError(f"tensor {found.index(True)} is a {name} tensor, which cannot be broadcast")
    if receiving and (min(kinds, default=0) < 0 or not all(map(Tensor.is_contiguous, tensors))):
        for index, tensor in enumerate(tensors):
            if kinds[index] > 0 and _is_expanded(tensor):
                raise ValueError(
                    f"tensor {index} is expanded: its elements share memory, so cannot be written"
                )
    return kinds, tuple(map(operator.attrgetter("shape"), tensors))


def _is_expanded(tensor: Tensor) -> bool:
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and stride == 0 for size, stride in dimensions)


def _facts(tensors: list[Tensor], src: int, buffer_size: int) -> dict[str, object]:
    facts: dict[str, object] = {
        "src": src,
        "buffer_size": buffer_size,
        "the number of tensors": len(tensors),
    }
    for index, tensor in enumerate(tensors):
        own = {"shape": list(tensor.shape), "dtype": tensor.dtype, "layout": tensor.layout}
        for name, value in {**own, "device": tensor.device.type}.items():
            facts[f"the {name} of tensor {index}"] = value
    return facts
