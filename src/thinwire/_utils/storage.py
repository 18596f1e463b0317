"""Places to write to, writing a file so that it is either whole or untouched, and running out of room."""

import errno
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from thinwire._utils.errors import StorageError, ThinwireError
from thinwire._utils.text import printable

AnyPath = str | os.PathLike[str]
DEVICES = "/dev"
OUT_OF_MEMORY = "out of memory; a fit needs room for its rows and tens of numbers for each coefficient"
# What the system, the loader of libraries and Python's threads say instead of raising MemoryError.
SIGNS_OF_NO_MEMORY = (
    "failed to map segment",
    "cannot map zero-fill pages",
    "Cannot allocate memory",
    "can't start new thread",
)


def explained(error: BaseException) -> BaseException:
    """A full disk or a lack of memory as an error that needs no traceback, wherever it arose; any other as it is."""
    cause: BaseException | None = None if isinstance(error, ThinwireError) else error
    while cause is not None:
        number = getattr(cause, "errno", None)
        if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            file = getattr(cause, "filename", None) or "a file"
            return StorageError(f"cannot write {file}: {os.strerror(number)}")
        if isinstance(cause, MemoryError) or any(sign in str(cause) for sign in SIGNS_OF_NO_MEMORY):
            return ThinwireError(OUT_OF_MEMORY)
        cause = cause.__cause__ or cause.__context__
    return error


def error_text(error: BaseException) -> str:
    """For a terminal. Further lines are indented, so that none can pass for a message of its own."""
    return "\n  ".join(map(printable, str(error).split("\n")))


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    with replacing(path, mode) as file:
        file.write(content)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """A new file, which takes the place of `path` once it is whole."""
    _check_replaceable(path)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):  # on a read-only disk, even where there is no such file
            partial.unlink()


def check_writable(path: Path) -> None:
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise StorageError(f"cannot write {path}: it must be a file in a writable folder")
    _check_replaceable(path)


def _check_replaceable(path: Path) -> None:
    """Renaming a file over a device or a pipe would destroy it. /dev/stdout may lead to a file, but is a link."""
    if (os.path.exists(path) and not os.path.isfile(path)) or os.path.realpath(path.parent) == DEVICES:
        raise StorageError(f"cannot write {path}: it must be an ordinary file, not a folder, a device or a pipe")


def make_folder(folder: AnyPath) -> Path:
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(folder)):
        raise StorageError(f"cannot use {folder}: this must be a folder on a disk, not a URL")
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cannot make the folder {folder}: {error.strerror}") from error
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        raise StorageError(f"cannot use the folder {folder}: it is not writable")
    return Path(folder)
