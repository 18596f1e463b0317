"""Which engine carries a process's messages, and what surrounds its work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

from thinwire.errors import InputError
from thinwire.network import Engine, LocalEngine, mpi


@contextmanager
def process(engine: str = "auto") -> Iterator[bool]:
    """Surrounds this process's work, and says whether it is one of several MPI ranks.

    BLAS runs on one thread meanwhile: thinwire spreads chunks over the cores itself, so results do not depend on them.
    """
    if engine not in ("auto", "local", "mpi"):
        raise InputError(f"the engine is auto, local or mpi, not {engine!r}")
    with _thread_pools().limit(limits=1, user_api="blas"):
        if engine == "mpi" or (engine == "auto" and mpi.launched()):
            with mpi.abort_on_error():
                yield True
        else:
            yield False


def make_engine(names: Sequence[str], under_mpi: bool) -> Engine:
    """The engine for this process's nodes."""
    return mpi.MpiEngine(names) if under_mpi else LocalEngine(len(names), names)


@cache
def _thread_pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401 (loads SciPy's own BLAS, so that it is found)

    return ThreadpoolController()
