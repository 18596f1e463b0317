"""Cox regression with a baseline hazard for each stratum of each node, and Efron's rule for ties.

An event with d - 1 others at its time, the l-th of them from 0, adds w log(S + (1 - l / d) D) to the loss. S and D are
the sums of weight times exp(z) over the time's survivors and over its events, and w is those events' mean weight. Each
event also takes away its own weight times z. The loss is measured from its infimum, so it is half a deviance.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.jit import exact_kernel
from thinwire._utils.simd import WIDTH, lines, load, plus, store, zero
from thinwire.data.matrices import widened
from thinwire.data.shard import Shard
from thinwire.problem import many_points
from thinwire.problem.base import Problem
from thinwire.problem.evaluation import Evaluation
from thinwire.problem.hessians import dense_blocks, gram, triangle
from thinwire.problem.linear import LinearProblem, Pooled
from thinwire.problem.losses import Loss
from thinwire.problem.penalties import Penalty
from thinwire.problem.risk_sets import RiskSets, follow_changes
from thinwire.problem.rows import NO_KEYS, Keep, RowBlock

COLUMN_BLOCK = 32  # score residuals are found so many columns at a time, as each takes a few numbers for every row
IN_ORDER = (
    "the columns put the events in order, or almost, so hazard ratios grow without bound; "
    "use fewer columns or a stronger penalty, and look for a column that holds the time itself"
)
# Beyond either of these the loss counts as infinite, so that no method goes there.
SMALLEST_RISK = 1e-140  # of a risk set, over its block's largest: the square of less would underflow
SMALLEST_REMAINDER = 1e-24  # with late entries, over a later risk set: less is lost when their rows are subtracted
LATE_SPAN = 1e-5  # likewise where they are subtracted in plain float64, which then leaves 11 digits


@dataclass(frozen=True)
class CentredShard(Shard):
    """It keeps its risk sets, which take a sort to find."""

    sets: Any = None


def centred(shards: Sequence[Shard]) -> list[Shard]:
    """The same partial likelihood from columns that are centred within strata.

    That keeps the Hessian's digits, and turns a column that the baselines absorb into zeros.
    """
    found: list[Shard] = []
    for shard in shards:
        sets = RiskSets(shard, shard.row_weights > 0)
        changed: dict[str, Any] = {"X": sets.centred(widened(shard.X)), "sets": sets}
        found.append(CentredShard(**vars(shard) | changed))
    return found


class PartialLikelihood:
    """One node's loss at some predictions z, and its derivatives in them.

    Where a method takes `by_time`, each time's term of the loss is multiplied by its entry.
    """

    def __init__(self, sets: RiskSets, weights: np.ndarray, z: np.ndarray) -> None:
        self.sets, self.weights, self.z = sets, weights, z
        z = np.where(sets.blocks >= 0, z - sets.largest(z)[sets.blocks], -np.inf)
        self.risks = weights * np.exp(z)
        survivors, dying = (sums[sets.times, 0] for sums in sets.sums(self.risks, np.ones((len(z), 1))))
        self.at_risk = survivors + sets.kept * dying
        self.tied_weight = sets.moments_by_time(weights[sets.events], 1)[0]
        self.shares = (self.tied_weight / sets.ties)[sets.times]
        self.least = sets.kept * self.tied_weight[sets.times]
        self.loss = np.inf
        if self.has_room():
            self.loss = self.shares @ np.log(self.at_risk / self.least) - weights[sets.events] @ z[sets.events]

    def has_room(self, factor: float = 1.0) -> bool:
        """Whether every risk set is more than `factor` times the smallest that float64 can follow."""
        sets, shares = self.sets, self.at_risk / self.least
        if (smallest := shares.min(initial=1.0)) > factor * SMALLEST_REMAINDER or not sets.enters_late:
            return bool(smallest > factor * SMALLEST_RISK)
        with np.errstate(all="ignore"):  # a step between blocks that is greater than any logarithm keeps them apart
            logs = np.log(shares) - 1e4 * sets.opens.cumsum()[sets.times]
        fall = (logs - np.maximum.accumulate(logs[::-1])[::-1]).min()
        return bool(smallest > factor * SMALLEST_RISK and fall > np.log(factor * SMALLEST_REMAINDER))

    def at_many(self, z: np.ndarray) -> np.ndarray:
        """The loss at `WIDTH` other predictions, which it replaces by their `slopes` over the weights.

        For speed they are not shifted, and late entries are not compensated, so it has less room.
        """
        sets, risks = self.sets, np.exp(z)
        linear, times = (self.weights * sets.is_event) @ z, (sets.times, sets.kept, sets.opens)
        at_risk = _slopes_at_many(sets.first, sets.end, sets.is_event, *times, self.shares, self.weights, risks, z)
        if not at_risk.min(initial=1) > at_risk.max(initial=1) * (LATE_SPAN if sets.enters_late else SMALLEST_RISK):
            return np.full(WIDTH, np.inf)
        return self.shares @ np.log(at_risk, out=at_risk) - self.shares @ np.log(self.least) - linear

    def saturated(self, unit: float) -> float:
        """The log partial likelihood at a loss of zero, for weights that are `unit` times these, over that unit."""
        return float(-self.shares @ np.log(unit * self.least))

    def pairs(self) -> tuple[float, float]:
        """The weight of the pairs of rows that the predictions put in order, and of all that can be compared."""
        return self.sets.pairs(self.z, self.weights)

    def expected(self, by_time: Any = None) -> np.ndarray:
        """Each row's expected number of events, times its weight."""
        return self._expected if by_time is None else self._borne(self._hazards * by_time)

    def mean_factors(self, by_time: Any = None) -> np.ndarray:
        """For `follow_changes`: two lines for each time, whose squares sum to those of its events' risk set means."""
        whole, once, twice = self._squared_hazards
        kept, factor = once / whole, 1.0 if by_time is None else by_time
        rest = np.where(self.sets.ties > 1, twice - once * kept, 0.0).clip(0)
        return np.array([np.sqrt(factor * whole), kept - 1, np.sqrt(factor * rest)])

    def slopes(self, by_time: Any = None) -> np.ndarray:
        """The derivative in each row's z: its expected events less its observed ones, weighted."""
        slopes, events = self.expected(by_time).copy(), self.sets.events
        slopes[events] -= self.weights[events] * (1.0 if by_time is None else by_time[self.sets.times])
        return slopes

    def curve(self, changes: np.ndarray) -> np.ndarray:
        """The Hessian in z, times some columns of changes in z."""
        survivors, dying = self.sets.sums(self.risks, changes)
        _mix(survivors, dying, self._squared_hazards)
        return self.sets.spread(survivors, dying, -self.risks, self.expected()[:, None] * changes)

    def scores(self, columns: np.ndarray) -> np.ndarray:
        """Each row's weighted score residuals: how its weight pulls on the coefficients of these columns."""
        (survivors, dying), (whole, kept) = self.sets.sums(self.risks, columns), self._hazards / self.tied_weight
        means, events = whole[:, None] * survivors + kept[:, None] * dying, self.sets.events
        scores = -self.curve(columns)
        scores[events] += self.weights[events, None] * (columns[events] - means[self.sets.times])
        return scores

    @cached_property
    def _hazards(self) -> np.ndarray:
        """The baseline hazard of each time, as its survivors and as its events bear it."""
        return self.sets.moments_by_time(self.shares / self.at_risk, 2)

    @cached_property
    def _squared_hazards(self) -> np.ndarray:
        return self.sets.moments_by_time(self.shares / self.at_risk**2, 3)

    @cached_property
    def _expected(self) -> np.ndarray:
        return self._borne(self._hazards.copy())

    def _borne(self, hazards: np.ndarray) -> np.ndarray:
        survived, died = hazards[:, :, None]
        return self.sets.spread(survived, died, self.risks, np.zeros((len(self.risks), 1)))[:, 0]


