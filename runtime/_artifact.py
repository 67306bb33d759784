"""Saves and loads artifacts."""

import contextlib
import io
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from scriptoptim import _forks
from scriptoptim._facts import engine_of, lock_owners, needs_cuda_kernel, sources_of, state_tensors
from scriptoptim._files.archive import check_loadable, damaged_record
from scriptoptim._files.atomic import replacing
from scriptoptim._files.omissions import left_by_model, left_by_optimizer
from scriptoptim._files.stream import write_module
from scriptoptim._job import check_whole, make_job
from scriptoptim._models.example import Batch
from scriptoptim._native import kernels
from scriptoptim._native.errors import BuildError, NoKernel
from scriptoptim._optim.base import Optimizer
from scriptoptim._optim.sync.aliases import has_shards
from scriptoptim._schedules import carrying
from scriptoptim.scripted import jit
from scriptoptim.scripted.engine import FORMAT

File = str | os.PathLike[str] | IO[bytes]


def _is_artifact(module: Any) -> bool:
    if not isinstance(module, jit.ScriptModule) or not module._c.hasattr("format"):
        return False
    return bool(module._c._has_method("describe"))


@contextlib.contextmanager
def _between_steps(engine: Any) -> Iterator[None]:
    """Other threads' calls wait meanwhile."""
    steps = json.loads(engine.describe())["steps"] if engine.format == 1 else None
    with contextlib.ExitStack() as held:
        for owner in lock_owners(engine):
            owner._hold()
            held.callback(owner._release, False)
        yield
    if steps is not None and steps != json.loads(engine.describe())["steps"]:
        raise RuntimeError("another thread has stepped during the save, which format 1 cannot make wait")


def _write_checked(module: jit.ScriptModule, file: IO[bytes]) -> None:
    engine = engine_of(module)
    state = state_tensors(engine)
    tensors = {*engine.params(), *state, *module.parameters(), *module.buffers(), *module.host_state.values()}
    with _between_steps(engine):
        write_module(module, list(tensors), file)
    check_loadable(file)


def _write_to_stream(module: jit.ScriptModule, stream: IO[bytes]) -> None:
    """The stream gets nothing unless the file is good."""
    with tempfile.TemporaryFile() as file:
        _write_checked(module, file)
        file.seek(0)
        shutil.copyfileobj(file, stream)


def _write(module: jit.ScriptModule, path: Path) -> None:
    if path.exists() and not path.is_file():  # Renaming would replace a pipe or a device with a file.
        with open(path, "wb") as stream:
            _write_to_stream(module, stream)
        return
    try:
        with replacing(path) as file:
            _write_checked(module, file)
    except OSError as error:
        raise OSError(error.errno, f"cannot save the artifact: {error.strerror}", str(path)) from None


def _module_to_save(
    module: Any, model: nn.Module | None, loss: Any, example: Batch | None
) -> jit.ScriptModule:
    if model is not None:
        return make_job(engine_of(module), model, loss, example)
    if loss is not None or example is not None:
        raise ValueError(f"{'an example' if loss is None else 'a loss'} needs a model: pass model= too")
    if engine_of(module) is not module:
        check_whole(module)
    return module  # type: ignore[no-any-return]


def _steps_under(opt: Optimizer, scheduler: Any) -> int:
    drivers = [each._driver for each in (opt, *vars(opt).get("parts", ()))]
    before = [known.steps for each in drivers for known in each.schedulers if known.reference() is scheduler]
    return int(opt._driver.engine._steps()) - min(before, default=0)


