"""The arithmetic of the duality gap.

For any slopes a in the conjugate's domain, and v = sum(weight a x), the optimum is at least
-sum(weight loss*(a)) - penalty*(-v). Two repairs make that finite. Entries of v that the penalty leaves free must be
exactly zero, so a moves to a - room (U t), where U holds their columns. And v must fit the penalty's dual ball, so
a is scaled by some s <= 1; the sum of conjugates is convex in s, and a chord between measured values bounds it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from thinwire.problem.hessians import from_triangle, triangles
from thinwire.problem.linear import LinearProblem
from thinwire.problem.penalties import ElasticNetPenalty, Penalty


def room(problem: LinearProblem, slopes: np.ndarray) -> np.ndarray:
    """How far each slope can move within its range, as a curvature that `RowBlock.curve` takes."""
    spare = np.empty_like(slopes)
    for _, rows in problem.rows.runs:
        (low, high), own = problem.slope_range(rows), slopes[rows]
        distance = own - low if problem.rows.outputs > 1 else np.minimum(own - low, high - own)
        spare[rows] = np.where(distance < np.inf, distance, 1.0)
    return spare


def free_systems(problem: LinearProblem, spare: np.ndarray, gradients: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Each node's U'a, then the lower triangle of its U' room U."""
    rows = problem.rows
    if rows.outputs == 1 and free.tolist() == [rows.width]:  # only the intercept: no pass is needed
        return np.column_stack([gradients[:, free], rows.node_sums(spare)])
    return np.hstack([gradients[:, free], triangles(rows, spare, free)])


def solve_shift(system: np.ndarray, aim: np.ndarray, gradient_scale: float) -> np.ndarray:
    """The t that brings the free entries of v to `aim`, from the pooled `free_systems`; NaN if there is none."""
    wanted, matrix = system[: len(aim)] - aim, from_triangle(system[len(aim) :])
    shift = np.linalg.lstsq(matrix, wanted, rcond=1e-13)[0]
    return shift if np.abs(matrix @ shift - wanted).max(initial=0) <= 1e-14 * gradient_scale else shift * np.nan


def shift_slopes(
    problem: LinearProblem, slopes: np.ndarray, spare: np.ndarray, free: np.ndarray, shift: np.ndarray
) -> np.ndarray:
    """The repaired slopes, in the memory of their room `spare`."""
    rows, direction = problem.rows, np.zeros(problem.size)
    direction[free] = shift
    intercept_only = not direction[: rows.width * rows.outputs].any()
    changes: Any = (
        (direction[-rows.outputs :] if rows.intercept else 0.0) if intercept_only else rows.forward(direction)
    )
    for _, run in rows.runs:
        spare[run] = slopes[run] - rows.curve(spare[run], changes if intercept_only else changes[run])
    return spare


def conjugate_sums(problem: LinearProblem, slopes: np.ndarray, scales: Sequence[float]) -> np.ndarray:
    """Each node's weighted sum of loss*(s a) for each scale s; infinite where a leaves its range."""

    def values(rows: slice) -> list[np.ndarray]:
        targets, own = problem.dual_targets(rows), slopes[rows]
        inside = own.clip(*problem.loss.slope_range(targets))
        linear = (inside.T * problem.rows.offsets[rows]).T
        sums = [problem.loss.conjugate(s * inside, targets) - s * linear for s in scales]
        return [np.abs(inside - own), *(sums if problem.least is None else sums + problem.least[rows])]

    totals = problem.rows.summed(values, 1 + len(scales))
    return np.where(totals[:, :1] > 1e-15 * problem.gradient_scale, np.inf, totals[:, 1:])


class DualPoint(NamedTuple):
    """What the coordinator knows of v and of the slopes behind it. The `free` entries of v have been repaired."""

    v: np.ndarray
    error: np.ndarray  # of each entry
    free: np.ndarray
    tilted: float  # v times `tilt`, without that error
    scales: Sequence[float]  # rising
    conjugates: np.ndarray  # the pooled `conjugate_sums` at those


def tilt(penalty: Penalty, x: np.ndarray, free: np.ndarray | None) -> np.ndarray | None:
    """x where l2 acts on it, if anywhere. With v times this known exactly, errors in v cost only their squares."""
    if free is None or not isinstance(penalty, ElasticNetPenalty) or not penalty.l2.any():
        return None
    tilted = x * (penalty.l2 > 0)
    tilted[free] = 0
    return tilted


def lower_bound(penalty: Penalty, x: np.ndarray, dual: DualPoint) -> float:
    """The best bound on the optimum."""
    if not np.isfinite(dual.conjugates).all():
        return -np.inf
    low, high, lean, best = -dual.v - dual.error, dual.error - dual.v, tilt(penalty, x, dual.free), -np.inf
    low[dual.free] = high[dual.free] = penalty.gradient(x, dual.free)
    for s in penalty.dual_scales(low, high):
        box = (low, high) if s == 1 else (s * low, s * high)
        if lean is not None and isinstance(penalty, ElasticNetPenalty):
            conjugate = penalty.tilted_conjugate(*box, lean) - s * dual.tilted
        else:
            conjugate = penalty.conjugate(*box)
        best = max(best, -float(np.interp(s, [0, *dual.scales], [0, *dual.conjugates])) - conjugate)
    return best
