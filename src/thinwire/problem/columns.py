"""A copy of some columns of a node's sparse rows."""

import numpy as np
from scipy.sparse import csr_array

from thinwire._utils import memory
from thinwire._utils.jit import exact_kernel
from thinwire.data.rows import sparse_rows
from thinwire.problem.chunks import LAST, ONES, open_chunk, row_entries


def sparse_columns(line: np.ndarray, X: csr_array, columns: np.ndarray, entries: int) -> csr_array:
    """Of the rows `X`, which a table's `line` covers. The `columns` are sorted, and hold so many `entries`."""
    places, starts = np.full(X.shape[1], -1, np.int32), np.zeros(X.shape[0] + 1, np.int32)
    places[columns] = np.arange(len(columns))
    values, indices = memory.zeros((entries + 1,), X.dtype), memory.zeros((entries + 1,), np.int32)
    _copy(line, places, values, indices, starts)
    return sparse_rows(values[:-1], indices[:-1], starts, len(columns))


@exact_kernel
def _copy(line: np.ndarray, places: np.ndarray, kept: np.ndarray, columns: np.ndarray, ends: np.ndarray) -> None:
    """Every entry is written, and the next overwrites it unless it has a place: a branch would be mispredicted."""
    (values, indices, starts), count, are_ones = open_chunk(line), np.uint64(0), line[ONES] != 0
    for row in range(line[LAST]):
        for at in row_entries(starts, row):
            place = places[indices[at]]
            kept[count], columns[count] = 1.0 if are_ones else values[at], place
            count += np.uint64(place >= 0)
        ends[row + 1] = count
