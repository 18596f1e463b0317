"""The quadratic model g.s + s'Bs / 2 of the smooth part."""

from typing import NamedTuple

import numpy as np

from thinwire._utils.jit import kernel
from thinwire.methods.auto.curvature import Guess
from thinwire.methods.auto.descent import Matrix, add, dot, times
from thinwire.methods.auto.pairs import Pairs, overlap, stretch


class Step(NamedTuple):
    """A minimum of the model. Its lengths steer the rounding."""

    target: np.ndarray
    energy: float  # s'Bs / 2
    trace: float  # of B, over the coordinates that the rounded step must carry
    inverse_trace: float  # an estimate of that of its inverse


class Model:
    """B = the guess's block + a diagonal + low rank, from the guess's directions and BFGS, on the coordinates `where`.

    The block's coordinates come first. Only those at the positions `moving` may move.
    """

    def __init__(
        self, working: np.ndarray, used: np.ndarray, guess: Guess, pairs: Pairs, squares: np.ndarray, ridge: np.ndarray
    ) -> None:
        self.where, self.moving = where, _ = _arrange(guess.places, used, working, len(squares))
        self._squares, self._ridge, self._level, inside = squares, ridge, guess.level, len(guess.places)
        S, Y = gathered = pairs.gather(where, len(squares))
        (leading, extra), ridge = guess.low_rank(squares, where), ridge[where]
        factor = 1.0
        if len(S) and 2 * inside < len(working):
            on = S[-1].nonzero()[0]
            change = guess.level * Y[-1, on] + ridge[on] * S[-1, on]
            factor = stretch(S[-1, on], change, extra[on] + ridge[on], leading[on])
        extra[:inside] *= 1e-11
        extra += ridge
        extra[inside:] *= factor
        images = S * extra
        if inside:
            images[:, :inside] += S[:, :inside] @ guess.block
        if leading.size:
            images += (S @ leading) @ leading.T
        self.matrix: Matrix = _with_bfgs(guess.block, extra, leading, images, gathered, guess.level, ridge)

    @property
    def diagonal(self) -> np.ndarray:
        return self.matrix[4]

    def damp(self, damping: float) -> None:
        """Add to the level, in all coordinates."""
        self._level += damping
        self.stiffen(damping * self._squares[self.where])

    def stiffen(self, amounts: np.ndarray) -> None:
        """Add to the diagonal, in the coordinates `where`."""
        self.matrix[1][:] += amounts
        self.matrix[4][:] += amounts

    def times(self, v: np.ndarray) -> np.ndarray:
        """B v, for a vector over all coordinates."""
        whole = np.empty(len(v)) if len(self.where) == len(v) else (self._level * self._squares + self._ridge) * v
        whole[self.where] = times(self.matrix, v[self.where])
        return whole

    def square(self, positions: np.ndarray) -> np.ndarray:
        """B at some sorted positions, as an array."""
        block, extra, factors, weights, _ = self.matrix
        factors = factors.take(positions, axis=0)
        square = (factors * weights) @ factors.T
        _add_block(square, positions, block, extra)
        return square

    def step_to(self, x: np.ndarray, target: np.ndarray) -> Step:
        return Step(target, *_lengths(self.matrix, self.where, self.moving, x, target))


