"""The rounds that prove a point optimal: by a duality gap or, where no bound exists, by its stationarity."""

from functools import lru_cache
from typing import Any

import numpy as np

from thinwire._utils.errors import NodeError
from thinwire.certificate import criteria, duality, free_gap, stationarity
from thinwire.certificate.criteria import PURPOSE, RESIDUAL, Verdict, judge
from thinwire.certificate.repair import bound_from_own_rows
from thinwire.problem.base import Problem
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.run import Run
from thinwire.protocols.tracked import Precision, TrackedSum

CHECKSUM_ROUNDING = 2.0**-44  # of its terms: well above what other processors change, and far below a rounding step
ROUND_TRIPS = 2  # of the ordinary check
CONFIRMATION = 4  # the most that `free_gap` or `stationarity` adds


def round_trips(run: Run) -> int:
    """The most that a check takes."""
    problem, x = run.problem, run.problem.start
    is_ordinary = criteria.free_coordinates(problem, x) is not None and criteria.is_rigid(problem, x)
    return ROUND_TRIPS + CONFIRMATION * (not is_ordinary)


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
        return verdict._replace(passed=RESIDUAL if candidate.residual <= criteria.blind_tolerance(run) else None)
    if free is not None and not np.isfinite(shift).all():
        if criteria.is_rigid(problem, x):
            return verdict
        free = None
    if free is None and candidate.is_foreseen and criteria.residual_tolerance(run, x) == run.tol:
        return _confirm(run, x, verdict, gradients, slopes)
    repaired = slopes
    if free is not None and len(free) and isinstance(problem, LinearProblem):
        candidate.evaluation = gradients = None  # frees their memory first
        repaired = duality.shift_slopes(problem, slopes, spare, free, shift)
        gradients = problem.rows.backward(repaired)
    bound, small = _second_round(run, candidate, objective, gradients, repaired, free, tracked)
    verdict = judge(run, objective, max(lower_bound, bound))
    return _confirm(run, x, verdict, gradients, slopes) if small and not verdict.passed else verdict


def _confirm(run: Run, x: np.ndarray, verdict: Verdict, gradients: np.ndarray, slopes: Any) -> Verdict:
    """Judge a point whose residual is small, which alone shows nothing where the objective is nearly flat."""
    if (free := criteria.provable_coordinates(run, x)) is not None:
        proof = free_gap.prove(run, x, verdict.objective, slopes, free)
        return proof if proof.passed else verdict
    if criteria.has_hessian(run) and not stationarity.is_stationary(run, x, verdict.objective, gradients):
        return verdict
    return verdict._replace(passed=RESIDUAL, is_provisional=True)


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
    scales = criteria.dual_scales(run)
    scalars = np.zeros((len(gradients), 0))
    if isinstance(problem, LinearProblem):
        scalars = duality.conjugate_sums(problem, slopes, scales[free is None :])
    tilt = duality.tilt(problem.penalty, x, free)
    cost = criteria.scaling_cost(run, objective)
    precision = criteria.rounding(run, x, objective, cost, candidate.coarse, tilt, free is not None)
    totals, reply = _checked_sum(run, x, tracked, gradients, _with_tilted(scalars, gradients, tilt), precision), None
    if totals is not None:
        v, (sums, tilted), bound = totals[0], np.split(totals[1], [scalars.shape[1]]), -np.inf
        if free is not None:
            dual = duality.DualPoint(v, tracked.error(network, precision), free, tilted.sum(), scales, sums)
            bound = duality.lower_bound(problem.penalty, x, dual)
        reply = np.array([min(bound, objective)])
        if np.isfinite(sums).all() and (free is None or (bound <= 0 and not criteria.is_rigid(problem, x))):
            # Kinked losses also need multipliers that fit the predictions.
            mismatch = objective - problem.penalty.value(x) + sums[-1] - v @ x if not problem.has_gradient else 0.0
            if mismatch <= run.tol * abs(objective) and criteria.residual(run, x, v, objective) <= 1:
                reply[0] = np.inf  # stands for a passed residual test
    bound = float(network.share(reply, 1, PURPOSE)[0])
    return bound if bound < np.inf else -np.inf, bound == np.inf


def _checked_sum(
    run: Run, x: np.ndarray, tracked: TrackedSum, gradients: np.ndarray, scalars: np.ndarray, precision: Precision
) -> tuple[np.ndarray, np.ndarray] | None:
    """`tracked.update`, with a checksum of all that a node and the coordinator each work out for themselves.

    That is the last sum, the rounding steps, the point and the columns' centres and scales. If a node's differ, as
    under other tuning constants, the sum is not what the coordinator takes it for, and proves nothing.
    """
    problem, network = run.problem, run.network
    if network.topology is not None or network.nodes == 1:  # a graph's processes are one user's
        return tracked.update(network, gradients, scalars, precision, PURPOSE)
    probe = _probe(len(x))
    terms = [
        probe @ precision.steps,
        problem.curvature * (probe @ x),
        problem.gradient_scale * criteria.dual_scales(run)[0],
    ]
    if isinstance(problem, LinearProblem):
        scale, centre = problem.rows.frame
        frame = probe[: len(scale)] @ np.log(scale) + np.arcsinh(probe[: len(scale)] @ (scale * centre))
        terms.append(problem.gradient_scale * frame / len(x))
    shared = sum(terms)
    expected = probe @ tracked.heard[0] + network.nodes * shared if network.is_coordinator else 0.0
    own = np.nan_to_num(_products(tracked.sent, probe) + shared)
    totals = tracked.update(network, gradients, np.column_stack([scalars, own]), precision, PURPOSE)
    if totals is None:
        return None
    sizes = np.abs(terms).sum() + problem.curvature * np.abs(x).sum() + problem.gradient_scale
    slack = CHECKSUM_ROUNDING * network.nodes * (sizes + len(x) ** 0.5 * (tracked.wear + problem.gradient_scale))
    if slack < abs(totals[1][-1] - expected) < np.inf:
        raise NodeError(
            "the nodes' sums do not add up, so nothing can be proven; run the same, unchanged release of thinwire "
            "everywhere"
        )
    return totals[0], totals[1][:-1]


@lru_cache(1)
def _probe(size: int) -> np.ndarray:
    """Uneven weights, so that errors in different entries do not cancel."""
    return 1 + np.arange(size) * 0.6180339887498949 % 1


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
    totals, reply = _checked_sum(run, x, tracked, gradients, scalars, precision), None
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
