"""The minimum of a quadratic model plus a penalty: by coordinates, by groups, or through any prox."""

import numpy as np

from thinwire.methods.auto.active_set import by_coordinates
from thinwire.methods.auto.descent import Quadratic, descend_groups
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
            converged |= len(where) > TUNING.small_block  # there FISTA's few iterations would add little
        else:
            sizes = TUNING.newton_steps, TUNING.small_block, TUNING.max_factored
            by_coordinates(quadratic, u := x[where], (TUNING.descent_tolerance, TUNING.descent_sweeps, *sizes))
            target[where], converged = u, True
    if converged:
        return model.step_to(x, target)
    move = (target := _fista(model, x, gradient, penalty, target)) - x  # any coordinate may have moved
    return model.step_to(x, target)._replace(predicted_decrease=max(float(move @ model.times(move)) / 2, 0.0))


def _by_groups(quadratic: Quadratic, groups: Groups, where: np.ndarray) -> tuple[np.ndarray, bool]:
    """Block coordinate descent, and whether it converged. A coordinate outside all groups is a group of its own."""
    weights, (fewest, entries) = groups.weights[where], TUNING.group_sweeps
    members = np.where(weights > 0, groups.members[where], -1 - where)[quadratic.moving]
    order = members.argsort(kind="stable")
    starts = np.concatenate([[0], np.diff(members[order]).nonzero()[0] + 1, [len(order)]])
    limits = fewest + entries // (len(where) + fewest), TUNING.descent_tolerance, *TUNING.group_search
    u = quadratic.x.copy()
    return u, descend_groups(quadratic._replace(moving=quadratic.moving[order]), u, starts, weights, limits)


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
