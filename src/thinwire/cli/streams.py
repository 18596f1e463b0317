"""Standard output and standard error that may be full or closed."""

import io
import os
import sys
from typing import Any, TextIO

from thinwire._utils.errors import StorageError


class _Stream(io.FileIO):
    """Drops all that follows a failed write, so that Python does not report it again as it exits."""

    is_essential = has_failed = False

    def write(self, content: Any) -> int:
        try:
            return len(content) if self.has_failed else super().write(content)
        except OSError as error:
            self.has_failed = True
            if not self.is_essential:
                return len(content)
            if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has all that it wants
                sys.exit(1)
            raise StorageError(f"cannot write the output: {error.strerror}") from error


def output() -> TextIO:
    """A failed write ends the command with a message."""
    return _guarded(sys.stdout, is_essential=True)


def diagnostics() -> TextIO:
    """A failed write is ignored: a full log must not cost a fit its result."""
    return _guarded(sys.stderr, is_essential=False)


def _guarded(stream: Any, is_essential: bool) -> Any:
    if stream is None:  # closed before the command began
        return open(os.devnull, "w")
    if stream not in (sys.__stdout__, sys.__stderr__) or os.name != "posix":  # replaced, or a Windows console
        return stream
    raw = _Stream(stream.fileno(), "w", closefd=False)
    raw.is_essential = is_essential
    by_line = stream.line_buffering or stream.write_through
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, stream.errors, line_buffering=by_line)
