"""Turning Ctrl-C, SIGTERM and SIGUSR1 into a request to stop between two steps."""

import signal
import threading
import time
from typing import Any, Self

from thinwire._utils.errors import ThinwireError

ECHO_SECONDS = 1.0  # a launcher may repeat a signal that the terminal has sent already


class Interrupted(ThinwireError):
    """A signal ended the work where it had no model to give."""

    status = 130


class Interrupts:
    """While `deferred`, a first signal only sets `asked`. Any other signal raises `Interrupted` at once.

    Python delivers signals to the main thread alone; in other threads this does nothing.
    """

    def __init__(self) -> None:
        self.deferred = self.asked = False
        self._asked_at = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # Open MPI's launcher follows those two with SIGKILL, but only passes this one on.
            if hasattr(signal, "SIGUSR1") and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
                numbers.append(signal.SIGUSR1)
            self._handlers = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, *_: object) -> None:
        if not self.asked:
            self.asked, self._asked_at = True, time.monotonic()
        if not self.deferred or time.monotonic() > self._asked_at + ECHO_SECONDS:
            raise Interrupted("interrupted before a model could be written")
