"""How few rows a sum can describe: the arithmetic behind a site's policy, in time linear in its data.

Rows are counted by Kish's effective sample size, (sum of weights)^2 / (sum of squared weights). It is n for n equal
weights, and near 1 if one row outweighs the rest.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csc_array

from thinwire._utils.jit import exact_kernel

BLOCK_ENTRIES = 4_000_000  # of a matrix that are copied at a time
ROUNDING = 1 + 1e-9  # so that n equal weights never count as slightly fewer than n rows
FLAT = 1e-9  # an eigenvalue below this share of the largest is rounding noise

Weight = tuple[float, float, float]  # of some rows: their number, and the sums of their weights and squared weights


class Profile(NamedTuple):
    """One entry for each column. A size is infinite where there are no such rows."""

    apart: np.ndarray  # the effective size of the fewest rows that differ from a value that all others share
    known: np.ndarray  # the effective size of the cells that are not missing, where some are
    dominance: np.ndarray  # the share of the variance that goes with the one farthest row
    mean: np.ndarray
    deviation: np.ndarray


class Tally(NamedTuple):
    """One entry for each column: the effective size of its known cells that are not 0, of those not 1, and of all."""

    nonzero: np.ndarray
    not_one: np.ndarray
    known: np.ndarray


def effective_size(weights: np.ndarray) -> float:
    """Kish's effective sample size, or infinity if no row has weight.

    >>> round(effective_size(np.full(8, 0.1))), round(effective_size(np.array([1e6, 1.0, 1.0])))
    (8, 1)
    """
    return float(_size(_weigh(_scaled(weights))))


def profile(X: Any, weights: np.ndarray) -> Profile:
    """Measure each column of a dense or sparse matrix over the rows that have weight. NaN is a missing cell.

    >>> profile(np.array([[2.0, 0], [2, 1], [2, 1], [7.5, 0]]), np.ones(4)).apart.round()
    array([1., 2.])
    """
    weights, found = _scaled(weights), [np.empty((0, len(Profile._fields)))]
    for starts, rows, values in _column_blocks(X):
        found.append(_profile_columns(starts, rows, values, weights, _weigh(weights)))
    return Profile(*np.concatenate(found).T)


def tally(X: Any, weights: np.ndarray) -> Tally:
    """Count each column's rows, by their effective size.

    >>> tally(np.array([[0.0], [1], [2], [np.nan]]), np.ones(4))
    Tally(nonzero=array([2.]), not_one=array([2.]), known=array([3.]))
    """
    weights, found = _scaled(weights), [np.empty((0, len(Tally._fields)))]
    for starts, rows, values in _column_blocks(X):
        found.append(_tally_columns(starts, rows, values, weights, _weigh(weights)))
    return Tally(*np.floor(np.concatenate(found)).T)


def leverages(X: Any, weights: np.ndarray, columns: np.ndarray, found: Profile) -> np.ndarray:
    """The hat matrix's diagonal, for these `columns` and an intercept.

    A row's is 1 exactly if some combination of the columns is constant in all other rows.
    """
    values, vectors = _spectrum(X, weights, columns, found)
    whitening, diagonal = vectors / np.sqrt(values), weights / weights.sum()
    for rows, band in _bands(X, weights, columns, found):
        diagonal[rows] += ((band @ whitening) ** 2).sum(axis=1)
    return diagonal


def determined(X: Any, weights: np.ndarray, columns: np.ndarray, found: Profile) -> np.ndarray:
    """Which of these `columns` take part in no combination of them that is constant."""
    return (_spectrum(X, weights, columns, found)[1] ** 2).sum(axis=1) > 1 - FLAT**0.5


def _spectrum(X: Any, weights: np.ndarray, columns: np.ndarray, found: Profile) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of the columns' correlations that are not zero, and their vectors."""
    values, vectors = np.linalg.eigh(sum(band.T @ band for _, band in _bands(X, weights, columns, found)))
    firm = values > FLAT * values[-1]
    return values[firm], vectors[:, firm]


