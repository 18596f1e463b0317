"""How kernels are compiled and spread over cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import numba
import numba.extending

T = TypeVar("T")

# Reordered sums vectorise; infinities and NaN keep their meaning. A loop that sums must not also store: whether it
# vectorises would then depend on where its arrays lie, and engines would differ in the last bit.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}

kernel = numba.njit(cache=True, nogil=True, **OPTIONS)
exact_kernel = numba.njit(cache=True, nogil=True, error_model="numpy")  # the same bits on every processor
intrinsic: Any = numba.extending.intrinsic  # its own annotations describe the definition, not the call


def thread_count() -> int:
    """Threads for one process: THINWIRE_THREADS, or every core that it may use."""
    return int(os.environ.get("THINWIRE_THREADS", 0)) or vars(numba.config)["NUMBA_NUM_THREADS"]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process id, because threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), "thinwire")


def in_threads(work: Callable[[T], Any], jobs: Sequence[T]) -> list[Any]:
    """Return `[work(job) for job in jobs]`, with neighbouring jobs sharing a thread."""
    threads = min(thread_count(), len(jobs))

    def share(thread: int) -> list[Any]:
        return [work(job) for job in jobs[thread * len(jobs) // threads : (thread + 1) * len(jobs) // threads]]

    others = [_pool(os.getpid()).submit(share, thread) for thread in range(1, threads)]
    results = share(0) if threads else []
    return results + [result for other in others for result in other.result()]
