"""The matrix B of the quadratic model g's + s'Bs / 2: the initial Hessian, corrected by BFGS."""

from typing import Any, NamedTuple

import numpy as np

from thinwire._utils.jit import inline_kernel, kernel
from thinwire.methods.auto.initial_hessian import InitialHessian
from thinwire.methods.auto.low_rank import secant_scale
from thinwire.methods.auto.profile import Profile
from thinwire.methods.auto.secant_pairs import SecantPairs, overlap
from thinwire.methods.auto.tuning import TUNING

Products = tuple[np.ndarray, np.ndarray]  # of a vector with the block, and with the weighted factors


class Matrix(NamedTuple):
    """B = block + diag(extra) + factors diag(weights) factors'. The block covers the first coordinates."""

    block: np.ndarray
    extra: np.ndarray
    factors: np.ndarray
    weights: np.ndarray
    diagonal: np.ndarray  # of the whole sum


class Step(NamedTuple):
    """A minimum of the model, with the sizes that steer its rounding."""

    target: np.ndarray
    predicted_decrease: float  # s'Bs / 2; under a non-smooth penalty the model falls by at least this
    trace: float  # of B, over the coordinates that the rounded step must carry
    inverse_trace: float  # an estimate of that of its inverse
    model: "HessianModel | None" = None


class HessianModel:
    """B on the coordinates `where`: the block's, and then the others that are `used`. Elsewhere it is diagonal.

    Only the `working` coordinates may move; `moving` has their positions in `where`.
    """

    _profile: Any

    def __init__(
        self, profile: Profile, initial: InitialHessian, pairs: SecantPairs, working: np.ndarray, used: np.ndarray
    ) -> None:
        others, inside = used.copy(), len(initial.coordinates)
        others[initial.coordinates] = False
        self.where = where = np.concatenate([initial.coordinates, others.nonzero()[0]])
        self.moving, self._profile, self._curvature = working[where].nonzero()[0], profile, initial.mean_curvature
        (leading, extra), ridge = initial.low_rank(profile, where), profile.ridge[where]
        S, Y = pairs.gather(where, initial.mean_curvature, ridge)
        extra += ridge
        if len(S) and 2 * inside < len(self.moving):  # the diagonal is most of the model
            on = S[-1].nonzero()[0]
            extra[inside:] *= secant_scale(S[-1, on], Y[-1, on], extra[on], leading[on])
        extra[:inside] = ridge[:inside] + TUNING.jitter * extra[:inside]
        BS = S * extra
        if inside:
            BS[:, :inside] += S[:, :inside] @ initial.block
        if leading.size:
            BS += (S @ leading) @ leading.T
        make_conjugate(S, Y, BS, TUNING.conjugacy)
        self.matrix = Matrix(*with_bfgs(initial.block, extra, leading, S, Y, BS, TUNING.bfgs_limits))

    @classmethod
    def exact(cls, block: np.ndarray, extra: np.ndarray, where: np.ndarray) -> "HessianModel":
        """B = block + diag(extra) on the coordinates `where`, all of which may move."""
        model = cls.__new__(cls)
        model.where, model.moving, model._profile, model._curvature = where, np.arange(len(where)), None, 0.0
        model.matrix = Matrix(block, extra, np.empty((len(where), 0)), np.empty(0), block.diagonal() + extra)
        return model

    def damp(self, damping: float) -> None:
        """Add to the mean curvature, in all coordinates."""
        self._curvature += damping
        self.stiffen(damping * self._profile.mean_squares[self.where])

    def stiffen(self, amounts: np.ndarray) -> None:
        """Add to the diagonal, in the coordinates `where`."""
        self.matrix.extra[:] += amounts
        self.matrix.diagonal[:] += amounts

    def times(self, v: np.ndarray) -> np.ndarray:
        """B v, for a vector over all coordinates."""
        profile, is_whole = self._profile, self._profile is None or len(self.where) == len(v)
        product = np.zeros(len(v)) if is_whole else (self._curvature * profile.mean_squares + profile.ridge) * v
        product[self.where] = times(self.matrix, v[self.where])
        return product

    def step_to(self, x: np.ndarray, target: np.ndarray) -> Step:
        """The step from x to the target, with its sizes."""
        decrease, trace, inverse_trace = _sizes(self.matrix, self.moving, x[self.where], target[self.where])
        return Step(target, decrease, trace, inverse_trace, self)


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


