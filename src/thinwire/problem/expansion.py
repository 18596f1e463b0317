"""The second-order expansion of the pooled data term, with bounds on its rounding errors."""

import math
from dataclasses import dataclass, replace

import numpy as np


@dataclass
class Expansion:
    """f(point + d) is about value + gradient'd + d' hessian d / 2, and exactly that under the squared loss.

    Attributes
    ----------
    point, value, gradient : ndarray, float, ndarray
        Where it was taken, and the data term and its gradient there.
    hessian : ndarray
        In the sorted `coordinates`, which hold all non-zeros of the point.
    value_error, gradient_error : float, ndarray
        The most by which those are off.
    hessian_error : ndarray
        Entry i, j of the Hessian is off by at most the product of entries i and j here.
    staleness : float
        If the Hessian is from another point, each row's curvature here is within a factor of exp(staleness) of that.
    """

    point: np.ndarray
    value: float
    gradient: np.ndarray
    hessian: np.ndarray
    coordinates: np.ndarray
    value_error: float
    gradient_error: np.ndarray
    hessian_error: np.ndarray
    staleness: float = 0.0

    @property
    def is_whole(self) -> bool:
        """Whether the Hessian covers every coordinate."""
        return len(self.coordinates) == len(self.point)

    def moved(self, point: np.ndarray) -> "Expansion":
        """The same quadratic around another point. Its Hessian must be whole."""
        move = point - self.point
        change, spread = self.hessian @ move, float(self.hessian_error @ np.abs(move))
        return replace(
            self,
            point=point,
            value=self.value + float((self.gradient + change / 2) @ move),
            gradient=self.gradient + change,
            value_error=self.value_error + float(self.gradient_error @ np.abs(move)) + spread**2 / 2,
            gradient_error=self.gradient_error + self.hessian_error * spread,
        )


def round_off(rows: float) -> float:
    """Of a float64 sum over so many rows, as a share of its terms' size."""
    return 4e-15 * (1 + math.sqrt(max(rows, 0)) / 100)
