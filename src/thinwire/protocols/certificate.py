"""The two rounds that prove a point optimal: by a duality gap or, where no bound exists, by a residual."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from thinwire.compression.integers import pack_scale
from thinwire.problem import duality
from thinwire.problem.base import Problem
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.run import Run
from thinwire.protocols.tracked import Precision, TrackedSum, split_runs

GAP, RESIDUAL, EXACT_FIT = "duality gap", "optimality residual", "exact fit"
ROUND_TRIPS = 2
MAX_FREE = 500  # the most free coordinates that a dual point is repaired in; each pair of them costs 8 bytes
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


class Verdict(NamedTuple):
    """The same in every process."""

    objective: float
    lower_bound: float  # -inf if there is none
    passed: str | None  # the test that was met


def check(run: Run, candidate: Candidate, lower_bound: float, tracked: TrackedSum) -> Verdict:
    """Evaluate the objective, and try to raise the known `lower_bound` to within the tolerance of it."""
    problem, network, x = run.problem, run.network, candidate.point
    losses, gradients, slopes = _evaluate(problem, candidate)
    free = free_coordinates(problem, x)
    systems = []
    if isinstance(problem, LinearProblem) and free is not None:
        spare = duality.room(problem, slopes)
        systems = [duality.free_systems(problem, spare, gradients, free)]
    totals, reply = network.total(np.column_stack([losses, *systems]), PURPOSE), None
    count = 0 if free is None else len(free)
    if totals is not None:
        objective, shift = totals[0] + problem.penalty.value(x), None
        if free is not None and np.isfinite(totals).all():
            shift = duality.solve_shift(totals[1:], -problem.penalty.gradient(x)[free], problem.gradient_scale)
        reply = np.append(objective, np.full(count, np.nan) if shift is None else shift)
    reply = network.share(reply, 1 + count, PURPOSE)
    objective, shift = (float(reply[0]) if reply[0] < np.inf else np.inf), reply[1:]

    verdict = judge(run, objective, lower_bound)
    if verdict.passed or objective == np.inf:
        return verdict
    if candidate.residual is not None:
        return verdict._replace(passed=RESIDUAL if candidate.residual <= run.tol else None)
    if free is not None and not np.isfinite(shift).all():
        if _is_rigid(problem, x):
            return verdict
        free = None
    if isinstance(problem, LinearProblem) and count and free is not None:
        slopes = duality.shift_slopes(problem, slopes, spare, free, shift)
        gradients = problem.rows.backward(slopes)
    bound, small = _second_round(run, candidate, objective, gradients, slopes, free, tracked)
    verdict = judge(run, objective, max(lower_bound, bound))
    return verdict._replace(passed=RESIDUAL) if small and not verdict.passed else verdict


def judge(run: Run, objective: float, lower_bound: float) -> Verdict:
    """The tests that need no message."""
    if objective < np.inf and objective - lower_bound <= run.tol * objective:
        return Verdict(objective, lower_bound, GAP)
    return Verdict(objective, lower_bound, EXACT_FIT if objective <= run.problem.negligible else None)


def free_coordinates(problem: Problem, x: np.ndarray) -> np.ndarray | None:
    """Where a dual point must cancel the penalty's gradient exactly; None if no duality gap can be had."""
    if not isinstance(problem, LinearProblem) or problem.penalty.is_zero or not problem.penalty.has_conjugate:
        return None
    # A penalty so faint that float64 cannot resolve its dual constraint is met exactly, as if there were none.
    scale = problem.gradient_scale
    faint = problem.penalty.tolerances(x.shape, 1e-4, 1e-7 * scale**2 / problem.curvature) < 1e-13 * scale
    free = np.flatnonzero(
        problem.penalty.unconstrained_duals(x) | (faint & (x != 0) & (problem.penalty.project(x * (1 + 1e-9)) != x))
    )
    return free if len(free) <= MAX_FREE + problem.rows.outputs else None


def foreseen_gap(run: Run, x: np.ndarray, gradient: np.ndarray, objective: float) -> float:
    """Roughly what `check` would find, as a multiple of what passes, from an estimate of the pooled gradient."""
    problem, free = run.problem, free_coordinates(run.problem, x)
    if free is None:
        return _residual(run, x, gradient, objective)
    v = gradient.copy()
    v[free] = -problem.penalty.gradient(x)[free]
    gap = min(
        problem.penalty.conjugate(-s * v, -s * v) + s * (v @ x) + (1 - s) * _scaling_cost(run, objective)
        for s in problem.penalty.dual_scales(-v, -v)
    )
    gap += (
        problem.penalty.value(x) + np.abs(gradient[free] - v[free]).sum() * math.sqrt(objective / problem.curvature) / 4
    )
    ratio = gap / (run.tol * objective)
    return ratio if _is_rigid(problem, x) else min(ratio, _residual(run, x, gradient, objective))


