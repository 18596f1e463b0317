"""Kernels that minimise a `Quadratic`."""

from typing import NamedTuple

import numpy as np

from thinwire._utils.jit import kernel
from thinwire.methods.auto.hessian_model import Matrix, add_entry, dot, product_entry, times
from thinwire.problem.penalties import shrink, shrink_group
from thinwire.streams import uniform

PROJECTIONS = 3  # longer steps to try, each a third of the one before. A try costs as much as dropping one position


class Quadratic(NamedTuple):
    """gradient's + s'Bs / 2 + l1'|u| for s = u - x, with u within bounds. Only the positions `moving` may change."""

    B: Matrix
    moving: np.ndarray
    x: np.ndarray
    gradient: np.ndarray
    l1: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@kernel
def _shuffle(order: np.ndarray, sweep: int) -> None:
    """In a fixed order, descent crawls when the columns share a factor."""
    for i in range(order.size - 1, 0, -1):
        other = int(uniform(np.uint64(sweep), i) * (i + 1))
        order[i], order[other] = order[other], order[i]


@kernel
def descend(quadratic: Quadratic, u: np.ndarray, sweeps: int, tolerance: float) -> tuple[bool, bool]:
    """Coordinate descent on u, in place. Says whether it converged, and whether a kink or bound was met or left."""
    B, moving, x, gradient, l1, lower, upper = quadratic
    products, order, total, switched = (np.zeros(u.size), np.zeros(B.weights.size)), moving.copy(), 0.0, False
    for j in order:
        add_entry(B, products, j, u[j] - x[j])
        total += B.diagonal[j] * (u[j] - x[j]) ** 2
    for sweep in range(sweeps):
        gained = 0.0
        _shuffle(order, sweep)
        for j in order:
            slope = gradient[j] + product_entry(B, products, j, u[j] - x[j])
            new = shrink(u[j] - slope / B.diagonal[j], 1 / B.diagonal[j], l1[j], 0.0, lower[j], upper[j])
            if new != u[j]:
                switched |= min(new, u[j]) <= lower[j] or max(new, u[j]) >= upper[j] or (new * u[j] <= 0 < l1[j])
                add_entry(B, products, j, new - u[j])
                gained, u[j] = gained + B.diagonal[j] * (new - u[j]) ** 2, new
        total += gained
        if gained <= tolerance * total:
            return True, switched
    return False, switched


@kernel
def descend_groups(
    quadratic: Quadratic, u: np.ndarray, starts: np.ndarray, weights: np.ndarray, limits: tuple[int, float, int, float]
) -> bool:
    """Add the length of `weights` times u in each group, and take proximal steps on one group of u at a time.

    `moving` lists the groups, which begin at `starts`. A group's steps are the inverse diagonal over its `stiffness`,
    which grows until they do not overshoot. Says whether it converged.
    """
    (B, moving, x, gradient, l1, lower, upper), (sweeps, tolerance, tries, overshoot) = quadratic, limits
    products, total = (np.zeros(x.size), np.zeros(B.weights.size)), 0.0
    for j in moving:
        add_entry(B, products, j, u[j] - x[j])
        total += B.diagonal[j] * (u[j] - x[j]) ** 2
    order, stiffness = np.arange(starts.size - 1), np.ones(starts.size - 1)
    before, slopes, new, pulls = np.empty(u.size), np.empty(u.size), np.empty(u.size), np.empty(u.size)
    for sweep in range(sweeps):
        gained = 0.0
        _shuffle(order, sweep)
        for group in order:
            own = moving[starts[group] : starts[group + 1]]
            for i, j in enumerate(own):
                before[i], slopes[i] = u[j], product_entry(B, products, j, u[j] - x[j])
            for _ in range(tries):
                for i, j in enumerate(own):
                    step = 1 / (stiffness[group] * B.diagonal[j])
                    shrunk = shrink(before[i] - step * (gradient[j] + slopes[i]), step, l1[j], 0.0, lower[j], upper[j])
                    new[i], pulls[i] = (weights[j] or 1.0) * shrunk, step * weights[j] ** 2
                shrink_group(new[: own.size], pulls[: own.size])
                assumed = found = 0.0
                for i, j in enumerate(own):
                    landed = new[i] / (weights[j] or 1.0)
                    add_entry(B, products, j, landed - u[j])
                    assumed, u[j] = assumed + stiffness[group] * B.diagonal[j] * (landed - before[i]) ** 2, landed
                for i, j in enumerate(own[: own.size * (assumed > 0)]):
                    found += (u[j] - before[i]) * (product_entry(B, products, j, u[j] - x[j]) - slopes[i])
                if found <= overshoot * assumed:
                    break
                stiffness[group] = min(stiffness[group] * found / assumed, own.size)
            gained += assumed
        total += gained
        if gained <= tolerance * total:
            return True
    return False


@kernel
def free_slopes(quadratic: Quadratic, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions that are off their kinks and bounds, and the function's slope at each."""
    B, moving, x, gradient, l1, lower, upper = quadratic
    free, slopes, count, product = np.empty(moving.size, np.int64), np.empty(moving.size), 0, times(B, u - x)
    for j in moving:
        if (u[j] != 0 or l1[j] == 0) and lower[j] < u[j] < upper[j]:
            free[count], slopes[count] = j, gradient[j] + product[j] + (l1[j] if u[j] > 0 else -l1[j])
            count += 1
    return free[:count], slopes[:count]


@kernel
def advance(quadratic: Quadratic, u: np.ndarray, free: np.ndarray, slopes: np.ndarray, move: np.ndarray) -> bool:
    """Take a Newton step in the `free` positions of u, in place. Says whether no kink or bound was in its way.

    It ends at the first of them, unless a longer step that stops each position at its own does better.
    """
    limits, length, blocker = np.empty(free.size), 1.0, -1
    for i, j in enumerate(free):
        limits[i] = quadratic.upper[j] if move[i] > 0 else quadratic.lower[j]
        if quadratic.l1[j] > 0 and (limits[i] < 0 < u[j] or u[j] < 0 < limits[i]):
            limits[i] = 0.0
        if move[i] != 0 and (limits[i] - u[j]) / move[i] < length:
            length, blocker = (limits[i] - u[j]) / move[i], i
    change, trial, to_beat = np.zeros(u.size), 1.0, (length - length**2 / 2) * dot(slopes, move)
    for _ in range(PROJECTIONS * (blocker >= 0)):
        linear = 0.0
        for i, j in enumerate(free):
            change[j] = (
                min(trial * move[i], limits[i] - u[j]) if move[i] > 0 else max(trial * move[i], limits[i] - u[j])
            )
            linear += slopes[i] * change[j]
        if trial > length and linear + dot(change, times(quadratic.B, change)) / 2 < to_beat:
            length = trial
            break
        trial /= 3
    for i, j in enumerate(free):
        landed = u[j] + length * move[i]
        u[j] = limits[i] if i == blocker else min(landed, limits[i]) if move[i] > 0 else max(landed, limits[i])
    return blocker < 0
