"""Builds the native library and the kernels into the cache, and loads them."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from scriptoptim._facts import Source
from scriptoptim._native import cpu, toolchain
from scriptoptim._native.errors import BuildError, NoKernel
from scriptoptim._native.fingerprint import fingerprint
from scriptoptim._native.forms import forms_of
from scriptoptim._native.graphs import update_graph
from scriptoptim._native.render import render

_log = logging.getLogger("scriptoptim")

_LIBRARY = "libscriptoptim_native.so"


def _cached(target: Path, build: Callable[[Path], None]) -> Path:
    if not toolchain.is_whole(target):
        with toolchain.building(target, toolchain.is_whole) as partial:
            if partial is not None:
                build(partial)
    return target


def build_library() -> Path:
    """The part that all rules share."""
    # Without the definition, torch's sparse header brings in every operator's.
    flags = ["-O2", "-DAT_PER_OPERATOR_HEADERS", f"-Wl,-soname,{_LIBRARY}"]
    source, libraries = toolchain.SOURCES / "native/library.cpp", [*toolchain.link_flags(), "-ldl"]
    return _cached(
        toolchain.cache_dir() / _LIBRARY, lambda to: toolchain.link_shared(source, to, flags, libraries)
    )


def load_library() -> None:
    if not hasattr(torch.ops.scriptoptim, "attach"):
        path = build_library()
        try:
            torch.ops.load_library(str(path))
        except OSError as error:
            raise BuildError(f"cannot load the native library: {error.__cause__ or error}") from None


def build_for(source: Source, instruction_set: str) -> Path:
    rule, module = source
    target = toolchain.cache_dir() / "kernels" / f"{fingerprint(update_graph(module))}-{instruction_set}.so"
    # A later format may have left a kernel for the same rule, which format 1 cannot use.
    if not toolchain.is_whole(target) or not module._c._has_method("_init"):
        try:
            rendered = render(forms_of(module))
        except NoKernel as error:
            raise NoKernel(f"{rule} has no native kernel: {error}") from None

        def build(partial: Path) -> None:
            _log.warning(
                "scriptoptim: compiling the native kernel for %s, once, into %s", rule, target.parent
            )
            with ThreadPoolExecutor(1) as pool:
                pool.submit(build_library)  # It takes longest. A failure shows again when it is loaded.
                cpu.compile_kernel(rendered, instruction_set, partial)

        _cached(target, build)
    return target


def build_kernel(source: Source) -> Path:
    """The widest kernel for this rule that builds, loads and passes its trial on this CPU."""
    failures: list[tuple[str, BuildError]] = []
    for instruction_set in cpu.usable_sets():
        try:
            path = build_for(source, instruction_set)
        except NoKernel:
            raise
        except BuildError as error:
            failures.append((instruction_set, error))
            continue
        load_library()
        if fault := torch.ops.scriptoptim.try_kernel(str(path)):
            failures.append((instruction_set, BuildError(f"{fault}; delete {path} to rebuild it")))
            continue
        for wider, failure in failures:
            _warn_once(f"{source.rule} runs on {instruction_set} and not on {wider}: {failure}")
        return path
    raise failures[0][1]


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning("scriptoptim: %s", message)
