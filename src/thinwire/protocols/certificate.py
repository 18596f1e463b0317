"""The rounds that prove a point optimal: by a duality gap or, where no bound exists, by a residual."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire.problem import duality
from thinwire.problem.base import Problem
from thinwire.problem.linear import LinearProblem
from thinwire.problem.repair import bound_from_own_rows
from thinwire.protocols import criteria
from thinwire.protocols.criteria import RESIDUAL, Verdict, judge
from thinwire.protocols.run import Run
from thinwire.protocols.tracked import TrackedSum

ROUND_TRIPS = 2  # at most
PURPOSE = "certificate"


@dataclass
class Candidate:
    """A point that every process knows, with whatever the method can lend to its check."""

    point: np.ndarray
    slopes: np.ndarray | None = None  # row multipliers to build the dual point from, if not the loss's derivatives
    evaluation: tuple[np.ndarray, np.ndarray] | None = None  # each node's loss, and its gradient with those slopes
    tracked: TrackedSum | None = None  # gradients that the coordinator nearly knows; the check refines them
    coarse: np.ndarray | None = None  # rounding steps that suffice where the penalty has slack, and 0 elsewhere
    residual: float | None = None  # the method's own scale-free residual, where the problem has no gradient
    rough_objective: float = 0.0  # if given, the check is the short one


def check(run: Run, candidate: Candidate, lower_bound: float, tracked: TrackedSum) -> Verdict:
    """Evaluate the objective, and try to raise the known `lower_bound` to within the tolerance of it."""
    problem, x = run.problem, candidate.point
    gradients: Any
    losses, gradients, slopes = _evaluate(problem, candidate)
    free = criteria.free_coordinates(problem, x)
    if free is None or not isinstance(problem, LinearProblem):
        free, objective = None, _first_round(run, x, losses[:, None], np.zeros(0, np.int64))[0]
    elif candidate.rough_objective:
        objective, bound = _short_check(run, problem, candidate, losses, gradients, free, tracked)
        if not (objective < np.inf and bound < np.inf):  # an untried point overflowed; the run goes on from its base
            return Verdict(candidate.rough_objective, lower_bound, None)
        return judge(run, objective, max(lower_bound, bound))
    else:
        spare = duality.room(problem, slopes)
        systems = duality.free_systems(problem, spare, gradients, free)
        objective, shift = _first_round(run, x, np.column_stack([losses, systems]), free)

    verdict = judge(run, objective, lower_bound)
    if verdict.passed or objective == np.inf:
        return verdict
    if candidate.residual is not None:
        return verdict._replace(passed=RESIDUAL if candidate.residual <= run.tol else None)
    if free is not None and not np.isfinite(shift).all():
        if criteria.is_rigid(problem, x):
            return verdict
        free = None
    if free is not None and len(free) and isinstance(problem, LinearProblem):
        candidate.evaluation = gradients = None  # frees their memory first
        slopes = duality.shift_slopes(problem, slopes, spare, free, shift)
        gradients = problem.rows.backward(slopes)
    bound, small = _second_round(run, candidate, objective, gradients, slopes, free, tracked)
    verdict = judge(run, objective, max(lower_bound, bound))
    return verdict._replace(passed=RESIDUAL) if small and not verdict.passed else verdict


def _evaluate(problem: Problem, candidate: Candidate) -> tuple[np.ndarray, np.ndarray, Any]:
    losses, gradients = candidate.evaluation or problem.evaluate(candidate.point)
    if not isinstance(problem, LinearProblem):
        return losses, gradients, None
    if candidate.slopes is None:
        return losses, gradients, problem.rows.slopes
    return losses, problem.rows.backward(candidate.slopes), candidate.slopes


def _first_round(run: Run, x: np.ndarray, sums: np.ndarray, free: np.ndarray) -> tuple[float, np.ndarray]:
    """Pool the losses and the free coordinates' systems. Returns the objective, and the shift that repairs them."""
    penalty, totals, reply = run.problem.penalty, run.network.total(sums, PURPOSE), None
    if totals is not None:
        reply = np.append(totals[0] + penalty.value(x), np.full(len(free), np.nan))
        if len(free) and np.isfinite(totals).all():
            reply[1:] = duality.solve_shift(totals[1:], -penalty.gradient(x, free), run.problem.gradient_scale)
    reply = run.network.share(reply, 1 + len(free), PURPOSE)
    return float(reply[0]) if reply[0] < np.inf else np.inf, reply[1:]