@kernel
def _arrange(first: np.ndarray, used: np.ndarray, working: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates `first` and then the other `used` ones; and the positions of the `working` ones among them."""
    marks, where, count = np.zeros(size, np.uint8), np.empty(first.size + used.size, np.int64), 0
    for part in (first, used):
        for j in part:
            if not marks[j]:
                where[count], count, marks[j] = j, count + 1, 1
    for j in working:
        marks[j] = 2
    moving, found = np.empty(working.size + 1, np.int64), 0
    for at in range(count):
        moving[found], found = at, found + (marks[where[at]] == 2)
    return where[:count], moving[:found]


@kernel
def _with_bfgs(
    block: np.ndarray,
    extra: np.ndarray,
    leading: np.ndarray,
    images: np.ndarray,
    pairs: np.ndarray,
    level: float,
    ridge: np.ndarray,
) -> Matrix:
    """The first guess, which has these `images` of the steps, and what BFGS adds. Overwrites `images` and `pairs`.

    Each usable pair adds y y' / s'y and takes away (B s)(B s)' / s'Bs. The guess stands in for unknown changes.
    """
    S, Y, size = pairs[0], pairs[1], extra.size
    for pair in range(S.shape[0]):
        s, y, image = S[pair], Y[pair], images[pair]
        for j in range(size):
            y[j] = image[j] if np.isnan(y[j]) else level * y[j] + ridge[j] * s[j]
        if pair:
            share = overlap(dot(S[pair - 1], Y[pair - 1]), dot(s, y), dot(s, Y[pair - 1]), dot(S[pair - 1], y))
            add(s, -share, S[pair - 1])
            add(y, -share, Y[pair - 1])
            add(image, -share, images[pair - 1])
    used, weights, count = np.empty(S.shape[0], np.int64), np.empty(2 * S.shape[0] + leading.shape[1]), 0
    for pair in range(S.shape[0]):
        s, y, image = S[pair], Y[pair], images[pair]
        product, first = dot(s, y), dot(s, image)
        for at in range(count):
            add(image, weights[2 * at] * dot(s, Y[used[at]]), Y[used[at]])
            add(image, weights[2 * at + 1] * dot(s, images[used[at]]), images[used[at]])
        curvature = dot(s, image)
        if product > 1e-8 * np.sqrt(dot(s, s) * dot(y, y)) and curvature > 1e-10 * first:
            used[count], weights[2 * count], weights[2 * count + 1] = pair, 1 / product, -1 / curvature
            count += 1
    rank = 2 * count + leading.shape[1]
    factors, diagonal = np.empty((size, rank)), np.empty(size)
    for at in range(2 * count, rank):
        weights[at] = 1.0
    for j in range(size):
        for at in range(count):
            factors[j, 2 * at], factors[j, 2 * at + 1] = Y[used[at], j], images[used[at], j]
        for at in range(leading.shape[1]):
            factors[j, 2 * count + at] = leading[j, at]
    for j in range(size):
        total = 0.0
        for at in range(rank):
            total += weights[at] * factors[j, at] ** 2
        guessed = extra[j] + (block[j, j] if j < block.shape[0] else 0.0)
        diagonal[j] = max(total + guessed, 1e-12 * guessed)  # the terms can cancel to below zero
    return block, extra, factors, weights[:rank], diagonal


@kernel
def _add_block(square: np.ndarray, positions: np.ndarray, block: np.ndarray, extra: np.ndarray) -> None:
    inside = 0
    for i in range(positions.size):
        square[i, i] += extra[positions[i]]
        inside += positions[i] < block.shape[0]
    for i in range(inside):
        line = block[positions[i]]
        for k in range(inside):
            square[i, k] += line[np.uint64(positions[k])]


@kernel
def _lengths(
    matrix: Matrix, where: np.ndarray, moving: np.ndarray, x: np.ndarray, target: np.ndarray
) -> tuple[float, float, float]:
    move, moved, trace, inverse = np.empty(where.size), 0, 0.0, 0.0
    for at in range(where.size):
        move[at] = target[where[at]] - x[where[at]]
    for at in range(where.size):
        moved += move[at] != 0
        trace += float(matrix[4][at]) if target[where[at]] != 0 else 0.0
    for at in moving:
        inverse += 1 / float(matrix[4][at])
    energy = dot(move, times(matrix, move)) / 2
    if energy <= 0:
        return 0.0, trace or 1.0, inverse
    return energy, trace or 1.0, max(inverse, moved * dot(move, move) / (2 * energy))
