"""Recent steps and the changes of the gradient over them, with which BFGS corrects the initial Hessian."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from thinwire._utils.jit import kernel
from thinwire.methods.auto.messages import PooledEvaluation
from thinwire.methods.auto.tuning import TUNING

_LARGEST = float(np.finfo(np.float32).max) ** 0.5  # so that sums of stored changes stay finite


class SecantPair(NamedTuple):
    """A step and the gradient's change over it, in the coordinates where that is known."""

    coordinates: np.ndarray  # empty if it is known in all
    step: np.ndarray
    change: np.ndarray

    @classmethod
    def between(cls, base: PooledEvaluation, new: PooledEvaluation) -> "SecantPair":
        """Known where the step moved, or both gradients were rounded finely."""
        is_known = (new.is_fine & base.is_fine) | (new.x != base.x)
        if np.count_nonzero(is_known) == len(is_known):
            return cls(np.zeros(0, np.int64), new.x - base.x, new.gradient - base.gradient)
        known = is_known.nonzero()[0]
        return cls(known, new.x[known] - base.x[known], new.gradient[known] - base.gradient[known])

    def squared_norm(self, weights: np.ndarray) -> float:
        """The sum of the squared step times `weights`, which cover all coordinates."""
        return float((weights[self.coordinates] if len(self.coordinates) else weights[: len(self.step)]) @ self.step**2)


@dataclass
class SecantPairs:
    """Changes are kept per unit of the rows' mean curvature, so that old pairs follow it as it drifts."""

    last_moved: np.ndarray  # for each coordinate, the number of the last pair whose step moved it
    count: int = 0  # of all pairs so far
    coordinates: list[np.ndarray] = field(default_factory=list)
    values: list[np.ndarray] = field(default_factory=list)  # the step and the change, scaled to fit float32

    @classmethod
    def empty(cls, size: int) -> "SecantPairs":
        """No pairs yet, for points of this size."""
        return cls(np.zeros(size, np.int32))

    def __len__(self) -> int:
        return len(self.values)

    def add(self, pair: SecantPair, mean_curvature: float, entries: int) -> None:
        """Keep about as many pairs as have so many `entries`. More than two for each coordinate add nothing."""
        (fewest, most), size, self.count = TUNING.pair_counts, len(pair.step), self.count + 1
        keep = min(max(entries // size, fewest), most, fewest + 2 * size)
        self.coordinates[:] = [*self.coordinates[1 - keep :], pair.coordinates]
        self.values[:] = [*self.values[1 - keep :], _record(*pair, mean_curvature, self.last_moved, self.count)]

    def moved(self) -> np.ndarray:
        """A mask of the coordinates that the kept steps have moved."""
        return self.last_moved > self.count - len(self.values)

    def gather(self, where: np.ndarray, mean_curvature: float, ridge: np.ndarray) -> np.ndarray:
        """The steps, and the changes with the ridge's part, in some coordinates. Changes that are not known are NaN."""
        positions, gathered = np.zeros(len(self.last_moved), np.int32), np.empty((2, len(self), len(where)))
        positions[where] = np.arange(1, len(where) + 1)
        for row, (coordinates, pair) in enumerate(zip(self.coordinates, self.values, strict=True)):
            _scatter(coordinates, pair, positions, mean_curvature, ridge, gathered, row)
        return gathered


@kernel
def overlap(earlier: float, later: float, across: float, back: float, limits: tuple[float, float]) -> float:
    """How much of one pair (s, y) to take from the next (t, z), given s'y, t'z, t'y and s'z.

    On a quadratic that makes the steps conjugate, as an exact line search would, and BFGS then forgets no pair
    (Vlcek and Luksan, 2013). It is 0 where the two disagree about the Hessian, or are nearly parallel.
    """
    agree = earlier > 0 and (across - back) ** 2 < limits[0] * earlier * later
    return across / earlier if agree and 0 < across * back < limits[1] * earlier * later else 0.0


@kernel
def _record(
    coordinates: np.ndarray, step: np.ndarray, change: np.ndarray, unit: float, last_moved: np.ndarray, number: int
) -> np.ndarray:
    """The pair, scaled until its step's largest entry is 1. Notes the coordinates that it moved."""
    pair, largest = np.empty((2, step.size), np.float32), 0.0
    for i in range(step.size):
        largest = max(largest, abs(step[i]))
        if step[i] != 0:
            last_moved[coordinates[i] if coordinates.size else i] = number
    for i in range(step.size):
        pair[0, i], pair[1, i] = step[i] / largest, min(max(change[i] / (unit * largest), -_LARGEST), _LARGEST)
    return pair


@kernel
def _scatter(coordinates: Any, pair: Any, positions: Any, unit: float, ridge: Any, out: np.ndarray, row: int) -> None:
    steps, changes = out[0, row], out[1, row]
    steps[:], changes[:] = 0.0, np.nan
    for i in range(pair.shape[1]):
        at = positions[np.uint64(coordinates[i] if coordinates.size else i)] - 1
        if at >= 0:
            steps[at], changes[at] = pair[0, i], unit * pair[1, i] + ridge[at] * pair[0, i]
