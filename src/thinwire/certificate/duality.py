"""The arithmetic of the duality gap. It sends no message.

For any dual variables a in the conjugate's domain, and v = sum(weight a x), the optimum is at least
-sum(weight loss*(a)) - penalty*(-v). Two repairs make that finite. Entries of v that the penalty leaves free must be
exactly zero, so a moves to a - R U t, where U holds their columns and R each variable's distance to the boundary of
its domain. And v must fit the penalty's dual ball, so a is scaled by some s <= 1; the sum of conjugates is convex in s
and zero at s = 0, so a chord between measured values bounds it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from thinwire.problem.base import Problem
from thinwire.problem.hessians import from_triangle, triangles
from thinwire.problem.linear import LinearProblem
from thinwire.problem.penalties import ElasticNetPenalty, Penalty

MAX_FREE = 500  # the most free coordinates that are repaired beside rounded gradients; each pair costs 8 bytes
LEFTOVER = 1e-14  # of a typical gradient: what a repair may leave in a free coordinate, as rounding


def has_gap(problem: Problem, x: np.ndarray) -> bool:
    """Whether rounded gradients can give a duality gap at x."""
    if not problem.is_nonnegative or problem.penalty.is_zero or not problem.penalty.has_conjugate:
        return False
    return len(free_coordinates(problem, x)) <= (
        0 if problem.rowwise is None else MAX_FREE + problem.rowwise.rows.outputs
    )


def is_always_finite(problem: Problem, x: np.ndarray) -> bool:
    """Whether that gap is finite despite rounding. Sign constraints with no other penalty can leave it infinite."""
    tiny = np.where(problem.penalty.unconstrained_duals(x), 0, 1e-200)
    return math.isfinite(problem.penalty.conjugate(-tiny, tiny))


def free_coordinates(problem: Problem, x: np.ndarray) -> np.ndarray:
    """Where a dual point must cancel the penalty's gradient exactly: where there is none, or a very faint one."""
    is_free = problem.penalty.unconstrained_duals(x)
    if problem.linear is not None and (faint := problem.linear.faint) is not None:
        is_free = is_free | (faint & (x != 0) & (problem.penalty.project(x * (1 + 1e-9)) != x))
    return is_free.nonzero()[0]


def measured_scales(tol: float) -> list[float]:
    """The values of s at which nodes sum their conjugates."""
    return [1 - min(math.sqrt(tol), 0.5) / 4, 1.0]


def distances(problem: LinearProblem, duals: np.ndarray) -> np.ndarray:
    """R, as a curvature that `RowBlock.curve` takes. It is 1 where the domain has no boundary."""
    found = np.empty_like(duals)
    for _, rows in problem.rows.runs:
        (low, high), own = problem.slope_range(rows), duals[rows]
        distance = own - low if problem.rows.outputs > 1 else np.minimum(own - low, high - own)
        found[rows] = np.where(distance < np.inf, distance, 1.0)
    return found


def free_systems(problem: LinearProblem, distances: np.ndarray, gradients: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Each node's U'a, then the lower triangle of its U'RU."""
    rows = problem.rows
    if rows.outputs == 1 and free.tolist() == [rows.width]:  # only the intercept: no pass is needed
        return np.column_stack([gradients[:, free], rows.node_sums(distances)])
    return np.hstack([gradients[:, free], triangles(rows, distances, free)])


def solve_shift(system: np.ndarray, aim: np.ndarray, gradient_scale: float) -> np.ndarray:
    """The t that brings the free entries of v to `aim`, from the pooled `free_systems`; NaN if there is none."""
    wanted, matrix = system[: len(aim)] - aim, from_triangle(system[len(aim) :])
    shift = np.linalg.lstsq(matrix, wanted, rcond=1e-13)[0]
    return shift if np.abs(matrix @ shift - wanted).max(initial=0) <= LEFTOVER * gradient_scale else shift * np.nan


def shifted(
    problem: LinearProblem, duals: np.ndarray, distances: np.ndarray, free: np.ndarray, shift: np.ndarray
) -> np.ndarray:
    """a - R U t, in the memory of the `distances`."""
    rows, direction = problem.rows, np.zeros(problem.size)
    direction[free] = shift
    intercept_only = not direction[: rows.width * rows.outputs].any()
    changes: Any = (
        (direction[-rows.outputs :] if rows.intercept else 0.0) if intercept_only else rows.forward(direction)
    )
    for _, run in rows.runs:
        distances[run] = duals[run] - rows.curve(distances[run], changes if intercept_only else changes[run])
    return distances


def ridge_reference(penalty: Penalty, x: np.ndarray, free: np.ndarray) -> np.ndarray | None:
    """x where l2 acts on it, if anywhere. With v times this known exactly, errors in v cost only their squares."""
    if not isinstance(penalty, ElasticNetPenalty) or not penalty.l2.any():
        return None
    reference = x * (penalty.l2 > 0)
    reference[free] = 0
    return reference


class DualPoint(NamedTuple):
    """What the coordinator knows of v and of the dual variables behind it."""

    v: np.ndarray
    error: np.ndarray  # the most by which each entry is off
    free: np.ndarray  # the entries that have been repaired
    reference: np.ndarray | None  # the `ridge_reference`
    correction: float  # v times the reference, without that error
    scales: Sequence[float]  # rising
    conjugates: np.ndarray  # their pooled sums at those


def lower_bound(penalty: Penalty, x: np.ndarray, dual: DualPoint) -> float:
    """The best bound on the optimum, over the scales that the penalty proposes, for the worst v within its error."""
    if not np.isfinite(dual.conjugates).all():
        return -np.inf
    low, high, best = -dual.v - dual.error, dual.error - dual.v, -np.inf
    low[dual.free] = high[dual.free] = penalty.gradient(x, dual.free)
    for s in penalty.dual_scales(low, high):
        box = (low, high) if s == 1 else (s * low, s * high)
        if dual.reference is not None and isinstance(penalty, ElasticNetPenalty):
            conjugate = penalty.corrected_conjugate(*box, dual.reference) - s * dual.correction
        else:
            conjugate = penalty.conjugate(*box)
        best = max(best, -float(np.interp(s, [0, *dual.scales], [0, *dual.conjugates])) - conjugate)
    return best
