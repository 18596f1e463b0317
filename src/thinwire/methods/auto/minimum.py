"""The minimum of a model plus the penalty: by coordinates, by groups, or through any prox."""

import numpy as np
from scipy.linalg import lapack

from thinwire.methods.auto.costs import BLOCK_LIMIT
from thinwire.methods.auto.descent import advance, descend, descend_groups, free_slopes
from thinwire.methods.auto.model import Model, Step
from thinwire.problem.penalties import ElasticNetPenalty, Groups, Penalty

ALWAYS_FACTOR = 200  # up to this many coordinates, factoring B is cheaper than finding out whether it is needed


def minimise(model: Model, x: np.ndarray, gradient: np.ndarray, penalty: Penalty) -> Step:
    target, where = np.zeros(len(x)), model.where  # which holds all non-zeros of x
    if isinstance(penalty, ElasticNetPenalty):
        table = penalty.table(x.shape).take(where, axis=1)
        target[where] = _separable(model, x[where], gradient[where], table, penalty.is_smooth)
        return model.step_to(x, target)
    target[where], groups, converged = x[where], penalty.groups(x.shape), False
    if groups:
        target[where], converged = _grouped(model, x[where], gradient[where], groups)
    step = model.step_to(x, target if converged else _accelerated(model, x, gradient, penalty, target))
    if not converged:  # any coordinate may have moved
        move = step.target - x
        step = step._replace(energy=max(float(move @ model.times(move)) / 2, 0.0))
    return step._replace(trace=step.trace + _bends(groups, step.target, where)) if groups else step


def _bends(groups: Groups, x: np.ndarray, where: np.ndarray) -> float:
    """The trace of the groups' own curvature, which rounding pays for as it does for the model's."""
    weights = groups.weights[where]
    lengths = groups.lengths(weights * x[where], where)
    return float(np.sum((weights**2 / lengths.clip(1e-300))[x[where] != 0]))


def _separable(model: Model, x: np.ndarray, gradient: np.ndarray, table: np.ndarray, smooth: bool) -> np.ndarray:
    """Coordinate descent finds the non-zeros. Where it is slow, Newton steps on them finish the job."""
    count, u = len(model.moving), x.copy()
    small, can_factor = count <= ALWAYS_FACTOR, count <= BLOCK_LIMIT
    parts = (model.matrix, model.moving, table, x, gradient, u)

    def newton() -> bool:
        """Move the coordinates that are off their kinks and bounds toward their minimum; False if one is in the way."""
        free, slope = free_slopes(*parts)
        if not len(free):
            return True
        square = model.square(free)
        _, move, failed = lapack.dposv(square.T, -slope, lower=1)
        return bool(failed) or advance(square, free, slope, move, table, u)

    if smooth and small:
        newton()
        return u
    sweeps, exact = (10 + count // 8 if can_factor else 1000), False
    for _ in range(30 if can_factor else 1):
        converged, switched = descend(*parts, 1 if exact else sweeps)
        if (exact and not switched) or (converged and not small and not exact) or not can_factor:
            break
        # Descent would bring a blocking coordinate straight back, so a small model first drops all of them.
        exact = any(newton() for _ in range(count if small else 1))
    return u


def _grouped(model: Model, x: np.ndarray, gradient: np.ndarray, groups: Groups) -> tuple[np.ndarray, bool]:
    where, weights, u = model.where, groups.weights[model.where], x.copy()
    members = np.where(weights > 0, groups.members[where], -1 - where)[model.moving]
    order = members.argsort(kind="stable")
    starts = np.concatenate([[0], np.diff(members[order]).nonzero()[0] + 1, [len(order)]])
    table, sweeps = groups.base.table(groups.members.shape).take(where, axis=1), 100 + 40_000 // (len(x) + 100)
    return u, descend_groups(model.matrix, model.moving[order], table, x, gradient, u, sweeps, starts, weights)


def _accelerated(model: Model, x: np.ndarray, gradient: np.ndarray, penalty: Penalty, start: np.ndarray) -> np.ndarray:
    """FISTA with backtracking and restarts."""
    u = ahead = start
    curve = curve_ahead = model.times(start - x)
    bound, momentum, first, noise = float(model.diagonal.max()), 1.0, 0.0, 1e-31 * float(x @ x)
    for _ in range(1000 if len(model.where) <= ALWAYS_FACTOR else 150):
        following = penalty.prox(ahead - (gradient + curve_ahead) / bound, 1 / bound)
        curve_next, move = model.times(following - x), following - ahead
        length = float(move @ move)
        if move @ (curve_next - curve_ahead) > bound * length and length > 1000 * noise:
            bound *= 2
            continue
        first = first or length
        if length <= 1e-5 * first + noise:
            return following
        if move @ (following - u) < 0:
            momentum = 1.0
        next_momentum = (1 + (1 + 4 * momentum**2) ** 0.5) / 2
        weight, momentum = (momentum - 1) / next_momentum, next_momentum
        ahead, curve_ahead = following + weight * (following - u), curve_next + weight * (curve_next - curve)
        u, curve = following, curve_next
    return u
