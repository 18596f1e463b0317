"""Which engine carries a process's messages, and what surrounds its work."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from thinwire._utils.errors import InputError
from thinwire.network import Engine, LocalEngine, mpi


@contextmanager
def process(engine: str = "auto") -> Iterator[bool]:
    """Surrounds this process's work, and says whether it is one of several MPI ranks."""
    if engine not in ("auto", "local", "mpi"):
        raise InputError(f"the engine is auto, local or mpi, not {engine!r}")
    with _SHARED_LIMIT, _one_blas_thread():
        if engine == "mpi" or (engine == "auto" and mpi.launched()):
            with mpi.abort_on_error():
                yield True
        else:
            yield False


def make_engine(names: Sequence[str], under_mpi: bool) -> Engine:
    """The engine for this process's nodes."""
    return mpi.MpiEngine(names) if under_mpi else LocalEngine(len(names), names)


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
