"""The minimum of a quadratic model plus a penalty: by coordinates, by groups, or through any prox."""

import numpy as np
from scipy.linalg import lapack

from thinwire.methods.auto.descent import Quadratic, advance, descend, descend_groups, free_slopes
from thinwire.methods.auto.hessian_model import HessianModel, Step
from thinwire.methods.auto.tuning import TUNING
from thinwire.problem.penalties import ElasticNetPenalty, Groups, Penalty


def minimise(model: HessianModel, x: np.ndarray, gradient: np.ndarray, penalty: Penalty) -> Step:
    """The step from x to the minimum of g's + s'Bs / 2 + penalty(x + s). The model must cover all non-zeros of x."""
    target, where, groups = x.copy(), model.where, penalty.groups(x.shape)
    separable, converged = groups.base if groups else penalty, False
    if isinstance(separable, ElasticNetPenalty):
        table = separable.table(x.shape).take(where, axis=1)
        quadratic = Quadratic(model.matrix, model.moving, x[where], gradient[where], table[0], table[2], table[3])
        if groups:
            target[where], converged = _by_groups(quadratic, groups, where)
        else:
            target[where], converged = _by_coordinates(quadratic, model, separable.is_smooth), True
    if converged:
        return model.step_to(x, target)
    move = (target := _fista(model, x, gradient, penalty, target)) - x  # any coordinate may have moved
    return model.step_to(x, target)._replace(predicted_decrease=max(float(move @ model.times(move)) / 2, 0.0))


def _by_coordinates(quadratic: Quadratic, model: HessianModel, is_smooth: bool) -> np.ndarray:
    """Coordinate descent finds the non-zeros. Where it is slow, Newton steps on them finish the job."""
    count, u, (fewest, pace, most) = len(model.moving), quadratic.x.copy(), TUNING.descent_sweeps

    def newton() -> bool:
        """Move the coordinates that are off their kinks and bounds toward their minimum; False if one is in the way."""
        free, slope = free_slopes(quadratic, u)
        if not len(free):
            return True
        _, move, failed = lapack.dposv(model.dense(free).T, -slope, lower=1, overwrite_a=1)
        return bool(failed) or advance(quadratic, u, free, move)

    if count > TUNING.max_factored:
        descend(quadratic, u, most, TUNING.descent_tolerance)
        return u
    is_small, is_exact = count <= TUNING.small_block, False
    if is_smooth and is_small:
        newton()
        return u
    for _ in range(TUNING.newton_steps):
        converged, switched = descend(quadratic, u, 1 if is_exact else fewest + count // pace, TUNING.descent_tolerance)
        if not switched if is_exact else converged and not is_small:
            break
        # Descent would bring a blocking coordinate straight back, so a small model first drops all of them.
        is_exact = any(newton() for _ in range(count if is_small else 1))
    return u


def _by_groups(quadratic: Quadratic, groups: Groups, where: np.ndarray) -> tuple[np.ndarray, bool]:
    """Block coordinate descent, and whether it converged. A coordinate outside all groups is a group of its own."""
    weights, (fewest, entries) = groups.weights[where], TUNING.group_sweeps
    members = np.where(weights > 0, groups.members[where], -1 - where)[quadratic.moving]
    order = members.argsort(kind="stable")
    starts = np.concatenate([[0], np.diff(members[order]).nonzero()[0] + 1, [len(order)]])
    limits = fewest + entries // (len(where) + fewest), TUNING.descent_tolerance, *TUNING.group_search
    return descend_groups(quadratic._replace(moving=quadratic.moving[order]), starts, weights, limits)


def _fista(model: HessianModel, x: np.ndarray, gradient: np.ndarray, penalty: Penalty, u: np.ndarray) -> np.ndarray:
    """Accelerated proximal gradient steps from u, with backtracking and restarts."""
    ahead, (noise, near_noise) = u, (share * float(x @ x) for share in TUNING.fista_noise)
    product = product_ahead = model.times(u - x)
    lipschitz, momentum, first = float(model.matrix.diagonal.max()), 1.0, 0.0
    many, few = TUNING.fista_iterations
    for _ in range(many if len(model.where) <= TUNING.small_block else few):
        following = penalty.prox(ahead - (gradient + product_ahead) / lipschitz, 1 / lipschitz)
        product_next, move = model.times(following - x), following - ahead
        length = float(move @ move)
        if move @ (product_next - product_ahead) > lipschitz * length and length > near_noise:
            lipschitz *= 2
            continue
        first = first or length
        if length <= TUNING.fista_tolerance * first + noise:
            return following
        if move @ (following - u) < 0:
            momentum = 1.0
        next_momentum = (1 + (1 + 4 * momentum**2) ** 0.5) / 2
        weight, momentum = (momentum - 1) / next_momentum, next_momentum
        ahead, product_ahead = following + weight * (following - u), product_next + weight * (product_next - product)
        u, product = following, product_next
    return u