@inline_kernel
def add_entry(B: Matrix, products: Products, j: Any, amount: float) -> None:
    """Bring the products of a vector up to date after its entry j has grown by `amount`."""
    for i in range(B.block.shape[0] if amount != 0 and j < B.block.shape[0] else 0):
        products[0][i] += amount * B.block[j, i]
    for i in range(B.weights.size if amount != 0 else 0):
        products[1][i] += amount * B.weights[i] * B.factors[j, i]


@inline_kernel
def product_entry(B: Matrix, products: Products, j: Any, own: float) -> float:
    """Entry j of B times the vector with these products, whose own entry j is `own`."""
    total = 0.0
    for i in range(B.weights.size):
        total += B.factors[j, i] * products[1][i]
    return products[0][j] + B.extra[j] * own + total


@inline_kernel
def entry(B: Matrix, i: Any, j: Any) -> float:
    """One that is off the diagonal."""
    total = B.block[i, j] if max(i, j) < B.block.shape[0] else 0.0
    for at in range(B.weights.size):
        total += B.weights[at] * B.factors[i, at] * B.factors[j, at]
    return total


@kernel
def times(B: Matrix, v: np.ndarray) -> np.ndarray:
    """B v."""
    products, result = (np.zeros(v.size), np.zeros(B.weights.size)), np.empty(v.size)
    for j in range(v.size):
        add_entry(B, products, j, v[j])
    for j in range(v.size):
        result[j] = product_entry(B, products, j, v[j])
    return result


@kernel
def make_conjugate(S: np.ndarray, Y: np.ndarray, BS: np.ndarray, limits: tuple[float, float]) -> None:
    """Fill in unknown changes from the products B s, and take from each pair its `overlap` with the one before."""
    for k in range(S.shape[0]):
        for j in range(S.shape[1]):
            Y[k, j] = BS[k, j] if np.isnan(Y[k, j]) else Y[k, j]
    for k in range(1, S.shape[0]):
        share = overlap(dot(S[k - 1], Y[k - 1]), dot(S[k], Y[k]), dot(S[k], Y[k - 1]), dot(S[k - 1], Y[k]), limits)
        for rows in (S, Y, BS):
            add(rows[k], -share, rows[k - 1])


@kernel
def with_bfgs(
    block: np.ndarray, extra: np.ndarray, leading: np.ndarray, S: Any, Y: Any, BS: Any, limits: tuple[float, ...]
) -> tuple[np.ndarray, ...]:
    """The fields of a `Matrix`. Each usable pair adds y y' / s'y and takes away (B s)(B s)' / s'Bs. Overwrites BS."""
    used, weights, count = np.empty(S.shape[0], np.int64), np.ones(2 * S.shape[0] + leading.shape[1]), 0
    for k in range(S.shape[0]):
        s, y, product = S[k], Y[k], BS[k]
        secant, first = dot(s, y), dot(s, product)
        for at in range(count):
            add(product, weights[2 * at] * dot(s, Y[used[at]]), Y[used[at]])
            add(product, weights[2 * at + 1] * dot(s, BS[used[at]]), BS[used[at]])
        curvature = dot(s, product)
        if secant > limits[0] * np.sqrt(dot(s, s) * dot(y, y)) and curvature > limits[1] * first:
            used[count], weights[2 * count], weights[2 * count + 1] = k, 1 / secant, -1 / curvature
            count += 1
    rank = 2 * count + leading.shape[1]
    factors, diagonal = np.empty((extra.size, rank)), np.empty(extra.size)
    for j in range(extra.size):
        for at in range(count):
            factors[j, 2 * at], factors[j, 2 * at + 1] = Y[used[at], j], BS[used[at], j]
        for at in range(leading.shape[1]):
            factors[j, 2 * count + at] = leading[j, at]
        total, initial = 0.0, extra[j] + (block[j, j] if j < block.shape[0] else 0.0)
        for at in range(rank):
            total += weights[at] * factors[j, at] ** 2
        diagonal[j] = max(total + initial, limits[2] * initial)  # the terms can cancel to below zero
    return block, extra, factors, weights[:rank], diagonal


@kernel
def _sizes(B: Matrix, moving: np.ndarray, x: np.ndarray, target: np.ndarray) -> tuple[float, float, float]:
    move, moved, trace, inverse_trace = target - x, 0, 0.0, 0.0
    for j in moving:
        moved, inverse_trace = moved + (move[j] != 0), inverse_trace + 1 / B.diagonal[j]
        trace += B.diagonal[j] if target[j] != 0 else 0.0
    decrease = dot(move, times(B, move)) / 2
    if decrease <= 0:
        return 0.0, trace or 1.0, inverse_trace
    return decrease, trace or 1.0, max(inverse_trace, moved * dot(move, move) / (2 * decrease))
