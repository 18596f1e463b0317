"""When to save and when to stop. The clock and signals only set control flags; all processes act on their union."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from thinwire._utils.interrupts import Interrupts
from thinwire.methods import Method
from thinwire.methods.driver import Progress
from thinwire.network import Network
from thinwire.network.engine import NOT_YET, STOP, Engine
from thinwire.protocols.run import Run
from thinwire.runtime.checkpoint.identity import Subject
from thinwire.runtime.checkpoint.journal import Journal
from thinwire.runtime.checkpoint.store import Folder

log = logging.getLogger("thinwire")
SAVE_SECONDS = 1.0  # between saves,
SAVE_SHARE = 0.05  # unless saving would take more than this share of the time


def supervise(job: Subject, folder: Folder | None, interrupts: Interrupts) -> None:
    """Let `interrupts` end the job's solves, and keep checkpoints of them if there is a `folder`."""
    journal = None if folder is None else Journal(job, folder)
    job.network.supervisor = Supervisor(Control(job.network.engine, interrupts), journal)


def declare(job: Subject, plan: Mapping[str, Any]) -> None:
    """Name the settings, beyond the job's own, that decide which solves will follow. A checkpoint must match them."""
    if (journal := _journal(job)) is not None:
        journal.plan = plan


def is_in_turn(job: Subject) -> bool:
    """Whether the job resumes a checkpoint that has all solves one after another, and so must go on in that way."""
    return (journal := _journal(job)) is not None and journal.is_in_turn


def lend_interrupts(job: Subject, network: Network) -> None:
    """Let the signals that would end the job's solves end those on another network, of which nothing is saved."""
    if isinstance(supervisor := job.network.supervisor, Supervisor):
        network.supervisor = Supervisor(Control(network.engine, supervisor.control.interrupts), None)


def _journal(job: Subject) -> Journal | None:
    return supervisor.journal if isinstance(supervisor := job.network.supervisor, Supervisor) else None


class Control:
    """The decisions to stop and to save, which hold for all lanes of a job."""

    def __init__(self, engine: Engine, interrupts: Interrupts) -> None:
        self.engine, self.interrupts = engine, interrupts
        self.is_stopping = self.has_resumed = False
        self.resumable: set[Supervisor] = set()  # those whose solve under way may still be saved
        self.owing: set[Supervisor] = set()  # those that have yet to act on the last decision to save
        self._due = time.monotonic() + SAVE_SECONDS
        self._spent = 0.0  # on saves since that decision

    def confer(self) -> None:
        self.wish()
        flags = self.engine.confer()
        self.is_stopping |= bool(flags & STOP)
        if not flags & NOT_YET:
            self.owing, self._spent = set(self.resumable), 0.0

    def note_save(self, started: float) -> None:
        self._spent += time.monotonic() - started
        self._due = started + max(SAVE_SECONDS, self._spent / SAVE_SHARE)
        self.wish()

    def wish(self) -> None:
        """No process agrees to a save before it has made the last, so that all hold what the new one replaces."""
        is_due = self.resumable and not self.owing and time.monotonic() >= self._due
        self.engine.flags = (0 if is_due else NOT_YET) | (STOP if self.interrupts.asked else 0)


class Supervisor:
    """Only what an unbroken run would have passed through is saved. Each lane has a supervisor and files of its own.

    A job's first solve, which for a fit is the only one, is also saved at its end, or at the last step that a higher
    round limit would have left the same.
    """

    def __init__(self, control: Control, journal: Journal | None) -> None:
        self.control, self.journal = control, journal

    def fork(self, lane: Network) -> "Supervisor":
        """For a lane. This supervisor has no solve under way until the lanes have ended."""
        self._retire()
        return Supervisor(self.control, self.journal and self.journal.fork(lane))

    def close(self) -> None:
        """The lane's task has ended."""
        if self.journal is not None and self in self.control.resumable:
            self.control.engine.barrier()
            self.journal.save_ended()
        self._retire()

    def enter(self, run: Run, progress: Progress, max_rounds: int, method: Method[Any]) -> int:
        control = self.control
        control.interrupts.deferred = True
        if self.journal is None:
            return max_rounds
        max_rounds = self.journal.enter(run, progress, max_rounds, method)
        if run.network.resumed_from_round and not control.has_resumed:
            control.has_resumed = True
            log.info(f"resuming from round {run.network.resumed_from_round:,}")
        if control.is_stopping:
            self._retire()
        else:
            control.resumable.add(self)
        return max_rounds

    def pause(self, progress: Progress, near_limit: bool) -> bool:
        control = self.control
        control.confer()
        if control.is_stopping or (near_limit and self.journal is not None and self.journal.is_first_solve):
            self.suspend(progress)
        elif self in control.owing:
            self._save(progress)
        return control.is_stopping

    def suspend(self, progress: Progress) -> None:
        if self in self.control.resumable:
            self.control.engine.barrier()
            self._save(progress)
            self._retire()

    def leave(self, progress: Progress) -> None:
        if self.journal is not None:
            if self.journal.is_first_solve:
                self.suspend(progress)
            self.journal.leave(progress)

    def _save(self, progress: Progress) -> None:
        assert self.journal is not None
        started = time.monotonic()
        self.journal.save(progress)
        self.control.owing.discard(self)
        self.control.note_save(started)

    def _retire(self) -> None:
        self.control.resumable.discard(self)
        self.control.owing.discard(self)
