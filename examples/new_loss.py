"""A new loss: Gamma regression with a log link, for positive targets such as costs.

python examples/new_loss.py
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import xlogy

import thinwire


@dataclass(frozen=True)
class Gamma(thinwire.Loss):
    """Half the deviance: y exp(-z) + z - log(y) - 1."""

    name = "gamma"
    dispersion = "estimated"
    ratio_name = "mean ratio"
    has_zero_minimum = is_exponential = True

    @staticmethod
    def row(z, y, p, q):
        ratio = y * math.exp(-z)
        return ratio + z - math.log(y) - 1, 1 - ratio, ratio

    def slope_range(self, y):
        return -np.inf, 1.0

    def conjugate(self, a, y):
        return a * np.log(y) + xlogy(1 - a, 1 - a) + a

    def accepts(self, y):
        return y > 0

    def information(self, z, curvatures):  # the link is not canonical, and the expected curvature is 1 at every z
        return np.ones_like(z)

    def link(self, mean):
        return np.log(mean)

    def mean(self, z):
        return np.exp(z)

    def scales(self, mean, spread):
        return 1.0, spread / mean[0]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3))
    costs = rng.gamma(2.0, 500 * np.exp(X @ [0.5, -0.3, 0.0]))
    print(thinwire.fit([(X, costs)], loss="gamma", nodes=3, inference=True))
