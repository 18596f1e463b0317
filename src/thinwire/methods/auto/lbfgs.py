"""The step for many coordinates and no penalty but l2."""

import numpy as np

from thinwire._utils.jit import kernel
from thinwire.methods.auto.curvature import Guess
from thinwire.methods.auto.model import Step
from thinwire.methods.auto.pairs import Pairs, overlap, stretch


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
    usable = [pair for pair in pairs.values if pair.shape[1] == len(x)]
    first = [_first_loop(pair, level, ridge, move) for pair in reversed(usable)]
    leading, diagonal = guess.low_rank(squares)
    if guess.bulk:  # a column gets a scale of its own only if it stands out by more than that would scatter
        diagonal = np.where(diagonal > guess.bulk**2 * ridge, diagonal, guess.bulk * ridge)
    diagonal += ridge
    if usable and len(guess.places) < len(x):
        step, change = usable[-1].astype(np.float64)
        diagonal *= stretch(step, level * change + ridge * step, diagonal, leading)
    move = guess.solve(move, diagonal, leading, ridge)
    for pair, (weight, product) in zip(usable, reversed(first), strict=True):
        _second_loop(pair, level, ridge, move, weight, product)
    energy, length = -float(gradient @ move) / 2, float(move @ move)
    if not energy > 0:
        return Step(x, 0.0, 1.0, 1.0)
    shortened = energy / (energy + damping * float(squares @ move**2) / 2) if damping else 1.0
    inverse = max(float(np.sum(1 / diagonal)), len(x) * length / (2 * energy))
    trace = diagonal.sum() + np.vdot(leading, leading) * len(x) / len(leading)
    return Step(x + shortened * move, shortened * energy, float(trace) / shortened, inverse)


def conjugate_newest(pairs: Pairs, level: float, ridge: np.ndarray) -> None:
    """Make the newest step conjugate to the one before."""
    if len(pairs.values) > 1 and pairs.values[-1].shape[1] == pairs.values[-2].shape[1] == len(ridge):
        earlier, later = pairs.values[-2:]
        both = ((earlier, earlier), (later, later), (later, earlier), (earlier, later))
        later -= np.float32(overlap(*(_product(a[0], b, level, ridge) for a, b in both))) * earlier


@kernel
def _product(v: np.ndarray, pair: np.ndarray, level: float, ridge: np.ndarray) -> float:
    """v times the pair's change, with the ridge's part."""
    total = 0.0
    for j in range(v.size):
        total += v[j] * (level * pair[1, j] + ridge[j] * pair[0, j])
    return total


@kernel
def _first_loop(pair: np.ndarray, level: float, ridge: np.ndarray, v: np.ndarray) -> tuple[float, float]:
    along = product = 0.0
    for j in range(v.size):
        along += pair[0, j] * v[j]
        product += pair[0, j] * (level * pair[1, j] + ridge[j] * pair[0, j])
    weight = along / product if product > 0 else 0.0
    for j in range(v.size):
        v[j] -= weight * (level * pair[1, j] + ridge[j] * pair[0, j])
    return weight, product


@kernel
def _second_loop(
    pair: np.ndarray, level: float, ridge: np.ndarray, v: np.ndarray, weight: float, product: float
) -> None:
    if product > 0:
        factor = weight - _product(v, pair, level, ridge) / product
        for j in range(v.size):
            v[j] += factor * pair[0, j]
