"""The duality gap of Cox regression where the penalty leaves coefficients free.

The dual point is the slope of a plane below the loss, and must cancel the gradient in every free coefficient. The
tangent plane is tilted by one Newton step in them. The bound rests on a fresh float64 sum of the tilted planes.
"""

import math

import numpy as np

from thinwire.certificate.free_gap import LEFTOVER, repaired_bound, tiltable_coordinates
from thinwire.certificate.stationarity import MARGIN
from thinwire.certificate.verdict import PURPOSE, RESIDUAL, StoppingTest, Verdict, judge
from thinwire.problem.cox import CoxProblem
from thinwire.problem.hessians import Spectrum, from_triangle

INTERIOR = 0.5  # a step of this reach proves a finite optimum. Along a separating direction the reach stays above 1
FAR = 100.0 ** np.arange(1, 7)  # multiples of that step, as far as float64 keeps the other cells beside a huge one
BLUR = 1e-14  # what rounding may take off an event's loss for each of those steps


class TiltedGap(StoppingTest):
    """Takes two rounds.

    Where the likelihood rises for ever along some direction, the step stays long however little it promises. The point
    then passes with no bound, and the step is given as the direction that separates. One huge cell makes such a
    step too, so a third round makes sure that nothing is gained far along it.
    """

    round_trips = 3

    def apply(self, known: Verdict) -> Verdict:
        run, x, objective = self.run, self.candidate.point, known.objective
        problem, network, free = run.problem, run.network, tiltable_coordinates(run, x)
        assert isinstance(problem, CoxProblem) and free is not None
        shift = self._newton_step(problem, free)
        plane, reaches = problem.tilted(x, shift)
        own = [~(reaches <= INTERIOR), self.evaluation.losses - plane.losses, problem.conjugates(x, plane, [1.0])]
        totals, reply = network.sum(np.column_stack([*own, plane.gradients]), PURPOSE), None
        if totals is not None:
            (is_long, decrement, conjugate), v = totals[:3], totals[3:]
            noise = 10 * LEFTOVER * problem.gradient_scale * math.sqrt(network.nodes) * problem.column_sizes(False)
            bound = repaired_bound(problem, x, free, v, noise, [1.0], np.array([conjugate]))
            reply = np.array([bound - problem.rounding_cost(x), is_long, decrement])
        bound, is_long, decrement = network.share(reply, 3, PURPOSE).tolist()
        verdict = judge(run, objective, min(bound, objective))
        if not is_long:
            return verdict if verdict.passed else known
        if not (verdict.passed and decrement <= MARGIN * run.tol * objective):
            return known
        direction = _long_part(shift)
        losses = np.column_stack([problem.evaluate(x - length * direction).losses for length in FAR])
        gains = objective - problem.penalty.value(x) - network.all_sum(np.minimum(losses, 2 * objective), PURPOSE)
        is_level = (gains <= run.tol * objective + BLUR * FAR * problem.curvature).all()
        return known._replace(passed=RESIDUAL, separation=direction[:, None]) if is_level else known

    def _newton_step(self, problem: CoxProblem, free: np.ndarray) -> np.ndarray:
        network, x, found, step = self.run.network, self.candidate.point, self.evaluation, None
        totals = network.sum(np.hstack([found.gradients[:, free], problem.triangles(found, free)]), PURPOSE)
        if totals is not None:
            step = np.zeros(len(free))
            if np.isfinite(totals).all():
                residual = totals[: len(free)] + problem.penalty.gradient(x, free)
                step = Spectrum.of(from_triangle(totals[len(free) :])).solve(residual)
        shift = np.zeros(problem.size)
        shift[free] = network.share(step, len(free), PURPOSE)
        return shift


def _long_part(step: np.ndarray) -> np.ndarray:
    """What is left of the other coefficients' errors is far shorter than a step that separates."""
    return step * (np.abs(step) > 1e-2 * np.abs(step).max())