def _second_round(
    run: Run,
    candidate: Candidate,
    objective: float,
    gradients: np.ndarray,
    slopes: Any,
    free: np.ndarray | None,
    tracked: TrackedSum,
) -> tuple[float, bool]:
    """Pool the dual point's gradient and conjugates. Returns a lower bound, and whether the residual test passed."""
    problem, network, x = run.problem, run.network, candidate.point
    scales = [1 - min(math.sqrt(run.tol), 0.5) / 4, 1.0]
    scalars = np.zeros((len(gradients), 0))
    if isinstance(problem, LinearProblem):
        scalars = duality.conjugate_sums(problem, slopes, scales[free is None :])
    tilt = duality.tilt(problem.penalty, x, free)
    precision = criteria.rounding(run, x, objective, criteria.scaling_cost(run, objective), candidate.coarse, tilt)
    totals, reply = tracked.update(network, gradients, _with_tilted(scalars, gradients, tilt), precision, PURPOSE), None
    if totals is not None:
        v, (sums, tilted), bound = totals[0], np.split(totals[1], [scalars.shape[1]]), -np.inf
        if free is not None:
            dual = duality.DualPoint(v, tracked.error(network, precision), free, tilted.sum(), scales, sums)
            bound = duality.lower_bound(problem.penalty, x, dual)
        reply = np.array([min(bound, objective)])
        if np.isfinite(sums).all() and (free is None or (bound <= 0 and not criteria.is_rigid(problem, x))):
            # Kinked losses also need multipliers that fit the predictions.
            mismatch = objective - problem.penalty.value(x) + sums[-1] - v @ x if not problem.has_gradient else 0.0
            if mismatch <= run.tol * objective and criteria.residual(run, x, v, objective) <= 1:
                reply[0] = np.inf  # stands for a passed residual test
    bound = float(network.share(reply, 1, PURPOSE)[0])
    return bound if bound < np.inf else -np.inf, bound == np.inf


def _products(gradients: np.ndarray, v: np.ndarray) -> np.ndarray:
    """One node at a time, so that the bits do not depend on which nodes share a process."""
    return np.array([gradient @ v for gradient in gradients])


def _with_tilted(scalars: np.ndarray, gradients: np.ndarray, tilt: np.ndarray | None) -> np.ndarray:
    return scalars if tilt is None else np.column_stack([scalars, _products(gradients, tilt)])


def _short_check(
    run: Run,
    problem: LinearProblem,
    candidate: Candidate,
    losses: np.ndarray,
    gradients: np.ndarray,
    free: np.ndarray,
    tracked: TrackedSum,
) -> tuple[float, float]:
    """The objective and a lower bound in one round: the coordinator repairs the dual point in its own rows alone."""
    network, x, rough = run.network, candidate.point, candidate.rough_objective
    conjugates = _products(gradients, x) - losses  # Fenchel's equality
    tilt = duality.tilt(problem.penalty, x, free)
    scalars = _with_tilted(np.column_stack([losses, conjugates, gradients[:, free]]), gradients, tilt)
    precision = criteria.rounding(run, x, rough, rough, candidate.coarse, tilt)
    totals, reply = tracked.update(network, gradients, scalars, precision, PURPOSE), None
    if totals is not None:
        (v, sums), bound = totals, -np.inf
        objective = sums[0] + problem.penalty.value(x)
        if np.isfinite(sums).all():
            v, tilted = v.copy(), sums[2 + len(free) :].sum()
            v[free] = sums[2 : 2 + len(free)]
            dual = duality.DualPoint(
                v, tracked.error(network, precision), free, tilted, [1.0], sums[1:2] - conjugates[0]
            )
            watched = np.arange(len(x)) if candidate.coarse is None else np.flatnonzero(candidate.coarse == 0)
            bound = bound_from_own_rows(problem, x, dual, gradients[0], watched)
        reply = np.array([objective, min(bound, objective)])
    objective, bound = network.share(reply, 2, PURPOSE).tolist()
    return objective, bound
