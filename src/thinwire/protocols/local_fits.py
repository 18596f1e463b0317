"""The start of Newton's method: each node fits its own rows, and the quadratic models at those fits are summed.

The sum leaves with the columns' moments, so it costs no round of its own. No common centres are known yet, so it is
taken in the user's units, and its errors say how many digits that has cost.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.linalg import lapack

from thinwire.network import Network
from thinwire.problem.evaluation import Evaluation
from thinwire.problem.expansion import Expansion, round_off
from thinwire.problem.hessians import from_triangle, triangle
from thinwire.problem.linear import LinearProblem
from thinwire.problem.rows import Keep, RowBlock
from thinwire.protocols.masked_moments import Moments

RIDGE = 1.0  # on a node's summed loss, for each unit of a column's non-zeros: even one class then has a fit
ENOUGH = 2e-3  # of a node's loss: a step that promises less is left to the pooled model, which takes it too
MOST_PASSES = 20  # after which any point will do, since only the start depends on it
SAMPLE_ROWS = 40  # for each coefficient, and at least 2,000: their Hessian steers a node's own steps well enough
NARROWEST = 1e-8  # of a column's squared mean: a smaller variance is lost in a Hessian in the user's units


class LocalFits:
    """`unpenalised` makes the data term of some rows, in their current scaling."""

    def __init__(self, network: Network, unpenalised: Callable[[RowBlock], LinearProblem]) -> None:
        self._network, self._unpenalised = network, unpenalised
        self._totals: np.ndarray | None = None

    def send(
        self,
        rows: RowBlock,
        target_shift: float = 0.0,
        point: np.ndarray | None = None,
        moments: Sequence[Moments] | None = None,
    ) -> None:
        """A sum without its broadcast, so it shares the round of whatever is gathered next.

        A `point`, such as an earlier model's, takes the place of each node's own fit. `moments` are those of `rows`,
        if they are known.
        """
        self._scaling, self._target_shift = rows.scaling.copy(), target_shift
        with np.errstate(all="ignore"):
            models = _quadratic_models(self._unpenalised(rows), point, moments)
        failed = ~np.isfinite(models).all(axis=1)
        models[failed] = 0.0
        named = [(name, 1) for name in ("has overflowed", "rows", "weight", "loss of the site's quadratic model at 0")]
        self._network.describe(*named, ("its gradient", rows.size), ("Hessian", models.shape[1] - 2 - rows.size))
        self._totals = self._network.sum(np.column_stack([failed, np.diff(rows.starts), models]), "setup")

    def expansion(self, problem: LinearProblem) -> Expansion | None:
        """On the coordinator: the last sum, in the problem's coordinates, unless a node's overflowed."""
        if self._totals is None or self._totals[0] or not self._totals[2] > 0:
            return None
        rows, size, share = problem.rows, problem.size, round_off(self._totals[1])
        means = self._totals[3:] / self._totals[2]
        value, gradient, entries = float(means[0]), means[1 : 1 + size], means[1 + size :]
        hessian, (old_scale, old_centre), (scale, centre) = from_triangle(entries), self._scaling, rows.scaling
        change = np.diag(np.append(scale / old_scale, 1.0))
        change[-1, :-1] = (old_centre - centre) * scale
        change = change[: size // rows.outputs, : size // rows.outputs]
        change = change if rows.outputs == 1 else np.kron(change, np.eye(rows.outputs))
        errors, origin = np.sqrt(share * np.abs(hessian.diagonal())) @ np.abs(change), np.zeros(size)
        origin[rows.width * rows.outputs :] = self._target_shift - problem.pooled.target_shift
        value_error = share * abs(value)
        moments = value, gradient @ change, change.T @ hessian @ change
        return Expansion(origin, *moments, np.arange(size), value_error, errors * math.sqrt(2 * value_error), errors)


def _quadratic_models(
    problem: LinearProblem, start: np.ndarray | None, moments: Sequence[Moments] | None
) -> np.ndarray:
    """For each local node: its weight, then its model's value and gradient at zero, and its Hessian's triangle."""
    rows, everything = problem.rows, np.arange(problem.size)
    start = start if problem.loss.self_concordance else np.zeros(problem.size)  # a quadratic is the same anywhere
    known: list[Any] = [None] * len(rows.shards)
    if start is not None:
        points = np.tile(start, (len(rows.shards), 1))
        found = problem.evaluate(points, keep=Keep.CURVATURES)
    else:
        points, found, known = _fit_each(problem, moments or rows.moments())
    models = []
    for node, (own, point, gradient) in enumerate(zip(rows.node_rows, points, found.gradients, strict=True)):
        hessian = problem.hessian(found, node, everything) if known[node] is None else known[node]
        product = hessian @ point
        value = found.losses[node] - (gradient - product / 2) @ point
        models.append(np.concatenate([[rows.weights[own].sum(), value], gradient - product, triangle(hessian)]))
    return np.array(models)


def _fit_each(problem: LinearProblem, moments: Sequence[Moments]) -> tuple[np.ndarray, Evaluation, list[Any]]:
    """The local nodes' fits, which share their passes; the evaluation there; and those Hessians that are known."""
    fits = [_Fit(problem, node, own) for node, own in enumerate(moments)]
    everything = np.arange(problem.size)
    known: list[Any] = [None] * len(fits)
    for passes in itertools.count(1):
        points = np.array([fit.point if passes < MOST_PASSES else fit.best for fit in fits])
        found = problem.evaluate(points, keep=Keep.CURVATURES)
        for node, fit in enumerate(fits if passes < MOST_PASSES else ()):
            if not fit.is_done and fit.accepts(found.losses[node]):
                fit.step(found.gradients[node], hessian := problem.hessian(found, node, everything, fit.stride))
                known[node] = hessian if fit.is_done and fit.stride == 1 else None
        if passes == MOST_PASSES or all(fit.is_done for fit in fits):
            break
    return points, found, known


