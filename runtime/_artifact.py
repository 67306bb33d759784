"""Saves and loads artifacts."""

import os
import secrets
import shutil
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn

from scriptoptim._job import make_job
from scriptoptim._native import kernels
from scriptoptim._optim.base import Optimizer
from scriptoptim.scripted import jit
from scriptoptim.scripted.engine import FORMAT

File = str | os.PathLike[str] | IO[bytes]


def _is_artifact(module: Any) -> bool:
    if not isinstance(module, jit.ScriptModule) or not module._c.hasattr("format"):
        return False
    return bool(module._c._has_method("describe"))


def engine_of(module: jit.ScriptModule) -> jit.ScriptModule:
    """The engine of a job, or the module itself."""
    engine: jit.ScriptModule = getattr(module, "engine", module)
    return engine


def _write(module: jit.ScriptModule, path: Path) -> None:
    if path.exists() and not path.is_file():  # Renaming would replace a pipe or a device with a file.
        path.write_bytes(module.save_to_buffer())
        return
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        # torch's own writer reports a full disk obscurely, and may abort the process over it.
        with open(partial, "xb") as file:
            file.write(module.save_to_buffer())
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"cannot save the artifact: {error.strerror}", str(path)) from None
    finally:
        if partial.exists():
            partial.unlink()
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def save(
    source: Optimizer | jit.ScriptModule, path: File, *, model: nn.Module | None = None, loss: Any = None
) -> None:
    """Writes an optimizer, a loaded artifact or, with `model`, a whole training job.

    The file appears whole or not at all. `loss(output, target)` is a module or a function that scripts;
    without it the model's output is the loss.
    """
    module = source.module if isinstance(source, Optimizer) else source
    if not _is_artifact(module):
        raise TypeError(
            f"cannot save a {torch.typename(source)}: pass a scriptoptim optimizer or a loaded artifact"
        )
    if model is not None:
        module = make_job(engine_of(module), model, loss)
    elif loss is not None:
        raise ValueError("a loss needs a model: pass model= too")
    if isinstance(path, str | os.PathLike):
        _write(module, Path(path))
    else:
        path.write(module.save_to_buffer())


def _read(path: File, map_location: Any) -> jit.ScriptModule:
    if isinstance(path, str | os.PathLike):
        path = name = os.fspath(path)
        open(path, "rb").close()  # For the usual OSError.
    else:
        name = getattr(path, "name", "the file")
    if map_location is not None:
        torch.empty(0, device=map_location)
    try:
        module: jit.ScriptModule = jit.load(path, map_location=map_location)
    except (RuntimeError, UnicodeDecodeError) as error:
        if not zipfile.is_zipfile(path):
            cause = "it is cut short, or not a PyTorch file"
        elif "constants.pkl" in str(error):
            cause = "torch.save wrote it, and an artifact comes from scriptoptim.save"
        else:
            cause = str(error).strip().splitlines()[0]
        raise ValueError(f"cannot load {name}: {cause}") from None
    if not _is_artifact(module):
        raise ValueError(f"{name} is a TorchScript module but no artifact: write one with scriptoptim.save")
    if module.format > FORMAT:
        raise ValueError(
            f"{name} has format {module.format}, but this scriptoptim reads formats up to {FORMAT}: "
            "upgrade scriptoptim"
        )
    return module


@torch.inference_mode(False)  # Tensors made in inference mode could not be stepped outside it.
def load(
    path: File, kernel: str = "auto", map_location: str | torch.device | None = None
) -> jit.ScriptModule:
    """Loads an artifact and attaches the native kernel. An artifact is code: load only those you trust."""
    kernels.requested(kernel)
    module = _read(path, map_location)
    kernels.attach(engine_of(module), module.params(), kernel, announce=False)
    return module
