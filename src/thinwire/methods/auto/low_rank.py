"""A diagonal plus low rank: the initial Hessian where the coordinator has too few rows for a dense block."""

from typing import NamedTuple

import numpy as np

from thinwire.methods.auto.profile import Profile
from thinwire.methods.auto.tuning import TUNING
from thinwire.problem.hessians import leading_directions


class Directions(NamedTuple):
    """Those in which the coordinator's rows clearly vary, per unit of curvature. All outputs have the same ones."""

    vectors: np.ndarray  # a line for each column
    unexplained: np.ndarray  # for each coordinate, the share of its column's mean square that they leave
    outputs: int

    @classmethod
    def find(cls, profile: Profile) -> "Directions":
        """By one step of subspace iteration on a sample of the rows."""
        rows, stride = profile.linear.rows, max(1, profile.own_rows // TUNING.direction_rows)
        squares = np.append(profile.linear.pooled.view.own_squares, [1.0] * rows.intercept)
        for count in TUNING.direction_counts:
            vectors = leading_directions(rows, 0, count, stride, squares.sum())
            if vectors.shape[1] < TUNING.directions_found * count:
                break
        unexplained = (1 - (vectors**2).sum(axis=1) / squares.clip(TUNING.tiny)).clip(TUNING.least_unexplained)
        return cls(np.asfortranarray(vectors), unexplained.repeat(rows.outputs), rows.outputs)

    def on(self, where: np.ndarray) -> np.ndarray:
        """A line for each of these coordinates, and a column for each direction and output."""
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


def secant_scale(step: np.ndarray, change: np.ndarray, diagonal: np.ndarray, leading: np.ndarray) -> float:
    """y'B^-1 y / s'y for B as in `solve_low_rank`: the usual factor that fits a diagonal to the newest pair."""
    product = float(step @ change)
    return float(change @ solve_low_rank(diagonal, leading, change)) / product if product > 0 else 1.0
