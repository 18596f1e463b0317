"""The tests for problems that have no duality gap.

A small gradient alone shows nothing where the objective is nearly flat. So the gradient is measured against the pooled
Hessian, and where none resolves the curvature, against the least that is allowed for.
"""

import math

import numpy as np

from thinwire.certificate.free_gap import provable_coordinates, tiltable_coordinates
from thinwire.certificate.rounding import checked_sum, precision_for, scaling_cost
from thinwire.certificate.verdict import PURPOSE, RESIDUAL, StoppingTest, Verdict
from thinwire.problem.hessians import Spectrum, from_triangle
from thinwire.protocols.run import Run
from thinwire.protocols.setup import can_pool

WORST_CONDITION = 1e10  # of the columns, where no Hessian shows it; that of the Hessian is its square
MAX_DIFFERENCED = 100  # the most coordinates of a Hessian from differences of a user's gradients
DIFFERENCES = 1e-6  # of the largest eigenvalue: what such a Hessian resolves at best
MARGIN = 0.1  # of the tolerance, since the objective is only roughly quadratic
ROUNDING = 4e-15  # of a typical gradient: what float64 leaves in each node's


class SmallResidual(StoppingTest):
    """A proximal gradient step is short. That decides only if the problem `is_blind`, and the step then tiny."""

    round_trips = 1

    def apply(self, known: Verdict) -> Verdict:
        run, problem, x, objective = self.run, self.run.problem, self.candidate.point, known.objective
        conjugates = np.zeros((len(self.evaluation.losses), 1))
        if problem.is_piecewise_linear:
            conjugates = problem.conjugates(x, self.evaluation, [1.0])
        precision = precision_for(run, self.candidate, _tolerance(run, x), objective, scaling_cost(run, objective))
        totals, reply = checked_sum(run, x, self.tracked, self.evaluation.gradients, conjugates, precision), None
        if totals is not None:
            v, (conjugate,) = totals
            # The multipliers of a non-smooth loss must also fit the predictions.
            mismatch = (
                objective - problem.penalty.value(x) + conjugate - v @ x if problem.is_piecewise_linear else conjugate
            )
            reply = np.array([mismatch <= run.tol * abs(objective) and residual(run, x, v, objective) <= 1])
        return _passed_if(bool(self.tracked.share(run, reply, 1, PURPOSE)[0]), known)


class AgentsAtRest(StoppingTest):
    """For functions known only by their prox: the agents agree and no longer move, by the method's own measure."""

    round_trips = 0

    def apply(self, known: Verdict) -> Verdict:
        assert self.candidate.residual is not None
        return _passed_if(self.candidate.residual <= _blind_tolerance(self.run), known)


class NewtonDecrement(StoppingTest):
    """A Newton step promises less than the tolerance. It costs 8 bytes for each pair of coefficients."""

    round_trips = 1

    def apply(self, known: Verdict) -> Verdict:
        run, x = self.run, self.candidate.point
        triangles, errors = run.problem.hessians(x)
        totals, reply = run.network.sum(np.column_stack([errors, self.evaluation.gradients, triangles]), PURPOSE), None
        if totals is not None:
            (error,), gradient, triangle = np.split(totals, [1, 1 + len(x)])
            resolution = max(DIFFERENCES, 10 * error) if run.problem.linear is None else None
            allowed = MARGIN * max(run.tol, 1e-9) * run.problem.objective_scale(known.objective)
            is_finite = np.isfinite(totals).all()
            reply = np.array(
                [is_finite and _decrement(run, x, gradient, from_triangle(triangle), resolution) <= allowed]
            )
        return _passed_if(bool(run.network.share(reply, 1, PURPOSE)[0]), known)


def is_blind(run: Run, x: np.ndarray) -> bool:
    """Whether there are too many coefficients for any test that pools a Hessian."""
    problem = run.problem
    has_hessian = can_pool(run.network, problem.size) and (problem.linear or problem.size <= MAX_DIFFERENCED)
    return not has_hessian and provable_coordinates(run, x) is None and tiltable_coordinates(run, x) is None


def residual(run: Run, x: np.ndarray, gradient: np.ndarray, objective: float) -> float:
    """The length of a proximal gradient step in the scaled coordinates, over what `SmallResidual` allows."""
    problem, curvature = run.problem, run.problem.curvature
    length = curvature * float(np.linalg.norm(x - problem.penalty.prox(x - gradient / curvature, 1 / curvature)))
    first = problem.gradient_scale * math.sqrt(problem.size)
    scale = math.sqrt(curvature * abs(objective)) if problem.is_nonnegative else first
    return length / max(_tolerance(run, x) * scale, ROUNDING * first * run.network.nodes**0.5)


def _tolerance(run: Run, x: np.ndarray) -> float:
    return _blind_tolerance(run) if is_blind(run, x) else run.tol


def _blind_tolerance(run: Run) -> float:
    """So small that the flattest direction that is allowed for could not hide more than the tolerance."""
    return max(math.sqrt(run.tol) / WORST_CONDITION, 1e-15)


def _passed_if(holds: bool, known: Verdict) -> Verdict:
    return known._replace(passed=RESIDUAL, is_provisional=True) if holds else known


def _decrement(run: Run, x: np.ndarray, gradient: np.ndarray, hessian: np.ndarray, resolution: float | None) -> float:
    """Half the squared Newton decrement, in the coefficients that the penalty does not hold in place."""
    penalty, diagonal = run.problem.penalty, hessian.diagonal()
    curvatures = np.where(diagonal > 0, diagonal, run.problem.curvature)
    residual, moving = gradient, np.ones(len(x), bool)
    if not penalty.is_zero:
        lower, residual, upper = (
            curvatures * (x - penalty.metric_prox(x - factor * gradient / curvatures, 1 / curvatures))
            for factor in (0.999, 1.0, 1.001)
        )
        moving = (lower != 0) | (upper != 0)
    hessian = hessian + np.diag(np.broadcast_to(penalty.split_ridge()[0], x.shape))
    scale = curvatures[moving] ** -0.5
    spectrum = Spectrum.of(hessian[np.ix_(moving, moving)] * scale * scale[:, None], resolution)
    residual = residual[moving] * scale
    unresolved = residual @ spectrum.null_space
    return float(residual @ spectrum.solve(residual) + WORST_CONDITION**2 * MARGIN * unresolved @ unresolved) / 2
