"""The duality gap in one round, in which the coordinator repairs the dual point in its own rows alone.

The other nodes' dual variables stay the loss's derivatives at x. Its own take a Newton step that cancels the pooled
optimality residual. The gap is then about the true error over its share of the rows, where scaling the dual point
would leave a square root.
"""

import numpy as np
from scipy.linalg import lapack

from thinwire.certificate import duality
from thinwire.certificate.rounding import checked_sum, precision_for, products
from thinwire.certificate.verdict import PURPOSE, StoppingTest, Verdict, judge
from thinwire.problem.evaluation import Evaluation
from thinwire.problem.hessians import hessian
from thinwire.problem.linear import LinearProblem

ATTEMPTS = 4  # at pinning the coordinates whose slack runs out
JITTER, FREE_JITTER = 1e-9, 1e-12  # let dependent columns be factored


class OneRoundGap(StoppingTest):
    """For a point that no node has evaluated yet, whose objective the method can predict."""

    round_trips = 1

    def apply(self, known: Verdict) -> Verdict:
        run, found, x, expected = self.run, self.evaluation, self.candidate.point, self.candidate.expected_objective
        assert expected is not None
        free = duality.free_coordinates(run.problem, x)
        reference = duality.ridge_reference(run.problem.penalty, x, free)
        conjugates = products(found.gradients, x)[0] - found.losses  # Fenchel's equality
        scalars = [found.losses, conjugates, found.gradients[:, free], *products(found.gradients, reference)]
        precision = precision_for(run, self.candidate, run.tol, expected, expected, reference)
        totals, reply = checked_sum(run, x, self.tracked, found.gradients, np.column_stack(scalars), precision), None
        if totals is not None:
            (loss, conjugate), exact, correction = np.split(totals[1], [2, 2 + len(free)])
            objective, bound, v = loss + run.problem.penalty.value(x), -np.inf, totals[0].copy()
            if np.isfinite(totals[1]).all():
                v[free], others = exact, np.array([conjugate - conjugates[0]])
                error = self.tracked.error(run.network, precision)
                bound = self._bound(duality.DualPoint(v, error, free, reference, correction.sum(), [1.0], others))
            reply = np.array([objective, min(bound, objective)])
        objective, bound = self.tracked.share(run, reply, 2, PURPOSE).tolist()
        if not (objective < np.inf and bound < np.inf):  # the untried point overflowed; the run goes on from its last
            return known._replace(objective=expected)
        return judge(run, objective, max(known.lower_bound, bound))

    def _bound(self, pooled: duality.DualPoint) -> float:
        """`pooled` has all nodes' gradients, but only the other nodes' conjugates.

        Only the finely rounded coordinates are repaired. Whatever the repair achieves, the bound rests on a fresh pass.
        """
        problem, x, coarse, free = self.run.problem.rowwise, self.candidate.point, self.candidate.coarse, pooled.free
        assert problem is not None
        own, duals = problem.first_node(), self.evaluation.duals[problem.rows.node_rows[0]]
        watched = np.arange(len(x)) if coarse is None else np.union1d(np.flatnonzero(coarse == 0), free)
        distances = duality.distances(own, duals)
        shift = _shift(problem, hessian(own.rows, 0, distances, watched), x, pooled.v, watched, free)
        duals = duality.shifted(own, duals, distances, watched, shift)
        moved = Evaluation(self.evaluation.losses[:1], own.rows.backward(duals), duals)
        change = moved.gradients[0] - self.evaluation.gradients[0]
        repaired = pooled._replace(
            v=pooled.v + change,
            correction=pooled.correction + (0.0 if pooled.reference is None else float(change @ pooled.reference)),
            conjugates=pooled.conjugates + own.conjugates(x, moved, pooled.scales)[0],
        )
        missed = np.abs(repaired.v[free] + problem.penalty.gradient(x, free)).max(initial=0)
        is_repaired = missed <= 10 * duality.LEFTOVER * problem.gradient_scale
        return duality.lower_bound(problem.penalty, x, repaired) if is_repaired else -np.inf


def _shift(
    problem: LinearProblem, matrix: np.ndarray, x: np.ndarray, v: np.ndarray, watched: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """The t for which v - matrix t meets the penalty. Coordinates with slack may drift; one that runs out is pinned."""
    (ridge, rest), step = problem.penalty.split_ridge(), 1 / problem.curvature
    slope, is_free = v + ridge * x, np.isin(watched, free)
    jitter = np.where(is_free, FREE_JITTER, JITTER) * (matrix.diagonal() + 1e-3 * matrix.diagonal().mean())
    matrix.flat[:: len(watched) + 1] += np.where(is_free, 0, np.broadcast_to(ridge, x.shape)[watched]) + jitter
    shift, pinned, loose = np.zeros(len(watched)), is_free.copy(), np.ones(len(watched), bool)
    for _ in range(ATTEMPTS):
        residual = ((x - rest.prox(x - step * slope, step)) / step)[watched]
        residual[is_free] = v[free] + problem.penalty.gradient(x, free)
        residual[~loose] = 0
        if not residual.any():
            break
        pinned |= residual != 0
        factor, failed = lapack.dpotrf((matrix if pinned.all() else matrix[pinned][:, pinned]).T, lower=1, clean=0)
        if failed:
            break
        move = lapack.dpotrs(factor, residual[pinned], lower=1)[0]
        move += lapack.dpotrs(factor, (jitter * is_free)[pinned] * move, lower=1)[0]  # free equations hold exactly
        shift[pinned] += move
        slope[watched] -= move @ matrix[pinned]
        loose = ~pinned
    return shift
