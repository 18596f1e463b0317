"""The one Hessian of a window: pooled from all nodes, or estimated from the coordinator's own rows."""

import math
from dataclasses import dataclass

import numpy as np

from thinwire._utils.jit import exact_kernel
from thinwire.methods.auto.tuning import TUNING
from thinwire.methods.auto.windows.messages import taken
from thinwire.methods.auto.windows.tuning import WINDOW
from thinwire.methods.auto.windows.view import View
from thinwire.problem.linear import LinearProblem


@dataclass
class WindowHessian:
    """In the working set, and in float32: it only guides the steps, which are bound by reading it.

    A coordinate that has joined the working set since has only a cautious diagonal entry.
    """

    matrix: np.ndarray
    is_known: np.ndarray  # False for those
    precision: float = 0.0  # to which it was rounded
    own: np.ndarray | None = None  # that of the coordinator's rows, if it is estimated from those
    blur: float = 0.0  # to add to the diagonal, for the errors of rounding
    trace: float = 0.0
    typical: float = 0.0  # the root mean square of its eigenvalues
    cautious: float = 0.0  # their mean, each weighted by itself

    @classmethod
    def pooled(cls, matrix: np.ndarray, precision: float = 0.0, nodes: int = 1) -> "WindowHessian":
        blur = WINDOW.blur * precision * math.sqrt(len(matrix) * (nodes - 1))
        return cls(matrix.astype(np.float32, copy=False), np.ones(len(matrix), bool), precision, blur=blur)._measured()

    @classmethod
    def estimated(cls, problem: LinearProblem, coordinates: np.ndarray, x: np.ndarray) -> "WindowHessian":
        """It is shrunk toward a diagonal, most in the columns that few of the coordinator's rows have."""
        first, share, rows = problem.first_node(), problem.first_share, problem.rows
        own, (few, many) = next(View(first, first, coordinates, coordinates).hessians(x)), WINDOW.own_prior
        counts, own = np.append(rows.entry_counts(0), rows.starts[1])[coordinates], own.astype(np.float32)
        prior = (1 - share) * np.minimum(few / (few + counts) + many * len(own) / (len(own) + rows.starts[1]), 1)
        scale = np.sqrt((1 - prior) / share, dtype=np.float32)
        matrix = own * scale
        matrix *= scale[:, None]
        matrix.flat[:: len(own) + 1] += prior * np.median(own.diagonal()) / share
        return cls(matrix, np.ones(len(own), bool), own=own)._measured()

    @property
    def is_own(self) -> bool:
        return self.own is not None

    def extend(self, lines: np.ndarray, entries: np.ndarray, precision: float) -> None:
        """Take in the pooled lines of the coordinates that it did not know."""
        entries[:, lines] = (entries[:, lines] + entries[:, lines].T) / 2
        self.matrix[lines], self.matrix[:, lines], self.is_known[lines] = entries, entries.T, True
        old = (1 - len(lines) / len(self.matrix)) ** 2  # the share of its entries
        self.precision = math.sqrt(old * self.precision**2 + (1 - old) * precision**2)
        self._measured()

    def move_to(self, places: np.ndarray, fallback: float) -> None:
        """Another working set, whose coordinates had these `places` in the last, or -1.

        Those that enter may all pull the same way, as far as the known ones' entries allow.
        """
        self.is_known, known = taken(self.is_known, places), max(len(self.matrix), 1)
        crowding = np.count_nonzero(~self.is_known) / math.sqrt(known)
        self.matrix = _taken_square(
            self.matrix, places, (self.trace / known or fallback) + crowding * (self.typical or fallback)
        )
        if self.own is not None:
            self.own = _taken_square(self.own, places, float(self.own.diagonal().max()))

    def _measured(self) -> "WindowHessian":
        squares, self.trace = float(self.matrix.ravel() @ self.matrix.ravel()), float(self.matrix.trace())
        if self.trace > 0:
            self.typical, self.cautious = math.sqrt(squares / len(self.matrix)), squares / self.trace
        self.blur = max(self.blur, WINDOW.single_blur * math.sqrt(squares), TUNING.tiny)
        return self


@exact_kernel
def _taken_square(matrix: np.ndarray, places: np.ndarray, diagonal: float) -> np.ndarray:
    out = np.zeros((places.size, places.size), matrix.dtype)
    for i, old in enumerate(places):
        for j in range(places.size * (old >= 0)):
            out[i, j] = matrix[old, np.uint64(places[j])] if places[j] >= 0 else 0.0
        out[i, i] = diagonal if old < 0 else out[i, i]
    return out