def save(
    source: Optimizer | jit.ScriptModule,
    path: File,
    *,
    model: nn.Module | None = None,
    loss: Any = None,
    example: Batch | None = None,
    scheduler: LRScheduler | None = None,
    leave_python: bool = False,
) -> None:
    """Writes an optimizer, a loaded artifact or, with `model`, a whole training job.

    The file appears whole or not at all. `loss(output, target)` is a module or a function; without it the
    model's output, or that output's field `loss`, is the loss. With `example`, a batch as a list or a dict, a
    model that does not script is traced, and the job is first held to the eager model. `scheduler` is one of
    torch's, which the file then has as its schedule. Any other scheduler, hook or overridden `step` is an
    error, unless `leave_python`.
    """
    opt = source if isinstance(source, Optimizer) else None
    if opt is None and not _is_artifact(source):
        raise TypeError(
            f"cannot save a {torch.typename(source)}: pass a scriptoptim optimizer or a loaded artifact"
        )
    if opt is None and scheduler is not None:
        raise ValueError("a scheduler drives an optimizer, and this is an artifact: save that optimizer")
    with contextlib.ExitStack() as meanwhile:
        if opt is not None:
            meanwhile.enter_context(opt._driver.mirrors[0].hub.lock)
            opt._driver.backward.check_has_ended()
            if any(has_shards(group["params"]) for group in opt.param_groups):
                raise ValueError(
                    "the optimizer has DTensors, of which an artifact would hold only this rank's shards: "
                    "save it with torch.distributed.checkpoint"
                )
            meanwhile.callback(opt._driver.sync)  # Lets go of the parameters, if torch is set to swap them.
        module = _module_to_save(opt.module if opt else source, model, loss, example)
        lacking = left_by_model(module if model is None else model)
        if opt is not None:
            if scheduler is not None:
                steps = _steps_under(opt, scheduler)
                meanwhile.enter_context(carrying.carried(scheduler, opt._driver.mirrors, steps))
            lacking += left_by_optimizer(opt, [] if scheduler is None else carrying.tree(scheduler))
        if lacking and not leave_python:
            raise ValueError(
                f"an artifact holds no Python, so this one would lack {'; and '.join(lacking)}. "
                "To save it all the same, pass leave_python=True"
            )
        if isinstance(path, str | os.PathLike):
            _write(module, Path(path))
        else:
            _write_to_stream(module, path)


def _verify(file: str | IO[bytes], name: str) -> None:
    try:
        record = damaged_record(file)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise ValueError(f"cannot load {name}: it is cut short, or not a PyTorch file") from None
    if record is not None:
        raise ValueError(f"cannot load {name}: it is damaged: its record {record} fails its checksum")


def _read(path: File, map_location: Any) -> jit.ScriptModule:
    if isinstance(path, str | os.PathLike):
        path = name = os.fspath(path)
        _verify(path, name)
    else:
        name = getattr(path, "name", "the file")
        # torch reads a stream to its end anyway, and it may not be seekable.
        path = io.BytesIO(path.read())
        _verify(path, name)
        path.seek(0)
    if map_location is not None:
        torch.empty(0, device=map_location)
    try:
        module: jit.ScriptModule = jit.load(path, map_location=map_location)
    except (RuntimeError, UnicodeDecodeError) as error:
        if "constants.pkl" in str(error):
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


def _attach(engine: Any, kernel: str) -> bool:
    """Asking for "native" lets a part whose rule has no such kernel stay portable, if another has one."""
    sources, params, lacking, native = sources_of(engine), engine.params(), [], False
    for source in sources:
        try:
            native |= kernels.attach(
                source, source.module._c, params, kernel, needs_cuda_kernel(engine), announce=False
            )
        except BuildError as error:
            if not isinstance(error.__context__, NoKernel):
                raise
            lacking.append(error)
    if len(lacking) == len(sources):
        raise lacking[0]
    return native


@torch.inference_mode(False)  # Tensors made in inference mode could not be stepped outside it.
def load(
    path: File, kernel: str = "auto", map_location: str | torch.device | None = None
) -> jit.ScriptModule:
    """Loads an artifact and attaches the native kernel. An artifact is code: load only those you trust."""
    kernels.requested(kernel)
    module = _read(path, map_location)
    engine = engine_of(module)
    native = _attach(engine, kernel)
    for owner in lock_owners(engine):
        _forks.guard(owner)
        if native:
            kernels.attach_mutex(owner._c)
    return module
