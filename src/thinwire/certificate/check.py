"""Which tests a point must pass. Start reading here, beside docs/certificate.md."""

import math

import numpy as np

from thinwire.certificate import duality
from thinwire.certificate.free_gap import FreeGap, provable_coordinates, tiltable_coordinates
from thinwire.certificate.one_round import OneRoundGap
from thinwire.certificate.rounding import scaling_cost
from thinwire.certificate.stationarity import AgentsAtRest, NewtonDecrement, SmallResidual, is_blind, residual
from thinwire.certificate.tilted_gap import TiltedGap
from thinwire.certificate.two_rounds import TwoRoundGap
from thinwire.certificate.verdict import Objective, Verdict
from thinwire.problem.evaluation import Evaluation
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.run import Run
from thinwire.protocols.tracked import TrackedSum


def check(run: Run, candidate: Candidate, lower_bound: float, tracked: TrackedSum) -> Verdict:
    """Find the candidate's objective, and try to show that it is within the tolerance of the optimum.

    `lower_bound` is the best from earlier checks.
    """
    problem, x, verdict = run.problem, candidate.point, Verdict(lower_bound=lower_bound)
    subject, has_gap = (run, candidate, _evaluate(run, candidate), tracked), duality.has_gap(problem, x)
    if has_gap and candidate.expected_objective is not None:
        return OneRoundGap(*subject).apply(verdict)
    verdict = (TwoRoundGap if has_gap else Objective)(*subject).apply(verdict)
    if verdict.is_final or (has_gap and (duality.is_always_finite(problem, x) or verdict.lower_bound > 0)):
        return verdict

    # Rounded gradients give no bound here. What can replace them is dear, and waits until the gradient is small.
    if candidate.residual is not None:
        return AgentsAtRest(*subject).apply(verdict)
    if is_blind(run, x) or not candidate.has_small_residual:
        small = SmallResidual(*subject).apply(verdict)
        if is_blind(run, x) or not small.passed:
            return small
    if tiltable_coordinates(run, x) is not None:
        return TiltedGap(*subject).apply(verdict)
    return (NewtonDecrement if provable_coordinates(run, x) is None else FreeGap)(*subject).apply(verdict)


def round_trips(run: Run) -> int:
    """The most that `check` takes."""
    problem, x = run.problem, run.problem.start
    is_enough = duality.has_gap(problem, x) and duality.is_always_finite(problem, x)
    return TwoRoundGap.round_trips + (not is_enough) * (SmallResidual.round_trips + FreeGap.round_trips)


def predicted_gap(run: Run, x: np.ndarray, gradient: np.ndarray, objective: float) -> float:
    """Roughly what `check` would find, as a multiple of what passes, from an estimate of the pooled gradient."""
    problem = run.problem
    if not duality.has_gap(problem, x):
        return residual(run, x, gradient, objective)
    penalty, pull, free = problem.penalty, -gradient, duality.free_coordinates(problem, x)
    pull[free] = penalty.gradient(x, free)
    along, cost = -float(pull @ x), scaling_cost(run, objective)
    gap = min(
        penalty.conjugate(scaled := s * pull, scaled) + s * along + (1 - s) * cost
        for s in penalty.dual_scales(pull, pull)
    )
    reach = math.sqrt(abs(objective) / problem.curvature)
    gap += penalty.value(x) + np.abs(gradient[free] + pull[free]).sum() * reach / 4
    ratio = gap / (run.tol * abs(objective) or 1e-300)
    return ratio if duality.is_always_finite(problem, x) else min(ratio, residual(run, x, gradient, objective))


def _evaluate(run: Run, candidate: Candidate) -> Evaluation:
    """With the method's own dual variables, if it has any."""
    found, linear = candidate.evaluation or run.problem.evaluate_for_check(candidate.point), run.problem.rowwise
    if candidate.duals is None or linear is None:
        return found
    return Evaluation(found.losses, linear.rows.backward(candidate.duals), candidate.duals)
