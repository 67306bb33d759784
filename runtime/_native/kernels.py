"""Decides which kernel an engine gets, and attaches it."""

import collections
import contextlib
import functools
import logging
import os
from pathlib import Path
from typing import Any

import torch

from scriptoptim._facts import Source
from scriptoptim._native import places
from scriptoptim._native.cache import build_cuda_library, build_kernel, library
from scriptoptim._native.errors import BuildError, NoKernel
from scriptoptim._native.forms import forms_of
from scriptoptim._native.render import render

__all__ = ["attach", "attach_mutex", "build_kernel", "requested"]

_log = logging.getLogger("scriptoptim")

# `Gpu`, of cpp/native/native.h.
_NEVER, _IF_POSSIBLE, _REQUIRED = range(3)

# The latest, by the cache's folder and the module's type, which the parts of one optimizer class share.
_found: collections.deque[tuple[Path, torch.Type, Path]] = collections.deque(maxlen=32)
_gaps: collections.deque[tuple[torch.Type, dict[int, str]]] = collections.deque(maxlen=32)


def requested(kernel: str) -> str:
    """Checks a `kernel` argument, and lets the environment say what "auto" means."""
    source = "kernel"
    if kernel == "auto":
        source, kernel = "SCRIPTOPTIM_KERNEL", os.environ.get("SCRIPTOPTIM_KERNEL") or "auto"
    if kernel not in ("auto", "native", "portable"):
        raise ValueError(f"{source} is {kernel!r}, but must be 'auto', 'native' or 'portable'")
    return kernel


def _check_devices(params: list[torch.Tensor], gpu: int) -> None:
    if not params or any(param.is_cpu for param in params):
        return
    if not any(param.is_cuda for param in params):
        raise NoKernel(
            f"the native kernel runs on the CPU and CUDA, and the parameters are on {params[0].device}"
        )
    if gpu == _NEVER:
        raise NoKernel("the CUDA kernel has never run on a real GPU; to try it, pass kernel='native'")
    if torch.version.hip:
        raise NoKernel("the native kernel is for NVIDIA's GPUs, and this torch is built for ROCm")


def _provide_for_gpus(params: list[torch.Tensor]) -> None:
    if any(param.is_cuda for param in params):
        build_cuda_library()
        with contextlib.suppress(OSError):  # Then each process compiles its CUDA kernels.
            (places.cache_dir() / "kernels").mkdir(parents=True, exist_ok=True)
    elif torch.cuda.device_count():  # They may yet move there.
        with contextlib.suppress(BuildError):
            build_cuda_library()


def _kernel_for(source: Source) -> Path:
    folder, kind = places.cache_dir(), source.module._c._type()
    for known_folder, known_kind, path in _found.copy():
        if known_kind is kind and known_folder == folder:
            return path
    path = build_kernel(source)
    _found.appendleft((folder, kind, path))
    return path


def _tell_gaps(source: Source, params: list[torch.Tensor]) -> None:
    """A rule may have a kernel for some numbers of dimensions only."""
    kind = source.module._c._type()
    gaps = next((gaps for known, gaps in _gaps.copy() if known is kind), None)
    if gaps is None:
        gaps = {}
        with contextlib.suppress(NoKernel):  # The kernel may be that of a rule with another `init`.
            gaps = {rank: str(error) for rank, error in render(forms_of(source.module)).gaps.items()}
        _gaps.appendleft((kind, gaps))
    for rank in sorted(gaps.keys() & {param.dim() for param in params}) if gaps else ():
        subject = f"{source.rule} has no native kernel for {rank}-dimensional tensors"
        _tell_once(f"{subject}: {gaps[rank]}", logging.WARNING)


def attach(
    source: Source, target: Any, params: list[torch.Tensor], kernel: str, on_gpu: bool, announce: bool
) -> bool:
    """Gives `target`, which is the source's module or a copy, the kernel that was asked for.

    True if that is native. `on_gpu` makes "auto" choose it for CUDA tensors too, where the portable kernel
    cannot serve.
    """
    kernel = requested(kernel)
    if kernel == "portable":
        return False
    gpu = _REQUIRED if kernel == "native" else _IF_POSSIBLE if on_gpu else _NEVER
    try:
        _check_devices(params, gpu)
        path = _kernel_for(source)
        if gpu != _NEVER:
            _provide_for_gpus(params)
        library().attach(target, str(path), f"{places.cache_dir()}/kernels/", gpu)
    except BuildError as error:
        if kernel == "native":
            raise BuildError(f"the native kernel cannot be had: {error}") from None
        _tell_once(
            str(error), logging.INFO if isinstance(error, NoKernel) and not announce else logging.WARNING
        )
        return False
    if announce:
        _tell_gaps(source, params)
    return True


def attach_mutex(owner: Any) -> None:
    """Makes a module's lock sleep instead of spinning. Nobody may hold it meanwhile."""
    library().attach_mutex(owner)


@functools.cache
def _tell_once(reason: str, level: int) -> None:
    _log.log(level, "scriptoptim: running the portable kernel: %s", reason)
