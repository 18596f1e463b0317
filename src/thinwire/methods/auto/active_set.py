"""The active-set method for a `Quadratic`: coordinate descent finds the non-zeros, and Newton steps finish.

Their Cholesky factor R is computed once, and then updated as coordinates enter and leave.
"""

from typing import Any

import llvmlite.binding
import numba
import numpy as np
from numba.extending import get_cython_function_address

from thinwire._utils.jit import kernel
from thinwire.methods.auto.descent import Quadratic, advance, descend, free_slopes
from thinwire.methods.auto.hessian_model import Matrix, add, dot, entry

llvmlite.binding.add_symbol("thinwire_dpotrf", get_cython_function_address("scipy.linalg.cython_lapack", "dpotrf"))
_dpotrf: Any = numba.types.ExternalFunction("thinwire_dpotrf", numba.void(*[numba.uintp] * 5))
_LOWER = ord("L")  # of Fortran's transpose, and so upper here


# How hard to try: `Tuning`'s descent_tolerance, descent_sweeps, newton_steps, small_block and max_factored.
Effort = tuple[float, tuple[int, int, int], int, int, int]


@kernel
def by_coordinates(quadratic: Quadratic, u: np.ndarray, effort: Effort) -> None:
    """Minimise in place, from u."""
    (tolerance, (fewest, pace, most), turns, small, max_factored), count = effort, quadratic.moving.size
    if count > max_factored:
        descend(quadratic, u, most, tolerance)
        return
    R, slots, is_exact = np.empty((0, 0)), np.empty(0, np.int64), False
    for _ in range(turns):
        converged, switched = descend(quadratic, u, 1 if is_exact else fewest + count // pace, tolerance)
        if not switched if is_exact else converged and count > small:
            return
        for _ in range(count):  # descent would bring a blocking coordinate straight back, so all of them go first
            free, slopes = free_slopes(quadratic, u)
            R, slots, is_factored = _factor(quadratic.B, free, R, slots)
            if not is_factored or advance(quadratic, u, free, slopes, _newton_step(R, slots, free, slopes, u.size)):
                break
        is_exact = True


@kernel
def _factor(B: Matrix, free: np.ndarray, R: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """R'R = B at the `free` positions. `slots` has the position of each line of R, or -1 for a line of the identity."""
    is_new, leaving = np.zeros(B.extra.size, np.bool_), 0
    for j in free:
        is_new[j] = True
    for slot, j in enumerate(slots):
        if j >= 0 and not is_new[j]:
            leaving, slots[slot] = leaving + 1, -2
        elif j >= 0:
            is_new[j] = False
    entering = np.count_nonzero(is_new)
    room = 4 + free.size // 16  # so many updates cost as much as a new factor
    if slots.size and slots.size + entering <= R.shape[0] and entering + leaving <= room:
        longer, size = np.empty(slots.size + entering, np.int64), slots.size
        for slot in range(size):
            if slots[slot] == -2:
                _remove(R, slot, size)
            longer[slot] = max(slots[slot], -1)
        for j in free:
            if is_new[j]:
                longer[size], size = j, size + 1
                if not _append(B, R, longer[:size]):
                    return R, slots[:0], False
        return R, longer, True
    R = np.empty((free.size + room, free.size + room))
    fill(B, free, R)
    numbers = np.array([_LOWER, free.size, R.shape[0], 0], np.int32)
    at = numbers.ctypes.data
    _dpotrf(at, at + np.uintp(4), R.ctypes.data, at + np.uintp(8), at + np.uintp(12))
    return R, free[: 0 if numbers[3] else free.size].copy(), numbers[3] == 0


@kernel
def fill(B: Matrix, positions: np.ndarray, out: np.ndarray) -> None:
    """The upper triangle of B at some sorted positions."""
    size, inside = positions.size, int(np.count_nonzero(positions < B.block.shape[0]))
    factors = np.empty((B.weights.size, size))
    for i, j in enumerate(positions):
        for at in range(B.weights.size):
            factors[at, i] = B.factors[j, at]
    for i, j in enumerate(positions):
        for k in range(np.uint64(i), np.uint64(inside)):
            out[i, k] = B.block[j, np.uint64(positions[k])]
        for k in range(max(i, inside), size):
            out[i, k] = 0.0
        out[i, i] += B.extra[j]
        for at in range(B.weights.size):
            add(out[i][i:size], B.weights[at] * factors[at, i], factors[at][i:])


@kernel
def _remove(R: np.ndarray, slot: int, size: int) -> None:
    """Make a line that of the identity. Givens rotations fold what it held into the later ones."""
    rest = R[slot]
    for i in range(slot + 1, size):
        length = np.hypot(R[i, i], rest[i])
        cosine, sine, own, other = R[i, i] / length, rest[i] / length, R[i][i:size], rest[i:size]
        for k in range(own.size):
            own[k], other[k] = cosine * own[k] + sine * other[k], cosine * other[k] - sine * own[k]
    for i in range(size):
        R[min(i, slot), max(i, slot)] = i == slot


@kernel
def _append(B: Matrix, R: np.ndarray, slots: np.ndarray) -> bool:
    """Give R a column for the last of the `slots`. False if B is singular with it."""
    last, j = slots.size - 1, slots[-1]
    column = np.zeros(last)
    for i in range(last):
        column[i] = entry(B, j, slots[i]) if slots[i] >= 0 else 0.0
    _solve_transposed(R, column)
    for i in range(last):
        R[i, last] = column[i]
    R[last, last] = np.sqrt(B.diagonal[j] - dot(column, column))
    return R[last, last] > 0


@kernel
def _solve_transposed(R: np.ndarray, v: np.ndarray) -> None:
    for i in range(v.size):
        v[i] /= R[i, i]
        add(v[i + 1 :], -v[i], R[i][i + 1 : v.size])


@kernel
def _newton_step(R: np.ndarray, slots: np.ndarray, free: np.ndarray, slopes: np.ndarray, size: int) -> np.ndarray:
    spread, v = np.zeros(size + 1), np.empty(slots.size)  # the spare entry serves the slots that are -1
    for i, j in enumerate(free):
        spread[j] = -slopes[i]
    for i, j in enumerate(slots):
        v[i] = spread[j]
    _solve_transposed(R, v)
    for i in range(v.size - 1, -1, -1):
        spread[slots[i]] = v[i] = (v[i] - dot(v[i + 1 :], R[i][i + 1 : v.size])) / R[i, i]
    step = np.empty(free.size)
    for i, j in enumerate(free):
        step[i] = spread[j]
    return step
