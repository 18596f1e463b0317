"""The minimum of an `Expansion` plus the penalty."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import LinAlgError, eigh, lapack

from thinwire.certificate.newton_gap import identified
from thinwire.methods.auto.hessian_model import HessianModel
from thinwire.methods.auto.solvers import minimise
from thinwire.methods.auto.tuning import TUNING
from thinwire.problem.expansion import Expansion
from thinwire.problem.linear import LinearProblem


class NewtonStep(NamedTuple):
    target: np.ndarray
    decrease: float  # of the model plus the penalty


def newton_step(problem: LinearProblem, at: Expansion, tol: float, blur: float | np.ndarray = 0.0) -> NewtonStep:
    """The step is solved roughly, unless it may be the last. `blur` is added to the Hessian's diagonal."""
    (ridge, rest), x, where = problem.penalty.split_ridge(), at.point, at.coordinates
    ridge, gradient, hessian = np.zeros(len(x)) + ridge, np.zeros(len(x)), at.hessian
    if not (moves := identified(problem)[where]).all():
        hessian = np.where(moves & moves[:, None], hessian, np.diag(~moves * problem.curvature))
    gradient[where] = moves * (at.gradient + ridge * x)[where]
    extra = ridge[where] + blur + TUNING.newton_jitter * (hessian.diagonal() + TUNING.newton_jitter * problem.curvature)
    target, before = x.copy(), problem.penalty.value(x)

    def decrease() -> float:
        move = (target - x)[where]
        return before - problem.penalty.value(target) - float((at.gradient[where] + at.hessian @ move / 2) @ move)

    if rest.is_zero:
        target[where] -= (move := _solve(hessian + np.diag(extra), gradient[where]))
        return NewtonStep(target, float(gradient[where] @ move) / 2)
    model, objective = HessianModel.exact(hessian, extra, where), abs(at.value + before)
    for _ in range(TUNING.refinements):
        step = minimise(model, target, gradient + model.times(target - x), rest)
        target = step.target
        may_be_last = problem.loss.self_concordance == 0 or decrease() <= TUNING.last_step[0] * tol * objective
        if not step.predicted_decrease > ((TUNING.residual_share * tol) ** 2 * objective if may_be_last else np.inf):
            break
    return NewtonStep(target, max(decrease(), 0.0))


def continued(last: Expansion, at: Expansion, point: np.ndarray, blur: float = 0.0) -> Expansion:
    """`at` with the Hessian that is expected at a point, if it goes on changing as in the last step.

    That step is the one direction in which third derivatives are known. The change is taken to be geometric, as an
    exponential loss's curvature is, which also keeps the Hessian positive.
    """
    before, move = (at.point - last.point)[at.coordinates], (point - at.point)[at.coordinates]
    share = float(np.nan_to_num(move @ at.hessian @ before / (before @ at.hessian @ before)).clip(-0.5, 0.5))
    extra = np.diag(blur + TUNING.trend_jitter * (at.hessian.diagonal() + at.hessian.diagonal().mean()))
    try:
        ratios, vectors = eigh(last.hessian + extra, at.hessian + extra, check_finite=False)
    except LinAlgError:
        return at
    columns, limit = (at.hessian + extra) @ vectors, TUNING.most_trend
    factors = (ratios.clip(TUNING.tiny) ** -share).clip(1 / limit, limit)
    return replace(at, hessian=at.hessian + (columns * (factors - 1)) @ columns.T)


def _solve(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Rounding can leave a nearly singular Hessian indefinite. Its eigenvalues then count by their size."""
    if not len(vector):
        return vector
    _, solution, failed = lapack.dposv(matrix, vector)
    if not failed:
        return solution
    values, vectors = np.linalg.eigh(matrix)
    return vectors @ (vector @ vectors / np.maximum(np.abs(values), abs(values[0]) + TUNING.tiny))
