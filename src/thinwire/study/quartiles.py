"""Quartiles from two sums: counts in coarse bins, and then on a decimal grid inside the bins that hold a quartile.

The result is the usual quartile (R's type 7) of the values once they are rounded to that grid, which is about a
thousandth of the deviation. So it is exact for values that were recorded with fewer digits.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from thinwire._utils.jit import exact_kernel

SHARES = (0.25, 0.5, 0.75)
CUTS = 41  # around the mean, and ever further apart in the tails, where bins would otherwise hold single rows
DECADES = 5  # of further cuts around zero, since a few huge values make the deviation useless for the rest
RUN = 512  # values that stay in the first cache
POWERS = 4  # the sums from which a mean and a deviation follow
LEAST_STEPS = 50  # in a bin; a decimal step gives up to ten times as many


class Window(NamedTuple):
    """A coarse bin, and its grid: the multiples of ten to the power `exponent`."""

    low: float
    high: float
    exponent: int

    @classmethod
    def between(cls, low: float, high: float) -> "Window":
        return cls(low, high, math.floor(math.log10((high - low) / LEAST_STEPS)))

    @property
    def points(self) -> range:
        """The grid, as multiples of its step."""
        first, last = (round(end / 10.0**self.exponent) for end in self[:2])
        if not 0 <= last - first <= 20 * LEAST_STEPS:
            raise ValueError("the grid is too fine")
        return range(first, last + 1)

    def value(self, place: int) -> float:
        return float(f"{self.points[place]}e{self.exponent}")


class Column(NamedTuple):
    """A node's values, NaN where missing, with each row's weight and its line of the table.

    Line 0 is for all rows together. A row that has that line is in no group.
    """

    values: np.ndarray
    weights: np.ndarray
    lines: np.ndarray

    def summary(self, centre: float, cuts: Sequence[float], lines: int) -> tuple[np.ndarray, np.ndarray]:
        """For the first `lines`: the sums of w, w d, w d^2 and w^2, where d is the distance from the centre; and the
        weight below the first cut, between the cuts, and from the last on."""
        sums = _summary(*self, float(centre), np.fromiter(cuts, np.float64), lines)
        return sums[:, :POWERS], sums[:, POWERS:]


class Grids:
    """The windows of each line, in which nodes sum the weight at each point."""

    def __init__(self, by_line: Sequence[Sequence[Window]]) -> None:
        windows = [window for own in by_line for window in own]
        lines = [line for line, own in enumerate(by_line) for _ in own]
        grids, cuts = [window.points for window in windows], sorted({end for window in windows for end in window[:2]})
        self._starts, self._cuts = list(accumulate(map(len, grids), initial=0)), np.fromiter(cuts, np.float64)
        # For each line and each bin between the cuts: a grid's step, first point, length and place among all. Where
        # there is no window, all weight goes to a spare place at the end.
        self._table = np.full((len(by_line) + 1, len(cuts) + 1, 4), [math.inf, 0, 1, self._starts[-1]])
        for line, (low, high, exponent), grid, start in zip(lines, windows, grids, self._starts, strict=False):
            inside = slice(bisect(cuts, low), bisect(cuts, high))
            self._table[line, inside] = 10.0**exponent, grid.start, len(grid), start

    def weigh(self, column: Column) -> list[np.ndarray]:
        """In the order of the windows."""
        _weigh(*column, self._cuts, self._table, sums := np.zeros(self._starts[-1] + 1))
        return [sums[start:stop] for start, stop in pairwise(self._starts)]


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
        self._wanted = sorted({at for at in self._bins.ravel().tolist() if 0 < at < len(cuts)})
        self.windows = [Window.between(cuts[at - 1], cuts[at]) for at in self._wanted]

    def finish(self, counts: list[np.ndarray]) -> tuple[list[float], float]:
        """From the counts in the `windows`: the quartiles, and the largest share of the weight at one of them."""
        values, most = np.full(self._ranks.shape, np.nan), 0.0
        for at, window, own in zip(self._wanted, self.windows, counts, strict=True):
            inside = self._bins == at
            steps = (self._below[at] + own.cumsum() / self._total)[:-1].searchsorted(self._ranks[inside]).tolist()
            values[inside], most = list(map(window.value, steps)), max(most, *(own[at] / self._total for at in steps))
        quartiles = values[:, 0] + self._parts * (values[:, 1] - values[:, 0])
        return [float(f"{value:.15g}") for value in quartiles.tolist()], most


@exact_kernel
def _bins(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """How many cuts are at most each value. With so few, counting in vectors beats a search and its branches."""
    bins = np.zeros(values.size, np.intp)
    for first in range(0, values.size, RUN):
        run, passed = values[first : first + RUN], bins[first : first + RUN]
        for cut in cuts:
            for at in range(run.size):
                passed[at] += cut <= run[at]
    return bins


@exact_kernel
def _summary(
    values: np.ndarray, weights: np.ndarray, lines: np.ndarray, centre: float, cuts: np.ndarray, count: int
) -> np.ndarray:
    sums, bins = np.zeros((count, POWERS + cuts.size + 1)), _bins(values, cuts)
    for row in range(values.size):
        distance, weight, line = values[row] - centre, weights[row], lines[row] * (lines[row] < count)
        if not np.isnan(distance):
            sums[line, POWERS + bins[row]] += weight
            sums[line, 0] += weight
            sums[line, 1] += weight * distance
            sums[line, 2] += weight * distance * distance
            sums[line, 3] += weight * weight
    for line in range(1, count):
        for at in range(sums.shape[1]):
            sums[0, at] += sums[line, at]
    return sums


@exact_kernel
def _weigh(
    values: np.ndarray, weights: np.ndarray, lines: np.ndarray, cuts: np.ndarray, table: np.ndarray, sums: np.ndarray
) -> None:
    spare = len(table) - 1
    for row, at in enumerate(_bins(values, cuts)):
        for line in 0, lines[row] if 0 < lines[row] < spare else spare:
            place = np.rint(values[row] / table[line, at, 0]) - table[line, at, 1]
            if 0 <= place < table[line, at, 2]:  # which a missing value fails
                sums[np.uint64(table[line, at, 3] + place)] += weights[row]
