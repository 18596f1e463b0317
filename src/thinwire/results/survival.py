"""Inference for Cox regression: the nodes' sums, and the test of proportional hazards that they give."""

import numpy as np

from thinwire.data import Schema
from thinwire.problem import hessians
from thinwire.problem.cox import CoxProblem, PartialLikelihood, dense_parts
from thinwire.results.records import quadratic_form
from thinwire.results.summands import INFORMATION, MEAT, SATURATED, Summands
from thinwire.settings import Settings

ALL = "(all)"  # names the test of all terms together
PAIRS = "counts of concordant and comparable pairs"
GRADIENTS = "gradients for the test of proportional hazards"
ONCE = "Hessian weighted by the share that has failed"
TWICE = "Hessian weighted by its square"


class CoxSummands(Summands):
    """The test of proportional hazards lets each coefficient change in step with g(t), the share of its stratum that
    has failed by Kaplan-Meier's estimate. So it needs the gradient and the Hessian with each time weighted by g, and
    the Hessian with g squared. They depend on the order of the times alone."""

    problem: CoxProblem

    def __init__(self, problem: CoxProblem, settings: Settings, schema: Schema, with_hessian: bool = False) -> None:
        super().__init__(problem, settings, schema, with_hessian)
        self.sizes[PAIRS] = 2
        if self.weight_kind != "sampling":  # a score test would take such weights for rows
            self.sizes |= {GRADIENTS: 2 * problem.size, ONCE: self.pairs, TWICE: self.pairs}

    def _sums(self, point: np.ndarray) -> dict[str, np.ndarray]:
        problem, sums, evaluation = self.problem, dict(self._counts), self.problem.evaluate(point)
        found = evaluation.curvatures
        sums[SATURATED] = np.array([own.saturated(problem.pooled.weight) for own in found])
        sums[PAIRS] = np.array([own.pairs() for own in found])
        if self.sizes[INFORMATION]:
            sums[INFORMATION] = problem.triangles(evaluation, self.compared)
        if self.sizes[MEAT]:
            sums[MEAT] = np.array([hessians.triangle(self._meat(node, own)) for node, own in enumerate(found)])
        if ONCE in self.sizes:
            failed = [own.sets.failed for own in found]
            slopes = np.concatenate([own.slopes(g) for own, g in zip(found, failed, strict=True)])
            sums[GRADIENTS] = np.hstack([evaluation.gradients, problem.gradients(slopes)])
            sums[ONCE] = problem.triangles(evaluation, self.compared, failed)
            sums[TWICE] = problem.triangles(evaluation, self.compared, [g**2 for g in failed])
        return sums

    def _meat(self, node: int, at: PartialLikelihood) -> np.ndarray:
        """The sum of the outer products of the rows' or the clusters' score residuals."""
        rows, weight, shard = self.problem.rows, self.problem.pooled.weight, self.problem.rows.shards[node]
        scores = np.hstack([at.scores(part) for part in dense_parts(shard.X)]) * rows.scaling[0]
        if self.errors == "clustered":
            scores = self._members(shard, np.ones(len(scores))) @ scores
        elif self.weight_kind == "frequency":
            scores /= np.sqrt(np.where(at.weights > 0, at.weights * weight, 1.0))[:, None]
        return weight * (scores.T @ scores)


def proportional_hazards(
    problem: CoxProblem, sums: dict[str, np.ndarray], hessian: np.ndarray, groups: list[list[int]]
) -> np.ndarray:
    """For each group of the user's columns: Grambsch and Therneau's score statistic, and its degrees of freedom."""
    gradient, weighted = sums[GRADIENTS].reshape(2, -1)
    once, twice = hessians.from_triangle(sums[ONCE]), hessians.from_triangle(sums[TWICE])
    if not np.isfinite([hessian, once, twice]).all():
        return np.full((len(groups), 2), np.nan)
    roots = hessians.Spectrum.of(hessian).roots
    explained = once @ roots
    score, variance = weighted - explained @ (gradient @ roots), twice - explained @ explained.T

    units = np.eye(problem.size + 1, problem.size)  # a change of each user's coefficient, and of the point with it
    moves = (units if problem.basis is None else problem.basis.inward(units))[:-1] * problem.pooled.scale[:, None]
    tests = []
    for places in groups:
        along = np.linalg.qr(moves[:, places])[0]  # the same test, but nearly dependent columns keep their digits
        along = along @ hessians.Spectrum.of(along.T @ hessian @ along).roots
        statistic = quadratic_form(score @ along, along.T @ variance @ along)
        tests.append([problem.pooled.weight * statistic, along.shape[1]])
    return np.array(tests)
