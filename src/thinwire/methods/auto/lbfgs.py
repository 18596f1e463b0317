"""The step for many coordinates and no penalty but l2, which needs only the inverse of B."""

from typing import Any

import numpy as np

from thinwire._utils.jit import kernel
from thinwire.methods.auto.hessian_model import Step
from thinwire.methods.auto.initial_hessian import InitialHessian
from thinwire.methods.auto.low_rank import secant_scale
from thinwire.methods.auto.profile import Profile
from thinwire.methods.auto.secant_pairs import SecantPairs, overlap
from thinwire.methods.auto.tuning import TUNING


def lbfgs_step(
    profile: Profile, initial: InitialHessian, pairs: SecantPairs, x: np.ndarray, gradient: np.ndarray, damping: float
) -> Step:
    """The two loops of L-BFGS. Damping shortens the step without turning it."""
    initial.fit_ridge_multiple(profile)
    curvature, ridge, move = initial.mean_curvature, profile.ridge, -gradient
    usable = [pair for pair in pairs.values if pair.shape[1] == len(x)]
    first = [_first_loop(pair, curvature, ridge, move) for pair in reversed(usable)]
    leading, diagonal = initial.low_rank(profile)
    if multiple := initial.ridge_multiple:  # a column keeps its own scale only if it stands out by as much again
        diagonal = np.where(diagonal > multiple**2 * ridge, diagonal, multiple * ridge)
    diagonal += ridge
    if usable and len(initial.coordinates) < len(x):
        step, change = usable[-1].astype(np.float64)
        diagonal *= secant_scale(step, curvature * change + ridge * step, diagonal, leading)
    move = initial.solve(move, diagonal, leading, ridge)
    for pair, (weight, secant) in zip(usable, reversed(first), strict=True):
        if secant > 0:
            _second_loop(pair, curvature, ridge, move, weight, secant)
    decrease = -float(gradient @ move) / 2
    if not decrease > 0:
        return Step(x, 0.0, 1.0, 1.0)
    length = decrease / (decrease + damping * float(profile.mean_squares @ move**2) / 2) if damping else 1.0
    inverse_trace = max(float(np.sum(1 / diagonal)), len(x) * float(move @ move) / (2 * decrease))
    trace = diagonal.sum() + np.vdot(leading, leading) * len(x) / len(leading)
    return Step(x + length * move, length * decrease, float(trace) / length, inverse_trace)


def conjugate_newest(pairs: SecantPairs, curvature: float, ridge: np.ndarray) -> None:
    """Take from the newest pair its `overlap` with the one before, once and for all."""
    if len(pairs) > 1 and pairs.values[-1].shape[1] == pairs.values[-2].shape[1] == len(ridge):
        earlier, later = pairs.values[-2:]
        both = ((earlier, earlier), (later, later), (later, earlier), (earlier, later))
        later -= np.float32(overlap(*(_dot(a[0], b, curvature, ridge) for a, b in both), TUNING.conjugacy)) * earlier


@kernel
def _dot(v: np.ndarray, pair: np.ndarray, curvature: float, ridge: np.ndarray) -> float:
    """v times the pair's change, with the ridge's part."""
    total = 0.0
    for j in range(v.size):
        total += v[j] * (curvature * pair[1, j] + ridge[j] * pair[0, j])
    return total


@kernel
def _first_loop(pair: np.ndarray, curvature: float, ridge: np.ndarray, v: np.ndarray) -> tuple[float, float]:
    along = secant = 0.0
    for j in range(v.size):
        along += pair[0, j] * v[j]
        secant += pair[0, j] * (curvature * pair[1, j] + ridge[j] * pair[0, j])
    weight = along / secant if secant > 0 else 0.0
    for j in range(v.size):
        v[j] -= weight * (curvature * pair[1, j] + ridge[j] * pair[0, j])
    return weight, secant


@kernel
def _second_loop(pair: Any, curvature: float, ridge: np.ndarray, v: np.ndarray, weight: float, secant: float) -> None:
    weight -= _dot(v, pair, curvature, ridge) / secant
    for j in range(v.size):
        v[j] += weight * pair[0, j]