@exact_kernel
def _slopes_at_many(
    first: np.ndarray,
    end: np.ndarray,
    is_event: np.ndarray,
    times: np.ndarray,
    kept: np.ndarray,
    opens: np.ndarray,
    shares: np.ndarray,
    weights: np.ndarray,
    risks: np.ndarray,
    out: np.ndarray,
) -> np.ndarray:
    """Returns each event's risk set. The sums for each time are reused for the hazards that their rows bear."""
    survivors, dying, at_risk = lines(opens.size), lines(opens.size), np.empty((times.size, WIDTH))
    for row in range(first.size):
        if end[row] > first[row]:
            store(survivors, end[row] - 1, plus(load(survivors, end[row] - 1), weights[row], load(risks, row)))
        if end[row] > first[row] and not opens[first[row]]:
            store(survivors, first[row] - 1, plus(load(survivors, first[row] - 1), -weights[row], load(risks, row)))
        if is_event[row]:
            store(dying, end[row], plus(load(dying, end[row]), weights[row], load(risks, row)))
    for time in range(opens.size - 1, 0, -1):
        if not opens[time]:
            store(survivors, time - 1, plus(load(survivors, time - 1), 1.0, load(survivors, time)))
    for event, time in enumerate(times):
        store(at_risk, event, plus(load(survivors, time), kept[event], load(dying, time)))
    inverses = 1 / at_risk.reshape(-1)
    for event, time in enumerate(times):
        if not event or times[event - 1] != time:
            store(survivors, time, zero() if opens[time] else load(survivors, time - 1))
            store(dying, time, zero())
        store(survivors, time, plus(load(survivors, time), shares[event], load(inverses, event)))
        store(dying, time, plus(load(dying, time), shares[event] * kept[event], load(inverses, event)))
    minus_one = np.full(WIDTH, -1.0)
    for row in range(first.size):
        hazard = load(dying, end[row]) if is_event[row] else zero()
        if end[row] > first[row]:
            hazard = plus(hazard, 1.0, load(survivors, end[row] - 1))
            hazard = hazard if opens[first[row]] else plus(hazard, -1.0, load(survivors, first[row] - 1))
        own = load(minus_one, 0) if is_event[row] else zero()
        store(out, row, plus(own, hazard, load(risks, row)) if end[row] + is_event[row] > first[row] else zero())
    return at_risk


