"""Large arrays: in memory while there is room, and otherwise in a memory-mapped file that has no name.

The system pages such an array in as it is read, and removes its file when the array or the process is gone.
"""

import math
import mmap
import os
import re
import tempfile
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from thinwire._utils.errors import InputError, StorageError

SMALL = 1 << 21  # bytes: a smaller array is not worth a look at the memory, or a file
ROWS_SHARE = 0.5  # of the memory may hold rows; the rest is for the vectors over them, and for reading
UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
CGROUP_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller: version 2, and version 1


class _Mapping(mmap.mmap):
    file: IO[bytes]


def zeros(shape: tuple[int, ...], dtype: Any = np.float64) -> np.ndarray:
    """As `np.zeros`. Pages that are never written take no memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size >= SMALL and (share := _share_used(size)) > ROWS_SHARE:
        try:
            return _mapped(None, shape, dtype)
        except StorageError:
            if share > 1:
                raise
    return np.zeros(shape, dtype)


def resized(array: np.ndarray, rows: int) -> np.ndarray:
    """The array with so many rows. It is changed in place where it can be, so no view of it may be in use."""
    shape = (rows, *array.shape[1:])
    if (mapping := _mapping_of(array)) is not None:
        return array[:rows] if rows <= len(array) else _mapped(mapping.file, shape, array.dtype)
    size = math.prod(shape) * array.itemsize
    is_short = size // SMALL > array.nbytes // SMALL and _share_used(size - array.nbytes) > ROWS_SHARE
    if is_short and is_mapped(larger := zeros(shape, array.dtype)):
        larger[: len(array)] = array
        return larger
    array.resize(shape, refcheck=False)
    return array


def extended(array: np.ndarray, more: np.ndarray) -> np.ndarray:
    """`resized`, to append rows."""
    array = resized(array, len(array) + len(more))
    array[len(array) - len(more) :] = more
    return array


def is_mapped(array: np.ndarray) -> bool:
    return _mapping_of(array) is not None


def _mapping_of(array: Any) -> _Mapping | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, _Mapping) else None


def _mapped(file: IO[bytes] | None, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size, folder = math.prod(shape) * np.dtype(dtype).itemsize, tempfile.gettempdir()
    try:
        own = tempfile.TemporaryFile(buffering=0) if file is None else open(os.dup(file.fileno()), "r+b", 0)  # noqa: SIM115
        try:
            held = os.fstat(own.fileno()).st_size
            os.posix_fallocate(own.fileno(), min(held, size - 1), max(size - held, 1))  # or a full disk would crash
            mapping = _Mapping(own.fileno(), size)
        except OSError:
            own.close()
            raise
    except OSError as error:
        advice = "set TMPDIR to a folder on a disk with room for them twice, or use more machines"
        raise StorageError(f"the rows fit neither in memory nor in {folder}: {error.strerror}; {advice}") from error
    mapping.file = own
    weakref.finalize(mapping, own.close)
    return np.ndarray(shape, dtype, mapping)


def _share_used(more: int) -> float:
    """Of the tightest limit on this process's memory, once it has taken so many `more` bytes. Only Linux tells."""
    try:
        text = Path("/proc/self/status").read_text(errors="replace") + Path("/proc/meminfo").read_text()
        held, reserved, available = (
            1024 * int(re.findall(rf"^{name}:\s*(\d+)", text, re.MULTILINE)[0])
            for name in ("RssAnon", "VmData", "MemAvailable")
        )
    except (OSError, IndexError):
        return 0.0
    import resource

    data_limit = resource.getrlimit(resource.RLIMIT_DATA)[0]  # which counts pages that were never written too
    share = (held + more) / max(1, min(held + available, _cgroup_limit(), _given_limit()))
    return share if data_limit == resource.RLIM_INFINITY else max(share, (reserved + more) / data_limit)


def _given_limit() -> float:
    if not (given := os.environ.get("THINWIRE_MEMORY", "").strip()):
        return math.inf
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)i?b?", given.lower())):
        raise InputError(f"THINWIRE_MEMORY must be a size such as 8GB, or empty, not {given!r}")
    return float(match[1]) * UNITS[match[2]]


@cache
def _cgroup_limit() -> float:
    """That of a container or of a Slurm job."""
    limits = [math.inf]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, own = line.split(":", 2)
            for group in (Path(own), *Path(own).parents) if controller in CGROUP_LIMITS else ():
                with suppress(OSError, ValueError):  # "max" is no limit
                    file = Path("/sys/fs/cgroup", controller, *group.parts[1:], CGROUP_LIMITS[controller])
                    limits.append(int(file.read_text()))
    return min(limits)
