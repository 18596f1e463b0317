"""Rows from arrays, sparse matrices, lists and DataFrames."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from thinwire._utils.errors import InputError
from thinwire.data import limits
from thinwire.data.cells import by_value, factorize, plain, whole
from thinwire.data.options import DataOptions
from thinwire.data.rows import Layout, Rows, sparse_rows


def from_arrays(
    X: Any, y: Any, weights: Any = None, offset: Any = None, name: str = "", options: DataOptions | None = None
) -> Rows:
    """One node's rows. Inputs are never changed, and are not copied if they already have a shard's form.

    `options` say which columns of a DataFrame are used, and which are text.
    """
    if isinstance(X, Rows):
        return X
    try:
        if has_named_columns(X):
            from thinwire.data.readers.typed import read_frame

            rows = read_frame(X, name, options or DataOptions())
        else:
            rows = _matrix(X)
        return replace(
            rows,
            name=name,
            target=None if y is None else _target(y, len(rows)),
            class_order=_declared_order(y),
            weights=None if weights is None else numbers_by_row(weights, len(rows), "weights"),
            offset=None if offset is None else numbers_by_row(offset, len(rows), "offset"),
        )
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{name}: {error}" if not str(error).startswith(name) else str(error)) from error


def is_frame(X: Any) -> bool:
    """Asks the class, since asking a lazy frame for its columns would run its query."""
    return hasattr(type(X), "columns")


def has_named_columns(X: Any) -> bool:
    """A pandas DataFrame of numbers under the default column numbers is just a matrix."""
    if not (is_frame(X) and hasattr(X, "iloc")):
        return is_frame(X)
    is_named = any(isinstance(name, str) for name in X.columns)
    return is_named or not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in X.dtypes)


def numbers_by_row(values: Any, rows: int, what: str) -> np.ndarray:
    return _floats(_vector(values, rows, what), what)


def _floats(values: np.ndarray, what: str) -> np.ndarray:
    if values.dtype.kind in "cmM":
        raise InputError(f"{what} must hold real numbers, not {values.dtype}")
    try:
        return np.asarray(values, np.float64, order="C")
    except (ValueError, TypeError) as error:
        raise InputError(f"{what} must hold numbers ({error})") from error


def _entries(values: np.ndarray) -> np.ndarray:
    """float32 stays as it is."""
    return np.ascontiguousarray(values) if values.dtype == np.float32 else _floats(values, "X")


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
    layout, matrix = (Layout.SPARSE, _csr(X)) if issparse(X) else (Layout.DENSE, _entries(X))
    return Rows("", layout, X.shape[0], matrix)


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
        matrix.sort_indices()
        matrix = matrix if matrix.has_canonical_format else matrix.astype(np.float64)  # or sums would be rounded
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
    return sparse_rows(_entries(X.data[: indptr[-1]]), indices, indptr, inner)


def _vector(values: Any, rows: int, what: str) -> np.ndarray:
    """An array in which pandas' several kinds of missing value are None."""
    vector = _dense(values)
    if vector.shape not in ((rows,), (rows, 1)):
        raise InputError(f"{what} must have one value for each of the {rows} rows, but its shape is {vector.shape}")
    if vector.dtype == object and hasattr(values, "isna"):
        vector = np.where(np.asarray(values.isna()), np.array(None), vector)
    return vector.reshape(rows)


def _declared_order(y: Any) -> list[str]:
    """Of pandas' categories or polars' Enum. As in a table, a sorted order says nothing."""
    declares = type(getattr(y, "dtype", None)).__name__ in ("CategoricalDtype", "Enum")
    order = list(map(str, y.dtype.categories)) if declares else []
    return [] if order == sorted(order, key=by_value) else order


def _target(y: Any, rows: int) -> np.ndarray:
    """Text labels stay exactly as given, so that predictions come back in them, and so do very large integers."""
    cells = _vector(y, rows, "y")
    if cells.dtype.kind in "iu" and np.abs(cells, dtype=np.float64).max(initial=0) >= 2**53:
        return cells.astype(object)
    if cells.dtype.kind not in "OUST":
        return _floats(cells, "y")
    values, codes = factorize((cells.astype(str) if cells.dtype.kind == "S" else cells).astype(object))
    labels = [str(v) if isinstance(v, str) else None if v != v else plain(whole(str(v + 0))) for v in values]
    return np.array([*labels, None], object)[codes]
