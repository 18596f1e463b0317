"""Kernels for a model's BFGS terms, and for its minimum under l1 and bounds.

`table` holds each coordinate's l1 weight, l2 weight (unused here) and two bounds.
"""

import numpy as np

from thinwire.jit import kernel
from thinwire.problem.penalties import shrink


@kernel
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for j in range(a.size):
        total += a[j] * b[j]
    return total


@kernel
def _add(out: np.ndarray, factor: float, v: np.ndarray) -> None:
    for j in range(v.size):
        out[j] += factor * v[j]


@kernel
def bfgs_terms(images: np.ndarray, S: np.ndarray, Y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """F, signs and the diagonal of F diag(signs) F': what BFGS adds to a first guess with these `images` of S.

    Each usable pair adds y y' / s'y and takes away (B s)(B s)' / s'Bs. Overwrites `images` and Y.
    """
    used, count = np.empty(S.shape[0], np.int64), 0
    for pair in range(S.shape[0]):
        s, y, image = S[pair], Y[pair], images[pair]
        product, first = _dot(s, y), _dot(s, image)
        for earlier in used[:count]:
            _add(image, _dot(s, Y[earlier]), Y[earlier])
            _add(image, -_dot(s, images[earlier]), images[earlier])
        curvature = _dot(s, image)
        if product > 1e-8 * np.sqrt(_dot(s, s) * _dot(y, y)) and curvature > 1e-10 * first:
            _scale(y, product**-0.5)
            _scale(image, curvature**-0.5)
            used[count], count = pair, count + 1
    factors, signs, diagonal = np.empty((S.shape[1], 2 * count)), np.empty(2 * count), np.zeros(S.shape[1])
    for at in range(count):
        signs[2 * at], signs[2 * at + 1] = 1.0, -1.0
    for j in range(S.shape[1]):
        for at in range(count):
            factors[j, 2 * at], factors[j, 2 * at + 1] = Y[used[at], j], images[used[at], j]
    for pair in used[:count]:
        for j in range(S.shape[1]):
            diagonal[j] += Y[pair, j] ** 2 - images[pair, j] ** 2
    return factors, signs, diagonal


@kernel
def _scale(v: np.ndarray, factor: float) -> None:
    for j in range(v.size):
        v[j] *= factor


@kernel
def descend(
    block: np.ndarray,
    extra: np.ndarray,
    factors: np.ndarray,
    signs: np.ndarray,
    diagonal: np.ndarray,
    moving: np.ndarray,
    table: np.ndarray,
    x: np.ndarray,
    gradient: np.ndarray,
    u: np.ndarray,
    sweeps: int,
    tolerance: float,
) -> tuple[bool, bool]:
    """Coordinate descent on u, in place. Says whether it converged, and whether a kink or bound was met or left."""
    block_image, image, total, switched = np.zeros(u.size), np.zeros(signs.size), 0.0, False
    for sweep in range(sweeps + 1):  # sweep 0 only takes note of the warm start
        gained = 0.0
        for j in moving:
            move = u[j] - x[j]
            if sweep:
                slope = gradient[j] + block_image[j] + extra[j] * move + _dot(factors[j], image)
                new = shrink(u[j] - slope / diagonal[j], 1 / diagonal[j], table[0, j], 0.0, table[2, j], table[3, j])
                move = new - u[j]
                if move != 0:
                    at_bound = min(new, u[j]) <= table[2, j] or max(new, u[j]) >= table[3, j]
                    switched |= at_bound or (new * u[j] <= 0 and table[0, j] > 0)
                    u[j] = new
            if move != 0:
                gained += diagonal[j] * move * move
                if j < block.shape[0]:
                    _add(block_image, move, block[j])
                for i in range(signs.size):
                    image[i] += move * signs[i] * factors[j, i]
        total += gained
        if sweep and gained <= tolerance * total:
            return True, switched
    return False, switched


@kernel
def free_slopes(
    moving: np.ndarray, table: np.ndarray, u: np.ndarray, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The positions that are off their kinks and bounds, and the slope of model plus penalty at each."""
    free, total, count = np.empty(moving.size, np.int64), np.empty(moving.size), 0
    for j in moving:
        if (u[j] != 0 or table[0, j] == 0) and table[2, j] < u[j] < table[3, j]:
            free[count], total[count] = j, slopes[j] + (table[0, j] if u[j] > 0 else -table[0, j])
            count += 1
    return free[:count], total[:count]


@kernel
def advance(
    matrix: np.ndarray, free: np.ndarray, slope: np.ndarray, move: np.ndarray, table: np.ndarray, u: np.ndarray
) -> bool:
    """Take the move, stopping each coordinate at its kink or bound; halve it until that beats stopping at the first."""
    low, high, reach = np.empty(free.size), np.empty(free.size), 1.0
    for i, j in enumerate(free):
        low[i] = max(table[2, j], 0.0) if u[j] > 0 and table[0, j] > 0 else table[2, j]
        high[i] = min(table[3, j], 0.0) if u[j] < 0 and table[0, j] > 0 else table[3, j]
        if move[i] != 0:
            reach = min(reach, ((high[i] if move[i] > 0 else low[i]) - u[j]) / move[i])
    assured, taken, length = reach * (1 - reach / 2) * _dot(slope, move), np.empty(free.size), 1.0
    while True:
        for i, j in enumerate(free):
            taken[i] = min(max(u[j] + length * move[i], low[i]), high[i]) - u[j]
        change = 0.0
        for i in range(free.size):
            change += taken[i] * (slope[i] + _dot(matrix[i], taken) / 2)
        if length <= reach * (1 + 1e-9) or change < assured:
            break
        length = max(length / 2, reach * (1 + 1e-10)) if length > 1e-3 else reach * (1 + 1e-10)
    for i, j in enumerate(free):
        u[j] = min(max(u[j] + length * move[i], low[i]), high[i])
    return reach >= 1
