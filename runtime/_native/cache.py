"""Builds the native library and the kernels into the cache, unless a wheel has them, and loads them."""

import functools
import itertools
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from scriptoptim._facts import Source
from scriptoptim._native import cpu, places, toolchain
from scriptoptim._native.errors import BuildError, NoKernel
from scriptoptim._native.fingerprint import fingerprint
from scriptoptim._native.forms import forms_of
from scriptoptim._native.graphs import update_graph
from scriptoptim._native.render import Rendered, render

_log = logging.getLogger("scriptoptim")

LIBRARY, CUDA_LIBRARY = "libscriptoptim_native.so", "libscriptoptim_cuda.so"


def _find(name: str) -> Path | None:
    paths = (folder / name for folder in (places.shipped_dir(), places.cache_dir()))
    return next(filter(toolchain.is_whole, paths), None)


def _build(name: str, build: Callable[[Path], None]) -> Path:
    toolchain.compiler()  # With none, nothing is written.
    target = places.cache_dir() / name
    with toolchain.building(target, toolchain.is_whole) as partial:
        if partial is not None:
            build(partial)
    return target


def _link_library(name: str, source: str, flags: list[str], output: Path) -> None:
    flags, libraries = [*flags, f"-Wl,-soname,{name}"], [*toolchain.link_flags(), "-ldl"]
    toolchain.link_shared(places.SOURCES / "native" / source, output, flags, libraries)


def build_library() -> Path:
    """The part that all rules share."""
    # The first optimizer waits for it, and the loops over elements are the kernels'. So GCC optimises little,
    # and collects no garbage below a gigabyte.
    flags = ["-O1", "--param=early-inlining-insns=0", "--param=ggc-min-heapsize=1000000"]
    return _find(LIBRARY) or _build(LIBRARY, functools.partial(_link_library, LIBRARY, "library.cpp", flags))


def build_cuda_library() -> Path:
    """The library opens this half, from beside itself, when a step first has a tensor on a GPU."""

    def build(partial: Path) -> None:
        _log.warning("scriptoptim: compiling the native library's CUDA half, once, into %s", partial.parent)
        _link_library(CUDA_LIBRARY, "cuda/library.cpp", ["-O2"], partial)

    return _find(CUDA_LIBRARY) or _build(CUDA_LIBRARY, build)


@functools.cache
def library() -> Any:
    """Loads it, and returns the functions of cpp/native/library.cpp."""
    try:
        torch.classes.load_library(str(build_library()))
    except OSError as error:
        raise BuildError(f"cannot load the native library: {error.__cause__ or error}") from None
    return torch.classes.scriptoptim.Library


def _compile(rule: str, rendered: Rendered, instruction_set: str, output: Path) -> None:
    if _find(LIBRARY):
        _log.warning("scriptoptim: compiling the native kernel for %s, once, into %s", rule, output.parent)
        cpu.compile_kernel(rendered, instruction_set, output)
        return
    _log.warning(
        "scriptoptim: compiling the native library and the kernel for %s, once, into %s",
        rule,
        places.cache_dir(),
    )
    start, numbers = time.monotonic(), itertools.count(1)

    def run(what: str, step: Callable[..., object], *arguments: object) -> None:
        step(*arguments)
        seconds = time.monotonic() - start
        _log.warning("scriptoptim: [%d/2] %s is done, after %.0f s", next(numbers), what, seconds)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(run, "the library", build_library)  # A failure shows again when it is loaded.
        run("the kernel", cpu.compile_kernel, rendered, instruction_set, output)


def prepare(source: Source, instruction_set: str) -> Callable[[], Path]:
    """Reads the rule. Any thread may call the result, which compiles the kernel unless it is there."""
    rule, module = source
    name = f"kernels/{fingerprint(update_graph(module))}-{instruction_set}.so"
    found = _find(name)
    # A later format may have left a kernel for the same rule, which format 1 cannot use.
    if found and module._c._has_method("_init"):
        return lambda: found
    try:
        rendered = render(forms_of(module))
    except NoKernel as error:
        raise NoKernel(f"{rule} has no native kernel: {error}") from None
    return lambda: found or _build(name, functools.partial(_compile, rule, rendered, instruction_set))


def build_kernel(source: Source) -> Path:
    """The widest kernel for this rule that builds, loads and passes its trial on this CPU."""
    failures: list[tuple[str, BuildError]] = []
    for instruction_set in cpu.usable_sets():
        try:
            path = prepare(source, instruction_set)()
        except NoKernel:
            raise
        except BuildError as error:
            failures.append((instruction_set, error))
            continue
        if fault := library().try_kernel(str(path)):
            failures.append((instruction_set, BuildError(f"{fault}; delete {path} to rebuild it")))
            continue
        for wider, failure in failures:
            _warn_once(f"{source.rule} runs on {instruction_set} and not on {wider}: {failure}")
        return path
    raise failures[0][1]


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning("scriptoptim: %s", message)