@exact_kernel
def _mix(survivors: np.ndarray, dying: np.ndarray, factors: np.ndarray) -> None:
    """Multiply each time's two lines by a symmetric 2 x 2 matrix, in place."""
    for time in range(survivors.shape[0]):
        for j in range(survivors.shape[1]):
            a, b = survivors[time, j], dying[time, j]
            survivors[time, j] = factors[0, time] * a + factors[1, time] * b
            dying[time, j] = factors[1, time] * a + factors[2, time] * b


def risk_sets(rows: RowBlock) -> list[RiskSets]:
    """Those of each node. Rows without weight are in none."""
    found = []
    for shard, own in zip(rows.shards, rows.node_rows, strict=True):
        counted, known = rows.weights[own] > 0, shard.sets if isinstance(shard, CentredShard) else None
        found.append(
            known if known is not None and np.array_equal(known.counted, counted) else RiskSets(shard, counted)
        )
    return found


def likelihoods(rows: RowBlock, sets: Sequence[RiskSets], points: np.ndarray) -> list[PartialLikelihood]:
    """Each node's, at one point for all or at one each."""
    z = rows.forward(points) + rows.offsets
    with np.errstate(all="ignore"):
        return [PartialLikelihood(own, rows.weights[at], z[at]) for own, at in zip(sets, rows.node_rows, strict=True)]