class _Fit:
    """Damped Newton steps on one node's loss, plus a light ridge around the best constant prediction."""

    def __init__(self, problem: LinearProblem, node: int, moments: Moments) -> None:
        (weight, means, variances), rows = moments, problem.rows
        shares, self._anchor = rows.weights[rows.node_rows[node]] / (weight or 1), np.zeros(problem.size)
        self.point = self.best = self._anchor
        self.is_done, self._value = not 0 < shares @ shares < math.inf, math.inf
        if self.is_done:
            return
        count, (scale, centre) = 1 / float(shares @ shares), rows.scaling
        self.stride = 1 if problem.rowwise is None else max(1, len(shares) // max(SAMPLE_ROWS * problem.size, 2000))
        means, variances = (means - centre) * scale, variances * scale**2
        variances = np.where(variances > NARROWEST * means**2, variances, np.where(means != 0, means**2, 1.0))
        variances = variances / _filled_shares(rows, node, self.stride)  # a rare level's unit is 1, not its deviation
        lines = rows.width + rows.intercept
        level = np.concatenate([means, [1.0]])[:lines] * rows.intercept
        ridge = level[:, None] * level
        ridge.flat[: rows.width * (lines + 1) : lines + 1] += variances
        ridge *= RIDGE * weight / count
        self._ridge = ridge if rows.outputs == 1 else np.kron(ridge, np.eye(rows.outputs))
        if rows.intercept:
            self._anchor[-rows.outputs :] = _constant_prediction(problem, node, shares, count)

    def accepts(self, loss: float) -> bool:
        """Take the loss at `point`. If that is no better, go back towards the best one."""
        away = self.point - self._anchor
        self._pull = self._ridge @ away
        if not (value := loss + float(away @ self._pull) / 2) < self._value:
            self.point = self.best + (self.point - self.best) / 4
            return False
        self.best, self._value = self.point, value
        return True

    def step(self, gradient: np.ndarray, hessian: np.ndarray) -> None:
        """From the point that was just accepted."""
        slope = gradient + self._pull
        _, move, failed = lapack.dposv(hessian + self._ridge, slope)
        self.is_done = bool(failed) or not slope @ move / 2 > ENOUGH * self._value
        self.point = self.best if self.is_done else self.best - move


def _filled_shares(rows: RowBlock, node: int, stride: int) -> np.ndarray:
    """For each column, the share of a node's rows in which it is not zero; 1 if there are none."""
    X = rows.shards[node].X
    if rows.is_dense(node):
        shares = np.full(len(sample := X[::stride]), 1 / len(sample)) @ (sample != 0)
    else:
        shares = rows.entry_counts(node) / X.shape[0]
    return np.where(shares > 0, shares, 1.0)


def _constant_prediction(problem: LinearProblem, node: int, shares: np.ndarray, count: float) -> np.ndarray:
    """A node that lacks a class, or has no count but zero, gets the level of half a row."""
    rows, own, reach = problem.rows, problem.rows.node_rows[node], math.log(2 * count)
    mean = np.atleast_1d(shares @ problem.dual_targets(own))
    level = problem.loss.link(mean)
    level = level.clip(-reach, reach) if problem.is_smooth else np.where(mean > 0, level, -reach)
    offsets = np.where(shares > 0, rows.offsets[own], -np.inf)
    return level - offsets.max() - np.log(shares @ np.exp(offsets - offsets.max()))
