"""Under l1 or groups: which coordinates may move, which may rest, and for how long they need not be looked at."""

import numpy as np

from thinwire._utils.jit import exact_kernel
from thinwire.methods.auto.costs import round_work
from thinwire.methods.auto.curvature import Guess
from thinwire.methods.auto.order import RESTING_ERROR
from thinwire.problem.base import Problem
from thinwire.problem.linear import LinearProblem
from thinwire.problem.penalties import ElasticNetPenalty, Penalty

SMALL = 300  # up to this many coordinates, a model of all of them is cheap
NARROW_SHARE, NARROW_WORK = 0.25, 1e6  # the largest share of columns, and the least work, for which a copy of them pays
DARING = 6  # a resting gradient is taken to move this many times less than Cauchy and Schwarz allow


class Sieve:
    def __init__(self, penalty: Penalty, size: int) -> None:
        self.penalty, self.groups = penalty, penalty.groups((size,))
        self.thresholds = np.require(penalty.thresholds((size,)), requirements=["C", "W"])
        self.is_sparse = bool(self.thresholds.any())
        self.is_separable = isinstance(penalty, ElasticNetPenalty) or self.groups is not None

    def pressure(self, gradient: np.ndarray) -> np.ndarray:
        """What passes a threshold in size if the coordinate leaves zero: its gradient, or its group's in proportion."""
        if self.groups is None:
            return gradient
        (base, _, weights), grouped = self.groups, self.groups.weights > 0
        beyond = (np.abs(gradient) - base.l1).clip(0) / np.where(grouped, weights, np.inf)
        strain = self.groups.lengths(beyond)
        return np.where(grouped, base.l1 + strain * (self.thresholds - base.l1), gradient)

    def working_set(self, x: np.ndarray, gradient: np.ndarray, level: float) -> np.ndarray:
        """The non-zeros, the coordinates without a threshold, and the strongest of those that pass theirs."""
        if not self.is_sparse if self.is_separable else len(x) <= SMALL:
            return np.arange(len(x))
        if not self.is_separable:
            return np.flatnonzero((x != 0) | (self.penalty.prox(x - gradient / level, 1 / level) != 0))
        held = x if self.groups is None else 1.0 * self._whole_groups(x != 0)
        working, excess, nonzeros, violators = _contenders(held, self.pressure(gradient), self.thresholds)
        room = max(SMALL, 2 * nonzeros)
        if violators <= room:
            return working
        kept = room + len(working) - violators
        working = working[excess >= np.partition(excess, -kept)[-kept]]
        return (
            working if self.groups is None else self._whole_groups(np.bincount(working, None, len(x)) > 0).nonzero()[0]
        )

    def _whole_groups(self, chosen: np.ndarray) -> np.ndarray:
        assert self.groups is not None
        _, members, weights = self.groups
        return np.where(weights > 0, np.bincount(members, chosen)[members] > 0, chosen)

    def active_set(self, active: np.ndarray, gradient: np.ndarray, point: np.ndarray) -> np.ndarray:
        """A coordinate rests while even a coarse gradient shows it to be below its threshold. It is slow to switch."""
        return _awake(active, self.pressure(gradient), self.thresholds, point)

    def leeway(self, problem: Problem, nodes: int, guess: Guess, active: np.ndarray, steps: int) -> float:
        """How far steps may go, as the root of an energy, before a resting coordinate could wake.

        It is 0 where reading the active columns alone would save little: the more they are, the more `steps` a fit
        must have taken before it is likely to go on long enough to repay their copy.
        """
        share = min(NARROW_SHARE, steps / 32)
        if (
            not isinstance(problem, LinearProblem)
            or problem.is_kinked
            or not problem.rows.is_dense(0)
            or round_work(problem, nodes) < NARROW_WORK
            or np.count_nonzero(active) * problem.rows.outputs > share * problem.size
        ):
            return 0.0
        spreads = np.sqrt(2 * guess.level * guess.describe_columns(problem)[0])
        return DARING * RESTING_ERROR * float((self.thresholds / spreads)[~active].min())


@exact_kernel
def _contenders(x: np.ndarray, pressure: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray, int, int]:
    """Who could move, and by how much each passes its threshold: infinity if that is not asked. Then two counts."""
    places, excess, count, nonzeros, violators = np.empty(x.size, np.int64), np.empty(x.size), 0, 0, 0
    for j in range(x.size):
        is_in = x[j] != 0 or thresholds[j] == 0
        if is_in or abs(pressure[j]) > thresholds[j]:
            places[count], excess[count] = j, np.inf if is_in else abs(pressure[j]) - thresholds[j]
            count, nonzeros, violators = count + 1, nonzeros + (x[j] != 0), violators + (not is_in)
    return places[:count], excess[:count], nonzeros, violators


@exact_kernel
def _awake(active: np.ndarray, pressure: np.ndarray, thresholds: np.ndarray, point: np.ndarray) -> np.ndarray:
    awake = np.empty(active.size, np.bool_)
    for j in range(active.size):
        margin = 1 - RESTING_ERROR * (1.3 if active[j] else 1.0)
        awake[j] = (abs(pressure[j]) >= margin * thresholds[j]) | (point[j] != 0)
    return awake
