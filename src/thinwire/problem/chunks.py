"""How one kernel call reaches the rows of many shards, dense or CSR, without copying them.

Kernels find the data through a table of addresses with one line per chunk, a run of one node's rows. Whoever builds
the table keeps the arrays alive. The table of float32 rows is read-only, which to Numba is a type of its own: each
kernel is then compiled for such rows when it first meets them. So slice a table, but never copy it.

A `scaling` holds each column's inverse scale and its centre: kernels show the columns
centred and scaled, followed by a column of ones if points are one longer than the scaling.
"""

from typing import Any

import numba
import numpy as np

from thinwire._utils.jit import exact_kernel, intrinsic, kernel

# A table line. INDICES is 0 for dense rows. Rows FIRST to LAST of the shard are rows BASE + FIRST onward of the block.
# ONES says that every stored value is 1, as in one-hot data, so that the values need not be read.
VALUES, INDICES, STARTS, ONES, FIRST, LAST, BASE, NODE = range(8)
_UNBOUNDED = 1 << 56


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.int64), build


@intrinsic
def _values(typing_context: Any, line: Any, address: Any) -> Any:
    pointer = numba.types.CPointer(numba.float64 if line.mutable else numba.float32)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[1], context.get_value_type(pointer))

    return pointer(line, numba.int64), build


@kernel
def open_chunk(line: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return (
        numba.carray(_values(line, line[VALUES]), _UNBOUNDED),
        numba.carray(_pointer(line[INDICES]), _UNBOUNDED, np.uint32),
        numba.carray(_pointer(line[STARTS]), _UNBOUNDED, np.uint32),
    )


@exact_kernel
def row_entries(starts: np.ndarray, row: int) -> range:
    """Unsigned, so that indexing with them needs no test for negative numbers."""
    return range(np.uint64(starts[row]), np.uint64(starts[row + 1]))


@numba.njit(cache=True, fastmath=False, forceinline=True)
def minus(a: float, b: float) -> float:
    """A difference that the compiler may not distribute: centring must happen before anything is summed."""
    return np.float64(a) - np.float64(b)
