"""Replaces a file whole or not at all.

cpp/embed/atomic_file.cpp does the same, under the same name and lock.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_POSIX = os.name == "posix"
_FLAGS = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW" if _POSIX else "O_BINARY")


def _let_go(file: IO[bytes]) -> None:
    """Windows cannot rename or remove an open file. Elsewhere it stays open, to hold its lock."""
    if not _POSIX:
        file.close()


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


def _open_partial(partial: Path, mode: int) -> IO[bytes]:
    """The name is fixed, so that a killed writer leaves one file, which the next removes.

    A lock keeps writers apart.
    """
    while True:
        file = os.fdopen(os.open(partial, _FLAGS, mode), "r+b")
        if _POSIX:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        held = os.fstat(file.fileno())
        # The writer that held the lock may have renamed or removed this file.
        if partial.exists() and os.path.samestat(held, partial.stat()):
            if held.st_size == 0:
                return file
            _let_go(file)
            partial.unlink()  # What a killed writer has left may be open to other readers.
        file.close()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file, to write and to read, that becomes `path` if the block ends with no exception."""
    path = Path(os.path.realpath(path))
    partial = path.with_name(os.fsdecode(b"." + os.fsencode(path.name)[:200] + b".partial"))
    old = path.stat() if path.exists() else None
    if old and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    with _open_partial(partial, 0o600 if old else 0o666) as file:
        try:
            yield file
            file.flush()
            if old and _POSIX:
                _inherit_rights(file.fileno(), old)
            os.fsync(file.fileno())
            _let_go(file)
            partial.replace(path)
        except BaseException:
            _let_go(file)
            partial.unlink(missing_ok=True)
            raise
    _flush_folder(path.parent)
