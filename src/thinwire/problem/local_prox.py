"""The prox of each node's own loss: argmin over u of f_i(u) + |u - input|^2 / (2 step).

A node's result depends on its own rows alone, whichever nodes share its process.
"""

import numpy as np

from thinwire._utils.jit import exact_kernel
from thinwire.problem import chunks, symmetric
from thinwire.problem.base import LocalProx, Problem
from thinwire.problem.hessians import hessian
from thinwire.problem.losses import Loss, PiecewiseLinear, Squared
from thinwire.problem.rows import Keep, RowBlock

DIRECT_LIMIT = 600  # the most coordinates for which a node keeps an inverse Hessian


def make_local_prox(
    problem: Problem, rows: RowBlock, loss: Loss, memory: dict[str, np.ndarray], target_spread: float
) -> LocalProx:
    """For a `problem` that is this loss on these rows."""
    if isinstance(loss, PiecewiseLinear):
        return PiecewiseLinearProx(rows, loss, memory, 1e-10 * target_spread)
    if type(loss) is Squared and problem.size <= DIRECT_LIMIT:
        return QuadraticProx(problem, rows)
    return NewtonProx(problem, rows, loss, memory)


class QuadraticProx:
    """One product with (I + step H)^-1."""

    def __init__(self, problem: Problem, rows: RowBlock) -> None:
        self._problem, self._rows, self._step, self._backwards = problem, rows, 0.0, False
        self._gradients = problem.evaluate(problem.start)[1]
        self._inverses = symmetric.halves(len(rows.shards), rows.size)

    def __call__(self, inputs: np.ndarray, step: float) -> np.ndarray:
        if step != self._step:
            ones = np.ones(self._rows.starts[-1])
            for node in range(len(inputs)):
                self._inverses[node] = _inverse(self._rows, node, ones, step)
            start = np.tile(self._problem.start, (len(inputs), 1))
            self._step, self._offsets = (
                step,
                symmetric.products(self._inverses, -start - step * self._gradients, start, False),
            )
        self._backwards = not self._backwards
        return symmetric.products(self._inverses, inputs, self._offsets, self._backwards)


class NewtonProx:
    """Damped Newton steps from the previous result, until they shrink to `accuracy` times the distance moved.

    A node reuses its inverse Hessian until a step fails to shrink the gradient fourfold. Wide nodes use conjugate
    gradients instead.
    """

    def __init__(
        self,
        problem: Problem,
        rows: RowBlock,
        loss: Loss,
        memory: dict[str, np.ndarray],
        accuracy: float = 1e-3,
    ) -> None:
        self._problem, self._rows, self._loss, self._memory, self.accuracy = problem, rows, loss, memory, accuracy
        if not memory:
            nodes, size = len(rows.shards), problem.size
            memory["points"], memory["step"] = np.tile(problem.start, (nodes, 1)), np.zeros(1)
            memory["losses"], memory["gradients"] = problem.evaluate(memory["points"])
            memory["inverses"] = symmetric.halves(nodes, size) if size <= DIRECT_LIMIT else np.zeros((nodes, 0))

    def __call__(self, inputs: np.ndarray, step: float) -> np.ndarray:
        memory, problem = self._memory, self._problem
        first, losses, gradients = memory["points"], memory["losses"], memory["gradients"]
        u, stale, busy = first, np.full(len(inputs), step != memory["step"][0]), np.ones(len(inputs), bool)
        residuals = step * gradients + u - inputs
        for _ in range(50):
            moves = -self._solve(u, residuals, step, stale & busy)
            busy &= _norms(moves) > self.accuracy * _norms(u - first) + 1e-15 * _norms(u)
            if not busy.any():
                break
            before, lengths = step * losses + _norms(u - inputs) ** 2 / 2, busy.astype(np.float64)
            slack = 1e-13 * np.abs(before)
            for _ in range(40):
                trial = u + lengths[:, None] * moves
                losses, gradients = problem.evaluate(trial)
                after = step * losses + _norms(trial - inputs) ** 2 / 2
                worse = ~(after <= before + 1e-4 * lengths * _dots(residuals, moves) + slack)
                if not worse.any():
                    break
                lengths[worse] /= 2
            u, previous, residuals = trial, residuals, step * gradients + trial - inputs
            stale = _norms(residuals) > _norms(previous) / 4
        memory.update(points=u, losses=losses, gradients=gradients, step=np.array([step]))
        return u

    def _solve(self, u: np.ndarray, residuals: np.ndarray, step: float, stale: np.ndarray) -> np.ndarray:
        """(I + step H)^-1 residuals."""
        inverses, loss = self._memory["inverses"], self._loss
        if stale.any() or not inverses.size:
            curvatures = self._rows.evaluate(loss, loss.parameters, u, Keep.CURVATURES).curvatures
        if not inverses.size:
            return self._conjugate_gradients(curvatures, residuals, step)
        for node in np.flatnonzero(stale).tolist():
            inverses[node] = _inverse(self._rows, node, curvatures, step)
        return symmetric.products(inverses, residuals, np.zeros(residuals.shape), False)

    def _conjugate_gradients(self, curvatures: np.ndarray, wanted: np.ndarray, step: float) -> np.ndarray:
        rows = self._rows
        solution, left, direction = np.zeros_like(wanted), wanted.copy(), wanted
        sizes = first = _dots(left, left)
        for _ in range(200):
            busy = sizes > 1e-4 * first
            if not busy.any():
                break
            image = direction + step * rows.backward(rows.curve(curvatures, rows.forward(direction)))
            lengths = (busy * sizes / _dots(direction, image).clip(1e-300))[:, None]
            solution += lengths * direction
            left -= lengths * image
            sizes, previous = _dots(left, left), sizes
            direction = left + (sizes / previous.clip(1e-300))[:, None] * direction
        return solution


