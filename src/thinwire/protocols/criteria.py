"""What every check shares and needs no message for: the tests, their forecast, and how finely to round for them."""

import math
from typing import NamedTuple, TypeGuard

import numpy as np

from thinwire.compression.integers import pack_scale
from thinwire.problem.base import Problem
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.run import Run
from thinwire.protocols.tracked import Precision, Runs

GAP, RESIDUAL, EXACT_FIT = "duality gap", "optimality residual", "exact fit"
MAX_FREE = 500  # the most free coordinates that a dual point is repaired in; each pair of them costs 8 bytes


class Verdict(NamedTuple):
    """The same in every process."""

    objective: float
    lower_bound: float  # -inf if there is none
    passed: str | None  # the test that was met


def judge(run: Run, objective: float, lower_bound: float) -> Verdict:
    if objective < np.inf and objective - lower_bound <= run.tol * objective:
        return Verdict(objective, lower_bound, GAP)
    return Verdict(objective, lower_bound, EXACT_FIT if objective <= run.problem.negligible else None)


def has_dual(problem: Problem) -> TypeGuard[LinearProblem]:
    """Whether its kind and its penalty allow a duality gap."""
    return isinstance(problem, LinearProblem) and not problem.penalty.is_zero and problem.penalty.has_conjugate


def free_coordinates(problem: Problem, x: np.ndarray) -> np.ndarray | None:
    """Where a dual point must cancel the penalty's gradient exactly; None if no duality gap can be had."""
    if not has_dual(problem):
        return None
    is_free = problem.penalty.unconstrained_duals(x)
    if problem.faint is not None:
        is_free = is_free | (problem.faint & (x != 0) & (problem.penalty.project(x * (1 + 1e-9)) != x))
    free = is_free.nonzero()[0]
    return free if len(free) <= MAX_FREE + problem.rows.outputs else None


def foreseen_gap(run: Run, x: np.ndarray, gradient: np.ndarray, objective: float) -> float:
    """Roughly what the full check would find, as a multiple of what passes, from an estimate of the pooled gradient."""
    problem, free = run.problem, free_coordinates(run.problem, x)
    if free is None:
        return residual(run, x, gradient, objective)
    penalty, pull = problem.penalty, -gradient
    pull[free] = penalty.gradient(x, free)
    along, cost = -float(pull @ x), scaling_cost(run, objective)
    gap = min(
        penalty.conjugate(scaled := s * pull, scaled) + s * along + (1 - s) * cost
        for s in penalty.dual_scales(pull, pull)
    )
    gap += penalty.value(x) + np.abs(gradient[free] + pull[free]).sum() * math.sqrt(objective / problem.curvature) / 4
    ratio = gap / (run.tol * objective)
    return ratio if is_rigid(problem, x) else min(ratio, residual(run, x, gradient, objective))


def rounding(
    run: Run, x: np.ndarray, objective: float, cost: float, coarse: np.ndarray | None, tilt: np.ndarray | None
) -> Precision:
    """Steps so fine that rounding takes a twentieth of the tolerance. Every process gets the same bits.

    `cost` is how fast the losses' part of the gap grows as the dual point shrinks. Where there is a `tilt`, only
    the squares of errors count.
    """
    problem = run.problem
    reach = np.abs(x).sum() + math.sqrt(problem.size * abs(objective) / problem.curvature)
    budget = run.tol * abs(objective) / 20
    wanted, share = budget / (reach or 1), budget / (cost + abs(problem.penalty.value(x)) or 1)
    if not isinstance(problem, LinearProblem):
        wanted = run.tol / 20 * problem.gradient_scale / math.sqrt(problem.size)
    wanted, share, budget, finest = (
        pack_scale(v)[1] for v in (wanted, share, budget, problem.gradient_scale * 2.0**-48)
    )
    tolerances = problem.penalty.tolerances(x.shape, share, budget)
    steps = np.minimum(wanted, tolerances)
    if tilt is not None:
        steps = np.where(problem.penalty.split_ridge()[0] > 0, np.maximum(steps, tolerances / 8), steps)
    steps *= 2 / run.network.nodes
    np.maximum(steps, finest, out=steps)
    if coarse is None:
        return Precision(steps, Runs.whole(len(x)))
    return Precision(np.maximum(steps, coarse, out=steps), Runs.split(coarse == 0))


def scaling_cost(run: Run, objective: float) -> float:
    """The `cost` of shrinking a dual point, where the nodes measure their conjugates at a slightly shrunken one too."""
    straight = isinstance(run.problem, LinearProblem) and run.problem.loss.has_straight_tails
    return abs(objective) * (1 if straight else math.sqrt(run.tol) / 2)


def residual(run: Run, x: np.ndarray, gradient: np.ndarray, objective: float) -> float:
    """The length of a proximal gradient step in the scaled coordinates, as a multiple of what passes."""
    problem, curvature = run.problem, run.problem.curvature
    length = curvature * float(np.linalg.norm(x - problem.penalty.prox(x - gradient / curvature, 1 / curvature)))
    whole = problem.gradient_scale * math.sqrt(problem.size)
    scale = math.sqrt(curvature * objective) if isinstance(problem, LinearProblem) else whole
    return length / max(run.tol * scale, 1e-14 * whole * run.network.nodes)


def is_rigid(problem: Problem, x: np.ndarray) -> bool:
    """Whether only a duality gap may end the run. Sign constraints with no other penalty can leave it infinite."""
    tiny = np.where(problem.penalty.unconstrained_duals(x), 0, 1e-200)
    return math.isfinite(problem.penalty.conjugate(-tiny, tiny))
