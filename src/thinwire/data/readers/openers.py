"""Open a data file, here or at a URL, whether or not it is compressed."""

import bz2
import gzip
import io
import lzma
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, AnyStr, TypeAlias

from thinwire._utils.errors import InputError, StorageError
from thinwire._utils.storage import AnyPath, write_atomically
from thinwire._utils.urls import Url

OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\x00": lzma.open}
SCHEME = re.compile(r"[A-Za-z][\w+.-]+://")
SHORTENED = re.compile(r"^((?:s3a?|gs|abfss?):)/(?!/)")  # what `Path` has made of a store's URL
REQUEST_BYTES = 1 << 22  # of text, fetched from a URL at a time

Location: TypeAlias = Path | Url


def as_path(given: AnyPath) -> Location:
    """What a user has named."""
    if isinstance(given, Url):
        return given
    text = SHORTENED.sub(r"\1//", os.fspath(given))
    return Url.parse(text) if SCHEME.match(text) else Path(text)


def write_file(given: AnyPath, content: bytes) -> None:
    """The file is either whole or untouched. A store shows an object only once it is complete."""
    if isinstance(path := as_path(given), Path):
        return write_atomically(path, content)
    try:
        with path.open("wb") as file:
            file.write(content)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def open_data(path: Location, encoding: str | None = None) -> Iterator[IO[Any]]:
    """As text if there is an `encoding`. Compression is told by the first bytes rather than the name."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        start = file.read(6)
        file.seek(0)
        opens = next((opens for magic, opens in OPENERS.items() if start.startswith(magic)), None)
        if isinstance(path, Url) and (opens or encoding or not start.startswith((b"PAR1", b"ARROW1"))):
            file = stack.enter_context(io.BufferedReader(file, REQUEST_BYTES))
        if opens:
            file = stack.enter_context(opens(file))
        yield stack.enter_context(io.TextIOWrapper(file, encoding)) if encoding else file


def rest_of_line(file: IO[AnyStr], path: Location, limit: int) -> AnyStr:
    """`file.readline()`, but a small compressed file cannot fill the memory with one line."""
    line = file.readline(limit + 1)
    if len(line) > limit:
        raise InputError(f"{path}: a line is longer than {limit:,} characters, the limit")
    return line
