"""Writing a file so that it is either whole or untouched."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from thinwire.errors import InputError


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def check_writable(path: Path, inputs: Sequence[Path] = ()) -> None:
    """Fail before a fit, not after it, and never at the cost of an input."""
    if path.resolve() in map(Path.resolve, inputs):
        raise InputError(f"cannot write {path}: it is one of the input files")
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"cannot write {path}: it must be a file in a writable folder")
