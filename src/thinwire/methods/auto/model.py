"""The quadratic model g.s + s'Bs / 2 of the smooth part, and its minimum with the rest of the penalty."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from thinwire.methods.auto.curvature import BLOCK_LIMIT, Guess
from thinwire.methods.auto.descent import advance, bfgs_terms, descend, free_slopes
from thinwire.methods.auto.pairs import Pairs, stretch
from thinwire.problem.penalties import ElasticNetPenalty, Penalty

ALWAYS_FACTOR = 200  # up to this many coordinates, factoring B is cheaper than finding out whether it is needed


class Step(NamedTuple):
    """A minimum of the model. Its lengths steer the rounding."""

    target: np.ndarray
    energy: float  # s'Bs / 2
    trace: float  # of B, over the coordinates that the rounded step must carry
    inverse_trace: float  # an estimate of that of its inverse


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
            self.extra[inside:] *= stretch(S[-1], Y[-1], guess.level * squares[where] + ridge)
        images = S * self.extra
        images[:, :inside] += S[:, :inside] @ self.block
        np.copyto(Y, images, where=unknown)
        self.factors, self.signs, self.diagonal = bfgs_terms(images, S, Y)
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
            converged, switched = descend(*parts, 1 if exact else sweeps, 1e-6)
            if (exact and not switched) or (converged and not small and not exact) or not can_factor:
                break
            exact = self._newton(x, gradient, table, u)
        return u

    def _newton(self, x: np.ndarray, gradient: np.ndarray, table: np.ndarray, u: np.ndarray) -> bool:
        """Move the coordinates that are off their kinks and bounds toward their minimum; False if one is in the way."""
        free, slope = free_slopes(self.moving, table, u, gradient + self._times(u - x))
        if not len(free):
            return True
        matrix = self._matrix(free)
        _, move, failed = lapack.dposv(matrix.T, -slope)
        return bool(failed) or advance(matrix, free, slope, move, table, u)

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
