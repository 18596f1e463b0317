"""The duality gap where the penalty leaves many coefficients free, or all.

The dual point must then cancel the gradient in every free coefficient. It takes one Newton step, from a pooled
Hessian. Whatever that step achieves, the bound rests on a fresh float64 sum, which must be zero up to rounding.
"""

import math
from typing import NamedTuple

import numpy as np

from thinwire.certificate import duality
from thinwire.certificate.verdict import PURPOSE, StoppingTest, Verdict, judge
from thinwire.problem.evaluation import Evaluation
from thinwire.problem.hessians import Spectrum, from_triangle
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.run import Run
from thinwire.protocols.setup import can_pool

LEFTOVER = 1e-13  # of a typical dual variable: what rounding may leave of a sum over rows that should be zero
INTERIOR = 0.1  # a step that leaves every dual variable this share of its size shows that no row is separated
CERTAIN = 1e-3  # of a typical curvature: only rows with smaller dual variables can count as separated


class _Attempt(NamedTuple):
    bound: float
    is_interior: bool
    can_drop: bool  # whether any row's dual variable is small enough
    is_singular: bool  # whether a direction has no curvature to speak of, other than that of an aliased column
    null_space: np.ndarray  # on the coordinator: the directions, as columns, in which no row that counts varies


class FreeGap(StoppingTest):
    """Takes two rounds, and two more if some rows are separated.

    A separated row is one that the model can fit ever better at no cost to the others. Its only optimal dual variable
    is zero. Giving it that drops its loss from the bound, which stays valid because no loss is negative.
    """

    round_trips = 4

    def apply(self, known: Verdict) -> Verdict:
        run, problem, x, objective = self.run, self.run.problem.rowwise, self.candidate.point, known.objective
        free = provable_coordinates(run, x)
        assert problem is not None and free is not None
        attempt, separation = _repair(run, problem, x, self.evaluation.duals, free, run.tol * objective)
        bound = attempt.bound - problem.rounding_cost(x) if attempt.is_interior else -np.inf
        verdict = judge(run, objective, min(bound, objective))
        return verdict._replace(is_provisional=True, separation=separation) if verdict.passed else known


def provable_coordinates(run: Run, x: np.ndarray) -> np.ndarray | None:
    """The free coordinates, if `FreeGap` can repair a dual point in all of them."""
    if run.problem.rowwise is None or not run.problem.penalty.has_conjugate:
        return None
    free = run.problem.penalty.unconstrained_duals(x).nonzero()[0]
    return free if can_pool(run.network, len(free)) else None


def tiltable_coordinates(run: Run, x: np.ndarray) -> np.ndarray | None:
    """Likewise for Cox regression: the free coordinates, if `TiltedGap` can repair a dual point in all of them."""
    if run.problem.linear is None or run.problem.rowwise is not None or not run.problem.penalty.has_conjugate:
        return None
    free = duality.free_coordinates(run.problem, x)
    return free if len(free) and can_pool(run.network, len(free)) else None


def find_separation(run: Run, problem: LinearProblem, x: np.ndarray) -> np.ndarray | None:
    """`Verdict.separation` for the unpenalised columns of a penalised fit, whose own proof does not look for it."""
    free = provable_coordinates(run, x) if problem.loss.is_exponential else None
    if free is None or not (free < problem.rows.width * problem.rows.outputs).any():
        return None
    return _repair(run, problem, x, problem.evaluate_for_check(x).duals, free, np.inf)[1]


def _repair(
    run: Run, problem: LinearProblem, x: np.ndarray, duals: np.ndarray, free: np.ndarray, allowed: float
) -> tuple[_Attempt, np.ndarray | None]:
    """First with all rows, and then without those that may be separated, which gives their directions too."""
    certain = _separated(problem, duals, allowed)
    attempt = _attempt(run, problem, x, duals, free, certain)
    if (attempt.is_interior and not attempt.is_singular) or not attempt.can_drop:
        return attempt, None
    attempt = _attempt(run, problem, x, _without(duals, certain), free, certain)
    return attempt, attempt.null_space


def _separated(problem: LinearProblem, duals: np.ndarray, allowed: float) -> np.ndarray:
    """The dual variables nearest to zero, as many as cost each node its share of a quarter of the `allowed` error."""
    rows, (low, high) = problem.rows, problem.slope_range()
    sizes = np.abs(duals)
    certain = ((low == 0) | ((high == 0) & (rows.outputs == 1))) & (sizes < CERTAIN * min(problem.curvature, 1.0))
    certain &= problem.loss.is_exponential
    for own in rows.node_rows:
        marked, weights = certain[own], rows.weights[own]
        costs = (sizes[own].T * weights).T[marked]
        order = np.argsort(sizes[own][marked], kind="stable")
        affordable = np.zeros(len(order), bool)
        affordable[order] = costs[order].cumsum() <= allowed / 4 * (weights.sum() or 1)
        marked[marked.copy()] = affordable
    return certain


