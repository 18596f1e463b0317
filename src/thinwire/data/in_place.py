"""Grow, join and reorder arrays without holding a second copy of them."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

BANDS = 8  # a dense matrix is reordered in this many bands of columns
CHUNK = 1 << 16  # sparse entries moved at a time


def extend(array: np.ndarray, more: np.ndarray) -> None:
    """Append rows to an array of which no view exists."""
    array.resize((len(array) + len(more), *array.shape[1:]), refcheck=False)
    array[len(array) - len(more) :] = more


def side_by_side(columns: Sequence[np.ndarray]) -> np.ndarray | None:
    """These float64 columns as one row-major matrix, if that is how they lie in memory."""
    if not columns or columns[0].base is None or not columns[0].flags.writeable:
        return None
    first, strides = columns[0], (8 * len(columns), 8)
    for at, column in enumerate(columns):
        alike = column.dtype == np.float64 and column.base is first.base and column.strides == strides[:1]
        if not alike or column.ctypes.data != first.ctypes.data + 8 * at:
            return None
    return np.lib.stride_tricks.as_strided(first, (len(first), len(columns)), strides)


def reorder(matrix: np.ndarray | csr_array, order: np.ndarray) -> None:
    """`matrix[:] = matrix[order]` for a permutation, with at most a third of the matrix's memory besides."""
    if isinstance(matrix, np.ndarray):
        for band in np.array_split(matrix, BANDS, axis=1) if matrix.ndim > 1 else [matrix]:
            band[:] = band[order]
        return
    lengths = np.diff(matrix.indptr)[order]
    indptr = np.concatenate([[0], np.cumsum(lengths)])
    shifts = matrix.indptr[order] - indptr[:-1]
    cuts = [*np.unique(indptr.searchsorted(np.arange(0, indptr[-1], CHUNK))), len(order)]
    moved, halves = np.empty(indptr[-1], np.int32), matrix.data.view(np.int32)
    for lane in matrix.indices, halves[::2], halves[1::2]:
        for first, last in pairwise(cuts):
            places = np.arange(indptr[first], indptr[last]) + np.repeat(shifts[first:last], lengths[first:last])
            moved[indptr[first] : indptr[last]] = lane[places]
        lane[:] = moved
    matrix.indptr[:] = indptr
