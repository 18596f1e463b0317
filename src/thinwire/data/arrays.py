"""Rows from arrays, sparse matrices, lists and DataFrames."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from thinwire.data import limits
from thinwire.data.column import Column, dictionary_encode, from_text, from_values
from thinwire.data.rows import Layout, Origin, Rows, Source, check_table_width, sparse_rows, table_rows
from thinwire.errors import InputError


def from_arrays(X: Any, y: Any, weights: Any = None, offset: Any = None, name: str = "") -> Rows:
    """One node's rows. Inputs are never changed, and are not copied if they already have a shard's form."""
    try:
        rows = _frame(X) if _has_named_columns(X) else _matrix(X)
        return replace(
            rows,
            name=name,
            origin=Origin((Source(name, len(rows)),)),
            target=None if y is None else _target(y, len(rows)),
            weights=None if weights is None else numbers_by_row(weights, len(rows), "weights"),
            offset=None if offset is None else numbers_by_row(offset, len(rows), "offset"),
        )
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{name}: {error}" if name else str(error)) from error


def numbers_by_row(values: Any, rows: int, what: str) -> np.ndarray:
    return _floats(_vector(values, rows, what), what)


def _has_named_columns(X: Any) -> bool:
    """A DataFrame of numbers under the default column numbers is just a matrix."""
    return hasattr(X, "columns") and (
        any(isinstance(name, str) for name in X.columns) or np.asarray(X).dtype.kind not in "biuf"
    )


def _floats(values: np.ndarray, what: str) -> np.ndarray:
    if values.dtype.kind in "cmM":
        raise InputError(f"{what} must hold real numbers, not {values.dtype}")
    try:
        return np.asarray(values, np.float64, order="C")
    except (ValueError, TypeError) as error:
        raise InputError(f"{what} must hold numbers ({error})") from error


def _dense(values: Any) -> np.ndarray:
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.nan, values.data)
    return np.asarray(values)


def _matrix(X: Any) -> Rows:
    X = X if issparse(X) else _dense(X)
    if X.ndim != 2:
        raise ValueError(f"X must have two dimensions, rows and columns, but its shape is {X.shape}")
    if X.shape[1] > limits.COLUMNS:
        raise ValueError(f"X has {X.shape[1]:,} columns; the limit is {limits.COLUMNS:,}")
    layout, matrix = (Layout.SPARSE, _csr(X)) if issparse(X) else (Layout.DENSE, _floats(X, "X"))
    return Rows("", layout, X.shape[0], Origin(()), matrix)


def _csr(X: Any) -> csr_array:
    """SciPy's own routines trust indices, as the kernels do, so they are checked before any conversion."""
    if X.format == "csc":
        by_column = _compressed(X, X.shape[1], X.shape[0])
        X = by_column.T.tocsr()
    elif X.format != "csr":
        X = csr_array(X.tocoo(copy=True).astype(np.result_type(X.dtype, np.float64)))  # copying checks the indices
    matrix = _compressed(X, *X.shape)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _compressed(X: Any, outer: int, inner: int) -> csr_array:
    indptr = X.indptr
    ordered = len(indptr) == outer + 1 and indptr[0] == 0 and (indptr[1:] >= indptr[:-1]).all()
    if not ordered or indptr[-1] > min(len(X.indices), len(X.data)):
        raise ValueError("the sparse matrix X has an invalid indptr")
    indices = X.indices[: indptr[-1]]
    if len(indices) and not 0 <= indices.min() <= indices.max() < inner:
        raise ValueError(f"the sparse matrix X has indices outside its shape {X.shape}")
    return sparse_rows(_floats(X.data[: indptr[-1]], "X"), indices, indptr, inner)


def _vector(values: Any, rows: int, what: str) -> np.ndarray:
    vector = _cells(values)
    if vector.shape not in ((rows,), (rows, 1)):
        raise InputError(f"{what} must have one value for each of the {rows} rows, but its shape is {vector.shape}")
    return vector.reshape(rows)


def _cells(values: Any) -> np.ndarray:
    """An array in which pandas' several kinds of missing value are None."""
    cells = _dense(values)
    return (
        np.where(np.asarray(values.isna()), np.array(None), cells)
        if cells.dtype == object and hasattr(values, "isna")
        else cells
    )


def _target(y: Any, rows: int) -> Column:
    """Text labels stay exactly as given, so that predictions come back in them."""
    cells = _vector(y, rows, "y")
    if cells.dtype.kind not in "OUST":
        return Column(_floats(cells, "y"))
    positions, distinct = dictionary_encode((cells.astype(str) if cells.dtype.kind == "S" else cells).tolist())
    values = [str(cell) if isinstance(cell, str) else np.nan if cell is None else float(cell) for cell in distinct]
    return from_values(positions, values)


def _frame(frame: Any) -> Rows:
    check_table_width("X", len(frame.columns))
    columns = [_frame_column(frame[label], str(label)) for label in frame.columns]
    return table_rows(Source("", len(frame)), dict(enumerate(map(str, frame.columns))), dict(enumerate(columns)))


def _frame_column(series: Any, name: str) -> Column:
    cells = _cells(series)
    if cells.ndim != 1:
        raise ValueError(f"more than one column is named {name!r}")
    column = from_text(cells) if cells.dtype.kind in "OUT" else Column(_floats(cells, f"column {name!r}"))
    return replace(column, categorical=str(series.dtype) == "category")
