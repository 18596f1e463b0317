"""The step for many coordinates and no penalty but l2."""

import numpy as np

from thinwire.jit import kernel
from thinwire.methods.auto.curvature import Guess
from thinwire.methods.auto.model import Step
from thinwire.methods.auto.pairs import Pairs, stretch


def two_loop_step(
    x: np.ndarray,
    gradient: np.ndarray,
    guess: Guess,
    pairs: Pairs,
    squares: np.ndarray,
    ridge: np.ndarray,
    damping: float,
) -> Step:
    """The two loops of L-BFGS, in which damping shortens the step."""
    level, move = guess.level, -gradient
    usable = [(s, y) for s, y in zip(pairs.steps, pairs.changes, strict=True) if len(s) == len(x)]
    first = [_first_loop(s, y, level, ridge, move) for s, y in reversed(usable)]
    diagonal = level * squares + (1 + guess.bulk) * ridge
    if usable and len(guess.places) < len(x):
        diagonal *= stretch(usable[-1][0], level * usable[-1][1] + ridge * usable[-1][0], diagonal)
    move = guess.solve(move, diagonal, ridge)
    for (s, y), (weight, product) in zip(usable, reversed(first), strict=True):
        _second_loop(s, y, level, ridge, move, weight, product)
    energy, length = -float(gradient @ move) / 2, float(move @ move)
    if not energy > 0:
        return Step(x, 0.0, 1.0, 1.0)
    shortened = energy / (energy + damping * float(squares @ move**2) / 2) if damping else 1.0
    inverse = max(float(np.sum(1 / diagonal)), len(x) * length / (2 * energy))
    return Step(x + shortened * move, shortened * energy, float(diagonal.sum()), inverse)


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
