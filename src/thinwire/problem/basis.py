"""A change of columns that takes from nearly dependent ones what the others explain.

Columns with a condition number of 1e10 give a Hessian with one of 1e20, which float64 cannot hold. The remainders of
those columns span the same models and have an ordinary Hessian. Only unpenalised columns may be mixed in this way.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from thinwire._utils import memory
from thinwire.data.matrices import widened
from thinwire.data.rows import sparse_rows
from thinwire.data.shard import Shard

PIVOT = 1e-4  # a column stays as it is if the others leave this share of its variance; solvers cope with that
NEWTON_PIVOT = 1e-8  # Newton's method copes with this, and its Hessian still has half its digits
ROUNDING = 2e-15  # of the terms that make a remainder; numbers saved with 15 digits differ by about this much
EXTENDED = 1e7  # a remainder this much smaller than its terms is summed in extended precision
BLOCK_ROWS = 8192


@dataclass(frozen=True)
class Basis:
    """The solver's columns are [X, 1] @ `matrix`, and the user's coefficients are `matrix` @ the solver's.

    Attributes
    ----------
    lines : ndarray
        The columns that take part, and last the intercept's line. `matrix` has a row and a column for each.
    matrix : ndarray
        The identity, but in the columns that are `replaced`.
    replaced, aliased : ndarray of bool
        Which columns gave way to their remainders, and which of those are zero, as the others explain them wholly.
    sizes, deviations : ndarray
        The root mean square and the standard deviation of the user's columns.
    """

    lines: np.ndarray
    matrix: np.ndarray
    replaced: np.ndarray
    aliased: np.ndarray
    sizes: np.ndarray
    deviations: np.ndarray

    @property
    def magnitudes(self) -> np.ndarray:
        """For each new column, the size of the terms that were summed to make it."""
        return np.linalg.norm(self.matrix * self.sizes[:, None], axis=0)

    def outward(self, coefficients: np.ndarray) -> np.ndarray:
        """The user's coefficients, with the intercept last. Of equally good ones, the smallest in standard units."""
        own = self.matrix @ (coefficients[self.lines] * ~self.aliased[:, None])
        if self.aliased.any():
            free, weights = self.matrix[:, self.aliased] / self.magnitudes[self.aliased], self.deviations[:, None]
            own -= free @ np.linalg.lstsq(free * weights, own * weights)[0]
        whole = coefficients.copy()
        whole[self.lines] = own
        return whole

    def inward(self, coefficients: np.ndarray) -> np.ndarray:
        """The solver's coefficients for the same predictions."""
        whole = coefficients.copy()
        whole[self.lines] = np.linalg.solve(self.matrix, coefficients[self.lines]) * ~self.aliased[:, None]
        return whole

    def apply(self, shard: Shard, expected: np.ndarray) -> tuple[Shard, np.ndarray]:
        """The shard in the new columns, and for each replaced one the rows in which it is more than rounding.

        `expected` is roughly the size of each new column, which decides how precisely it is summed.
        """
        X, live = shard.X, self.replaced & ~self.aliased
        columns, factors = self.lines[:-1], self.matrix[:, live]
        is_fine = (self.magnitudes > EXTENDED * expected)[live]
        values, telling = memory.zeros((X.shape[0], factors.shape[1])), np.zeros(len(live))
        for first in range(0, X.shape[0] * bool(live.any()), BLOCK_ROWS):
            rows = slice(first, first + BLOCK_ROWS)
            block = X[rows][:, columns]
            values[rows] = block @ factors[:-1] + factors[-1]
            if is_fine.any():
                fine = factors[:, is_fine].astype(np.longdouble)
                values[rows, is_fine] = block.astype(np.longdouble) @ fine[:-1] + fine[-1]
            terms = abs(block) @ np.abs(factors[:-1]) + np.abs(factors[-1])
            telling[live] += (shard.row_weights[rows] > 0) @ (np.abs(values[rows]) > 1e3 * ROUNDING * terms)
        return replace(shard, X=_with_columns(X, self.lines[self.replaced], self.lines[live], values)), telling


def split_dependent(
    gram: np.ndarray, settled: np.ndarray, barred: np.ndarray, pivot: float = PIVOT, floors: Any = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Extend the `settled` columns by all that are far from their span, by pivoted Cholesky.

    Returns which are then settled, and the least-squares coefficients on them of each other column. `barred` columns
    are never settled, nor are those whose remainders are below their `floors`.
    """
    scale = np.where(gram.diagonal() > 0, np.maximum(gram.diagonal(), floors**2 / pivot), np.inf) ** -0.5
    gram = gram * scale * scale[:, None]

    def explain(known: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.linalg.solve(gram[np.ix_(known, known)], gram[np.ix_(known, others)])

    open_ = ~settled & ~barred
    remainder = gram[np.ix_(open_, open_)] - gram[np.ix_(open_, settled)] @ explain(settled, open_)
    settled = settled.copy()
    if remainder.diagonal().max(initial=0) > pivot:
        _, order, rank, _ = lapack.dpstrf(remainder, tol=pivot)
        settled[np.flatnonzero(open_)[order[:rank] - 1]] = True
    unscale = np.divide(1, scale, out=np.zeros(len(scale)), where=scale > 0)
    return settled, scale[settled, None] * explain(settled, ~settled) * unscale[~settled]


def _with_columns(X: Any, cleared: np.ndarray, columns: np.ndarray, values: np.ndarray) -> Any:
    if isinstance(X, np.ndarray):
        X = widened(X, copy=True)
        X[:, cleared] = 0.0
        X[:, columns] = values
        return X
    kept = np.ones(X.shape[1])
    kept[cleared] = 0.0
    places = sparse.eye_array(X.shape[1], format="csr")[columns]
    X = sparse.csr_array(X @ sparse.diags_array(kept) + sparse.csr_array(values) @ places)
    X.eliminate_zeros()
    X.sort_indices()
    return sparse_rows(X.data, X.indices, X.indptr, X.shape[1])
