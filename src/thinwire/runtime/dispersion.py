"""The negative binomial's theta, by maximum likelihood: fits of the coefficients alternate with steps in theta.

The two hardly depend on each other, so a few turns suffice. Each node sends the slope and the curvature of its
log-likelihood in log(theta) at a few values around the current one, between which the coordinator interpolates.
"""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from thinwire._utils.errors import DataWarning, InputError
from thinwire.data import Schema
from thinwire.methods import Method, driver
from thinwire.methods.auto.tuning import TUNING
from thinwire.problem.linear import LinearProblem
from thinwire.problem.losses import NegativeBinomial
from thinwire.protocols.run import Run
from thinwire.results.summands import Summands
from thinwire.settings import Settings

PURPOSE = "adaptation"
SLOPES = "the likelihood's derivatives in theta"
STENCIL = np.array([-4.0, -1.5, 0.0, 1.5, 4.0])  # changes of log(theta); between the inner ones a cubic errs by 1%
SETTLED = 1e-4  # a change of log(theta) that moves no standard error by more than half this share
NEGLIGIBLE = 1e-3  # of its own standard error: a change this small is settled too
SMALLEST, LARGEST = 1e-8, 1e4  # theta; the second times the mean count, where the variance is within 0.01% of Poisson's
FIRST_TOL = 1e-2  # of the fit at the first theta, which is only a guess
MOST_TURNS = 50
NO_EXCESS = "the counts vary no more than Poisson's, so theta has no finite estimate; use the poisson loss"
UNSETTLED = "a theta that did not settle"


@dataclass(frozen=True)
class _WithSlopes:
    """The sums for theta, after any for standard errors. Newton's method sends them with its last upload."""

    problem: LinearProblem
    others: Summands | None
    depends_on_point = True

    @property
    def sizes(self) -> dict[str, int]:
        return {**(self.others.sizes if self.others else {}), SLOPES: 2 * len(STENCIL)}

    def at(self, point: np.ndarray) -> np.ndarray:
        return np.hstack([*([self.others.at(point)] if self.others else []), slopes(self.problem, point)])


def fit_with_theta(
    run: Run, method: Method[Any], max_rounds: int | None, callback: driver.Callback | None = None
) -> tuple[Run, driver.Progress]:
    """The last solve, whose loss has the estimate. Its gap is that of the coefficients at that theta."""
    problem, point = run.problem.linear, run.problem.linear.warm_start
    theta, largest = problem.loss.parameters[0], LARGEST * max(float(problem.pooled.target_mean[0]), 1.0)
    wants_end = False

    def watch(run: Run, progress: driver.Progress) -> bool:
        """A solve that has just converged ignores the callback's wish, but the next one should not start."""
        nonlocal wants_end
        wants_end = bool(callback and callback(run, progress))
        return wants_end

    for turn in range(MOST_TURNS):
        own = _at(run, problem.with_loss(NegativeBinomial(theta)), run.tol if turn else max(run.tol, FIRST_TOL))
        progress = driver.solve(own, method, driver.begin(own, method, point), max_rounds, watch)
        if not progress.converged:
            return own, progress
        problem, point, previous = own.problem.linear, progress.point, theta
        theta = min(max(theta * math.exp(_agree_on_step(own, progress)), SMALLEST), largest)
        if theta == previous and own.tol == run.tol:
            if theta == largest:
                warnings.warn(NO_EXCESS, DataWarning, stacklevel=4)
            return own, progress
        if wants_end:
            break
    progress.stopped_by = driver.CALLBACK if wants_end else UNSETTLED
    return own, progress


def _at(run: Run, problem: LinearProblem, tol: float) -> Run:
    """Sums that travel with a Hessian would make a large model pool one, so only a small one's do."""
    others = cast(Summands, run.summands).for_problem(problem) if run.summands else None
    is_riding = others is not None or problem.size <= TUNING.small_hessian
    return replace(run, problem=problem, tol=tol, summands=_WithSlopes(problem, others) if is_riding else None)


def _agree_on_step(run: Run, progress: driver.Progress) -> float:
    """In log(theta). It takes the slopes out of what was uploaded, and otherwise costs a round."""
    problem, count = run.problem.linear, 2 * len(STENCIL)
    if progress.uploaded is None:
        run.network.describe((SLOPES, count))
        totals = run.network.sum(slopes(problem, progress.point), PURPOSE)
    elif (totals := progress.uploaded[0]) is not None:
        totals, progress.uploaded = totals[-count:], (totals[:-count], progress.uploaded[1])
    step = None if totals is None else np.array([_step(totals * problem.pooled.weight)])
    if not abs(agreed := float(run.network.share(step, 1, PURPOSE)[0])) <= STENCIL[-1]:
        raise InputError("the counts are too large for theta to be estimated; give it, as in negative-binomial:2")
    return agreed


def pilot_settings(settings: Settings, schema: Schema) -> Settings:
    """Of the fit whose theta a path keeps at all strengths, so that their losses can be compared.

    Its ridge on standardised columns is worth one row for each column, so it is slight unless they are many.
    """
    ridge = schema.width / (schema.counts.used or 1)
    return replace(settings, l1=0.0, l2=ridge, group_l1=0.0, l1_weights=None, groups=None, standardize=True)


def slopes(problem: LinearProblem, point: np.ndarray) -> np.ndarray:
    """For each local node: the log-likelihood's first derivatives in log(theta) on the `STENCIL`, then its second."""
    from scipy.special import digamma, zeta

    rows, thetas, first, second = problem.rows, problem.loss.parameters[0] * np.exp(STENCIL), [], []
    y, (counts, places) = rows.targets, np.unique(np.append(0.0, rows.targets), return_inverse=True)
    means = np.exp(np.where(rows.weights > 0, rows.forward(point) + rows.offsets, 0.0))
    shifted, places = counts + thetas[:, None], places[1:]
    for theta, once, twice in zip(thetas, digamma(shifted), zeta(2, shifted), strict=True):  # the second is trigamma
        excess = (means - y) / (means + theta)
        slope = (once - once[0])[places] - np.log1p(means / theta) + excess
        bend = (twice - twice[0])[places] + (means / theta - excess) / (means + theta)
        first.append(theta * rows.node_sums(slope))
        second.append(first[-1] + theta**2 * rows.node_sums(bend))
    return np.column_stack(first + second)


def _first_root(values: np.ndarray, slopes: np.ndarray) -> float:
    """From the middle of the `STENCIL` on: the first zero of the cubics with these values and slopes, or its end."""
    for at in range(len(STENCIL) // 2, len(STENCIL) - 1):
        length, rise = STENCIL[at + 1] - STENCIL[at], values[at + 1] - values[at]
        left, right = length * slopes[at : at + 2]
        roots = np.roots([left + right - 2 * rise, 3 * rise - 2 * left - right, left, values[at]])
        if inside := [root.real for root in roots if not root.imag and 0 <= root.real <= 1]:
            return STENCIL[at] + length * min(inside)
    return STENCIL[-1]


def _step(totals: np.ndarray) -> float:
    """To the nearest maximum uphill, or to the stencil's end; 0 if theta has settled."""
    first, second = totals.reshape(2, -1)
    slope, curvature = first[len(STENCIL) // 2], -second[len(STENCIL) // 2]
    if not np.isfinite(totals).all():
        return math.nan
    step = _first_root(first, second) if slope >= 0 else -_first_root(-first[::-1], second[::-1])
    is_settled = abs(step) <= SETTLED or 0 < step**2 * curvature <= NEGLIGIBLE**2
    return 0.0 if is_settled else float(step)
