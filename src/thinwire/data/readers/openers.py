"""Open a data file whether or not it is compressed."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, AnyStr

from thinwire._utils.errors import InputError

OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\x00": lzma.open}


def open_data(path: Path, encoding: str | None = None) -> IO[Any]:
    """As text if there is an `encoding`. Compression is told by the first bytes rather than the name."""
    with open(path, "rb") as file:
        start = file.read(6)
    opens = next((opens for magic, opens in OPENERS.items() if start.startswith(magic)), open)
    return opens(path, "rt" if encoding else "rb", encoding=encoding)


def rest_of_line(file: IO[AnyStr], path: Path, limit: int) -> AnyStr:
    """`file.readline()`, but a small compressed file cannot fill the memory with one line."""
    line = file.readline(limit + 1)
    if len(line) > limit:
        raise InputError(f"{path}: a line is longer than {limit:,} characters, the limit")
    return line
