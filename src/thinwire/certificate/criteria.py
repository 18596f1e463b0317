"""What every check shares and needs no message for: the tests, their forecast, and how finely to round for them."""

import math
from typing import NamedTuple, TypeGuard

import numpy as np

from thinwire.compression.integers import pack_scale
from thinwire.problem.base import Problem
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.run import Run
from thinwire.protocols.setup import can_pool
from thinwire.protocols.tracked import Precision, Runs

GAP, RESIDUAL, EXACT_FIT = "duality gap", "optimality residual", "exact fit"
PURPOSE = "certificate"
MAX_FREE = 500  # the most free coordinates that the ordinary check repairs; each pair of them costs 8 bytes
MAX_DIFFERENCED = 100  # the most coordinates of a Hessian from differences of a user's gradients
WORST_CONDITION = 1e10  # of the columns, where no Hessian shows it; that of the Hessian is its square


class Verdict(NamedTuple):
    """The same in every process."""

    objective: float
    lower_bound: float  # -inf if there is none
    passed: str | None  # the test that was met
    is_provisional: bool = False  # whether it holds only if no huge cell hides the rest of a column
    separation: np.ndarray | None = None  # if rows were left out as separated: see `free_gap`


def judge(run: Run, objective: float, lower_bound: float) -> Verdict:
    if objective < np.inf and objective - lower_bound <= run.tol * abs(objective):
        return Verdict(objective, lower_bound, GAP)
    return Verdict(objective, lower_bound, EXACT_FIT if objective <= run.problem.negligible else None)


def provable_coordinates(run: Run, x: np.ndarray) -> np.ndarray | None:
    """The free coordinates, if `free_gap` can repair a dual point in all of them."""
    if not (isinstance(run.problem, LinearProblem) and run.problem.penalty.has_conjugate):
        return None
    free = run.problem.penalty.unconstrained_duals(x).nonzero()[0]
    return free if can_pool(run.network, len(free)) else None


def has_hessian(run: Run) -> bool:
    """Whether `stationarity` can be tested against a pooled Hessian."""
    is_linear = isinstance(run.problem, LinearProblem)
    return can_pool(run.network, run.problem.size) and (is_linear or run.problem.size <= MAX_DIFFERENCED)


def residual_tolerance(run: Run, x: np.ndarray) -> float:
    """The tolerance itself if a Hessian will have the last word. Otherwise the residual must be so small that the
    flattest direction that is allowed for could not hide more than the tolerance."""
    return run.tol if has_hessian(run) or provable_coordinates(run, x) is not None else blind_tolerance(run)


def blind_tolerance(run: Run) -> float:
    return max(math.sqrt(run.tol) / WORST_CONDITION, 1e-15)


def dual_scales(run: Run) -> list[float]:
    """The factors on the dual point at which nodes sum their conjugates."""
    return [1 - min(math.sqrt(run.tol), 0.5) / 4, 1.0]


def has_dual(problem: Problem) -> TypeGuard[LinearProblem]:
    """Whether its kind and its penalty allow a duality gap from rounded gradients."""
    return isinstance(problem, LinearProblem) and not problem.penalty.is_zero and problem.penalty.has_conjugate


def free_coordinates(problem: Problem, x: np.ndarray) -> np.ndarray | None:
    """Where a dual point must cancel the penalty's gradient exactly; None if the ordinary check cannot."""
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
    reach = math.sqrt(abs(objective) / problem.curvature)
    gap += penalty.value(x) + np.abs(gradient[free] + pull[free]).sum() * reach / 4
    ratio = gap / (run.tol * abs(objective) or 1e-300)
    return ratio if is_rigid(problem, x) else min(ratio, residual(run, x, gradient, objective))


def rounding(
    run: Run,
    x: np.ndarray,
    objective: float,
    cost: float,
    coarse: np.ndarray | None,
    tilt: np.ndarray | None,
    is_repaired: bool = True,
) -> Precision:
    """Steps so fine that rounding takes a twentieth of the tolerance. Every process gets the same bits.

    `cost` is how fast the losses' part of the gap grows as the dual point shrinks. Where there is a `tilt`, only
    the squares of errors count.
    """
    problem = run.problem
    reach = np.abs(x).sum() + math.sqrt(problem.size * abs(objective) / problem.curvature)
    tol = run.tol if is_repaired else residual_tolerance(run, x)
    budget = tol * abs(objective) / 20
    wanted, share = budget / (reach or 1), budget / (cost + abs(problem.penalty.value(x)) or 1)
    if not isinstance(problem, LinearProblem):
        wanted = tol / 20 * problem.gradient_scale / math.sqrt(problem.size)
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
    scale = math.sqrt(curvature * abs(objective)) if isinstance(problem, LinearProblem) else whole
    return length / max(residual_tolerance(run, x) * scale, 4e-15 * whole * run.network.nodes**0.5)


def is_rigid(problem: Problem, x: np.ndarray) -> bool:
    """Whether only a duality gap may end the run. Sign constraints with no other penalty can leave it infinite."""
    tiny = np.where(problem.penalty.unconstrained_duals(x), 0, 1e-200)
    return math.isfinite(problem.penalty.conjugate(-tiny, tiny))
