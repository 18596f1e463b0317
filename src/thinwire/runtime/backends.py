"""Backends: where a job's processes run, and what surrounds their work."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, Self

from threadpoolctl import ThreadpoolController

from thinwire._utils.errors import InputError
from thinwire._utils.jit import WORKER
from thinwire.network import Engine, LocalEngine, mpi


class Backend:
    """One process's view of the system that runs a job. Give one as `engine` to fit on a system of your own.

    Every process makes the same call with its own backend. Files are the whole job's, and each process reads its
    `share`; arrays and DataFrames are the process's own. This base class is a job of one process. A subclass sets
    `rank` and `ranks`, overrides `make_engine`, and may override `running`.

    Attributes
    ----------
    rank : int
        This process's place in the job. Process 0 is the coordinator.
    ranks : int
        How many processes the job has.

    Examples
    --------
    >>> import numpy as np, thinwire
    >>> class Announcing(thinwire.Backend):
    ...     def make_engine(self, names):
    ...         print("this process holds", names)
    ...         return super().make_engine(names)
    >>> result = thinwire.fit((np.eye(4), np.arange(4.0)), l2=0.1, engine=Announcing())
    this process holds ['node 0']
    """

    rank, ranks = 0, 1

    def make_engine(self, names: Sequence[str]) -> Engine:
        """The `Engine` that carries the messages of this process's nodes, which have these names."""
        if self.ranks > 1:
            raise NotImplementedError("a backend of several processes must make its own engine")
        return LocalEngine(len(names), names)

    def running(self) -> AbstractContextManager[Any]:
        """Surrounds this process's work. If that fails, the other processes must not be left waiting for it."""
        return nullcontext()

    def share(self, count: int) -> range:
        """This process's run of `count` things, such as files."""
        return range(self.rank * count // self.ranks, (self.rank + 1) * count // self.ranks)

    def __sklearn_clone__(self) -> Self:
        """An estimator's clone runs in the same job."""
        return self


ALONE = Backend()


class MpiBackend(Backend):
    """A rank of an MPI job."""

    def __init__(self) -> None:
        self.rank, self.ranks = mpi.world().rank, mpi.world().size

    def make_engine(self, names: Sequence[str]) -> Engine:
        return mpi.MpiEngine(names)

    def running(self) -> AbstractContextManager[Any]:
        return mpi.abort_on_error()


def make_backend(engine: str | Backend = "auto") -> Backend:
    """A backend by name, or the one that is given."""
    if isinstance(engine, Backend):
        return engine
    if engine not in ("auto", "local", "mpi"):
        raise InputError(f"the engine is auto, local, mpi or a thinwire.Backend, not {engine!r}")
    return MpiBackend() if engine == "mpi" or (engine == "auto" and mpi.launched()) else ALONE


@contextmanager
def process(engine: str | Backend = "auto") -> Iterator[Backend]:
    """Surrounds this process's work, and gives its backend."""
    callers = sum(not thread.name.startswith(WORKER) for thread in threading.enumerate())
    overlapping = _SHARED_LIMIT if callers > 1 else nullcontext()  # its thread costs a small fit 4%
    with overlapping, _one_blas_thread(), (backend := make_backend(engine)).running():
        yield backend


def _one_blas_thread() -> AbstractContextManager[Any]:
    """thinwire spreads chunks over the cores itself, so that results do not depend on their number."""
    return _thread_pools().limit(limits=1, user_api="blas")


class _SharedLimit:
    """Holds BLAS to one thread from the start of the first of overlapping fits to the end of the last.

    Some libraries have one setting for the whole process, and threadpoolctl lets only the thread that changed it put
    it back. So a thread of its own does both. Other libraries have a setting for each thread, which each fit changes.
    """

    def __init__(self) -> None:
        self._lock, self._fits = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._fits:
                is_held, self._is_over = threading.Event(), threading.Event()
                self._holder = threading.Thread(target=self._hold, args=(is_held, self._is_over), daemon=True)
                _thread_pools()  # any failure to load BLAS is then the caller's
                self._holder.start()
                is_held.wait()
            self._fits += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._fits -= 1
            if not self._fits:
                self._is_over.set()
                self._holder.join()

    @staticmethod
    def _hold(is_held: threading.Event, is_over: threading.Event) -> None:
        try:
            with _one_blas_thread():
                is_held.set()
                is_over.wait()
        finally:
            is_held.set()


_SHARED_LIMIT = _SharedLimit()


@cache
def _thread_pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401 (loads SciPy's own BLAS, so that it is found)

    return ThreadpoolController()
