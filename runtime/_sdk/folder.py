"""Gathers the headers, libraries, rules and build files in a folder that can be moved."""

import io
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path

from scriptoptim._facts import Source
from scriptoptim._native import cache, places
from scriptoptim._optim import BUILT_IN
from scriptoptim._runner import build, licences, shipping
from scriptoptim._sdk import makers
from scriptoptim._sdk.kernels import build_for_any_cpu
from scriptoptim.scripted import jit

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


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def write_sdk(folder: Path, others: Mapping[str, Source], gpu: bool) -> Path:
    """`others` are more rules to hold the kernels of. A failure leaves nothing behind."""
    ours = [build.build_package() / build.LIBRARY, cache.build_library(), cache.build_cuda_library()]
    templates = makers.built_in_templates()
    kernels = build_for_any_cpu({**{name: template.part for name, template in templates.items()}, **others})
    needed = shipping.needed_libraries(ours[0], gpu)
    lib, libtorch = folder / "lib", folder / "libtorch"
    copies = {
        libtorch / "lib" / k: v
        for k, v in needed.items()
        if not k.startswith((cache.LIBRARY, *_COMPILERS_OWN))
    }
    copies |= {lib / path.name: path for path in ours}
    with shipping.filling(folder):
        licences.write_licences(folder / "licences", {to.name: path for to, path in copies.items()})
        copies |= {lib / "kernels" / kernel.name: kernel for kernel in kernels}
        shipping.copy_stripped(copies)
        shutil.copytree(places.TORCH / "include", libtorch / "include")
        for name, text in build.public_headers().items():
            _write(folder / "include" / "scriptoptim" / name, text)
        for name, template in templates.items():
            _save(template.editor, lib / "rules" / "engines" / f"{name}.pt")
        for name, cls in BUILT_IN.items():
            _save(makers.options_maker(cls), lib / "rules" / "options" / f"{name}.pt")
        _save(makers.schedule_maker(), lib / "rules" / "schedules.pt")
        # Last, so that an SDK that a build can find is whole.
        for text_file, target in _BUILD_FILES.items():
            _write(folder / target, build.filled(places.SOURCES / "sdk" / text_file))
    return folder.absolute()
