"""Copies and products of a node's matrix, made a run of rows at a time: it may be float32, or larger than memory."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from thinwire._utils import memory
from thinwire.data.rows import Matrix, sparse_rows

RUN_ENTRIES = 1 << 20  # enough to hide the interpreter's time, and little beside any memory


def runs(X: Any) -> Iterator[slice]:
    """Of rows, with about `RUN_ENTRIES` each."""
    height = max(1, X.shape[0] * RUN_ENTRIES // max(X.size, 1))
    return (slice(first, min(first + height, X.shape[0])) for first in range(0, X.shape[0], height))


def fits_float32(values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return not (np.not_equal(values.astype(np.float32), values) & (values == values)).any()


def widened(X: Any, copy: bool = False, rows: int | None = None) -> Any:
    """In float64. A dense copy may have room for more `rows`."""
    if X.dtype == np.float64 and not copy:
        return X
    if not isinstance(X, np.ndarray):
        return sparse_rows(widened(X.data, copy), X.indices, X.indptr, X.shape[1])
    wide = memory.zeros((len(X) if rows is None else rows, *X.shape[1:]))
    wide[: len(X)] = X
    return wide


def product(X: Any, factors: np.ndarray) -> np.ndarray:
    """`X @ factors`, for which NumPy and SciPy would copy all of a float32 X."""
    if X.dtype == np.float64 or X.size <= RUN_ENTRIES:
        return X @ factors
    return np.concatenate([X[rows] @ factors for rows in runs(X)])


def columns_of(X: Any, columns: np.ndarray) -> Matrix:
    """A copy of some columns."""
    if isinstance(X, np.ndarray):
        return X.take(columns, 1, memory.zeros((len(X), len(columns)), X.dtype), "clip")
    if memory.is_mapped(X.data):
        return stacked((X[rows][:, columns] for rows in runs(X)), len(columns))
    X = X[:, columns]
    return sparse_rows(X.data, X.indices, X.indptr, len(columns))


def stacked(blocks: Iterable[Any], width: int) -> csr_array:
    """Blocks of rows end to end, as a sparse matrix. Only one need be in memory at a time."""
    data, indices, lengths = np.empty(0, np.float32), np.empty(0, np.int32), [np.zeros(1, np.int64)]
    for block in blocks:
        block = csr_array(block) if isinstance(block, np.ndarray) else block
        data = widened(data) if block.size and block.dtype != np.float32 else data
        data, indices = memory.extended(data, block.data), memory.extended(indices, block.indices)
        lengths.append(np.diff(block.indptr))
    return sparse_rows(data, indices, np.concatenate(lengths).cumsum(), width)
