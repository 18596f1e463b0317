"""The duality gap from one pooled value, gradient and Hessian. The coordinator works it out alone, in no round.

For a step d, let each dual variable move from the loss's derivative by its curvature times x'd. Their sum v is then
g + H d, which at the minimum of the quadratic model plus the penalty is just what the penalty needs. If
|loss'''| <= M loss'', and t = M max|x'd| is below 1, they stay in their domain, and their conjugates sum to at most
v'x - f + c(t) d'Hd, where c rises from 1/2 at t = 0 to 1 at t = 1.
"""

import math
from typing import NamedTuple

import numpy as np

from thinwire.certificate import duality
from thinwire.problem.expansion import Expansion
from thinwire.problem.linear import LinearProblem


class Bounds(NamedTuple):
    """What an expansion proves about a target."""

    objective: float  # as the quadratic model has it
    lower_bound: float  # on the optimum, less the most by which the true objective can pass the model's
    reach: float  # t
    resolution: float  # the Hessian's rounding error over its least curvature in the free coordinates
    round_off: float  # the most that the sums' rounding has changed the objective


def bounds(problem: LinearProblem, at: Expansion, target: np.ndarray, longest_row: float = 0.0) -> Bounds | None:
    """For a `target` that nearly minimises the model, or None if nothing follows. The Hessian must be whole.

    `longest_row` bounds the length of every row, as methods see it. The squared loss does not need it.
    """
    penalty, x, move, model = problem.penalty, at.point, target - at.point, at.moved(target)
    free = duality.free_coordinates(problem, target)
    moving, v, error = free[identified(problem)[free]], model.gradient.copy(), model.gradient_error

    # The free entries of v are not exactly right. A further step would cancel that, and its size can be bounded.
    blur = float(at.hessian_error[moving] @ at.hessian_error[moving])
    least = np.linalg.eigvalsh(at.hessian[moving][:, moving]).min(initial=np.inf) - blur
    if not least > 0:
        return None
    missed = float(np.linalg.norm(np.abs(v[moving] + penalty.gradient(target, moving)) + error[moving]))
    further = missed / math.sqrt(least)  # in the Hessian's norm
    error = error + further * np.sqrt(np.abs(at.hessian.diagonal()) + at.hessian_error**2)
    v[free], error[free] = -penalty.gradient(target, free), 0.0

    factor = math.exp(at.staleness)
    t = factor * reach(problem, longest_row, float(np.linalg.norm(move)) + missed / least)
    if not t < 1:
        return None
    squared = abs(float(move @ at.hessian @ move)) + float(at.hessian_error @ np.abs(move)) ** 2
    conjugate = (
        v @ x + error @ np.abs(x) - at.value + at.value_error + factor * _c(t) * (math.sqrt(squared) + further) ** 2
    )
    dual = duality.DualPoint(v, error, free, None, 0.0, [1.0], np.array([conjugate]))
    lower_bound = duality.lower_bound(penalty, target, dual) - problem.rounding_cost(target)
    excess = (
        model.value_error + squared * (factor * (1 + t / 2) - 1) / 2
    )  # (exp(t) - 1 - t) / t^2 is below (1 + t / 2) / 2
    objective = model.value + penalty.value(target)
    return Bounds(objective, min(lower_bound - excess, objective), t, blur / least, model.value_error + further**2)


def reach(problem: LinearProblem, longest_row: float, length: float) -> float:
    """The t of a step of this length: on the way, no row's curvature changes by more than a factor of exp(t)."""
    span = 1 if problem.rowwise and problem.rows.outputs == 1 else 2  # classes and risk sets compare two predictions
    return problem.loss.self_concordance * span * longest_row * length


def identified(problem: LinearProblem) -> np.ndarray:
    """A mask of all coordinates but those along which nothing changes: an aliased column's, and a reference class's."""
    redundant = np.zeros((problem.size // problem.rows.outputs, problem.rows.outputs), bool)
    if problem.rows.outputs > 1:
        redundant[:, 0] = problem.penalty.always_free(problem.size).reshape(redundant.shape).all(axis=1)
    if problem.basis is not None:
        redundant[problem.basis.lines[problem.basis.aliased]] = True
    return ~redundant.ravel()


def _c(t: float) -> float:
    """Above (t + (1 - t) log(1 - t)) / t^2, which is convex, from 1/2 to 1."""
    return (1 + t) / 2
