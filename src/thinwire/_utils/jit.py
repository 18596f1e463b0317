"""How kernels are compiled and spread over cores."""

import gc
import hashlib
import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numba
import numba.extending
from numba.core.caching import FunctionCache, IndexDataCacheFile

from thinwire._utils.errors import InputError

T = TypeVar("T")
WORKER = "thinwire-worker"  # how the names of the kernels' threads start
THREAD_ENTRIES = 200_000  # reading fewer is not worth a thread

# Reordered sums vectorise; infinities and NaN keep their meaning. A loop that sums must not also store: whether it
# vectorises would then depend on where its arrays lie, and engines would differ in the last bit.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}


class _SharedFiles(IndexDataCacheFile):
    """A kernel's cache, safe for processes that start together.

    Numba numbers the files 1, 2, ... Two ranks that compile for different types or processors at once both take
    number 1, and the index may then name the other's machine code. Here a file is named after what it holds.
    """

    def save(self, key: Any, data: Any) -> None:
        digest = hashlib.sha256(repr((key, self._source_stamp, numba.__version__)).encode()).digest()
        name = self._data_name(int.from_bytes(digest[:8]))
        with suppress(OSError):  # a full disk costs the next run its compile time, not this run its result
            self._save_data(name, data)
            self._save_index(self._load_index() | {key: name})


@contextmanager
def _without_collections() -> Iterator[None]:
    """Compiling makes so many objects that the cycle collector would take an eighth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _cached_compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    options["no_cfunc_wrapper"] = True  # no kernel is passed as a C function

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher: Any = numba.njit(cache=True, nogil=True, **options)(function)
        if dispatcher is not function:  # unless NUMBA_DISABLE_JIT is set
            own = dispatcher._cache._impl
            files = _SharedFiles(dispatcher._cache.cache_path, own.filename_base, own.locator.get_source_stamp())
            dispatcher._cache._cache_file = files
            dispatcher.compile = _without_collections()(dispatcher.compile)
        return dispatcher

    return decorate


def _stand_in_cache() -> TemporaryDirectory[str] | None:
    """Numba refuses to load a kernel unless it can write beside the source or under the home folder."""
    with suppress(RuntimeError):
        FunctionCache(_stand_in_cache)
        return None
    logging.getLogger("thinwire").warning("every run has to compile: set NUMBA_CACHE_DIR to a folder you can write to")
    folder = TemporaryDirectory(prefix="thinwire-")  # private, because whoever writes to a cache runs code
    vars(numba.config)["CACHE_DIR"] = folder.name
    return folder


_STAND_IN_CACHE = _stand_in_cache()  # removed when the process ends
kernel = _cached_compiler(**OPTIONS)
inline_kernel = _cached_compiler(**OPTIONS, forceinline=True, _nrt=False)
# The same bits on every processor. Unless it is said, Numba takes `fastmath` from the kernel that first calls this one.
exact_kernel = _cached_compiler(error_model="numpy", fastmath=False)
# For parts of kernels that allocate nothing. They compile sooner, having no wrapper and no reference counts.
kernel_part: Any = numba.extending.register_jitable(**OPTIONS, _nrt=False)
exact_part: Any = numba.extending.register_jitable(error_model="numpy", fastmath=False, _nrt=False)
intrinsic: Any = numba.extending.intrinsic  # its own annotations describe the definition, not the call


_thread_limit: int = vars(numba.config)["NUMBA_NUM_THREADS"]  # which joblib sets for its workers


def usable_cores() -> Collection[int]:
    """Those that a launcher, a scheduler or `taskset` has left this process."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


def limit_threads(count: int) -> None:
    """For a process that shares its cores with others."""
    global _thread_limit
    _thread_limit = min(_thread_limit, count)


def thread_count() -> int:
    """Threads for one process: THINWIRE_THREADS, or one for each core that it has to itself."""
    given = os.environ.get("THINWIRE_THREADS", "").strip() or "0"
    if not given.isdecimal():
        raise InputError(f"THINWIRE_THREADS must be a whole number of threads, or empty, not {given!r}")
    return int(given) or min(_thread_limit, len(usable_cores()))


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process id, because threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), WORKER)


def in_parts(values: Any) -> list[Any]:
    """An array as one run of its rows for each thread; a small one stays whole."""
    parts = min(thread_count(), 1 + values.size // THREAD_ENTRIES)
    return [values[part * len(values) // parts : (part + 1) * len(values) // parts] for part in range(parts)]


def in_threads(work: Callable[[T], Any], jobs: Sequence[T]) -> list[Any]:
    """Return `[work(job) for job in jobs]`, with neighbouring jobs sharing a thread."""
    threads = min(thread_count(), len(jobs))

    def share(thread: int) -> list[Any]:
        return [work(job) for job in jobs[thread * len(jobs) // threads : (thread + 1) * len(jobs) // threads]]

    others = [_pool(os.getpid()).submit(share, thread) for thread in range(1, threads)]
    results = share(0) if threads else []
    return results + [result for other in others for result in other.result()]
