"""Starting MPI, and the MPI engine. Messages are byte buffers; nothing is pickled."""

import os
import stat
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from thinwire._utils import jit
from thinwire._utils.errors import InputError, ThinwireError, require
from thinwire._utils.storage import error_text, explained
from thinwire.network.engine import NOT_YET, STOP, Engine
from thinwire.network.launcher import FIT_ALONE, PMI, PMIX, Launch, launch

CONFERENCE_SECONDS, CONFERENCE_STEPS = 0.02, 32  # ranks confer after about this long, or at most this many steps
PIECE_BYTES = 2**30  # the most in one call: before MPI 4, which Open MPI 5 lacks, counts and offsets have 31 bits
_IN_USE = threading.RLock()


def launched() -> bool:
    """Whether mpiexec or srun started this process as one of several."""
    job = launch()
    if job.size is not None or job.rank:
        return job.size != 1 or job.rank > 0
    try:  # only MPI can count this job. If it cannot start, any other rank refuses, and so ends the job
        _library()
    except InputError:
        return False
    return bool(world().size > 1)


@cache
def _library() -> Any:
    """mpi4py's MPI module, started. What the library itself would answer with a crash is refused first."""
    job = launch()
    if job.neighbours >= max(2, len(jit.usable_cores())):
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")  # waiting ranks must not starve working ones
    try:
        mpi4py = require("mpi4py", "mpi")
        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc(initialize=False, finalize=True)
        library = require("mpi4py.MPI", "mpi")
    except (InputError, RuntimeError) as error:  # the second means that mpi4py has found no MPI library
        if job.size == 1 and isinstance(error, InputError):
            raise
        advice = job._replace(protocol=PMI).advice() if job.size == 1 else job.advice()
        raise InputError(f"this job needs mpi4py and an MPI library, and one is missing. {advice}") from error
    if not library.Is_initialized():
        build = library.Get_library_version()
        if job.protocol == PMIX and "MPICH configure:" in build and "pmix" not in build.lower():
            raise InputError(f"the installed MPI is an MPICH without PMIx, so it cannot join this job. {job.advice()}")
        if job.protocol == PMI and not _reaches_launcher():
            raise InputError(f"this process was started by a rank of an MPI job, and cannot join it. {FIT_ALONE}")
        library.Init_thread()
    return library


def _reaches_launcher() -> bool:
    """A PMI launcher hands each rank a socket, which the rank's own children seldom inherit."""
    try:
        return "PMI_FD" not in os.environ or stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode)
    except (OSError, ValueError):
        return False


@cache
def world() -> Any:
    """A duplicate of the world's communicator, on which no message of the user's can be taken for one of ours."""
    library, job = _library(), launch()
    size = library.COMM_WORLD.size
    if job != Launch() and (job.size not in (None, size) or job.rank >= size):  # an unknown launcher is trusted
        raise InputError(
            f"the launcher started {job.size or 'several'} processes, but {library.get_vendor()[0]} sees {size}, "
            f"so they would not fit one model together. {job.advice()}"
        )
    _share_cores(duplicate := library.COMM_WORLD.Dup())
    return duplicate


def _share_cores(world: Any) -> None:
    """Each core counts in equal parts for the ranks that may run on it."""
    machine, own = world.Split_type(_library().COMM_TYPE_SHARED), list(jit.usable_cores())
    highest = np.array([max(own)], np.int64)
    machine.Allreduce(_library().IN_PLACE, highest, _library().MAX)
    users = np.bincount(own, minlength=highest[0] + 1).astype(np.int64)
    machine.Allreduce(_library().IN_PLACE, users)
    machine.Free()
    jit.limit_threads(max(1, int(np.sum(1 / users[own]) + 1e-9)))


@contextmanager
def abort_on_error() -> Iterator[None]:
    """End every rank when this one fails: the others would wait for it for ever. A lone rank just raises."""
    rank, ranks = world().rank, world().size
    try:
        if not _IN_USE.acquire(blocking=False):
            raise InputError('ranks cannot run two fits at once; in threads, give engine="local"')
        try:
            yield
        finally:
            _IN_USE.release()
    except BaseException as raised:
        if ranks == 1:
            raise
        error = explained(raised)
        if rank:
            time.sleep(1 + rank / ranks)  # when all ranks fail alike, only the first reports it
        with suppress(OSError, MemoryError):
            report = f": {error_text(error)}" if isinstance(error, ThinwireError) else ""
            report = report or f" failed:\n{traceback.format_exc()}"
            print(f"thinwire: rank {rank}{report}", file=sys.stderr, flush=True)
        time.sleep(0.1)  # lets the launcher forward the message
        status = error.status if isinstance(error, ThinwireError) else 1
        _library().COMM_WORLD.Abort(status)
        os._exit(status)  # MPICH's abort can return before the launcher has ended this rank