class CoxProblem(LinearProblem):
    """The partial likelihood over the rows' total weight, plus a penalty. There is no intercept."""

    rowwise = None  # type: ignore[assignment]
    has_prox = False
    conjugates = Problem.conjugates  # type: ignore[assignment]
    _sets: tuple[np.ndarray, list[RiskSets]] | None = None
    equivalent_rows = staticmethod(centred)

    def __init__(self, rows: RowBlock, loss: Loss, penalty: Penalty, pooled: Pooled, penalised: np.ndarray) -> None:
        if not pooled.target_mean.any():
            raise InputError("no row ends in an event, so the partial likelihood says nothing")
        super().__init__(rows, loss, penalty, pooled, penalised)

    @property
    def risk_sets(self) -> list[RiskSets]:
        if self._sets is None or self._sets[0] is not self.rows.given:
            self._sets = self.rows.given, risk_sets(self.rows)
        return self._sets[1]

    def likelihoods(self, points: np.ndarray) -> list[PartialLikelihood]:
        return likelihoods(self.rows, self.risk_sets, points)

    def evaluate(
        self, points: np.ndarray, batch: int = 0, keys: Any = NO_KEYS, keep: Keep = Keep.NOTHING
    ) -> Evaluation:
        """Always from all rows. Its `curvatures` are each node's `PartialLikelihood`."""
        return self._evaluate_rows(self.rows, points)

    def evaluate_many(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = self.rows
        by_row = many_points.forward(rows, points)
        losses = np.empty((len(rows.shards), len(by_row), WIDTH))
        for node, own in enumerate(rows.node_rows):
            for group, z in enumerate(by_row[:, own]):
                losses[node, group] = self._null_likelihoods[node].at_many(z)
        count, gradients = len(points), many_points.backward(rows, by_row)
        return losses.reshape(len(losses), -1)[:, :count], gradients[:, :count], by_row

    def on(self, rows: RowBlock) -> LinearProblem:
        own: Any = super().on(rows)
        own._sets = rows.given, self.risk_sets[: len(rows.shards)]
        return own

    @cached_property
    def _null_likelihoods(self) -> list[PartialLikelihood]:
        """For what does not depend on the predictions."""
        pairs = zip(self.risk_sets, self.rows.node_rows, strict=True)
        return [PartialLikelihood(sets, self.rows.weights[own], np.zeros(own.stop - own.start)) for sets, own in pairs]

    def first_curvatures(self, found: Evaluation) -> np.ndarray:
        """The rows' expected events, which leave out of the Hessian only the risk sets' means."""
        own = found.curvatures[0]
        return _per_weight(own.expected(), own.weights)

    def hessians(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.triangles(self.evaluate(x), np.arange(self.size)), np.zeros(len(self.rows.shards))

    def hessian(
        self, found: Evaluation, node: int, coordinates: np.ndarray, stride: int = 1, by_time: Any = None
    ) -> np.ndarray:
        """The rows' second moments by their expected events, less those of the risk sets' means.

        `by_time` weighs each event time. Risk sets cannot be sampled, so all rows count at any `stride`.
        """
        rows, at = self.rows, found.curvatures[node]
        with np.errstate(all="ignore"):
            matrix = gram(rows, node, _per_weight(at.expected(by_time), at.weights), coordinates)
            if not len(at.sets.events):
                return matrix
            (changed, kinds, times), size, scale = at.sets.changes, len(coordinates), rows.scaling[0, coordinates]
            factors, sums, means, lines = at.mean_factors(by_time), np.zeros((3, size)), np.zeros((size, size)), None
            for part, block in dense_blocks(rows, node, changed, coordinates, at.risks[changed]):
                lines = np.empty((len(block) + 1, size)) if lines is None else lines
                count = follow_changes(block, kinds[part], times[part.start :], at.sets.opens, factors, sums, lines)
                means += lines[:count].T @ lines[:count]
            return matrix - means * scale * scale[:, None]

    def triangles(self, found: Evaluation, coordinates: np.ndarray, by_time: Any = None) -> np.ndarray:
        """Each node's `hessian`, as it is sent, with its own entry of `by_time`."""
        factors = [None] * len(found.losses) if by_time is None else by_time
        return np.array([triangle(self.hessian(found, node, coordinates, 1, own)) for node, own in enumerate(factors)])

    def tilted(self, x: np.ndarray, shift: np.ndarray) -> tuple[Evaluation, np.ndarray]:
        """For each node, a plane whose slope is the gradient at x less the Hessian times `shift`; and its reach.

        The reach is the most by which the shift changes the difference of two predictions within a block. Up to a reach
        of 1, the plane lies below the node's loss everywhere: each event's chances p of being each row at risk become
        p (1 - the change + its mean), which costs at most the change's variance in Kullback-Leibler divergence.
        """
        found, changes = self.likelihoods(x), self.rows.forward(shift)
        pairs = [(own, changes[at]) for own, at in zip(found, self.rows.node_rows, strict=True)]
        curved = [own.curve(change[:, None])[:, 0] for own, change in pairs]
        plane = _evaluation(self.rows, found, np.concatenate(curved))
        plane.losses -= [change @ product for (_, change), product in zip(pairs, curved, strict=True)]
        reaches = []
        for own, change in pairs:
            up, down = (own.sets.largest(np.where(own.risks > 0, side, -np.inf)) for side in (change, -change))
            reaches.append((up + down)[:-1].max(initial=0))
        return plane, np.array(reaches)

    def gradients(self, slopes: np.ndarray) -> np.ndarray:
        """Each node's, from the derivatives in its rows' predictions."""
        return self.rows.backward(_per_weight(slopes, self.rows.weights))

    def _evaluate_rows(self, rows: RowBlock, point: np.ndarray) -> Evaluation:
        return _evaluation(rows, likelihoods(rows, self.risk_sets, point))

    def _negligible(self) -> float:
        return 1e-13 * self.curvature if self.given_penalty.is_nonnegative else -np.inf


def _evaluation(rows: RowBlock, found: list[PartialLikelihood], less: Any = 0.0) -> Evaluation:
    """With the gradients of slopes that are `less` than the likelihoods' own."""
    with np.errstate(all="ignore"):
        slopes = [own.slopes() if own.loss < np.inf else np.zeros(len(own.risks)) for own in found]
        gradients = rows.backward(_per_weight(np.concatenate(slopes) - less, rows.weights))
    return Evaluation(np.array([own.loss for own in found]), gradients, curvatures=found)


def _per_weight(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A row without weight has the value 0."""
    return values / np.maximum(weights, 1e-300)


def dense_parts(X: Any) -> Iterator[np.ndarray]:
    """A matrix's columns, a few at a time."""
    for first in range(0, X.shape[1], COLUMN_BLOCK):
        part = X[:, first : first + COLUMN_BLOCK]
        yield np.ascontiguousarray(part if isinstance(part, np.ndarray) else part.toarray(), np.float64)
