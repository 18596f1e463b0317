"""Kernels for a model's minimum under l1, bounds and groups.

`table` holds each coordinate's l1 weight, l2 weight (unused here) and two bounds.
"""

from typing import Any

import numpy as np

from thinwire._utils.jit import inline_kernel, kernel
from thinwire.problem.penalties import shrink, shrink_group
from thinwire.streams import uniform

TOLERANCE = 1e-4  # descent ends with a sweep that gains this share of all
Matrix = tuple[np.ndarray, ...]  # B as a block, an extra diagonal, factors and their weights; then its whole diagonal
Images = tuple[np.ndarray, np.ndarray]  # of the move so far, under the block and under the weighted factors


@kernel
def dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for j in range(a.size):
        total += a[j] * b[j]
    return total


@kernel
def add(out: np.ndarray, factor: float, v: np.ndarray) -> None:
    for j in range(v.size):
        out[j] += factor * v[j]


@kernel
def times(matrix: Matrix, v: np.ndarray) -> np.ndarray:
    images, product = (np.zeros(v.size), np.zeros(matrix[3].size)), np.empty(v.size)
    for j in range(v.size):
        _note(matrix, images, j, v[j])
    for j in range(v.size):
        product[j] = _slope(matrix, images, j, v[j])
    return product


@kernel
def _shuffle(order: np.ndarray, sweep: int) -> None:
    """In a fixed order, descent crawls when the columns share a factor."""
    for i in range(order.size - 1, 0, -1):
        other = int(uniform(np.uint64(sweep), i) * (i + 1))
        order[i], order[other] = order[other], order[i]


@inline_kernel
def _slope(matrix: Matrix, images: Images, j: Any, move: float) -> float:
    """Entry j of B times the move so far, whose own entry j is `move`."""
    total = 0.0
    for i in range(images[1].size):
        total += matrix[2][j, i] * images[1][i]
    return images[0][j] + matrix[1][j] * move + total


@inline_kernel
def _note(matrix: Matrix, images: Images, j: Any, move: float) -> None:
    for i in range(matrix[0].shape[0] if move != 0 and j < matrix[0].shape[0] else 0):
        images[0][i] += move * matrix[0][j, i]
    for i in range(images[1].size if move != 0 else 0):
        images[1][i] += move * matrix[3][i] * matrix[2][j, i]


@kernel
def descend(
    matrix: Matrix,
    moving: np.ndarray,
    table: np.ndarray,
    x: np.ndarray,
    gradient: np.ndarray,
    u: np.ndarray,
    sweeps: int,
) -> tuple[bool, bool]:
    """Coordinate descent on u, in place. Says whether it converged, and whether a kink or bound was met or left."""
    diagonal, images, order = matrix[4], (np.zeros(u.size), np.zeros(matrix[3].size)), moving.copy()
    total, switched = 0.0, False
    for sweep in range(sweeps + 1):  # sweep 0 only takes note of the warm start
        gained = 0.0
        for j in order:
            move = u[j] - x[j]
            if sweep:
                slope = gradient[j] + _slope(matrix, images, j, move)
                new = shrink(u[j] - slope / diagonal[j], 1 / diagonal[j], table[0, j], 0.0, table[2, j], table[3, j])
                move = new - u[j]
                if move != 0:
                    at_bound = min(new, u[j]) <= table[2, j] or max(new, u[j]) >= table[3, j]
                    switched |= at_bound or (new * u[j] <= 0 and table[0, j] > 0)
                    u[j] = new
            gained += diagonal[j] * move * move
            _note(matrix, images, j, move)
        total += gained
        if sweep and gained <= TOLERANCE * total:
            return True, switched
        _shuffle(order, sweep)
    return False, switched


