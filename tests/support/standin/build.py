"""Builds the stand-in's library, in the package's cache."""

import importlib.metadata
import os
import shlex
import sys
from pathlib import Path

import torch

from scriptoptim._native import places, toolchain
from scriptoptim._native.render import quoted

HERE = Path(__file__).parent


def nvrtc_path():
    files = importlib.metadata.files("nvidia-cuda-nvrtc")
    return next(Path(file.locate()) for file in files if file.name.startswith("libnvrtc.so."))


def library():
    if torch.version.cuda:
        raise RuntimeError(f"the stand-in GPU needs a CPU build of torch, and this is {torch.__version__}")
    translator = [sys.executable, "-BI", str(HERE / "ptx.py"), str(nvrtc_path())]
    command = f"PATH={shlex.quote(os.environ['PATH'])} {shlex.join(translator)}"
    # Kernels are cached under NVRTC's version, so the one that it reports changes with the translation.
    version = int(places.digest([HERE / "ptx.py", HERE / "cpp/thread.h"], str(nvrtc_path())), 16) % 2**31
    key = places.digest((HERE / "cpp").iterdir(), torch.__version__, *translator, str(version))
    target = places.cache_dir().parent / f"standin-{key}.so"
    with toolchain.building(target) as partial:
        if partial is not None:
            flags = ["-O1", "-DAT_PER_OPERATOR_HEADERS", "-fvisibility=default"]
            flags += [f"-DTRANSLATE={quoted(command)}", f"-DVERSION={version}"]
            libraries = [*toolchain.link_flags(), f"-Wl,-rpath,{places.TORCH / 'lib'}", "-ldl"]
            toolchain.link_shared(HERE / "cpp/library.cpp", partial, flags, libraries)
    return target
