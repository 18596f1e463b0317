"""The coordinator's first guess at the Hessian, from its own rows and the pooled moments. It costs no bytes."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.linalg import lapack

from thinwire._utils.jit import kernel
from thinwire.methods.auto.costs import BLOCK_LIMIT, block_work, round_work
from thinwire.methods.auto.directions import Directions, solve_low_rank
from thinwire.problem.base import Problem
from thinwire.problem.hessians import hessian
from thinwire.problem.linear import LinearProblem

PARTIAL_BLOCK = 300  # the coordinates that a block covers when more than BLOCK_LIMIT are in play
ALWAYS_BLOCK, UNLIKE = 200, 0.1  # above this size, rows that are more unlike the rest than this give no block
FEW_ROWS, DENSE = 1.5, 0.25  # below so many rows a coordinate, rows that are so full give directions and no block
MOST_ROWS = 0.45  # with this share of all rows, a block is nearly the pooled one however few they are
DRIFT = 0.25  # the relative change of the rows' curvatures that outdates a block
PRIOR_ROWS = 4  # the pooled diagonal counts like this many of the coordinator's rows in each column
ROWS_PER_COORDINATE, FEWEST_ROWS = 100, 4000  # more rows than this would cost time and save no round
_nothing = partial(np.zeros, 0)


@dataclass
class Guess:
    """A dense block on the coordinates `places`, and `level` times the columns' mean squares elsewhere.

    Where `is_low_rank`, leading directions take the block's place.
    """

    level: float = 0.0  # the mean curvature of a row
    curvatures: np.ndarray = field(default_factory=_nothing)  # of the coordinator's rows at the base point
    places: np.ndarray = field(default_factory=partial(np.zeros, 0, np.int64))
    block: np.ndarray = field(default_factory=partial(np.zeros, (0, 0)))
    block_boldness: float = 1.0
    block_curvatures: np.ndarray = field(default_factory=_nothing)
    boldness: float = 1.0  # grows while steps find far less curvature than expected, as outlying rows cause
    bulk: float = 0.0  # see `flatten`
    credit: float = 0.0  # the work that blocks may still cost
    is_low_rank: bool = False
    is_pooled: bool = False  # whether the block came from all nodes
    directions: Directions | None = field(default=None, compare=False)
    columns: tuple[np.ndarray, np.ndarray] | None = field(default=None, compare=False)
    factor: np.ndarray | None = field(default=None, compare=False)

    def measure(self, problem: Problem, curvatures: np.ndarray) -> float:
        """The level at the point last evaluated."""
        if not isinstance(problem, LinearProblem):
            return problem.curvature
        rows, own = problem.rows, problem.rows.node_rows[0]
        prior, share = 0.1 / max(own.stop, 1), problem.first_share
        mean = rows.weights[own] @ _per_row(curvatures) / share if share else problem.curvature
        return float(mean + prior * (problem.curvature - mean))

    def move(self, problem: Problem, level: float, curvatures: np.ndarray) -> None:
        """The point last evaluated has become the base."""
        self.level = level
        if isinstance(problem, LinearProblem):
            self.curvatures = curvatures.copy()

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
        """Choose between directions and a block. A block that is out of date is computed again, if it can be afforded:
        all blocks together may cost as much as the rounds."""
        if not isinstance(problem, LinearProblem) or not problem.first_share or self.is_pooled:
            return
        self.credit += round_work(problem, nodes) * (1 if self.block_curvatures.size or self.credit else 4)
        places = used if len(used) <= min(BLOCK_LIMIT, 3 * len(working)) else working
        self.is_low_rank = _suits_directions(problem, len(places))
        if self.is_low_rank:
            self.places, self.block = np.zeros(0, np.int64), np.zeros((0, 0))
            self.directions = self.directions or Directions.find(problem)
        elif not _has_unusual_rows(problem) and self._is_stale(places := self._block_places(problem, places)):
            wanted_rows = max(ROWS_PER_COORDINATE * len(places) // problem.rows.outputs, FEWEST_ROWS)
            stride, counts = max(1, len(self.curvatures) // wanted_rows), self.describe_columns(problem)[1][places]
            cost = block_work(problem, counts, stride, factored=not problem.penalty.thresholds((problem.size,)).any())
            if len(places) and cost <= self.credit:
                self.credit -= cost
                self._compute(problem, places, stride)

    def adopt(self, problem: Problem, places: np.ndarray, block: np.ndarray) -> None:
        """Take the pooled Hessian for the block, from now on."""
        floor = 1e-11 * (block.diagonal() + self.level * self.describe_columns(problem)[0][places])
        self.places, self.block, self.factor = places, block + np.diag(floor), None
        self.is_pooled, self.is_low_rank = True, False

    def low_rank(self, squares: np.ndarray, where: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The directions and the diagonal that they leave, in some coordinates; or in all, with a line per column."""
        part = slice(None) if where is None else where
        diagonal = self.level * squares[part]
        if not (self.is_low_rank and self.directions):
            return np.empty((len(diagonal), 0)), diagonal
        vectors = self.directions.vectors if where is None else self.directions.on(where)
        return self.level**0.5 * vectors, diagonal * self.directions.left[part]

    def flatten(self, problem: Problem, ridge: np.ndarray) -> None:
        """With more columns than rows, most directions have no curvature but the ridge's, and a diagonal that differs
        much from it would scatter them. So raise it to `bulk` times the ridge, against which few columns stand out."""
        if not isinstance(problem, LinearProblem):
            return
        share = problem.first_share
        rank = problem.rows.outputs * (len(self.curvatures) / share if share else problem.pooled.weight) / 2
        if problem.size > rank:
            data, bulk = self.low_rank(self.describe_columns(problem)[0])[1], max(self.bulk, 1.0)
            for _ in range(1 if self.bulk else 4):
                bulk *= float(np.sum(data / (data + bulk * ridge))) / rank
                if bulk <= 1:
                    break
            self.bulk = bulk * (bulk > 1)

    def solve(self, v: np.ndarray, diagonal: np.ndarray, leading: np.ndarray, ridge: np.ndarray) -> np.ndarray:
        """The inverse of the guess plus `ridge`, times v; outside the block that sum is `diagonal` and `leading`."""
        result = solve_low_rank(diagonal, leading, v)
        if len(self.places):
            if self.factor is None:
                self.factor = lapack.dpotrf(self.block + np.diag(ridge[self.places]), lower=1, clean=0)[0]
            result[self.places] = lapack.dpotrs(self.factor, v[self.places], lower=1)[0]
        return result

    def _block_places(self, problem: LinearProblem, places: np.ndarray) -> np.ndarray:
        if len(places) < problem.size <= min(ALWAYS_BLOCK, 1.5 * len(places)):
            return np.arange(problem.size)  # so that the others do not outdate the block when they join
        if len(places) <= BLOCK_LIMIT:
            return places
        size = min(PARTIAL_BLOCK, len(self.curvatures) // 8)  # of the commonest columns, which correlate most
        if len(places) == problem.size and len(self.places) == size:
            return self.places
        return np.sort(places[np.argpartition(-self.describe_columns(problem)[1][places], size)[:size]])

    def _is_stale(self, working: np.ndarray) -> bool:
        if self.boldness != self.block_boldness or not len(self.places):
            return True
        nearest = self.places.take(self.places.searchsorted(working), mode="clip")
        if np.count_nonzero(nearest != working) > (len(working) > PARTIAL_BLOCK) * len(working) / 20:
            return True
        return _has_drifted(self.block_curvatures.ravel(), self.curvatures.ravel())

    def _compute(self, problem: LinearProblem, places: np.ndarray, stride: int) -> None:
        """The own rows' Hessian, drawn toward the pooled diagonal where they are too few to be trusted."""
        rows, (squares, counts) = problem.rows, self.describe_columns(problem)
        weights = rows.weights[rows.node_rows[0]]
        influence, share = weights * _per_row(self.curvatures), problem.first_share
        effective = influence.sum() ** 2 / (influence @ influence + 1e-300) / stride
        seen = counts[places] * effective / len(weights)
        doubt = PRIOR_ROWS / (PRIOR_ROWS + seen) + 0.5 * (len(places) / (len(places) + effective)) ** 2
        doubt = (doubt * (1 - share / stride)).clip(1e-9, 1)
        trust = np.sqrt((1 - doubt) / share)
        self.block = hessian(rows, 0, self.curvatures, places, stride)
        self.block *= trust
        self.block *= trust[:, None]
        self.block.flat[:: len(places) + 1] += doubt * self.level * squares[places] / self.boldness**2
        self.places, self.factor = places, None
        self.block_boldness, self.block_curvatures = self.boldness, self.curvatures


def _has_unusual_rows(problem: LinearProblem) -> bool:
    """A large block from such rows misleads for longer than BFGS takes to learn without it."""
    view = problem.pooled.view
    return bool(view and problem.size > ALWAYS_BLOCK and view.unlikeness > UNLIKE + 2 / problem.rows.starts[1])


def _suits_directions(problem: LinearProblem, size: int) -> bool:
    """Whether the coordinator's rows are full enough for directions, and unfit for a block of this size."""
    rows = problem.rows
    supported = np.inf if problem.first_share > MOST_ROWS else rows.starts[1] * max(rows.outputs - 1, 1) / FEW_ROWS
    is_unfit = size > max(ALWAYS_BLOCK, min(BLOCK_LIMIT, supported)) or _has_unusual_rows(problem)
    return bool(is_unfit and rows.entries[0] >= DENSE * rows.starts[1] * rows.width)


@kernel
def _has_drifted(earlier: np.ndarray, now: np.ndarray) -> bool:
    drift = total = 0.0
    for row in range(now.size):
        drift += abs(earlier[row] - now[row])
        total += now[row]
    return drift > DRIFT * total


def _per_row(curvatures: np.ndarray) -> np.ndarray:
    return curvatures if curvatures.ndim == 1 else (curvatures * (1 - curvatures)).mean(axis=1)
