"""Live progress on stderr."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba.core import event

from thinwire._utils.errors import DataWarning
from thinwire._utils.text import byte_size, printable
from thinwire.methods.driver import Callback, Progress
from thinwire.protocols.run import Run


class _CompileNotice(event.Listener):
    """Says once why the first run is slow."""

    said = False

    def on_start(self, _: Any) -> None:
        if not self.said:
            self.said = True
            print("compiling kernels, which happens once for each kind of job", file=sys.stderr, flush=True)

    def on_end(self, _: Any) -> None:
        pass


class _Notices(logging.Handler):
    """Prints what the library logs, such as a site's arrival."""

    def emit(self, record: logging.LogRecord) -> None:
        print("\r\x1b[K" * sys.stderr.isatty() + printable(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def live_progress(shown: bool = True) -> Iterator[Callback | None]:
    """A callback that keeps one line up to date on a terminal, and elsewhere prints a line now and then."""
    if not shown:
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # the process that speaks has them too
            yield None
        return
    terminal = sys.stderr.isatty()
    interval, due = (0.1 if terminal else 2.0), 0.0

    def show(run: Run, progress: Progress) -> None:
        nonlocal due
        if time.monotonic() < due or not (progress.history or not run.network.is_coordinator):
            return
        due, ledger = time.monotonic() + interval, run.network.ledger
        line = f"round {ledger.rounds:,}"
        if run.network.is_coordinator:
            line += f"  objective {progress.users_objective:.8g}  {byte_size(ledger.bytes_per_link)} per link"
            line += "" if progress.gap is None else f"  gap {progress.gap:.1e}"
        print(f"\r\x1b[K{line}" if terminal else line, end="" if terminal else "\n", file=sys.stderr, flush=True)

    log, notices = logging.getLogger("thinwire"), _Notices()
    log.setLevel(logging.INFO)
    log.addHandler(notices)
    try:
        with event.install_listener("numba:compile", _CompileNotice()), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning(f"thinwire: warning: {message}")
            yield show
    finally:
        log.removeHandler(notices)
        if terminal and due:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
