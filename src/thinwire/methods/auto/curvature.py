"""The coordinator's first guess at the Hessian, from its own rows and the pooled moments. It costs no bytes."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.linalg import lapack

from thinwire.problem.base import Problem
from thinwire.problem.linear import LinearProblem

BLOCK_LIMIT, PARTIAL_BLOCK = 2000, 300  # with more coordinates in play than the first, a block covers the second
ALWAYS_BLOCK, UNLIKE = 200, 0.1  # above this size, rows that are more unlike the rest than this give no block
TIME_SHARE = 1.0  # the work that blocks may cost, for each entry that a round reads
DRIFT = 0.25  # the relative change of the rows' curvatures that outdates a block
PRIOR_ROWS = 4  # the pooled diagonal counts like this many of the coordinator's rows in each column
ROWS_PER_COORDINATE, FEWEST_ROWS = 100, 4000  # more rows than this would cost time and save no round
BLAS_SPEEDUP = 8  # multiplications in a matrix product, for the time of one in a pass over rows
_nothing = partial(np.zeros, 0)


@dataclass
class Guess:
    """A dense block on the coordinates `places`, and `level` times the columns' mean squares elsewhere."""

    level: float = 0.0  # the mean curvature of a row
    curvatures: np.ndarray = field(default_factory=_nothing)  # of the coordinator's rows at the base point
    places: np.ndarray = field(default_factory=partial(np.zeros, 0, np.int64))
    block: np.ndarray = field(default_factory=partial(np.zeros, (0, 0)))
    block_boldness: float = 1.0
    block_curvatures: np.ndarray = field(default_factory=_nothing)
    boldness: float = 1.0  # grows while steps find far less curvature than expected, as outlying rows cause
    bulk: float = 0.0  # see `flatten`
    credit: float = 0.0  # the work that blocks may still cost
    columns: tuple[np.ndarray, np.ndarray] | None = field(default=None, compare=False)
    factor: np.ndarray | None = field(default=None, compare=False)

    def measure(self, problem: Problem) -> float:
        """The level at the point last evaluated."""
        if not isinstance(problem, LinearProblem):
            return problem.curvature
        rows, own = problem.rows, problem.rows.node_rows[0]
        weights, prior = rows.weights[own], 0.1 / max(own.stop, 1)
        total = weights.sum()
        mean = weights @ _per_row(rows.curvatures[own]) / total if total else problem.curvature
        return float(mean + prior * (problem.curvature - mean))

    def move(self, problem: Problem, level: float) -> None:
        """The point last evaluated has become the base."""
        self.level = level
        if isinstance(problem, LinearProblem):
            self.curvatures = problem.rows.curvatures[problem.rows.node_rows[0]].copy()

    def embolden(self, factor: float) -> None:
        self.boldness = min(max(self.boldness * factor, 1.0), 1e4)

    def describe_columns(self, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
        """For each coordinate, its column's pooled mean square, and how many of the coordinator's rows have it."""
        if self.columns is None:
            self.columns = np.ones(problem.size), np.zeros(problem.size)
            if isinstance(problem, LinearProblem) and (view := problem.pooled.view):
                rows = problem.rows
                seen = rows.entry_counts(0) * view.varies
                parts = np.append(view.squares.clip(1e-6), 1), np.append(seen, rows.starts[1])
                squares, counts = (np.repeat(part, rows.outputs)[: problem.size] for part in parts)
                self.columns = squares, counts
        return self.columns

    def update(self, problem: Problem, working: np.ndarray, used: np.ndarray, nodes: int) -> None:
        """Compute the block again if it is out of date and the time can be spared."""
        if not isinstance(problem, LinearProblem) or not problem.rows.weights[: len(self.curvatures)].any():
            return
        view = problem.pooled.view
        if view and problem.size > ALWAYS_BLOCK and view.unlikeness > UNLIKE + 2 / len(self.curvatures):
            return  # a large block from unusual rows misleads for longer than BFGS takes to learn without it
        income = TIME_SHARE * nodes * problem.work() + 2e5
        self.credit += income * (1 if self.block_curvatures.size or self.credit else 4)
        counts = self.describe_columns(problem)[1]
        if len(used) <= min(BLOCK_LIMIT, 3 * len(working)):
            working = used
        if len(working) > BLOCK_LIMIT:  # then only the commonest columns, which hold most of the correlation
            size = min(PARTIAL_BLOCK, len(self.curvatures) // 8)
            working = np.sort(working[np.argpartition(-counts[working], size)[:size]])
        if len(working) and self._is_stale(working, problem.size):
            rows, outputs = len(self.curvatures), problem.rows.outputs
            stride = max(1, rows // max(ROWS_PER_COORDINATE * len(working) // outputs, FEWEST_ROWS))
            per_row = counts[working].sum() / rows if outputs == 1 else np.inf  # several outputs are made dense
            cost = rows / stride * min(per_row**2, len(working) ** 2 / BLAS_SPEEDUP) / 2 + 2 * len(working) ** 2
            cost += len(working) ** 3 / (6 * BLAS_SPEEDUP) * (not problem.penalty.thresholds((problem.size,)).any())
            if cost <= self.credit:
                self.credit -= cost
                self._compute(problem, working, stride)

    def flatten(self, problem: Problem, ridge: np.ndarray) -> None:
        """With more columns than rows, most directions have no curvature but the ridge's, and a diagonal that differs
        much from it would scatter them. So add `bulk` times the ridge, until few columns stand out against it."""
        if not isinstance(problem, LinearProblem):
            return
        share = problem.rows.weights[: len(self.curvatures)].sum()
        rank = problem.rows.outputs * (len(self.curvatures) / share if share else problem.pooled.weight) / 2
        if problem.size > rank:
            data, bulk = self.level * self.describe_columns(problem)[0], max(self.bulk, 1.0)
            bulk *= float(np.sum(data / (data + bulk * ridge))) / rank
            self.bulk = bulk * (bulk > 1)

    def solve(self, v: np.ndarray, diagonal: np.ndarray, ridge: np.ndarray) -> np.ndarray:
        """The inverse of the guess plus `ridge`, times v; outside the block that sum is `diagonal`."""
        result = v / diagonal
        if len(self.places):
            if self.factor is None:
                self.factor = lapack.dpotrf(self.block + np.diag(ridge[self.places]), clean=0)[0]
            result[self.places] = lapack.dpotrs(self.factor, v[self.places])[0]
        return result

    def _is_stale(self, working: np.ndarray, size: int) -> bool:
        if self.boldness != self.block_boldness:
            return True
        known = np.zeros(size, bool)
        known[self.places] = True
        if np.count_nonzero(~known[working]) > (len(working) > PARTIAL_BLOCK) * len(working) / 20:
            return True
        return bool(np.abs(self.block_curvatures - self.curvatures).sum() > DRIFT * self.curvatures.sum())

    def _compute(self, problem: LinearProblem, places: np.ndarray, stride: int) -> None:
        """The own rows' Hessian, drawn toward the pooled diagonal where they are too few to be trusted."""
        rows, (squares, counts) = problem.rows, self.describe_columns(problem)
        weights = rows.weights[rows.node_rows[0]]
        influence, share = weights * _per_row(self.curvatures), weights.sum()
        effective = influence.sum() ** 2 / (influence @ influence + 1e-300) / stride
        seen = counts[places] * effective / len(weights)
        doubt = PRIOR_ROWS / (PRIOR_ROWS + seen) + 0.5 * (len(places) / (len(places) + effective)) ** 2
        doubt = (doubt * (1 - share / stride)).clip(1e-9, 1)
        trust = np.sqrt((1 - doubt) / share)
        self.block = rows.hessian(0, self.curvatures, places, stride)
        self.block *= trust
        self.block *= trust[:, None]
        self.block.flat[:: len(places) + 1] += doubt * self.level * squares[places] / self.boldness**2
        self.places, self.factor = places, None
        self.block_boldness, self.block_curvatures = self.boldness, self.curvatures


def _per_row(curvatures: np.ndarray) -> np.ndarray:
    return curvatures if curvatures.ndim == 1 else (curvatures * (1 - curvatures)).mean(axis=1)
