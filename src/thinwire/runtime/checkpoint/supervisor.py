"""When to save and when to stop. The clock and signals only set control flags; all processes act on their union."""

import time
from collections.abc import Mapping
from typing import Any

from thinwire._utils.interrupts import Interrupts
from thinwire.methods import Method
from thinwire.methods.driver import Progress
from thinwire.network.engine import NOT_YET, STOP, Engine
from thinwire.protocols.run import Run
from thinwire.runtime.checkpoint.identity import Subject
from thinwire.runtime.checkpoint.journal import Journal
from thinwire.runtime.checkpoint.store import Folder

SAVE_SECONDS = 1.0  # between saves,
SAVE_SHARE = 0.05  # unless saving would take more than this share of the time


def supervise(job: Subject, folder: Folder | None, interrupts: Interrupts) -> None:
    """Let `interrupts` end the job's solves, and keep checkpoints of them if there is a `folder`."""
    journal = None if folder is None else Journal(job, folder)
    job.network.supervisor = Supervisor(job.network.engine, journal, interrupts)


def declare(job: Subject, plan: Mapping[str, Any]) -> None:
    """Name the settings, beyond the job's own, that decide which solves will follow. A checkpoint must match them."""
    if isinstance(supervisor := job.network.supervisor, Supervisor) and supervisor.journal is not None:
        supervisor.journal.plan = plan


class Supervisor:
    """Only what an unbroken run would have passed through is saved.

    A job's first solve, which for a fit is the only one, is also saved at its end, or at the last step that a higher
    round limit would have left the same.
    """

    def __init__(self, engine: Engine, journal: Journal | None, interrupts: Interrupts) -> None:
        self._engine, self.journal, self._interrupts = engine, journal, interrupts
        self._due = time.monotonic() + SAVE_SECONDS
        self._stopping = False
        self._resumable = False  # whether the solve under way may still be saved

    def enter(self, run: Run, progress: Progress, max_rounds: int, method: Method[Any]) -> int:
        self._interrupts.deferred = True
        self._resumable = self.journal is not None and not self._stopping
        return max_rounds if self.journal is None else self.journal.enter(run, progress, max_rounds, method)

    def pause(self, progress: Progress, near_limit: bool) -> bool:
        self._wish()
        flags = self._engine.confer()
        if flags == NOT_YET and not near_limit:
            return self._stopping
        self._stopping |= bool(flags & STOP)
        if self._stopping or (near_limit and self.journal is not None and self.journal.is_first_solve):
            self.suspend(progress)
        elif not flags & NOT_YET:
            self._save(progress)
        return self._stopping

    def suspend(self, progress: Progress) -> None:
        if self._resumable:
            self._engine.barrier()
            self._save(progress)
            self._resumable = False

    def leave(self, progress: Progress) -> None:
        if self.journal is not None:
            if self.journal.is_first_solve:
                self.suspend(progress)
            self.journal.leave(progress)

    def _save(self, progress: Progress) -> None:
        if self.journal is not None and self._resumable:
            started = time.monotonic()
            self.journal.save(progress)
            self._due = started + max(SAVE_SECONDS, (time.monotonic() - started) / SAVE_SHARE)
            self._wish()

    def _wish(self) -> None:
        is_due = self._resumable and time.monotonic() >= self._due
        self._engine.flags = (0 if is_due else NOT_YET) | (STOP if self._interrupts.asked else 0)
