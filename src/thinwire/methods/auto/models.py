"""The quadratic model g.s + s'Bs / 2 of the smooth part, and its minimum with the rest of the penalty."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from thinwire.jit import kernel
from thinwire.methods.auto.curvature import BLOCK_LIMIT, Guess
from thinwire.methods.auto.pairs import Pairs
from thinwire.problem.penalties import ElasticNetPenalty, Penalty, shrink

ALWAYS_FACTOR = 200  # up to this many coordinates, factoring B is cheaper than finding out whether it is needed


class Step(NamedTuple):
    """A minimum of the model. Its lengths steer the rounding."""

    target: np.ndarray
    energy: float  # s'Bs / 2
    trace: float  # of B, over the coordinates that the rounded step must carry
    inverse_trace: float  # an estimate of that of its inverse


def smooth_step(
    x: np.ndarray,
    gradient: np.ndarray,
    guess: Guess,
    pairs: Pairs,
    squares: np.ndarray,
    ridge: np.ndarray,
    damping: float,
) -> Step:
    """For many coordinates and no penalty but l2: the two loops of L-BFGS, in which damping shortens the step."""
    level, move = guess.level, -gradient
    usable = [(s, y) for s, y in zip(pairs.steps, pairs.changes, strict=True) if len(s) == len(x)]
    first = [_first_loop(s, y, level, ridge, move) for s, y in reversed(usable)]
    diagonal = level * squares + (1 + guess.bulk) * ridge
    if usable and len(guess.places) < len(x):
        diagonal *= _stretch(usable[-1][0], level * usable[-1][1] + ridge * usable[-1][0], diagonal)
    move = guess.solve(move, diagonal, ridge)
    for (s, y), (weight, product) in zip(usable, reversed(first), strict=True):
        _second_loop(s, y, level, ridge, move, weight, product)
    energy, length = -float(gradient @ move) / 2, float(move @ move)
    if not energy > 0:
        return Step(x, 0.0, 1.0, 1.0)
    shortened = energy / (energy + damping * float(squares @ move**2) / 2) if damping else 1.0
    inverse = max(float(np.sum(1 / diagonal)), len(x) * length / (2 * energy))
    return Step(x + shortened * move, shortened * energy, float(diagonal.sum()), inverse)


class Model:
    """B = the guess's block + a diagonal + BFGS terms of low rank, on the coordinates `where`.

    The block's coordinates come first. Only those at the positions `moving` may move.
    """

    def __init__(
        self, working: np.ndarray, used: np.ndarray, guess: Guess, pairs: Pairs, squares: np.ndarray, ridge: np.ndarray
    ) -> None:
        is_working, others = np.zeros((2, len(squares)), bool)
        is_working[working] = others[used] = True
        others[guess.places] = False
        self.where = where = np.concatenate([guess.places, np.flatnonzero(others)])
        self.moving, self.block, self.size = np.flatnonzero(is_working[where]), guess.block, len(squares)
        self.background = guess.level * squares + ridge if len(where) < self.size else 0.0
        inside, ridge = len(guess.places), ridge[where]
        S, Y = pairs.gather(where, self.size)
        unknown = np.isnan(Y)
        Y[unknown] = 0
        Y *= guess.level
        Y += ridge * S
        self.extra = guess.level * squares[where]
        self.extra[:inside] *= 1e-11
        self.extra += ridge
        if len(S) and 2 * inside < len(working):
            self.extra[inside:] *= _stretch(S[-1], Y[-1], guess.level * squares[where] + ridge)
        images = S * self.extra
        images[:, :inside] += S[:, :inside] @ self.block
        np.copyto(Y, images, where=unknown)
        self.factors, self.signs, self.diagonal = _bfgs_terms(images, S, Y)
        self.diagonal += self.extra
        self.diagonal[:inside] += self.block.diagonal()

    def stiffen(self, amounts: np.ndarray) -> None:
        """Add to the diagonal, in the coordinates `where`."""
        self.extra += amounts
        self.diagonal += amounts

    def times(self, v: np.ndarray) -> np.ndarray:
        """B v, for a vector over all coordinates."""
        whole = self.background * v
        whole[self.where] = self._times(v[self.where])
        return whole

    def minimise(self, x: np.ndarray, gradient: np.ndarray, penalty: Penalty) -> Step:
        if isinstance(penalty, ElasticNetPenalty):
            target, table = x.copy(), penalty.table(x.shape).take(self.where, axis=1)
            target[self.where] = self._separable(x[self.where], gradient[self.where], table, penalty.is_smooth)
        else:
            target = self._accelerated(x, gradient, penalty)
        landed = target[self.where]
        move = landed - x[self.where]
        energy, inverse = max(float(move @ self._times(move)) / 2, 0.0), float(np.sum(1 / self.diagonal[self.moving]))
        if energy:
            inverse = max(inverse, np.count_nonzero(move) * float(move @ move) / (2 * energy))
        return Step(target, energy, float(self.diagonal @ (landed != 0)) or 1.0, inverse)

    def _times(self, v: np.ndarray) -> np.ndarray:
        image = self.extra * v + self.factors @ (self.signs * (v @ self.factors))
        image[: len(self.block)] += self.block @ v[: len(self.block)]
        return image

    def _matrix(self, positions: np.ndarray) -> np.ndarray:
        factors, inside = self.factors[positions], positions[positions < len(self.block)]
        matrix = (factors * self.signs) @ factors.T
        whole = len(inside) == len(self.block)
        matrix[: len(inside), : len(inside)] += self.block if whole else self.block[inside][:, inside]
        matrix.flat[:: len(positions) + 1] += self.extra[positions]
        return matrix

    def _separable(self, x: np.ndarray, gradient: np.ndarray, table: np.ndarray, smooth: bool) -> np.ndarray:
        """Coordinate descent finds the non-zeros. Where it is slow, Newton steps on them finish the job."""
        count, u = len(self.moving), x.copy()
        small, can_factor = count <= ALWAYS_FACTOR, count <= BLOCK_LIMIT
        if smooth and small:
            self._newton(x, gradient, table, u)
            return u
        parts = (self.block, self.extra, self.factors, self.signs, self.diagonal, self.moving, table, x, gradient, u)
        sweeps, exact = (10 + count // 8 if can_factor else 1000), False
        for _ in range(30 if can_factor else 1):
            converged, switched = _descend(*parts, 1 if exact else sweeps, 1e-6)
            if (exact and not switched) or (converged and not small and not exact) or not can_factor:
                break
            exact = self._newton(x, gradient, table, u)
        return u

    def _newton(self, x: np.ndarray, gradient: np.ndarray, table: np.ndarray, u: np.ndarray) -> bool:
        """Move the coordinates that are off their kinks and bounds toward their minimum; False if one is in the way."""
        free, slope = _free_slopes(self.moving, table, u, gradient + self._times(u - x))
        if not len(free):
            return True
        matrix = self._matrix(free)
        _, move, failed = lapack.dposv(matrix.T, -slope)
        return bool(failed) or _advance(matrix, free, slope, move, table, u)

    def _accelerated(self, x: np.ndarray, gradient: np.ndarray, penalty: Penalty) -> np.ndarray:
        """FISTA with backtracking and restarts, for any prox."""
        u = ahead = x
        curve = curve_ahead = np.zeros(len(x))
        bound, momentum, first, noise = float(self.diagonal.max()), 1.0, 0.0, 1e-31 * float(x @ x)
        for _ in range(1000 if len(self.where) <= ALWAYS_FACTOR else 150):
            following = penalty.prox(ahead - (gradient + curve_ahead) / bound, 1 / bound)
            curve_next, move = self.times(following - x), following - ahead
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


def _stretch(step: np.ndarray, change: np.ndarray, diagonal: np.ndarray) -> float:
    """The factor that fits a diagonal to one pair."""
    product = float(step @ change)
    return float(change @ (change / diagonal)) / product if product > 0 else 1.0


@kernel
def _first_loop(s: np.ndarray, y: np.ndarray, level: float, ridge: np.ndarray, v: np.ndarray) -> tuple[float, float]:
    along = product = 0.0
    for j in range(v.size):
        along += s[j] * v[j]
        product += s[j] * (level * y[j] + ridge[j] * s[j])
    weight = along / product if product > 0 else 0.0
    for j in range(v.size):
        v[j] -= weight * (level * y[j] + ridge[j] * s[j])
    return weight, product


@kernel
def _second_loop(
    s: np.ndarray, y: np.ndarray, level: float, ridge: np.ndarray, v: np.ndarray, weight: float, product: float
) -> None:
    along = 0.0
    for j in range(v.size):
        along += (level * y[j] + ridge[j] * s[j]) * v[j]
    if product > 0:
        for j in range(v.size):
            v[j] += (weight - along / product) * s[j]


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
def _bfgs_terms(images: np.ndarray, S: np.ndarray, Y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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
def _descend(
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
    """Coordinate descent on u, in place. Says whether it converged, and whether anything met or left a kink or bound."""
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
def _free_slopes(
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
def _advance(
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
