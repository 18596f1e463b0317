"""The duality gap from one tangent plane of the pooled loss. The coordinator works it out alone.

The plane at x lies below the loss, so its minimum with the penalty bounds the optimum. That is finite only if the plane
is level in every free coordinate. So it is mixed with a trace of some anchors: the planes at points far to either
side in each free coordinate, which slope in all directions there.
"""

from typing import Any, NamedTuple

import numpy as np

from thinwire.certificate import duality
from thinwire.problem.linear import LinearProblem

ANCHOR_REACH = 2.0  # in typical residuals, or in log units: steep planes, which are still near the loss


class Plane(NamedTuple):
    """A plane below the pooled loss, with the slope v."""

    v: np.ndarray
    error: np.ndarray  # the most by which each entry is off; but the free ones are exact
    product: float  # of v with the point, exactly
    height: float  # at the point


def reach(problem: LinearProblem) -> float:
    """How far out the anchors lie. Mixing them in costs about this times the slope that they cancel."""
    return ANCHOR_REACH * (1.0 if problem.loss.is_exponential else problem.gradient_scale / problem.curvature)


def anchor_sums(problem: LinearProblem, x: np.ndarray) -> np.ndarray:
    """A line for each local node. For each anchor: its conjugate, its steepest other slope, and its free slopes."""
    free, lines = problem.free, []
    for j in free:
        for move in (reach(problem), -reach(problem)):
            (point := x.copy())[j] += move
            losses, gradients = problem.evaluate(point)
            conjugates = np.array([gradient @ point for gradient in gradients]) - losses
            slopes, gradients[:, free] = gradients[:, free], 0.0
            lines += [conjugates, np.abs(gradients).max(axis=1), slopes]
    return np.column_stack(lines)


def lower_bound(problem: LinearProblem, ratio: float, x: np.ndarray, plane: Plane, anchors: Any) -> float:
    """On the optimum under `ratio` times the problem's penalty. `anchors` has a line of pooled sums for each."""
    (v, error, product, height), free, kept, spread = plane, problem.free, 1.0, 0.0
    conjugate, slopes, correction = product - height, v[free], product - v[free] @ x[free]
    if len(free):
        if (shares := _shares(anchors, slopes, duality.LEFTOVER * problem.gradient_scale)) is None:
            return -np.inf
        kept, (added, spread) = 1 / (1 + shares.sum()), shares @ anchors[:, :2]
        conjugate += added
    reference, factor = duality.ridge_reference(problem.penalty, x, free), kept / ratio
    correction -= 0.0 if reference is None else spread * np.abs(reference).sum()
    conjugates = np.array([factor * conjugate])
    dual = duality.DualPoint(
        factor * v, factor * (error + spread), free, reference, factor * correction, [1.0], conjugates
    )
    return ratio * duality.lower_bound(problem.penalty, x, dual)


def _shares(anchors: np.ndarray, slopes: np.ndarray, leftover: float) -> np.ndarray | None:
    """Of the anchors, none negative, that cancel these free slopes. Each coordinate needs only one of its two."""
    shares, chosen = np.zeros(len(anchors)), 2 * np.arange(len(slopes)) + (slopes > 0)
    for _ in range(len(anchors) * bool(np.isfinite(anchors).all() and np.isfinite(slopes).all())):
        own = np.linalg.lstsq(anchors[chosen, 2:].T, -slopes)[0]
        if own.min() >= 0:
            shares[chosen] = own
            return shares if np.abs(slopes + shares @ anchors[:, 2:]).max() <= leftover else None
        chosen ^= own < 0
    return None
