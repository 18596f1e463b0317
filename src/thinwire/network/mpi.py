"""The MPI engine. Messages are byte buffers; nothing is pickled."""

import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from thinwire.errors import ThinwireError, require
from thinwire.network.engine import NOT_YET, STOP, Engine
from thinwire.text import printable

CONFERENCE_SECONDS, CONFERENCE_STEPS = 0.02, 32  # ranks confer after about this long, or at most this many steps


def launched() -> bool:
    """Whether mpiexec or srun started this process as one of several."""
    size = os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE")
    return int(size) > 1 if size else "PMIX_RANK" in os.environ


@cache
def _mpi() -> Any:
    """Start MPI, sharing this machine's cores among its ranks."""
    neighbours = int(os.environ.get("MPI_LOCALNRANKS") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or 1)
    cores = os.cpu_count() or 1
    os.environ.setdefault("THINWIRE_THREADS", str(max(1, cores // neighbours)))
    if neighbours >= cores:
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")  # waiting ranks must not starve working ones
    return require("mpi4py.MPI", "mpi")


class Place(NamedTuple):
    """A process's place in its job."""

    rank: int = 0
    ranks: int = 1

    def share(self, count: int) -> range:
        """Its run of `count` things."""
        return range(self.rank * count // self.ranks, (self.rank + 1) * count // self.ranks)


ALONE = Place()


def place(under_mpi: bool) -> Place:
    return Place(_mpi().COMM_WORLD.rank, _mpi().COMM_WORLD.size) if under_mpi else ALONE


def is_first_rank() -> bool:
    """True also outside MPI."""
    return place(launched()).rank == 0


def abort_if_launched() -> AbstractContextManager[None]:
    return abort_on_error() if launched() else nullcontext()


@contextmanager
def abort_on_error() -> Iterator[None]:
    """End every rank when this one fails: the others would wait for it for ever."""
    world = _mpi().COMM_WORLD
    try:
        yield
    except BaseException as error:
        if world.rank:
            time.sleep(1 + world.rank / world.size)  # when all ranks fail alike, only the first reports it
        if isinstance(error, ThinwireError):
            print(f"thinwire: rank {world.rank}: {printable(str(error))}", file=sys.stderr, flush=True)
        else:
            print(f"thinwire: rank {world.rank} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        time.sleep(0.1)  # lets the launcher forward the message
        world.Abort(getattr(error, "status", 1))
        os._exit(getattr(error, "status", 1))  # MPICH's abort can return before the launcher has ended this rank


def _join(messages: Sequence[bytes]) -> bytes:
    return b"".join([np.array([len(messages), *map(len, messages)], np.int64).tobytes(), *messages])


def _split(buffer: bytes | bytearray) -> list[bytes]:
    count = int(np.frombuffer(buffer, np.int64, 1)[0])
    ends = 8 * (count + 1) + np.cumsum([0, *np.frombuffer(buffer, np.int64, count, 8)])
    return [bytes(buffer[start:end]) for start, end in pairwise(ends)]


class MpiEngine(Engine):
    """One process per rank, each with its own nodes."""

    def __init__(self, local_names: Sequence[str]) -> None:
        self._world = _mpi().COMM_WORLD
        self.rank = self._world.rank
        counts = np.empty(self._world.size, np.int64)
        self._world.Allgather(np.array([len(local_names)], np.int64), counts)
        self.counts = counts.tolist()
        names = self.gather([name.encode(errors="replace") for name in local_names])
        super().__init__(self.counts, self.rank, [name.decode() for name in names or ()])
        self._spacing, self._steps, self._conferred = 1, 0, time.monotonic()

    def gather(self, messages: list[bytes]) -> list[bytes] | None:
        if self.rank:
            self._world.Send(_join(messages), 0)
            return None
        return messages + [message for rank in range(1, len(self.counts)) for message in self._receive(rank)]

    def gather_rows(self, rows: np.ndarray) -> np.ndarray | None:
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
        self._world.Bcast(buffer)
        return bytes(buffer)

    def swap(self, outgoing: dict[int, list[bytes]], sources: Sequence[int]) -> dict[int, list[bytes]]:
        sends = [self._world.Isend(_join(messages), rank) for rank, messages in outgoing.items()]
        incoming = {rank: self._receive(rank) for rank in sources}
        _mpi().Request.Waitall(sends)
        return incoming

    def confer(self) -> int:
        self._steps += 1
        if self._steps < self._spacing:
            return NOT_YET
        union = np.array([self.wishes & STOP, self.wishes & NOT_YET, time.monotonic() - self._conferred])
        self._world.Allreduce(_mpi().IN_PLACE, union, _mpi().MAX)
        fitting = int(self._steps * CONFERENCE_SECONDS / max(union[2], 1e-9))
        self._spacing = min(fitting, 2 * self._steps, CONFERENCE_STEPS)
        self._steps, self._conferred = 0, time.monotonic()
        return int(union[0] + union[1])

    def barrier(self) -> None:
        self._world.Barrier()

    def _receive(self, rank: int) -> list[bytes]:
        status = _mpi().Status()
        pending = self._world.Mprobe(rank, status=status)
        buffer = bytearray(status.Get_count())
        pending.Recv(buffer)
        return _split(buffer)
