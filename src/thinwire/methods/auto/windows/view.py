"""A process's rows as a window sees them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from thinwire._utils.jit import in_threads
from thinwire.methods.auto.tuning import TUNING
from thinwire.problem import many_points
from thinwire.problem.hessians import dense_blocks
from thinwire.problem.linear import LinearProblem
from thinwire.problem.rows import Keep, RowBlock


class View:
    """The problem in the columns of a working set, or in all if a copy would save little; and the last pass over it.

    Attributes
    ----------
    points : ndarray
        Those of that pass, within their bounds.
    losses, gradients : ndarray
        For each local node and point. Gradients are in the working set.
    """

    losses: np.ndarray
    gradients: np.ndarray
    _slopes: np.ndarray

    def __init__(self, whole: LinearProblem, part: LinearProblem, coordinates: np.ndarray, places: np.ndarray) -> None:
        self.coordinates, self._whole, self._part, self._places = coordinates, whole, part, places
        groups, self.points = whole.penalty.groups((whole.size,)), np.zeros(0)
        base: Any = groups.base if groups else whole.penalty
        self._bounds = base.table((whole.size,))[2:, coordinates] if base.is_bounded else None

    @classmethod
    def of(cls, problem: LinearProblem, coordinates: np.ndarray) -> "View":
        if len(coordinates) > TUNING.submatrix_share * problem.size or not (coordinates < problem.rows.width).any():
            return cls(problem, problem, coordinates, coordinates)
        rows, places = problem.rows.submatrix(np.bincount(coordinates, minlength=problem.size) > 0)
        return cls(problem, problem.on(rows), coordinates, places.searchsorted(coordinates))

    def first_node(self) -> "View":
        """The coordinator's part, of the last pass too."""
        own = View(self._whole.first_node(), self._part.first_node(), self.coordinates, self._places)
        own.points, own.losses, own.gradients = self.points, self.losses[:1], self.gradients[:1]
        own._slopes = np.ascontiguousarray(self._slopes[:, : own._part.rows.starts[1]])
        return own

    def evaluate(self, points: np.ndarray) -> None:
        points = points if self._bounds is None else points.clip(*self._bounds)
        if not np.array_equal(points, self.points):
            self.points, self._slopes = points, np.zeros(0)  # frees their memory first
            self.losses, gradients, self._slopes = self._part.evaluate_many(self._widened(points))
            self.gradients = gradients.take(self._places, axis=2)

    def whole_gradients(self, group: int, less: "View | None" = None) -> np.ndarray:
        """For each local node, those of a group of points in all coordinates; or their changes from another pass."""
        slopes = self._slopes[group : group + 1]
        return many_points.backward(self._whole.rows, slopes - less._slopes[group] if less else slopes)

    def hessians(self, x: np.ndarray, lines: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Each local node's at a point, or only some of its lines."""
        part, places, rows = self._part, self._places, self._part.rows
        found = part.evaluate(self._widened(x[None])[0], keep=Keep.CURVATURES)

        def of(node: int) -> np.ndarray:
            if lines is not None and part.rowwise and rows.is_dense(node):
                return _gram_lines(rows, node, found.curvatures, places, lines)
            matrix = part.hessian(found, node, places) if len(places) else np.zeros((0, 0))
            return matrix if lines is None else matrix[lines]

        nodes = range(len(rows.shards))
        is_threaded = (
            lines is not None and part.rowwise and all(map(rows.is_dense, nodes))
        )  # else `hessian` has threads
        return iter(in_threads(of, nodes)) if is_threaded else map(of, nodes)

    def _widened(self, points: np.ndarray) -> np.ndarray:
        if len(self._places) == self._part.rows.size:
            return points
        whole = np.zeros((len(points), self._part.rows.size))
        whole[:, self._places] = points
        return whole


def _gram_lines(rows: RowBlock, node: int, factors: np.ndarray, places: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Some lines of a dense node's `gram` in these places."""
    own, columns = rows.node_rows[node], places[places < rows.width]
    roots = np.sqrt(rows.weights[own] * factors[own])
    total, scale = np.zeros((len(lines), len(columns) + 1)), np.append(rows.scaling[0, columns], 1.0)
    for _, block in dense_blocks(rows, node, np.arange(len(roots)), columns, roots):
        total += block[:, lines].T @ block
    total *= scale
    total *= scale[lines, None]
    return total[:, : len(places)]
