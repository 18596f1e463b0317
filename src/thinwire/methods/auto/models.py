"""Quadratic models, and the minimum of a model plus a penalty."""

from abc import ABC, abstractmethod

import numpy as np
from scipy.linalg import lapack, solve_triangular

from thinwire.jit import kernel
from thinwire.problem.penalties import ElasticNetPenalty, Penalty, shrink


class Model(ABC):
    """A positive definite B on the coordinates `places`; the others stay where they are."""

    places: np.ndarray
    diagonal: np.ndarray
    inverse_trace: float

    @abstractmethod
    def _times(self, v: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _separable(self, x: np.ndarray, gradient: np.ndarray, table: np.ndarray) -> np.ndarray: ...

    def times(self, v: np.ndarray) -> np.ndarray:
        return self._times(v)

    def energy(self, step: np.ndarray) -> float:
        step = step[self.places]
        return max(float(step @ self._times(step)) / 2, 0.0)

    def trace(self, point: np.ndarray) -> float:
        return float(self.diagonal @ (point[self.places] != 0)) or 1.0

    def minimise(self, x: np.ndarray, gradient: np.ndarray, penalty: Penalty) -> np.ndarray:
        self.inverse_trace = float((1 / self.diagonal).sum())
        if isinstance(penalty, ElasticNetPenalty):
            target = x.copy()
            table = np.ascontiguousarray(penalty.table(x.shape)[:, self.places])
            target[self.places] = self._separable(x[self.places], gradient[self.places], table)
        else:
            target = self._accelerated(x, gradient, penalty)
        if energy := self.energy(target - x):
            moved = np.count_nonzero(target != x)
            self.inverse_trace = max(self.inverse_trace, moved * float((target - x) @ (target - x)) / (2 * energy))
        return target

    def _accelerated(self, x: np.ndarray, gradient: np.ndarray, penalty: Penalty) -> np.ndarray:
        """FISTA with backtracking and restarts, for any prox."""
        u = ahead = x
        curve = curve_ahead = np.zeros(len(x))
        bound, momentum, first = float(self.diagonal.max()), 1.0, 0.0
        for _ in range(2000):
            following = penalty.prox(ahead - (gradient + curve_ahead) / bound, 1 / bound)
            curve_next, move = self._times(following - x), following - ahead
            length = move @ move
            if move @ (curve_next - curve_ahead) > bound * length and length > 1e-28 * (x @ x):
                bound *= 2
                continue
            first = first or length
            if length <= 1e-6 * first + 1e-31 * (x @ x):
                return following
            if move @ (following - u) < 0:
                momentum = 1.0
            next_momentum = (1 + (1 + 4 * momentum**2) ** 0.5) / 2
            weight, momentum = (momentum - 1) / next_momentum, next_momentum
            ahead, curve_ahead = following + weight * (following - u), curve_next + weight * (curve_next - curve)
            u, curve = following, curve_next
        return u


def bfgs_terms(first_times_steps: np.ndarray, S: np.ndarray, Y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """U and V such that BFGS updates with these pairs add V'V - U'U (Byrd, Nocedal and Schnabel, 1994)."""
    for start in range(len(S)):
        products = S[start:] @ Y[start:].T
        lower = np.tril(products, -1) / products.diagonal()
        factor, failed = lapack.dpotrf(
            S[start:] @ first_times_steps[start:].T + lower @ np.tril(products, -1).T, lower=1
        )
        if not failed:
            U = solve_triangular(factor, first_times_steps[start:] + lower @ Y[start:], lower=True, check_finite=False)
            return U, Y[start:] / np.sqrt(products.diagonal())[:, None]
    return S[:0], S[:0]


class DenseModel(Model):
    def __init__(
        self, where: np.ndarray, working: np.ndarray, first: np.ndarray, S: np.ndarray, Y: np.ndarray, damping: float
    ) -> None:
        U, V = bfgs_terms(S @ first, S, Y)
        U, V = U[:, working], V[:, working]
        self.places, self.matrix = where[working], first[np.ix_(working, working)] + V.T @ V - U.T @ U
        self.matrix[np.diag_indices(len(self.places))] += damping + 1e-11 * first.diagonal()[working]
        self.diagonal = self.matrix.diagonal()

    def _times(self, v: np.ndarray) -> np.ndarray:
        return self.matrix @ v

    def _separable(self, x: np.ndarray, gradient: np.ndarray, table: np.ndarray) -> np.ndarray:
        """Coordinate descent finds the non-zeros; Newton steps on them mend its slow end."""
        l1, _, lower, upper = table
        u, slope, settled = x.copy(), gradient.copy(), False
        for _ in range(100):
            if not _descend(self.matrix, table, u, slope, 1 if settled else 10) and settled:
                break
            free = np.flatnonzero(((u != 0) | (l1 == 0)) & (lower < u) & (u < upper))
            if not len(free):
                break
            sign, rows = np.sign(u[free]) * (l1[free] > 0), self.matrix[free]
            _, move, failed = lapack.dposv(rows[:, free], -(slope[free] + l1[free] * sign))
            if failed:
                break
            limit = np.where(
                move > 0,
                np.where(sign < 0, upper[free].clip(max=0), upper[free]),
                np.where(sign > 0, lower[free].clip(0), lower[free]),
            )
            reach = np.where(move != 0, (limit - u[free]) / move, np.inf)
            length, settled = min(reach.min(), 1.0), reach.min() >= 1
            u[free] = np.where(reach <= length, limit, u[free] + length * move)
            slope += length * (move @ rows)
        return u


class LowRankModel(Model):
    def __init__(
        self, where: np.ndarray, working: np.ndarray, first: np.ndarray, S: np.ndarray, Y: np.ndarray, damping: float
    ) -> None:
        U, V = bfgs_terms(S * first, S, Y)
        self.places, self.first = where[working], first[working] * (1 + 1e-11) + damping
        self.factors, self.signs = np.vstack([V, U]).T[working], np.repeat([1.0, -1.0], len(U))
        self.diagonal = self.first + self.factors**2 @ self.signs

    def _times(self, v: np.ndarray) -> np.ndarray:
        return self.first * v + self.factors @ (self.signs * (v @ self.factors))

    def _separable(self, x: np.ndarray, gradient: np.ndarray, table: np.ndarray) -> np.ndarray:
        return _descend_low_rank(
            self.first, np.ascontiguousarray(self.factors), self.signs, self.diagonal, table, x, gradient
        )


@kernel
def _descend(matrix: np.ndarray, table: np.ndarray, u: np.ndarray, slope: np.ndarray, sweeps: int) -> bool:
    """Sweeps of coordinate descent, in place. Returns whether a coordinate reached or left zero or a bound."""
    switched = False
    for _ in range(sweeps):
        for j in range(u.size):
            step, lower, upper = 1 / matrix[j, j], table[2, j], table[3, j]
            new = shrink(u[j] - step * slope[j], step, table[0, j], 0.0, lower, upper)
            move = new - u[j]
            if move != 0:
                switched |= (new * u[j] <= 0 and table[0, j] > 0) or min(new, u[j]) <= lower or max(new, u[j]) >= upper
                u[j] = new
                for i in range(u.size):
                    slope[i] += move * matrix[j, i]
    return switched


@kernel
def _descend_low_rank(
    first: np.ndarray,
    factors: np.ndarray,
    signs: np.ndarray,
    diagonal: np.ndarray,
    table: np.ndarray,
    x: np.ndarray,
    gradient: np.ndarray,
) -> np.ndarray:
    u, image, total = x.copy(), np.zeros(signs.size), 0.0
    for _ in range(300):
        gained = 0.0
        for j in range(u.size):
            slope = gradient[j] + first[j] * (u[j] - x[j])
            for i in range(signs.size):
                slope += factors[j, i] * image[i]
            move = (
                shrink(u[j] - slope / diagonal[j], 1 / diagonal[j], table[0, j], 0.0, table[2, j], table[3, j]) - u[j]
            )
            if move != 0:
                u[j] += move
                gained += diagonal[j] * move * move
                for i in range(signs.size):
                    image[i] += move * signs[i] * factors[j, i]
        total += gained
        if gained <= 1e-6 * total:
            break
    return u
