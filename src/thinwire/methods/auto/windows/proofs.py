"""The proofs of a window's points, from the sums of a check."""

from typing import NamedTuple

import numpy as np

from thinwire._utils.simd import WIDTH
from thinwire.certificate import tangent_gap
from thinwire.compression.integers import pack_scale
from thinwire.methods.auto.windows.accuracy import Aims, Sizes
from thinwire.methods.auto.windows.hessian import WindowHessian
from thinwire.methods.auto.windows.models import Models
from thinwire.methods.auto.windows.terms import Terms
from thinwire.methods.auto.windows.tuning import WINDOW
from thinwire.methods.auto.windows.view import View
from thinwire.methods.auto.windows.working_set import Whole
from thinwire.protocols.run import Run

ROUNDED_UP = 1.2  # more than `pack_scale` rounds down


class Planes(NamedTuple):
    """The pooled tangent planes, with an entry or a line for each point."""

    gradients: np.ndarray  # in the working set; exact in the free coordinates
    errors: np.ndarray
    wholes: list[Whole]  # none if it has all coordinates
    losses: np.ndarray
    products: np.ndarray  # of the gradients with their points, exactly


def repair(
    run: Run, view: View, planes: Planes, alone: Models, hessian: np.ndarray, terms: Terms, aims: Aims, is_flat: bool
) -> np.ndarray:
    """Change the planes until their gradients meet the `aims`. Returns how far each then lies below its point's loss.

    The coordinator takes the tangent of its own rows at another point, where their gradient makes up for what the
    others' lacks. That costs the gap about the point's error over its share of the rows, and no round.
    `alone` are models at the points for this search, and `hessian` is that of its rows.
    """
    own, unmoved, x = view.first_node(), view.first_node(), view.points
    before, matrix, chosen = unmoved.gradients[0], WindowHessian.pooled(hessian), np.arange(len(x))
    errors = (planes.errors * alone.is_fine).max(axis=1)
    for _ in range(WINDOW.repair_steps):
        targets, changes = alone.minimise(matrix, terms, aims, chosen, is_flat)
        is_short = Sizes.of(alone.x, targets, changes, errors, aims).excess > 1
        if not (len(chosen := chosen[is_short[chosen]]) and np.isfinite(targets).all()):
            break
        own.evaluate(targets)
        alone.curvature[:] = np.inf  # accepts every step
        gradients = planes.gradients + own.gradients[0] - before
        alone.learn(own.points, gradients, alone.is_fine, is_short, np.zeros(len(x)), np.zeros(len(view.coordinates)))
    planes.gradients[:] += own.gradients[0] - before
    planes.products[:] += ((own.gradients[0] - before) * x).sum(axis=1)
    for first in range(0, len(planes.wholes), WIDTH):
        for whole, change in zip(planes.wholes[first:], own.whole_gradients(first // WIDTH, unmoved)[0], strict=False):
            whole.gradient[:] += change
    return unmoved.losses[0] - own.losses[0] - (own.gradients[0] * (x - own.points)).sum(axis=1)


def prove(run: Run, view: View, planes: Planes, shortfalls: np.ndarray, anchors: np.ndarray | None) -> np.ndarray:
    """Each point's objective, and in a second line its gap, rounded up for the message; 1 if there is none."""
    problem, where, proofs = run.problem.linear, view.coordinates, np.ones((2, len(view.points)))
    for k, (ratio, loss, product) in enumerate(zip(run.ahead, planes.losses, planes.products, strict=False)):
        x, (v, error) = np.zeros(problem.size), planes.wholes[k][1:] if planes.wholes else np.empty((2, problem.size))
        x[where], v[where], error[where] = view.points[k], planes.gradients[k], planes.errors[k]
        objective, plane = (
            loss + ratio * problem.penalty.value(x),
            tangent_gap.Plane(v, error, product, loss - shortfalls[k]),
        )
        gap = 1 - tangent_gap.lower_bound(problem, ratio, x, plane, anchors) / objective
        proofs[:, k] = objective, pack_scale(ROUNDED_UP * gap)[1] if gap < 1 and objective > problem.negligible else 1.0
    return proofs
