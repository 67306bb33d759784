"""Builds the native library and the kernels, and attaches them to an engine."""

import functools
import json
import logging
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from scriptoptim._native import toolchain
from scriptoptim._native.fingerprint import fingerprint, update_graph
from scriptoptim._native.lowering import NotElementwise, lower
from scriptoptim._native.toolchain import BuildError
from scriptoptim.scripted.jit import ScriptModule

__all__ = ["BuildError", "NotElementwise", "attach", "build_kernel", "build_library", "requested"]

_log = logging.getLogger("scriptoptim")

_LIBRARY = "libscriptoptim_native.so"
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_CPU_FLAGS = {
    "avx2": [*_AVX2, "-DCPU_CAPABILITY=AVX2", "-DCPU_CAPABILITY_AVX2"],
    "avx512": [
        *_AVX2,
        *("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw"),
        *("-DCPU_CAPABILITY=AVX512", "-DCPU_CAPABILITY_AVX512"),
    ],
}


def _link(source: Path, output: Path, flags: list[str]) -> None:
    common = ["-shared", "-fvisibility=hidden", "-DNDEBUG", *toolchain.compile_flags()]
    toolchain.run_compiler([*common, *flags, source, "-o", output, *toolchain.link_flags()])


def build_library() -> Path:
    """The part that all rules share."""
    target = toolchain.cache_dir() / _LIBRARY
    if not target.exists():
        with toolchain.building(target) as partial:
            if partial is not None:
                # Without the definition, torch's sparse header brings in every operator's.
                flags = ["-O2", "-DAT_PER_OPERATOR_HEADERS", f"-Wl,-soname,{_LIBRARY}"]
                _link(toolchain.SOURCES / "native/native.cpp", partial, flags)
    return target


def build_kernel(engine: ScriptModule) -> Path:
    """The kernel for this engine's rule and this CPU. Builds the library too."""
    graph = update_graph(engine)
    cpu = torch.backends.cpu.get_cpu_capability().lower()
    target = toolchain.cache_dir() / "kernels" / f"{fingerprint(graph)}-{cpu}.so"
    if not target.exists():
        rule = json.loads(engine.describe())["rule"]
        try:
            source = lower(graph)
        except NotElementwise as error:
            raise NotElementwise(f"{rule} is not an elementwise rule: {error}") from None
        with toolchain.building(target) as partial:
            if partial is not None:
                _log.warning(
                    "scriptoptim: compiling the native kernel for %s, once, into %s", rule, target.parent
                )
                _compile_kernel(source, partial, cpu)
    build_library()
    return target


def _compile_kernel(source: str, output: Path, cpu: str) -> None:
    # Contraction is off so that an element's result does not depend on where a thread's share starts.
    flags = ["-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", *_CPU_FLAGS.get(cpu, [])]
    with ThreadPoolExecutor(1) as pool, tempfile.TemporaryDirectory(dir=output.parent) as folder:
        library = pool.submit(build_library)
        path = Path(folder, "kernel.cpp")
        path.write_text(source)
        _link(path, output, flags)
        library.result()


def requested(kernel: str) -> str:
    """Checks a `kernel` argument, and lets the environment say what "auto" means."""
    source = "kernel"
    if kernel == "auto":
        source, kernel = "SCRIPTOPTIM_KERNEL", os.environ.get("SCRIPTOPTIM_KERNEL") or "auto"
    if kernel not in ("auto", "native", "portable"):
        raise ValueError(f"{source} is {kernel!r}, but must be 'auto', 'native' or 'portable'")
    return kernel


def _attach(engine: ScriptModule, params: list[torch.Tensor]) -> None:
    if params and not any(param.is_cpu for param in params):
        raise NotElementwise(
            f"the native kernel runs on the CPU, and the parameters are on {params[0].device}"
        )
    path = build_kernel(engine)
    try:
        if not hasattr(torch.ops.scriptoptim, "attach"):
            torch.ops.load_library(str(build_library()))
        torch.ops.scriptoptim.attach(engine._c, str(path))
    except (OSError, RuntimeError) as error:
        raise BuildError(
            f"{str(error).splitlines()[0]}; delete {toolchain.cache_dir()} to rebuild it"
        ) from None


def attach(engine: ScriptModule, params: list[torch.Tensor], kernel: str, announce: bool = True) -> bool:
    """Gives the engine the kernel that was asked for, and returns whether that is the native one."""
    kernel = requested(kernel)
    if kernel == "portable":
        return False
    try:
        _attach(engine, params)
    except BuildError as error:
        if kernel == "native":
            raise BuildError(f"the native kernel cannot be had: {error}") from None
        _tell_once(
            str(error),
            logging.INFO if isinstance(error, NotElementwise) and not announce else logging.WARNING,
        )
        return False
    return True


@functools.cache
def _tell_once(reason: str, level: int) -> None:
    _log.log(level, "scriptoptim: running the portable kernel: %s", reason)
