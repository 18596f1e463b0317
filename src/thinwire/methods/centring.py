"""Centring the columns of a model that has no intercept.

Columns far from zero give the loss one direction of huge curvature, which stalls gradient steps. The same model has
centred columns and an intercept b = means.w. Methods solve it in that form, with the constraint on b in the prox.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from thinwire.methods.base import pooled_constants
from thinwire.problem.linear import LinearProblem
from thinwire.problem.penalties import ElasticNetPenalty, Penalty
from thinwire.problem.rows import RowBlock
from thinwire.protocols.run import Run

DOMINANT = 0.5  # centre if one direction may hold this share of all the curvature


@dataclass
class Centring:
    """Maps between the problem's points and the centred ones. With no `means`, it changes nothing."""

    means: np.ndarray | None = None  # of the columns as the problem sees them
    deviations: np.ndarray = field(default_factory=lambda: np.ones(0))
    problem: LinearProblem | None = field(default=None, compare=False)

    @classmethod
    def agree(cls, run: Run, wanted: bool) -> "Centring":
        """Where it could apply, it costs one round trip to decide, and another to pool the moments."""
        problem = run.problem.rowwise
        if not (wanted and problem is not None) or problem.rows.intercept or problem.rows.outputs > 1:
            return cls()
        constants, inverse_scales = pooled_constants(run), problem.rows.scaling[0]
        if constants.mean < DOMINANT * problem.size * constants.trace:
            return cls()
        own = [weight * np.append(mean, variance + mean**2) for weight, mean, variance in problem.rows.moments()]
        means, squares = run.network.all_sum(np.array(own), "setup").reshape(2, -1)
        variances = np.maximum(squares - means**2, 1e-10 * squares) * inverse_scales**2
        variances += problem.penalty.split_ridge()[0] / problem.curvature
        deviations = np.ldexp(1.0, np.frexp(variances)[1] // 2)  # powers of two, so points on a bound map back onto it
        return cls(means * inverse_scales, deviations)

    def view(self, run: Run) -> Run:
        """The run on the centred problem."""
        if self.means is None:
            return run
        self.problem = self.problem or _Centred(run.problem.rowwise, self.means, self.deviations)
        return replace(run, problem=self.problem)

    def inward(self, point: np.ndarray) -> np.ndarray:
        return point if self.means is None else np.append(point * self.deviations, np.sum(self.means * point))

    def outward(self, point: np.ndarray) -> np.ndarray:
        return point if self.means is None else point[:-1] / self.deviations


class _Centred(LinearProblem):
    def __init__(self, original: LinearProblem, means: np.ndarray, deviations: np.ndarray) -> None:
        rows, scale, places = RowBlock(original.rows.shards, True), original.pooled.scale, np.arange(original.size)
        rows.given[:] = original.rows.given
        pooled = replace(original.pooled, scale=scale * deviations, centre=scale * means)
        super().__init__(rows, original.loss, ElasticNetPenalty(), pooled, places)
        self.penalty = _Tied(original.penalty.embedded(places, 1 / deviations, original.size), means / deviations)
        self.min_batch, self.least = original.min_batch, original.least


@dataclass
class _Tied(Penalty):
    """A penalty on all entries but the last, which must equal their product with `means`."""

    inner: Penalty
    means: np.ndarray

    def value(self, w: np.ndarray) -> float:
        return self.inner.value(w[:-1])

    def prox(self, v: np.ndarray, step: float) -> np.ndarray:
        """Finds the constraint's multiplier, as the root of a function whose slope is at most -1."""
        from scipy.optimize import brentq

        def excess(multiplier: float) -> float:
            return np.sum(self.means * self.inner.prox(v[:-1] - multiplier * self.means, step)) - v[-1] - multiplier

        first, multiplier = excess(0.0), 0.0
        if -np.inf < first * excess(2 * first) < 0:
            multiplier = brentq(excess, 0, 2 * first, xtol=1e-300, rtol=1e-10, disp=False)
        w = self.inner.prox(v[:-1] - multiplier * self.means, step)
        return np.append(w, np.sum(self.means * w))

    def split_ridge(self) -> tuple[Any, Penalty]:
        ridge, rest = self.inner.split_ridge()
        return np.append(np.broadcast_to(ridge, self.means.shape), 0.0), _Tied(rest, self.means)