def _evaluate(problem: Problem, candidate: Candidate) -> tuple[np.ndarray, np.ndarray, Any]:
    losses, gradients = candidate.evaluation or problem.evaluate(candidate.point)
    if not isinstance(problem, LinearProblem):
        return losses, gradients, None
    if candidate.slopes is None:
        return losses, gradients, problem.rows.slopes
    return losses, problem.rows.backward(candidate.slopes), candidate.slopes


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
    precision = _precision(run, candidate, objective)
    totals, reply = tracked.update(network, gradients, scalars, precision, PURPOSE), None
    if totals is not None:
        (v, sums), error, bound = totals, precision.steps * (network.nodes - 1) / 2, -np.inf
        if free is not None:
            v = v.copy()
            v[free], error[free] = -problem.penalty.gradient(x)[free], 0
            bound = duality.lower_bound(problem.penalty, v, error, scales, sums)
        # Kinked losses also need multipliers that fit the predictions.
        mismatch = objective - problem.penalty.value(x) + sums[-1] - v @ x if not problem.has_gradient else 0.0
        stationary = mismatch <= run.tol * objective and _residual(run, x, totals[0], objective) <= 1
        unbounded = free is None or (bound <= 0 and not _is_rigid(problem, x))
        reply = np.array([np.inf if stationary and unbounded and np.isfinite(sums).all() else min(bound, objective)])
    bound = float(network.share(reply, 1, PURPOSE)[0])  # infinity stands for a passed residual test
    return bound if bound < np.inf else -np.inf, bound == np.inf


def _precision(run: Run, candidate: Candidate, objective: float) -> Precision:
    """Steps so fine that rounding takes a twentieth of the tolerance. Every process gets the same bits."""
    problem, x = run.problem, candidate.point
    reach = np.abs(x).sum() + math.sqrt(problem.size * abs(objective) / problem.curvature)
    budget = run.tol * abs(objective) / 20
    wanted, share = budget / (reach or 1), budget / (_scaling_cost(run, objective) + abs(problem.penalty.value(x)) or 1)
    if not isinstance(problem, LinearProblem):
        wanted = run.tol / 20 * problem.gradient_scale / math.sqrt(problem.size)
    wanted, share, budget, finest = (
        pack_scale(v)[1] for v in (wanted, share, budget, problem.gradient_scale * 2.0**-48)
    )
    errors = np.minimum(wanted, problem.penalty.tolerances(x.shape, share, budget))
    steps = np.maximum(errors * (2 / run.network.nodes), finest)
    if candidate.coarse is None:
        return Precision(steps)
    return Precision(np.maximum(steps, candidate.coarse), split_runs(candidate.coarse == 0))


def _scaling_cost(run: Run, objective: float) -> float:
    """About how fast the losses' part of the gap grows as the dual point shrinks."""
    straight = isinstance(run.problem, LinearProblem) and run.problem.loss.has_straight_tails
    return abs(objective) * (1 if straight else math.sqrt(run.tol) / 2)


def _residual(run: Run, x: np.ndarray, gradient: np.ndarray, objective: float) -> float:
    """The length of a proximal gradient step in the scaled coordinates, as a multiple of what passes."""
    problem, curvature = run.problem, run.problem.curvature
    length = curvature * float(np.linalg.norm(x - problem.penalty.prox(x - gradient / curvature, 1 / curvature)))
    whole = problem.gradient_scale * math.sqrt(problem.size)
    scale = math.sqrt(curvature * objective) if isinstance(problem, LinearProblem) else whole
    return length / max(run.tol * scale, 1e-14 * whole * run.network.nodes)


def _is_rigid(problem: Problem, x: np.ndarray) -> bool:
    """Whether only a duality gap may end the run. Sign constraints with no other penalty can leave it infinite."""
    tiny = np.full(problem.size, 1e-200)
    tiny[problem.penalty.unconstrained_duals(x)] = 0
    return bool(np.isfinite(problem.penalty.conjugate(-tiny, tiny)))
