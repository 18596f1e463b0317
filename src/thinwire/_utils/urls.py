"""Files in object stores and on servers, with the few methods of `Path` that readers use."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO, Any
from urllib.parse import urlsplit

from thinwire._utils.errors import InputError, require

ARROW_SCHEMES = {"s3", "gs", "gcs", "abfs", "abfss", "hdfs", "viewfs", "file"}  # fsspec has the others
ALIASES = {"s3a": "s3", "s3n": "s3"}  # as Spark spells them
WEB = {"http", "https"}  # where a URL is one file, and its query is part of its name


@dataclass(frozen=True, order=True)
class Url:
    """It prints without the user, the password and the query, which may hold secrets."""

    origin: str  # the scheme and the host, or the bucket
    place: PurePosixPath  # from there
    filesystem: Any = field(compare=False, repr=False)
    root: str = field(compare=False, repr=False)  # what the filesystem calls the origin
    whole: str | None = field(default=None, repr=False)  # what it calls a web page
    is_listed: bool = field(default=False, compare=False)  # so known to be a file

    @classmethod
    def parse(cls, text: str) -> "Url":
        from pyarrow import fs

        parts = urlsplit(text)
        scheme, origin = ALIASES.get(parts.scheme, parts.scheme), f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        place = PurePosixPath("/", parts.path.lstrip("/"))
        try:
            if scheme in ARROW_SCHEMES:  # Arrow would decode the % of a key, and refuse its spaces
                filesystem, root = fs.FileSystem.from_uri(f"{scheme}://{parts.netloc}/?{parts.query}".rstrip("?"))
                return cls(origin, place, filesystem, root.rstrip("/"))
            other, path = require("fsspec", "urls").url_to_fs(text)
        except InputError:
            raise
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"{origin}{place}: cannot be opened: {str(error).replace(text, 'it')[:300]}") from None
        filesystem, root = fs.PyFileSystem(fs.FSSpecHandler(other)), path.rstrip("/").removesuffix(str(place))
        return cls(origin, place, filesystem, root, *((path, True) if scheme in WEB else ()))

    def __str__(self) -> str:
        return f"{self.origin}{self.place}"

    __fspath__ = __str__

    name = property(lambda self: self.place.name)
    suffix = property(lambda self: self.place.suffix)
    parts = property(lambda self: self.place.parts)
    parent = property(lambda self: self._at(self.place.parent))
    parents = property(lambda self: list(map(self._at, self.place.parents)))

    def with_suffix(self, suffix: str) -> "Url":
        return self._at(self.place.with_suffix(suffix))

    def with_name(self, name: str) -> "Url":
        return self._at(self.place.with_name(name))

    def resolve(self) -> "Url":
        return self

    absolute = resolve

    def exists(self) -> bool:
        return self._kind != "NotFound"

    def is_file(self) -> bool:
        return self._kind == "File"

    def is_dir(self) -> bool:
        return self._kind == "Directory"

    def files(self, recursive: bool = True) -> Iterator["Url"]:
        """Those in this folder, from one listing."""
        from pyarrow.fs import FileSelector

        for found in self._ask(FileSelector(self._key, allow_not_found=True, recursive=recursive)):
            if found.is_file:
                yield replace(self._at(PurePosixPath("/", found.path.removeprefix(self.root))), is_listed=True)

    def glob(self, pattern: str) -> list["Url"]:
        """Only the last name may have a wildcard. What the user may not list is taken to be absent."""
        found = self._at(self.place / pattern)
        if self.origin.partition(":")[0] in WEB:  # which has no folders
            return []
        try:
            if "*" in pattern:
                return [file for file in found.parent.files(False) if file.place.match(pattern)]
            return [found] * found.exists()
        except InputError:
            return []

    def open(self, mode: str = "rb") -> Any:
        """For bytes: "rb" or "wb"."""
        try:
            if self.whole and mode == "rb":
                return self._download()
            opens = self.filesystem.open_input_file if mode == "rb" else self.filesystem.open_output_stream
            return opens(self._key, **{} if mode == "rb" else {"compression": None})
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def _download(self) -> IO[bytes]:
        """Not every web server can start in the middle of a file."""
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            with self.filesystem.handler.fs.open(self.whole, block_size=0) as page:
                shutil.copyfileobj(page, copy)
        except Exception as error:
            copy.close()
            reason = getattr(error.__cause__ or error, "message", None) or type(error.__cause__ or error).__name__
            raise InputError(f"{self}: cannot be read: {reason}") from None  # its own text has the query
        copy.seek(0)
        return copy

    @property
    def _key(self) -> str:
        return self.whole or f"{self.root}{self.place}".rstrip("/")

    def _at(self, place: PurePosixPath) -> "Url":
        return Url(self.origin, place, self.filesystem, self.root)

    @cached_property
    def _kind(self) -> str:
        return "File" if self.is_listed else str(self._ask(self._key).type.name)

    def _ask(self, question: Any) -> Any:
        try:
            return self.filesystem.get_file_info(question)
        except OSError as error:
            raise InputError(f"{self}: cannot be read: {str(error)[:300]}") from error
