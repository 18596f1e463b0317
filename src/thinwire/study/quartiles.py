"""Quartiles from two sums: counts in coarse bins, and then on a decimal grid inside the bins that hold a quartile.

The result is the usual quartile (R's type 7) of the values once they are rounded to that grid, which is about a
thousandth of the deviation. So it is exact for values that were recorded with fewer digits.
"""

import math
from typing import NamedTuple

import numpy as np

SHARES = (0.25, 0.5, 0.75)
CUTS = 41  # around the mean, and ever further apart in the tails, where bins would otherwise hold single rows
DECADES = 5  # of further cuts around zero, since a few huge values make the deviation useless for the rest
LEAST_STEPS = 50  # in a bin; a decimal step gives up to ten times as many


class Window(NamedTuple):
    """A coarse bin, and its grid: the multiples of ten to the power `exponent`."""

    low: float
    high: float
    exponent: int

    @classmethod
    def between(cls, low: float, high: float) -> "Window":
        return cls(low, high, math.floor(math.log10((high - low) / LEAST_STEPS)))

    def weigh(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weight at each point of the grid. The values are sorted."""
        inside, (first, last) = slice(*np.searchsorted(values, self[:2])), self._steps(np.array(self[:2]))
        if not 0 <= last - first <= 20 * LEAST_STEPS:
            raise ValueError("the grid is too fine")
        return np.bincount(self._steps(values[inside]) - first, weights[inside], last - first + 1)

    def value(self, place: int) -> float:
        return float(f"{self._steps(np.array(self.low)) + place}e{self.exponent}")

    def _steps(self, values: np.ndarray) -> np.ndarray:
        return np.rint(values / 10.0**self.exponent).astype(np.int64)


def coarse_cuts(mean: float, deviation: float, spread: float) -> list[float]:
    """For groups whose mean square distance from `mean` is at most `spread` times the variance.

    By Markov's inequality, their quartiles lie within twice the root of that.
    """
    deviation = max(deviation, 1e-6 * abs(mean), 1e-100)
    reach = math.asinh(4 * 2.1 * math.sqrt(spread))
    cuts = mean + deviation / 4 * np.sinh(np.linspace(-reach, reach, CUTS))
    near_zero = deviation * 10.0 ** (-np.arange(2, 2 * DECADES + 1) / 2)
    near_zero = np.concatenate([near_zero, -near_zero, [0.0]])
    return np.union1d(cuts, near_zero[(near_zero > cuts[0]) & (near_zero < cuts[-1])]).tolist()


def coarse_counts(cuts: list[float], values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weight below the first cut, between the cuts, and from the last on. The values are sorted."""
    return np.diff(np.append(0, weights.cumsum())[[0, *np.searchsorted(values, cuts), len(values)]])


class Search:
    """The coordinator's search for one group's quartiles. `rows` is their count, or None if they have weights."""

    def __init__(self, cuts: list[float], counts: np.ndarray, rows: int | None) -> None:
        self._total, self._below = counts.sum(), np.append(0, counts.cumsum()) / counts.sum()
        if rows is None:  # the lowest value with that share of the weight; at an exact tie, the midpoint to the next
            self._ranks, self._parts = np.add.outer(SHARES, [-1e-12, 1e-12]), np.full(len(SHARES), 0.5)
        else:
            whole, self._parts = np.divmod(np.multiply(SHARES, rows - 1), 1)
            self._ranks = (np.column_stack([whole, whole + (self._parts > 0)]) + 0.5) / rows
        self._bins = np.searchsorted(self._below[1:], self._ranks)
        self._wanted = [at for at in np.unique(self._bins).tolist() if 0 < at < len(cuts)]
        self.windows = [Window.between(cuts[at - 1], cuts[at]) for at in self._wanted]

    def finish(self, counts: list[np.ndarray]) -> tuple[list[float], float]:
        """From the counts in the `windows`: the quartiles, and the largest share of the weight at one of them."""
        values, most = np.full(self._ranks.shape, np.nan), 0.0
        for at, window, own in zip(self._wanted, self.windows, counts, strict=True):
            for place in zip(*np.nonzero(self._bins == at), strict=True):
                step = np.searchsorted(self._below[at] + own.cumsum() / self._total, self._ranks[place])
                step = min(int(step), len(own) - 1)
                values[place], most = window.value(step), max(most, own[step] / self._total)
        quartiles = values[:, 0] + self._parts * (values[:, 1] - values[:, 0])
        return [float(f"{value:.15g}") for value in quartiles], most
