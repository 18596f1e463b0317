"""A new loss: expectile regression, which is to the mean what quantile regression is to the median.

python examples/new_loss.py
"""

from dataclasses import dataclass

import numpy as np

import thinwire


@dataclass(frozen=True)
class Expectile(thinwire.Loss):
    """(z - y)^2, times the level where the target lies above the prediction, and times 1 - level below it."""

    name = "expectile"
    dispersion = "estimated"
    max_curvature = 2.0
    has_zero_minimum = is_of_residual = True
    level: float = 0.5

    def __post_init__(self):
        if not 0 < self.level < 1:
            raise ValueError("the level must lie between 0 and 1")

    @staticmethod
    def row(z, y, p, q):
        weight = p if y > z else 1 - p
        return weight * (z - y) ** 2, 2 * weight * (z - y), 2 * weight

    def slope_range(self, y):
        return -np.inf, np.inf

    def conjugate(self, a, y):
        return a * y + a**2 / (4 * np.where(a < 0, self.level, 1 - self.level))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3))
    y = X @ [0.5, -0.3, 0.0] + np.exp(X[:, 2] / 2) * rng.normal(size=600)
    print(thinwire.fit([(X, y)], loss="expectile:0.9", nodes=3, inference="robust"))
