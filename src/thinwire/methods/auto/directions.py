"""The guess at the Hessian from few rows: the directions in which they clearly vary, and a diagonal for the rest."""

from dataclasses import dataclass

import numpy as np

from thinwire.problem.hessians import leading_directions
from thinwire.problem.linear import LinearProblem

COUNTS, ROWS = (16, 64), 1000  # the directions that are sought, more if all stand out; about the rows that are read
LEAST_LEFT = 0.02


@dataclass(frozen=True)
class Directions:
    """Per unit of a row's curvature. With several outputs, each has the same directions."""

    vectors: np.ndarray  # a line for each column
    left: np.ndarray  # for each coordinate, the share of its column's mean square that they leave
    outputs: int

    @classmethod
    def find(cls, problem: LinearProblem) -> "Directions":
        rows, view = problem.rows, problem.pooled.view
        assert view is not None
        squares = np.append(view.own_squares, [1.0] * rows.intercept)
        for count in COUNTS:
            vectors = leading_directions(rows, 0, count, max(1, int(rows.starts[1]) // ROWS), squares.sum())
            if vectors.shape[1] < 0.75 * count:
                break
        left = (1 - (vectors**2).sum(axis=1) / squares.clip(1e-300)).clip(LEAST_LEFT)
        return cls(np.asfortranarray(vectors), np.repeat(left, rows.outputs), rows.outputs)

    def on(self, where: np.ndarray) -> np.ndarray:
        """A line for each of these coordinates, and a column for each direction and output."""
        if self.outputs == 1:
            return np.ascontiguousarray(self.vectors[where])
        lines, outputs = np.divmod(where, self.outputs)
        spread = np.zeros((len(where), self.outputs, self.vectors.shape[1]))
        spread[np.arange(len(where)), outputs] = self.vectors[lines]
        return spread.reshape(len(where), self.outputs * self.vectors.shape[1])


def solve_low_rank(diagonal: np.ndarray, leading: np.ndarray, v: np.ndarray) -> np.ndarray:
    """(diag(diagonal) + leading leading')^-1 v, by Woodbury's identity.

    If `leading` has fewer lines than v, it holds for each output, and so must the diagonal.
    """
    if not leading.size:
        return v / diagonal
    outputs = len(v) // len(leading)
    scaled = leading / diagonal[::outputs, None]
    inner = np.eye(leading.shape[1]) + leading.T @ scaled
    return v / diagonal - (scaled @ np.linalg.solve(inner, scaled.T @ v.reshape(-1, outputs))).ravel()
