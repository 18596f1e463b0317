"""The Hessian that BFGS starts from. It comes from the coordinator's own rows, and so costs no bytes."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import lapack

from thinwire.methods.auto.low_rank import Directions, solve_low_rank
from thinwire.methods.auto.messages import PooledEvaluation
from thinwire.methods.auto.profile import Profile
from thinwire.methods.auto.tuning import TUNING
from thinwire.problem.hessians import hessian


@dataclass
class InitialHessian:
    """A dense `block` on some `coordinates`, and `mean_curvature` times the columns' mean squares elsewhere.

    Where `is_low_rank`, leading directions take the block's place.
    """

    mean_curvature: float = 0.0  # of a row, at the base
    curvatures: Any = None  # of each of the coordinator's rows, at the base
    trust: float = 1.0  # grows while steps meet far less curvature than expected, which loosens the safeguards
    coordinates: np.ndarray = field(default_factory=partial(np.zeros, 0, np.int64))
    block: np.ndarray = field(default_factory=partial(np.zeros, (0, 0)))
    block_trust: float = 1.0  # these two as they were when the block was computed
    block_curvatures: Any = None
    spare_rounds: float = 0.0  # the work of all rounds less that of all blocks, in rounds
    ridge_multiple: float = 0.0  # see `fit_ridge_multiple`
    is_low_rank: bool = False
    directions: Directions | None = field(default=None, compare=False)
    factor: np.ndarray | None = field(default=None, compare=False)

    def measure(self, profile: Profile, at: PooledEvaluation) -> float:
        """The rows' mean curvature at a point."""
        typical = profile.problem.curvature
        if not profile.own_share:
            return typical
        mean = profile.linear.rows.weights[: profile.own_rows] @ _per_row(at.curvatures) / profile.own_share
        return float(mean + min(TUNING.curvature_prior / profile.own_rows, 1) * (typical - mean))

    def adjust_trust(self, was_flat: bool, accepted: bool) -> None:
        """After a step."""
        more, less = TUNING.trust_factors
        self.trust = min(max(self.trust * (more if was_flat else 1 if accepted else less), 1.0), TUNING.max_trust)

    def update(self, profile: Profile, working: np.ndarray, used: np.ndarray) -> None:
        """Choose between directions and a block, given masks of the working set and of all that steps have `used`.

        A block that is out of date is computed again, as long as all blocks together cost no more than the rounds.
        """
        if not profile.own_share:
            return
        is_few = np.count_nonzero(used) <= min(TUNING.max_block, TUNING.block_surplus * np.count_nonzero(working))
        wanted, self.spare_rounds = (used if is_few else working).nonzero()[0], self.spare_rounds + 1
        self.is_low_rank = _suits_directions(profile, len(wanted))
        if self.is_low_rank:
            self.coordinates, self.block = np.zeros(0, np.int64), np.zeros((0, 0))
            self.directions = self.directions or Directions.find(profile)
        elif not profile.is_untypical and len(wanted := self._commonest(profile, wanted)) and self._is_stale(wanted):
            each, fewest = TUNING.block_sample
            stride = max(1, profile.own_rows // max(each * len(wanted) // profile.outputs, fewest))
            is_factored = not profile.penalty.thresholds(used.shape).any()
            cost = profile.block_work(wanted, stride, is_factored) / profile.round_work
            if cost <= self.spare_rounds + TUNING.block_credit:
                self.spare_rounds -= cost
                self._compute(profile, wanted, stride)

    def low_rank(self, profile: Profile, where: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The directions and the diagonal that they leave, in some coordinates; or in all, with a line per column."""
        part = slice(None) if where is None else where
        diagonal = self.mean_curvature * profile.mean_squares[part]
        if not (self.is_low_rank and self.directions):
            return np.empty((len(diagonal), 0)), diagonal
        vectors = self.directions.vectors if where is None else self.directions.on(where)
        return self.mean_curvature**0.5 * vectors, diagonal * self.directions.unexplained[part]

    def fit_ridge_multiple(self, profile: Profile) -> None:
        """With more columns than rows, most directions have only the ridge's curvature, and a diagonal that differs
        much from it would scatter them. Find the multiple of the ridge at which the degrees of freedom fit the rows."""
        if profile.linear is None:
            return
        rows = profile.own_rows / profile.own_share if profile.own_share else profile.linear.pooled.weight
        if profile.problem.size > (rank := TUNING.rank_share * profile.outputs * rows):
            diagonal, multiple = self.low_rank(profile)[1], max(self.ridge_multiple, 1.0)
            for _ in range(1 if self.ridge_multiple else TUNING.ridge_iterations):
                multiple *= float(np.sum(diagonal / (diagonal + multiple * profile.ridge))) / rank
                if multiple <= 1:
                    break
            self.ridge_multiple = multiple * (multiple > 1)

    def solve(self, v: np.ndarray, diagonal: np.ndarray, leading: np.ndarray, ridge: np.ndarray) -> np.ndarray:
        """The inverse of this Hessian plus `ridge`, times v; outside the block that sum is `diagonal` and `leading`."""
        result = solve_low_rank(diagonal, leading, v)
        if len(self.coordinates):
            if self.factor is None:
                self.factor = lapack.dpotrf(self.block + np.diag(ridge[self.coordinates]), lower=1, clean=0)[0]
            result[self.coordinates] = lapack.dpotrs(self.factor, v[self.coordinates], lower=1)[0]
        return result

    def _commonest(self, profile: Profile, wanted: np.ndarray) -> np.ndarray:
        """All if a block can hold them, and else those of the commonest columns, which correlate most."""
        if len(wanted) <= TUNING.max_block:
            return wanted
        size = min(TUNING.partial_block, profile.own_rows // TUNING.partial_rows)
        if len(wanted) == profile.problem.size and len(self.coordinates) == size:
            return self.coordinates
        return np.sort(wanted[np.argpartition(-profile.counts[wanted], size)[:size]])

    def _is_stale(self, wanted: np.ndarray) -> bool:
        if self.trust != self.block_trust or not len(self.coordinates):
            return True
        missing = np.count_nonzero(self.coordinates.take(self.coordinates.searchsorted(wanted), mode="clip") != wanted)
        if missing > (len(wanted) > TUNING.small_model) * TUNING.block_missing * len(wanted):
            return True
        return bool(np.abs(self.block_curvatures - self.curvatures).sum() > TUNING.block_drift * self.curvatures.sum())

    def _compute(self, profile: Profile, coordinates: np.ndarray, stride: int) -> None:
        """The own rows' Hessian, shrunk toward the pooled diagonal where they are too few to be trusted."""
        influence, size = profile.linear.rows.weights[: profile.own_rows] * _per_row(self.curvatures), len(coordinates)
        effective_rows = influence.sum() ** 2 / (influence @ influence + TUNING.tiny) / stride
        seen = profile.counts[coordinates] * effective_rows / profile.own_rows
        prior = (
            TUNING.prior_rows / (TUNING.prior_rows + seen) + TUNING.prior_size * (size / (size + effective_rows)) ** 2
        )
        prior = (prior * (1 - profile.own_share / stride)).clip(TUNING.least_prior, 1)
        scale = np.sqrt((1 - prior) / profile.own_share)
        self.block = hessian(profile.linear.rows, 0, self.curvatures, coordinates, stride)
        self.block *= scale
        self.block *= scale[:, None]
        self.block.flat[:: size + 1] += prior * self.mean_curvature * profile.mean_squares[coordinates] / self.trust**2
        self.coordinates, self.factor = coordinates, None
        self.block_trust, self.block_curvatures = self.trust, self.curvatures


def _suits_directions(profile: Profile, size: int) -> bool:
    """Whether the coordinator's rows are full enough for directions, and too few or too untypical for such a block."""
    rows, supported = profile.linear.rows, profile.own_rows * max(profile.outputs - 1, 1) / TUNING.few_rows
    is_dense = rows.entries[0] >= TUNING.dense_share * profile.own_rows * rows.width
    is_unfit = profile.is_untypical or size > max(TUNING.small_block, min(TUNING.max_block, supported))
    return bool(is_dense and is_unfit)


def _per_row(curvatures: np.ndarray) -> np.ndarray:
    """With several classes, `curvatures` are their probabilities."""
    return curvatures if curvatures.ndim == 1 else (curvatures * (1 - curvatures)).mean(axis=1)