def _join(messages: Sequence[bytes]) -> bytes:
    return b"".join([np.array([len(messages), *map(len, messages)], np.int64).tobytes(), *messages])


def _split(buffer: bytes | bytearray) -> list[bytes]:
    count = int(np.frombuffer(buffer, np.int64, 1)[0])
    ends = 8 * (count + 1) + np.cumsum([0, *np.frombuffer(buffer, np.int64, count, 8)])
    return [bytes(memoryview(buffer)[start:end]) for start, end in pairwise(ends)]


def _pieces(buffer: Any) -> list[memoryview]:
    """Views that fit one call each. The last is shorter than the others, if need be empty, and so marks the end."""
    view = memoryview(buffer)
    return [view[start : start + PIECE_BYTES] for start in range(0, len(view) + 1, PIECE_BYTES)]


class MpiEngine(Engine):
    """One process per rank, each with its own nodes."""

    def __init__(self, local_names: Sequence[str]) -> None:
        self._world = world()
        self.rank = self._world.rank
        counts = np.empty(self._world.size, np.int64)
        self._world.Allgather(np.array([len(local_names)], np.int64), counts)
        self.counts = counts.tolist()
        names = self.gather([name.encode(errors="replace") for name in local_names])
        super().__init__(self.counts, self.rank, [name.decode() for name in names or ()])
        self._spacing, self._steps, self._conferred = 1, 0, time.monotonic()

    def gather(self, messages: list[bytes]) -> list[bytes] | None:
        if self.rank:
            for piece in _pieces(_join(messages)):
                self._world.Send(piece, 0)
            return None
        return messages + [message for rank in range(1, len(self.counts)) for message in self._receive(rank)]

    def gather_rows(self, rows: np.ndarray) -> np.ndarray | None:
        if self.nodes * rows.shape[1] > PIECE_BYTES:
            return self._gather_rows_in_pieces(rows)
        if self.rank:
            self._world.Gatherv(rows, None)
            return None
        everyone = np.empty((self.nodes, rows.shape[1]), np.uint8)
        self._world.Gatherv(rows, (everyone, [count * rows.shape[1] for count in self.counts]))
        return everyone

    def broadcast(self, message: bytes | None) -> bytes:
        length = np.array([len(message or b"")], np.int64)
        self._world.Bcast(length)
        buffer = bytearray(message or int(length[0]))
        for piece in _pieces(buffer):
            self._world.Bcast(piece)
        return bytes(buffer)

    def swap(self, outgoing: dict[int, list[bytes]], sources: Sequence[int]) -> dict[int, list[bytes]]:
        sends = [self._world.Isend(piece, rank) for rank, sent in outgoing.items() for piece in _pieces(_join(sent))]
        incoming = {rank: self._receive(rank) for rank in sources}
        _library().Request.Waitall(sends)
        return incoming

    def confer(self) -> int:
        self._steps += 1
        if self._steps < self._spacing:
            return NOT_YET
        union = np.array([self.flags & STOP, self.flags & NOT_YET, time.monotonic() - self._conferred])
        self._world.Allreduce(_library().IN_PLACE, union, _library().MAX)
        fitting = int(self._steps * CONFERENCE_SECONDS / max(union[2], 1e-9))
        self._spacing = min(fitting, 2 * self._steps, CONFERENCE_STEPS)
        self._steps, self._conferred = 0, time.monotonic()
        return int(union[0] + union[1])

    def barrier(self) -> None:
        self._world.Barrier()

    def _gather_rows_in_pieces(self, rows: np.ndarray) -> np.ndarray | None:
        if self.rank:
            for piece in _pieces(rows.ravel()):
                self._world.Send(piece, 0)
            return None
        everyone = np.empty((self.nodes, rows.shape[1]), np.uint8)
        own, *others = np.split(everyone, np.cumsum(self.counts[:-1]))
        own[:] = rows
        for rank, block in enumerate(others, 1):
            for piece in _pieces(block.ravel()):
                self._world.Recv(piece, rank)
        return everyone

    def _receive(self, rank: int) -> list[bytes]:
        status = _library().Status()
        pieces: list[bytearray] = []
        while not pieces or len(pieces[-1]) == PIECE_BYTES:
            pending = self._world.Mprobe(rank, status=status)
            pieces.append(bytearray(status.Get_count()))
            pending.Recv(pieces[-1])
        return _split(pieces[0] if len(pieces) == 1 else b"".join(pieces))
