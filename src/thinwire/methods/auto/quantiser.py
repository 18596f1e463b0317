"""How finely steps and gradients are sent.

Rounding to steps of h adds an error of variance h^2 / 12 to each entry. In a point that raises a quadratic model by
h^2 trace(B) / 24, and in a gradient by h^2 trace(B^-1) / 24. Each h makes that a small share of the decrease.
"""

import math

import numpy as np
from scipy.linalg import blas

from thinwire.compression.integers import pack_scale
from thinwire.methods.auto.hessian_model import Step
from thinwire.methods.auto.messages import PooledEvaluation
from thinwire.methods.auto.profile import Profile
from thinwire.methods.auto.subproblem import Subproblem
from thinwire.methods.auto.tuning import TUNING
from thinwire.problem.base import Problem
from thinwire.problem.penalties import ElasticNetPenalty, Penalty


def usable_share(step: Step, ridge_multiple: float, allowed: float) -> float:
    """The part of `step_loss` and `gradient_loss` that rounding may use.

    With far more columns than rows, rounding errors fall where only the ridge curves, `ridge_multiple` times less than
    the model does. Steps hardly remove them there, so they must be well within the `allowed` error from the start.
    """
    is_careful = ridge_multiple > TUNING.careful_multiple and step.predicted_decrease and allowed > 0
    return min(1.0, allowed * ridge_multiple / step.predicted_decrease) if is_careful else 1.0


def round_step(subproblem: Subproblem, base: PooledEvaluation, step: Step, share: float) -> tuple[float, np.ndarray]:
    """The spacing of the coarsest grid on which the step loses little of its decrease, and its target on that grid."""
    target, model, penalty = step.target, step.model, subproblem.profile.penalty
    is_separable, allowed = subproblem.thresholds.is_separable, TUNING.step_loss * share * step.predicted_decrease
    where = model.where if is_separable and model and len(model.where) < len(target) else slice(None)
    sizes = (abs(v[blas.idamax(v)]) for v in (target[where], base.x[where]) if len(v))
    finest = TUNING.resolution * max([TUNING.tiny, *sizes])
    spacing = pack_scale(max(math.sqrt(24 * allowed / step.trace), finest))[1]
    if is_separable or model is None:
        return spacing, _round_outward(target, where, spacing, penalty)
    # Leaving the face of a constraint costs more than its square, so measure the loss.
    slope = base.gradient + subproblem.profile.ridge * base.x + model.times(target - base.x)
    allowed = TUNING.grid_slack * allowed + TUNING.resolution * abs(base.value)
    while True:
        point = np.rint(target / spacing) * spacing
        error = (landed := penalty.project(point)) - target
        lost = (slope + model.times(error) / 2) @ error + (penalty.value(landed) - penalty.value(target))
        if not (lost > allowed and spacing > TUNING.grid_refinement * finest):
            return spacing, point
        spacing = pack_scale(spacing / TUNING.grid_refinement)[1]


def _round_outward(target: np.ndarray, where: np.ndarray | slice, spacing: float, penalty: Penalty) -> np.ndarray:
    """To the nearest grid point; but past a bound that the target is on, so that projecting lands on it exactly."""
    wanted, point = target[where], np.zeros(len(target))
    levels = np.rint(wanted / spacing)
    if isinstance(penalty, ElasticNetPenalty) and penalty.is_bounded:
        lower, upper = penalty.table(target.shape)[2:, where]
        levels = np.where(wanted <= lower, np.floor(wanted / spacing), levels)
        levels = np.where(wanted >= upper, np.ceil(wanted / spacing), levels)
    point[where] = levels * spacing
    return point


def remaining_decrease(predicted: float, earlier: float) -> float:
    """What a step is likely to leave, if predicted decreases go on falling as they did from the `earlier` one."""
    return predicted * (min(1.0, max(predicted / earlier, TUNING.best_rate)) if earlier else TUNING.first_rate)


def gradient_precision(profile: Profile, step: Step, remaining: float, last: float) -> float:
    """The rounding step for the next gradients, to suit the `remaining` decrease. Each sender adds its own error."""
    wanted = math.sqrt(24 * TUNING.gradient_loss * remaining / (step.inverse_trace * max(profile.nodes - 1, 1) or 1))
    least, most = TUNING.precision_change
    return max(min(wanted, last * most), last * least, TUNING.resolution * profile.problem.gradient_scale)


def retry_precision(problem: Problem, base: PooledEvaluation, last: float) -> float:
    """The rounding step for fetching the base's gradient again: finer, unless it was too large to send."""
    finer, coarser = TUNING.refine_factors
    return max(last * (finer if base.value < math.inf else coarser), TUNING.resolution * problem.gradient_scale)
