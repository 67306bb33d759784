"""Replaces a file whole or not at all. cpp/embed/atomic_file.cpp does the same."""

import contextlib
import errno
import functools
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO


def _inherit_rights(descriptor: int, old: os.stat_result) -> None:
    mode = stat.S_IMODE(old.st_mode)
    try:
        os.fchown(descriptor, -1, old.st_gid)
    except OSError:
        # Only a member can give a file to a group. The old group's rights must not pass to ours.
        mode = mode & ~0o070 | (mode & 0o007) << 3
    os.fchmod(descriptor, mode)


def _flush_folder(folder: Path) -> None:
    """A new name lasts only once its folder is flushed too. Not every file system can do that."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file, to write and to read, that becomes `path` if the block ends with no exception."""
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    old = path.stat() if path.exists() else None
    try:
        with open(partial, "x+b", opener=functools.partial(os.open, mode=0o600 if old else 0o666)) as file:
            yield file
            file.flush()
            if old and os.name == "posix":
                _inherit_rights(file.fileno(), old)
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()
    _flush_folder(path.parent)