class PiecewiseLinearProx:
    """Dual coordinate ascent, warm-started. It stops once a pass moves no prediction, or after `sweeps`."""

    def __init__(
        self,
        rows: RowBlock,
        loss: Loss,
        memory: dict[str, np.ndarray],
        tolerance: float,
        sweeps: int = 10,
    ) -> None:
        self._rows, self._tolerance, self.sweeps = rows, tolerance, sweeps
        self._duals = memory.setdefault("duals", np.zeros(rows.starts[-1]))
        self._lines = np.empty((4, rows.starts[-1]))
        self._lines[0], self._lines[1] = loss.slope_range(rows.targets)
        self._lines[2] = rows.squared_norms()
        self._lines[3] = rows.forward(np.append(rows.scaling[0] * rows.scaling[1], [0.0] * rows.intercept))

    def __call__(self, inputs: np.ndarray, step: float) -> np.ndarray:
        rows = self._rows
        points = inputs - step * rows.backward(self._duals)
        settings = (step, self.sweeps, self._tolerance)
        _ascend(rows.node_table, rows.scaling, rows.given, self._lines, self._duals, points, *settings)
        return points


def _inverse(rows: RowBlock, node: int, curvatures: np.ndarray, step: float) -> np.ndarray:
    """(I + step H)^-1."""
    matrix = hessian(rows, node, curvatures, np.arange(rows.size))
    return symmetric.half(np.linalg.inv(np.eye(rows.size) + step * matrix))


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(axis=1)


def _norms(a: np.ndarray) -> np.ndarray:
    return np.sqrt(_dots(a, a))


@exact_kernel
def _ascend(
    table: np.ndarray,
    scaling: np.ndarray,
    given: np.ndarray,
    lines: np.ndarray,
    duals: np.ndarray,
    points: np.ndarray,
    step: float,
    sweeps: int,
    tolerance: float,
) -> None:
    """Update `duals` and `points` in place. `lines` holds the range of each row's dual variable, its squared length
    and its product with the scaled centre.

    Sparse rows stay sparse: w is kept in raw units, short of `owed` times the centre over the squared scale.
    """
    width = scaling.shape[1]
    w = np.empty(width)
    for line in table:
        values, indices, starts = chunks.open_chunk(line)
        point, dense, base = points[line[chunks.NODE]], line[chunks.INDICES] == 0, line[chunks.BASE]
        ones = 1.0 if point.size > width else 0.0
        bias, centred, owed = point[-1] * ones, 0.0, 0.0
        for j in range(width):
            w[j] = point[j] * scaling[0, j]
            centred += w[j] * scaling[1, j]
        for _ in range(sweeps):
            largest = 0.0
            for row in range(line[chunks.LAST]):
                i, z = base + row, bias - centred
                first, last = (row * width, (row + 1) * width) if dense else (int(starts[row]), int(starts[row + 1]))
                for at in range(np.uint64(first), np.uint64(last)):
                    z += values[at] * w[at - np.uint64(first) if dense else indices[at]]
                residual = z + owed * lines[3, i] + given[2, i] - given[0, i]
                reach = step * given[1, i] * lines[2, i]
                wanted = duals[i] + residual / reach if residual != 0 else duals[i]
                change = min(max(wanted, lines[0, i]), lines[1, i]) - duals[i]
                if change == 0:
                    continue
                duals[i] = min(max(wanted, lines[0, i]), lines[1, i])
                largest, move = max(largest, abs(change) * reach), step * given[1, i] * change
                for at in range(np.uint64(first), np.uint64(last)):
                    column = at - np.uint64(first) if dense else indices[at]
                    drop = move * values[at] * scaling[0, column] ** 2
                    w[column] -= drop
                    centred -= drop * scaling[1, column]
                bias, owed = bias - move * ones, owed + move
            if largest <= tolerance:
                break
        for j in range(width):
            point[j] = w[j] / scaling[0, j] + owed * scaling[1, j] * scaling[0, j]
        if ones:
            point[width] = bias