def _without(duals: np.ndarray, dropped: np.ndarray) -> np.ndarray:
    """With several classes, the row's own class takes the probability that the others give up."""
    kept = np.where(dropped, 0.0, duals)
    if duals.ndim > 1:
        others = kept.clip(0)
        kept = others - (duals < 0) * others.sum(axis=1, keepdims=True)
    return kept


def _attempt(
    run: Run, problem: LinearProblem, x: np.ndarray, duals: np.ndarray, free: np.ndarray, certain: np.ndarray
) -> _Attempt:
    network, rows = run.network, problem.rows
    moving, distances = _without_reference_class(problem, free), duality.distances(problem, duals)
    totals = network.sum(duality.free_systems(problem, distances, rows.backward(duals), moving), PURPOSE)
    shift, null_space = np.zeros(len(moving)), np.zeros((problem.size, 0))
    if totals is not None and np.isfinite(totals).all():
        spectrum = Spectrum.of(from_triangle(totals[len(moving) :]))
        shift = spectrum.solve(totals[: len(moving)] + problem.penalty.gradient(x, moving))
        null_space = np.zeros((problem.size, spectrum.null_space.shape[1]))
        null_space[moving] = spectrum.null_space
    shift = network.share(shift if network.is_coordinator else None, len(moving), PURPOSE)

    moved, (low, high) = duality.shifted(problem, duals, distances, moving, shift), problem.slope_range()
    scales = [1.0] if problem.penalty.is_zero else duality.measured_scales(run.tol)
    shrunk = ((low == 0) | (high == 0)) & (moved * np.sign(duals) < INTERIOR * np.abs(duals))
    repaired = Evaluation(np.zeros(0), rows.backward(moved), moved)
    flags = [rows.node_sums(1.0 * marks) > 0 for marks in (shrunk & problem.loss.is_exponential, certain)]
    flags.append(np.array([not rows.is_dense(node) for node in range(len(rows.shards))]))
    own = [*flags, np.diff(rows.starts), rows.node_sums(moved**2), problem.conjugates(x, repaired, scales)]
    totals, reply = network.sum(np.column_stack([*own, repaired.gradients]), PURPOSE), None
    if totals is not None:
        (crossed, can_drop, is_sparse, count, squares), conjugates, v = np.split(totals, [5, 5 + len(scales)])
        noise = LEFTOVER * (1 + math.sqrt(count) / 300) * math.sqrt(squares) * problem.column_sizes(bool(is_sparse))
        aliased = 0 if problem.basis is None else problem.basis.aliased.sum() * max(rows.outputs - 1, 1)
        bound = repaired_bound(problem, x, free, v, noise, scales, conjugates)
        reply = np.array([bound, not crossed, can_drop, null_space.shape[1] > aliased])
    bound, is_interior, can_drop, is_singular = network.share(reply, 4, PURPOSE).tolist()
    return _Attempt(bound, bool(is_interior), bool(can_drop), bool(is_singular), null_space)


def repaired_bound(
    problem: LinearProblem,
    x: np.ndarray,
    free: np.ndarray,
    v: np.ndarray,
    noise: np.ndarray,
    scales: list[float],
    conjugates: np.ndarray,
) -> float:
    """Entries of v that are zero but for rounding count as zero, and their product with x is given back."""
    aim = np.zeros(len(v))
    aim[free] = -problem.penalty.gradient(x, free)
    is_met = np.abs(v - aim) <= noise
    if not is_met[free].all():
        return -np.inf
    exact, reference = np.where(is_met, aim, v), duality.ridge_reference(problem.penalty, x, free)
    dual = duality.DualPoint(
        exact, 0 * v, free, reference, 0.0 if reference is None else exact @ reference, scales, conjugates
    )
    return duality.lower_bound(problem.penalty, x, dual) + float((v - exact) @ x)


def _without_reference_class(problem: LinearProblem, free: np.ndarray) -> np.ndarray:
    """Adding the same to every class of a free column changes nothing, so the first class need not move."""
    lines, outputs = np.divmod(free, problem.rows.outputs)
    is_whole = np.bincount(lines)[lines] == problem.rows.outputs
    return free[~(is_whole & (outputs == 0) & (problem.rows.outputs > 1))]
