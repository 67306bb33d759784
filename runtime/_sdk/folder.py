"""Gathers the headers, libraries, rules and build files in a folder that can be moved."""

import io
import logging
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scriptoptim._facts import Source
from scriptoptim._native import cache, cpu, toolchain
from scriptoptim._native.errors import NoKernel
from scriptoptim._optim import BUILT_IN
from scriptoptim._runner import build, shipping
from scriptoptim._sdk import makers
from scriptoptim.scripted import jit

_log = logging.getLogger("scriptoptim")

_BUILD_FILES = {
    "scriptoptimConfig.cmake.in": "lib/cmake/scriptoptim/scriptoptimConfig.cmake",
    "scriptoptim.pc.in": "lib/pkgconfig/scriptoptim.pc",
    "scriptoptim-c.pc.in": "lib/pkgconfig/scriptoptim-c.pc",
}
# An application brings its compiler's own, which may be newer.
_COMPILERS_OWN = ("libstdc++.so", "libgcc_s.so")


def _save(module: jit.ScriptModule, path: Path) -> None:
    """Less the records that lead back to the Python sources, which hold this machine's paths."""
    whole = io.BytesIO()
    jit.save(module, whole)
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for record in source.infolist():
            if not record.filename.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(record.filename), source.read(record), record.compress_type)


def _kernels(sources: Mapping[str, Source]) -> Iterable[Path]:
    """For every instruction set, since the application may run on any CPU of this architecture."""
    with ThreadPoolExecutor(build.JOBS) as pool:
        for name, source in sources.items():
            try:
                first, *rest = reversed(cpu.INSTRUCTION_SETS)
                yield cache.build_for(source, first)
                yield from [job.result() for job in [pool.submit(cache.build_for, source, s) for s in rest]]
            except NoKernel as error:
                _log.info("%s: stays portable: %s", name, error)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def write_sdk(folder: Path, others: Mapping[str, Source], gpu: bool) -> Path:
    """`others` are more rules to hold the kernels of. A failure leaves nothing behind."""
    library, native = build.build_movable_library(), cache.build_library()
    templates = makers.built_in_templates()
    kernels = set(_kernels({**{name: template.part for name, template in templates.items()}, **others}))
    needed = shipping.needed_libraries(build.build_package() / build.LIBRARY, gpu)
    lib, libtorch = folder / "lib", folder / "libtorch"
    copies = {
        libtorch / "lib" / k: v for k, v in needed.items() if not k.startswith((native.name, *_COMPILERS_OWN))
    }
    copies |= {lib / path.name: path for path in (library, native)}
    copies |= {lib / "kernels" / kernel.name: kernel for kernel in kernels}
    with shipping.filling(folder):
        shipping.copy_stripped(copies)
        shutil.copytree(toolchain.TORCH / "include", libtorch / "include")
        for name, text in build.public_headers().items():
            _write(folder / "include" / "scriptoptim" / name, text)
        for name, template in templates.items():
            _save(template.editor, lib / "rules" / "engines" / f"{name}.pt")
        for name, cls in BUILT_IN.items():
            _save(makers.options_maker(cls), lib / "rules" / "options" / f"{name}.pt")
        _save(makers.schedule_maker(), lib / "rules" / "schedules.pt")
        # Last, so that an SDK that a build can find is whole.
        for text_file, target in _BUILD_FILES.items():
            _write(folder / target, build.filled(toolchain.SOURCES / "sdk" / text_file))
    return folder.absolute()
