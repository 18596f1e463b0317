"""Recent steps and the changes of the gradient over them, with which BFGS corrects the first guess."""

from dataclasses import dataclass, field

import numpy as np

from thinwire._utils.jit import kernel
from thinwire.methods.auto.directions import solve_low_rank
from thinwire.methods.auto.reading import Difference

FEWEST, MOST = 12, 100


@dataclass
class Pairs:
    """Changes are kept per unit of the rows' mean curvature, so that old pairs follow it as it drifts.

    A pair is scaled until its step's largest entry is 1, and then fits float32.
    """

    places: list[np.ndarray] = field(default_factory=list)  # empty where a pair covers every coordinate
    values: list[np.ndarray] = field(default_factory=list)  # two lines each: the step and the change

    def add(self, difference: Difference, level: float, entries: int) -> None:
        """Keep about as many pairs as have that many `entries` in all."""
        keep = min(max(entries // len(difference.step), FEWEST), MOST, FEWEST + 2 * len(difference.step))
        self.places[:] = [*self.places[1 - keep :], difference.places]
        self.values[:] = [*self.values[1 - keep :], _shrunk(difference.step, difference.change, level)]

    def with_moved(self, coordinates: np.ndarray, size: int) -> np.ndarray:
        """These sorted coordinates, and all that the steps have moved."""
        if len(coordinates) == size:
            return coordinates
        marks = np.zeros(size, bool)
        marks[coordinates] = True
        for places, pair in zip(self.places, self.values, strict=True):
            _mark(places, pair, marks)
        return marks.nonzero()[0]

    def gather(self, coordinates: np.ndarray, size: int) -> np.ndarray:
        """The steps and the changes, a row for each pair, in some coordinates. Changes that are not known are NaN."""
        positions, gathered = _positions(coordinates, size), np.empty((2, len(self.values), len(coordinates)))
        for at, (places, pair) in enumerate(zip(self.places, self.values, strict=True)):
            _scatter(places, pair, positions, gathered, at)
        return gathered


@kernel
def _shrunk(step: np.ndarray, change: np.ndarray, level: float) -> np.ndarray:
    pair, largest = np.empty((2, step.size), np.float32), 0.0
    for i in range(step.size):
        largest = max(largest, abs(step[i]))
    for i in range(step.size):
        pair[0, i], pair[1, i] = step[i] / largest, min(max(change[i] / (level * largest), -1e30), 1e30)
    return pair


@kernel
def _mark(places: np.ndarray, pair: np.ndarray, marks: np.ndarray) -> None:
    for i in range(pair.shape[1]):
        marks[np.uint64(places[i] if places.size else i)] |= pair[0, i] != 0


@kernel
def _positions(coordinates: np.ndarray, size: int) -> np.ndarray:
    positions = np.full(size, -1, np.int32)
    for at in range(coordinates.size):
        positions[coordinates[at]] = at
    return positions


@kernel
def _scatter(places: np.ndarray, pair: np.ndarray, positions: np.ndarray, out: np.ndarray, row: int) -> None:
    steps, changes = out[0, row], out[1, row]
    for at in range(steps.size):
        steps[at], changes[at] = 0.0, np.nan
    for i in range(pair.shape[1]):
        position = positions[np.uint64(places[i] if places.size else i)]
        if position >= 0:
            steps[np.uint64(position)], changes[np.uint64(position)] = pair[0, i], pair[1, i]


@kernel
def overlap(earlier: float, later: float, across: float, back: float) -> float:
    """How much of one pair (s, y) to take from the next (t, z), given s'y, t'z, t'y and s'z.

    On a quadratic that makes the steps conjugate, as an exact line search would, and BFGS then forgets no pair
    (Vlcek and Luksan, 2013). It is 0 where the two disagree, or are nearly parallel.
    """
    product = earlier * later
    agree = earlier > 0 and later > 0 and (across - back) ** 2 < 0.01 * product
    return across / earlier if agree and 0 < across * back < 0.98 * product else 0.0


def stretch(step: np.ndarray, change: np.ndarray, diagonal: np.ndarray, leading: np.ndarray) -> float:
    """The factor that fits a diagonal to one pair, apart from the `leading` directions."""
    product = float(step @ change)
    return float(change @ solve_low_rank(diagonal, leading, change)) / product if product > 0 else 1.0