@kernel
def descend_groups(
    matrix: Matrix,
    moving: np.ndarray,
    table: np.ndarray,
    x: np.ndarray,
    gradient: np.ndarray,
    u: np.ndarray,
    sweeps: int,
    starts: np.ndarray,
    weights: np.ndarray,
) -> bool:
    """Proximal steps on one group of `moving` at a time, from u = x and in place. Says whether it converged.

    A group's steps are the inverse diagonal over its `stiffness`, which grows until they do not overshoot.
    """
    diagonal, images, total = matrix[4], (np.zeros(u.size), np.zeros(matrix[3].size)), 0.0
    order, stiffness = np.arange(starts.size - 1), np.ones(starts.size - 1)
    before, slopes, new, pulls = np.empty(u.size), np.empty(u.size), np.empty(u.size), np.empty(u.size)
    for sweep in range(sweeps):
        gained = 0.0
        _shuffle(order, sweep)
        for group in order:
            own = moving[starts[group] : starts[group + 1]]
            for i, j in enumerate(own):
                before[i], slopes[i] = u[j], _slope(matrix, images, j, u[j] - x[j])
            for _ in range(20):
                for i, j in enumerate(own):
                    step, unit = 1 / (stiffness[group] * diagonal[j]), weights[j] or 1.0
                    ahead = before[i] - step * (gradient[j] + slopes[i])
                    new[i] = unit * shrink(ahead, step, table[0, j], 0.0, table[2, j], table[3, j])
                    pulls[i] = step * weights[j] ** 2
                shrink_group(new[: own.size], pulls[: own.size])
                assumed = found = 0.0
                for i, j in enumerate(own):
                    landed = new[i] / (weights[j] or 1.0)
                    _note(matrix, images, j, landed - u[j])
                    u[j] = landed
                    assumed += stiffness[group] * diagonal[j] * (landed - before[i]) ** 2
                for i, j in enumerate(own[: own.size * (assumed > 0)]):
                    found += (u[j] - before[i]) * (_slope(matrix, images, j, u[j] - x[j]) - slopes[i])
                if found <= 1.5 * assumed:
                    break
                stiffness[group] = min(stiffness[group] * found / assumed, own.size)
            gained += assumed
        total += gained
        if gained <= TOLERANCE * total:
            return True
    return False


@kernel
def free_slopes(
    matrix: Matrix, moving: np.ndarray, table: np.ndarray, x: np.ndarray, gradient: np.ndarray, u: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The positions that are off their kinks and bounds, and the slope of model plus penalty at each."""
    free, total, count = np.empty(moving.size, np.int64), np.empty(moving.size), 0
    slopes = u.copy()
    add(slopes, -1.0, x)
    slopes = times(matrix, slopes)
    for j in moving:
        if (u[j] != 0 or table[0, j] == 0) and table[2, j] < u[j] < table[3, j]:
            free[count], total[count] = j, gradient[j] + slopes[j] + (table[0, j] if u[j] > 0 else -table[0, j])
            count += 1
    return free[:count], total[:count]


@kernel
def advance(
    square: np.ndarray, free: np.ndarray, slope: np.ndarray, move: np.ndarray, table: np.ndarray, u: np.ndarray
) -> bool:
    """Take the move, stopping each coordinate at its kink or bound; halve it until that beats stopping at the first."""
    low, high, reach = np.empty(free.size), np.empty(free.size), 1.0
    for i, j in enumerate(free):
        low[i] = max(table[2, j], 0.0) if u[j] > 0 and table[0, j] > 0 else table[2, j]
        high[i] = min(table[3, j], 0.0) if u[j] < 0 and table[0, j] > 0 else table[3, j]
        if move[i] != 0:
            reach = min(reach, ((high[i] if move[i] > 0 else low[i]) - u[j]) / move[i])
    assured, taken, length = reach * (1 - reach / 2) * dot(slope, move), np.empty(free.size), 1.0
    while True:
        for i, j in enumerate(free):
            taken[i] = min(max(u[j] + length * move[i], low[i]), high[i]) - u[j]
        change = 0.0
        for i in range(free.size):
            change += taken[i] * (slope[i] + dot(square[i], taken) / 2)
        if length <= reach * (1 + 1e-9) or change < assured:
            break
        length = max(length / 2, reach * (1 + 1e-10)) if length > 1e-3 else reach * (1 + 1e-10)
    for i, j in enumerate(free):
        u[j] = min(max(u[j] + length * move[i], low[i]), high[i])
    return reach >= 1
