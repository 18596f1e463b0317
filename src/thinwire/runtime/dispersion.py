"""The negative binomial's theta, by maximum likelihood: fits of the coefficients alternate with steps in theta.

The two hardly depend on each other, so a few turns suffice. Each node sends the slope and the curvature of its
log-likelihood in log(theta) at a few values around the current one, between which the coordinator interpolates.
"""

import math
import warnings
from dataclasses import replace

import numpy as np

from thinwire._utils.errors import DataWarning
from thinwire.data import Schema
from thinwire.methods import Method, driver
from thinwire.problem.linear import LinearProblem
from thinwire.problem.losses import NegativeBinomial
from thinwire.protocols.run import Run
from thinwire.settings import Settings

PURPOSE = "adaptation"
STENCIL = np.array(
    [-4.0, -1.5, 0.0, 1.5, 4.0]
)  # changes of log(theta); between the inner ones a cubic errs by about 1%
SETTLED = 1e-4  # a change of log(theta) that moves no standard error by more than half this share
NEGLIGIBLE = 1e-3  # of its own standard error: a change this small is settled too
SMALLEST, LARGEST = 1e-8, 1e4  # theta; the second times the mean count, where the variance is within 0.01% of Poisson's
MOST_TURNS = 50
UNSETTLED = "a theta that did not settle"


def fit_with_theta(
    run: Run, method: Method, max_rounds: int | None, callback: driver.Callback | None = None
) -> tuple[Run, driver.Progress]:
    """The last solve, whose loss has the estimate. Its gap is that of the coefficients at that theta."""
    pooled, point = run.problem.linear.pooled, None
    mean, largest = float(pooled.target_mean[0]), LARGEST * max(float(pooled.target_mean[0]), 1.0)
    theta = min(max(mean**2 / max(pooled.target_spread**2 - mean, mean**2 / 10, 1e-300), 0.1), 10.0)
    for _ in range(MOST_TURNS):
        run = replace(run, problem=run.problem.linear.with_loss(NegativeBinomial(theta)))
        progress = driver.solve(run, method, driver.begin(run, method, point), max_rounds, callback)
        if not progress.converged:
            return run, progress
        point, network = progress.point, run.network
        totals = network.sum(slopes(run.problem.linear, point), PURPOSE)
        step = network.share(None if totals is None else _step(totals * pooled.weight), 1, PURPOSE)[0]
        previous, theta = theta, min(max(theta * math.exp(step), SMALLEST), largest)
        if theta == previous:
            if theta == largest:
                warnings.warn(
                    "the counts vary no more than Poisson's, so theta has no finite estimate; use the poisson loss",
                    DataWarning,
                    stacklevel=4,
                )
            return run, progress
    progress.stopped_by = UNSETTLED
    return run, progress


def pilot_settings(settings: Settings, schema: Schema) -> Settings:
    """Of the fit whose theta a path keeps at all strengths, so that their losses can be compared.

    Its ridge on standardised columns is worth one row for each column, so it is slight unless they are many.
    """
    plain = {"l1": 0.0, "group_l1": 0.0, "l1_weights": None, "groups": None, "max_rounds": None, "metrics": False}
    return replace(settings, **plain, l2=schema.width / max(schema.counts.used or 1, 1), standardize=True)


def slopes(problem: LinearProblem, point: np.ndarray) -> np.ndarray:
    """For each local node: the log-likelihood's first derivatives in log(theta) on the `STENCIL`, then its second."""
    from scipy.special import digamma, polygamma

    rows, first, second = problem.rows, [], []
    y, (counts, places) = rows.targets, np.unique(rows.targets, return_inverse=True)
    means = np.exp(np.where(rows.weights > 0, rows.forward(point) + rows.offsets, 0.0))
    for theta in problem.loss.parameters[0] * np.exp(STENCIL):
        excess = (means - y) / (means + theta)
        slope = (digamma(counts + theta) - digamma(theta))[places] - np.log1p(means / theta) + excess
        bend = (polygamma(1, counts + theta) - polygamma(1, theta))[places] + (means / theta - excess) / (means + theta)
        first.append(theta * rows.node_sums(slope))
        second.append(first[-1] + theta**2 * rows.node_sums(bend))
    return np.column_stack(first + second)


def _step(totals: np.ndarray) -> np.ndarray:
    """To the nearest maximum uphill, or to the stencil's end; 0 if theta has settled."""
    from scipy.interpolate import CubicHermiteSpline

    first, second = totals.reshape(2, -1)
    slope, curvature = first[len(STENCIL) // 2], -second[len(STENCIL) // 2]
    if not np.isfinite(totals).all():
        return np.array([np.nan])
    uphill = [root for root in CubicHermiteSpline(STENCIL, first, second).roots(extrapolate=False) if root * slope >= 0]
    step = min(uphill, key=abs, default=math.copysign(STENCIL[-1], slope))
    is_settled = abs(step) <= SETTLED or 0 < step**2 * curvature <= NEGLIGIBLE**2
    return np.array([0.0 if is_settled else step])
