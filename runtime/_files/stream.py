"""Writes a large script module to a file without a copy of it in memory.

torch offers a whole copy or a file name. Given a name, it aborts the process if a write fails, as on a full
disk. So it is given a pipe that always takes all. It holds the GIL meanwhile, which is why a process, not a
thread, is at the other end.
"""

import os
import re
import subprocess
import sys
import tempfile
from typing import IO, Any, cast

import torch
from torch import Tensor

from scriptoptim.scripted import jit

# Less than this is copied in memory sooner than a process starts.
_WORTH_STREAMING = 8 * 2**20
# An entry of a zip's directory whose size is 0.
_EMPTY_RECORD = re.compile(rb"PK\x01\x02.{20}\0{4}", re.DOTALL)

# Copies the pipe to a descriptor, and exits with the errno of the first write that failed. A signal for the
# whole job must not end it while its parent, which may handle that signal, is still writing.
_COPIER = """\
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
os.write(1, b"!")
status = 0
with open(sys.argv[1], "rb", buffering=0) as pipe:
    while chunk := pipe.read(1 << 20):
        try:
            while chunk and not status:
                chunk = chunk[os.write(int(sys.argv[2]), chunk) :]
        except OSError as error:
            status = error.errno
sys.exit(status)
"""


class _Tail:
    """A file that keeps what it is given only once `kept` is a list."""

    kept: list[bytes] | None = None

    def write(self, chunk: memoryview) -> None:
        if self.kept is not None:
            self.kept.append(bytes(chunk))


def _fits_a_pipe(module: jit.ScriptModule, tensors: list[Tensor]) -> bool:
    """torch seeks over an empty storage, which in a pipe is a failed write."""
    for tensor in tensors:
        if tensor.layout == torch.strided and tensor.numel() == 0:
            storage = tensor.untyped_storage()
            if storage.nbytes() == 0 and storage.resizable():
                storage.resize_(tensor.element_size())
    # Others may hide in attributes and constants. torch.package's serializer meets them all.
    tail, bindings = _Tail(), cast(Any, torch._C)
    writer = bindings.PyTorchFileWriter(tail, False, 64)  # With no checksums, no tensor is read.
    bindings.ScriptModuleSerializer(writer).serialize(module._c, 0)
    tail.kept = []
    writer.write_end_of_file()
    return not _EMPTY_RECORD.search(b"".join(tail.kept))


def write_module(module: jit.ScriptModule, tensors: list[Tensor], file: IO[bytes]) -> None:
    """`tensors` are those of the module that the caller knows of, and `file` is a new file on a disk."""
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    if size >= _WORTH_STREAMING and os.name == "posix" and _fits_a_pipe(module, tensors):
        _write_through_pipe(module, file)
    else:
        file.write(module.save_to_buffer())


def _write_through_pipe(module: jit.ScriptModule, file: IO[bytes]) -> None:
    with tempfile.TemporaryDirectory(prefix="scriptoptim-") as folder:
        # torch calls the folder in the zip after the file, and this is its name for that of a buffer.
        pipe = os.path.join(folder, "archive")
        os.mkfifo(pipe)
        command = [sys.executable, "-I", "-S", "-c", _COPIER, pipe, str(file.fileno())]
        with subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            pass_fds=[file.fileno()],
            start_new_session=True,
        ) as copier:
            try:
                if copier.stdout is None or copier.stdout.read(1) != b"!":
                    raise RuntimeError(f"cannot save the artifact: {sys.executable} did not start as Python")
                module._c.save(pipe)
            except BaseException:
                copier.kill()
                raise
    if copier.returncode != 0:
        raise OSError(copier.returncode, os.strerror(copier.returncode))
