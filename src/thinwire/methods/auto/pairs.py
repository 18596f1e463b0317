"""Recent steps and the changes of the gradient over them, with which BFGS corrects the first guess."""

from dataclasses import dataclass, field

import numpy as np

from thinwire.jit import kernel

FEWEST, MOST = 12, 100


@dataclass
class Pairs:
    """Changes are kept per unit of the rows' mean curvature, so that old pairs follow it as it drifts."""

    places: list[np.ndarray] = field(default_factory=list)  # empty where a pair covers every coordinate
    steps: list[np.ndarray] = field(default_factory=list)
    changes: list[np.ndarray] = field(default_factory=list)

    def add(self, step: np.ndarray, change: np.ndarray, known: np.ndarray, entries: int) -> None:
        """Store a pair where its change is `known`, and keep about as many pairs as have that many `entries` in all."""
        places = np.zeros(0, np.int64)
        if not known.all():
            places = np.flatnonzero(known)
            step, change = step[places], change[places]
        keep = min(max(entries // len(step), FEWEST), MOST)
        for history, entry in ((self.places, places), (self.steps, step), (self.changes, change)):
            history[:] = [*history[1 - keep :], entry]

    def with_moved(self, coordinates: np.ndarray, size: int) -> np.ndarray:
        """These sorted coordinates, and all that the steps have moved."""
        if len(coordinates) == size:
            return coordinates
        marks = np.zeros(size, bool)
        marks[coordinates] = True
        for places, step in zip(self.places, self.steps, strict=True):
            _mark(places, step, marks)
        return np.flatnonzero(marks)

    def gather(self, coordinates: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The steps and the changes, a row each, in some coordinates. Changes that are not known are NaN."""
        positions = np.full(size, -1, np.int32)
        positions[coordinates] = np.arange(len(coordinates))
        shape = len(self.steps), len(coordinates)
        steps, changes = np.zeros(shape), np.full(shape, np.nan)
        for at, pair in enumerate(zip(self.places, self.steps, self.changes, strict=True)):
            _scatter(*pair, positions, steps, changes, at)
        return steps, changes


@kernel
def _mark(places: np.ndarray, step: np.ndarray, marks: np.ndarray) -> None:
    for i in range(step.size):
        marks[places[i] if places.size else i] |= step[i] != 0


@kernel
def _scatter(
    places: np.ndarray,
    step: np.ndarray,
    change: np.ndarray,
    positions: np.ndarray,
    S: np.ndarray,
    Y: np.ndarray,
    row: int,
) -> None:
    for i in range(step.size):
        position = positions[places[i] if places.size else i]
        if position >= 0:
            S[row, position], Y[row, position] = step[i], change[i]


def stretch(step: np.ndarray, change: np.ndarray, diagonal: np.ndarray) -> float:
    """The factor that fits a diagonal to one pair."""
    product = float(step @ change)
    return float(change @ (change / diagonal)) / product if product > 0 else 1.0
