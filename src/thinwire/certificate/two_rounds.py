"""The duality gap in two rounds, for any method."""

import numpy as np

from thinwire.certificate import duality
from thinwire.certificate.rounding import checked_sum, precision_for, products, scaling_cost
from thinwire.certificate.verdict import PURPOSE, StoppingTest, Verdict, judge
from thinwire.problem.evaluation import Evaluation


class TwoRoundGap(StoppingTest):
    """The first round repairs the dual point in the free coordinates. The second pools it, and bounds the optimum."""

    round_trips = 2

    def apply(self, known: Verdict) -> Verdict:
        run, found, linear = self.run, self.evaluation, self.run.problem.rowwise
        free = duality.free_coordinates(run.problem, self.candidate.point)
        systems = np.zeros((len(found.losses), 0))
        if linear is not None and len(free):
            distances = duality.distances(linear, found.duals)
            systems = duality.free_systems(linear, distances, found.gradients, free)
        objective, shift = self._objective_and_shift(systems, free)
        verdict = judge(run, objective, known.lower_bound)
        if verdict.is_final or not np.isfinite(shift).all():
            return verdict
        if linear is not None and len(free):
            duals = duality.shifted(linear, found.duals, distances, free, shift)
            found = Evaluation(found.losses, linear.rows.backward(duals), duals)
        return judge(run, objective, max(known.lower_bound, self._bound(found, free, objective)))

    def _objective_and_shift(self, systems: np.ndarray, free: np.ndarray) -> tuple[float, np.ndarray]:
        """The shift is NaN if there is none."""
        problem, network, x = self.run.problem, self.run.network, self.candidate.point
        totals, reply = network.sum(np.column_stack([self.evaluation.losses, systems]), PURPOSE), None
        if totals is not None:
            reply = np.append(totals[0] + problem.penalty.value(x), np.full(len(free), np.nan))
            if len(free) and np.isfinite(totals).all():
                reply[1:] = duality.solve_shift(totals[1:], -problem.penalty.gradient(x, free), problem.gradient_scale)
        reply = network.share(reply, 1 + len(free), PURPOSE)
        return float(reply[0]), reply[1:]

    def _bound(self, repaired: Evaluation, free: np.ndarray, objective: float) -> float:
        run, penalty, x = self.run, self.run.problem.penalty, self.candidate.point
        scales, reference = duality.measured_scales(run.tol), duality.ridge_reference(penalty, x, free)
        scalars = [run.problem.conjugates(x, repaired, scales), *products(repaired.gradients, reference)]
        precision = precision_for(run, self.candidate, run.tol, objective, scaling_cost(run, objective), reference)
        totals = checked_sum(run, x, self.tracked, repaired.gradients, np.column_stack(scalars), precision)
        reply = None
        if totals is not None:
            (v, sums), error = totals, self.tracked.error(run.network, precision)
            dual = duality.DualPoint(v, error, free, reference, sums[len(scales) :].sum(), scales, sums[: len(scales)])
            reply = np.array([min(duality.lower_bound(penalty, x, dual), objective)])
        return float(self.tracked.share(run, reply, 1, PURPOSE)[0])
