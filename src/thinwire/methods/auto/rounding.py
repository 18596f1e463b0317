"""How finely steps and gradients are sent. Rounding to steps of h adds an error of variance h^2 / 12 to each entry."""

import math

import numpy as np
from scipy.linalg import blas

from thinwire.compression.integers import pack_scale
from thinwire.methods.auto.model import Model, Step
from thinwire.methods.auto.reading import Reading
from thinwire.methods.auto.stepper import Stepper
from thinwire.problem.penalties import ElasticNetPenalty

STEP_SHARE, GRADIENT_SHARE = 0.01, 0.02  # of a step's decrease, what rounding it and its gradient may cost


def care(step: Step, bulk: float, allowed: float) -> float:
    """The part of those shares that may be used.

    With far more columns than rows, rounding errors fall where only the ridge curves, `bulk` times less than the model
    does. Steps hardly remove them there, so they must be well within the `allowed` error from the start.
    """
    return min(1.0, allowed * bulk / step.energy) if bulk > 10 and step.energy and allowed > 0 else 1.0


def round_step(
    step: Step, care: float, model: Model | None, stepper: Stepper, base: Reading
) -> tuple[float, np.ndarray]:
    """The coarsest grid on which the step loses little of its decrease, and the target on it."""
    target, penalty, allowed = step.target, stepper.penalty, STEP_SHARE * care * step.energy
    is_plain = stepper.sieve.is_separable
    where = model.where if is_plain and model and len(model.where) < len(target) else slice(None)
    wanted, x = target[where], base.x[where]
    finest = 2.0**-50 * max([1e-200, *(abs(v[blas.idamax(v)]) for v in (wanted, x) if len(v))])
    spacing = pack_scale(max(math.sqrt(24 * allowed / step.trace), finest))[1]
    if is_plain or model is None:
        levels, point = np.rint(wanted / spacing), np.zeros(len(target))
        if isinstance(penalty, ElasticNetPenalty) and penalty.is_bounded:  # round outward, to land on the bound
            lower, upper = penalty.table(target.shape)[2:, where]
            levels = np.where(wanted <= lower, np.floor(wanted / spacing), levels)
            levels = np.where(wanted >= upper, np.ceil(wanted / spacing), levels)
        point[where] = levels * spacing
        return spacing, point
    # Leaving the face of a constraint costs more than its square, so measure the loss.
    slope = base.gradient + stepper.ridge * base.x + model.times(target - base.x)
    while True:
        point = np.rint(target / spacing) * spacing
        landed = penalty.project(point)
        lost = (slope + model.times(landed - target) / 2) @ (landed - target)
        lost += penalty.value(landed) - penalty.value(target)
        if not (lost > 3 * allowed + 1e-15 * abs(base.value) and spacing > 4 * finest):
            return spacing, point
        spacing = pack_scale(spacing / 4)[1]


def energy_left(energy: float, earlier_energy: float) -> float:
    """The decrease that is likely to be left after a step, from its energy and the last one's."""
    return energy * (min(1.0, max(energy / earlier_energy, 0.01)) if earlier_energy else 0.3)


def gradient_precision(step: Step, left: float, senders: int, last: float) -> float:
    """The step for the next gradients, to suit the decrease that will be `left`."""
    wanted = math.sqrt(24 * GRADIENT_SHARE * left / (step.inverse_trace * max(senders, 1) or 1))
    return min(max(wanted, last / 64), last * 4)