def _bands(X: Any, weights: np.ndarray, columns: np.ndarray, found: Profile) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some rows with weight at a time, standardised, and scaled by the roots of their shares."""
    shares, height = weights / weights.sum(), BLOCK_ENTRIES // len(columns)
    for first in range(0, len(shares), height):
        rows = first + np.flatnonzero(shares[first : first + height])
        band = X[np.ix_(rows, columns)] if isinstance(X, np.ndarray) else X[rows][:, columns].toarray()
        band = (band - found.mean[columns]) / found.deviation[columns] * np.sqrt(shares[rows, None])
        yield rows, np.where(np.isnan(band), 0.0, band)


def _scaled(weights: np.ndarray) -> np.ndarray:
    return weights / (weights.max(initial=0) or 1.0)


def _weigh(weights: np.ndarray) -> Weight:
    return float(np.count_nonzero(weights)), float(weights.sum()), float(weights @ weights)


def _column_blocks(X: Any) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The arrays of the CSC format, for some columns at a time."""
    if not isinstance(X, np.ndarray):
        columns = csc_array(X, dtype=np.float64)
        yield columns.indptr.astype(np.int64), columns.indices.astype(np.int32, copy=False), columns.data
        return
    height, step = len(X), max(8, BLOCK_ENTRIES // max(len(X), 1))  # 8 numbers fill a cache line
    for first in range(0, X.shape[1], step):
        block = np.array(X[:, first : first + step].T, np.float64, order="C")
        yield height * np.arange(len(block) + 1), np.tile(np.arange(height, dtype=np.int32), len(block)), block.ravel()


@exact_kernel
def _size(weight: Weight) -> float:
    count, total, squares = weight
    if count == 0:
        return np.inf
    return min(count, max(ROUNDING * total**2 / squares, 1.0)) if squares > 0 else count


@exact_kernel
def _with_row(weight: Weight, row: float) -> Weight:
    return weight[0] + (row > 0), weight[1] + row, weight[2] + row * row


@exact_kernel
def _tally_columns(
    starts: np.ndarray, rows: np.ndarray, values: np.ndarray, weights: np.ndarray, whole: Weight
) -> np.ndarray:
    found = np.zeros((len(starts) - 1, 3))
    for column in range(len(found)):
        stored = nonzero = not_one = known = (0.0, 0.0, 0.0)
        for at in range(starts[column], starts[column + 1]):
            weight, value = weights[rows[at]], values[at]
            stored = _with_row(stored, weight)
            if not np.isnan(value):
                known = _with_row(known, weight)
                nonzero, not_one = _with_row(nonzero, weight * (value != 0)), _with_row(not_one, weight * (value != 1))
        zeros = whole[0] - stored[0], max(whole[1] - stored[1], 0.0), max(whole[2] - stored[2], 0.0)
        for at, (count, total, squares) in enumerate((nonzero, not_one, known)):
            if at and zeros[0]:
                count, total, squares = count + zeros[0], total + zeros[1], squares + zeros[2]
            found[column, at] = _size((count, total, squares)) if count else 0.0
    return found


@exact_kernel
def _profile_columns(
    starts: np.ndarray, rows: np.ndarray, values: np.ndarray, weights: np.ndarray, whole: Weight
) -> np.ndarray:
    found = np.zeros((len(starts) - 1, 5))
    for column in range(len(found)):
        own = slice(starts[column], starts[column + 1])
        for at, figure in enumerate(_profile_column(rows[own], values[own], weights, whole)):
            found[column, at] = figure
    return found


@exact_kernel
def _profile_column(
    rows: np.ndarray, values: np.ndarray, weights: np.ndarray, whole: Weight
) -> tuple[float, float, float, float, float]:
    """The fields of a `Profile`, from a column's stored entries. The other rows hold zeros.

    If few rows differ from a value, it has most of the weight, and Boyer and Moore's vote finds it in one pass. The
    lowest and the highest value are tried too, which covers both sides of a 0/1 column whatever the weights.
    """
    stored = missing = (0.0, 0.0, 0.0)
    for at in range(len(rows)):
        stored = _with_row(stored, weights[rows[at]])
        if np.isnan(values[at]):
            missing = _with_row(missing, weights[rows[at]])
    zeros = known = (0.0, 0.0, 0.0)
    low, high = np.inf, -np.inf
    if stored[0] < whole[0]:
        zeros = known = whole[0] - stored[0], max(whole[1] - stored[1], 0.0), max(whole[2] - stored[2], 0.0)
        low = high = 0.0

    majority, lead, total = 0.0, zeros[1], 0.0
    for at in range(len(rows)):
        value, weight = values[at], weights[rows[at]]
        if weight > 0 and not np.isnan(value):
            known, total = _with_row(known, weight), total + weight * value
            low, high = min(low, value), max(high, value)
            lead += weight if value == majority else -weight
            if lead < 0:
                majority, lead = value, -lead
    known_size = _size(known) if missing[0] else np.inf
    if not low < high:  # filled in, the missing cells alone would differ
        return _size(missing) if known[0] else np.inf, known_size, 0.0, 0.0, 0.0

    fewest = np.inf
    for shared in (majority, low, high):
        others = (0.0, 0.0, 0.0) if shared == 0 else zeros
        for at in range(len(rows)):
            if values[at] != shared and not np.isnan(values[at]):
                others = _with_row(others, weights[rows[at]])
        fewest = min(fewest, _size(others))

    # Leaving out a row of weight w lowers the sum of squares by w (x - mean)^2 W / (W - w).
    mean = total / known[1]
    squares = zeros[1] * mean**2
    largest = squares / (1 - zeros[1] / known[1]) if zeros[0] == 1 else 0.0
    for at in range(len(rows)):
        weight = weights[rows[at]]
        if weight > 0 and not np.isnan(values[at]):
            square = weight * (values[at] - mean) ** 2
            squares, largest = squares + square, max(largest, square / (1 - weight / known[1]))
    return fewest, known_size, largest / squares, mean, np.sqrt(squares / known[1])
