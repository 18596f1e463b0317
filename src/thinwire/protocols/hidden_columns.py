"""Columns whose scale is set by a huge cell in a row that has no say in the fit.

Such a row is soon classified with certainty. If the other rows want its column's coefficient to move the same way, the
row is left behind, and the column needs their scale, beside which the cell's hides them. If they want it to move the
other way, the row pins the coefficient near zero, and its scale is the right one.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from thinwire.problem.linear import LinearProblem, Pooled
from thinwire.problem.rows import RowBlock
from thinwire.protocols.run import Run
from thinwire.protocols.setup import pool_scaling

PURPOSE = "adaptation"
WEIGHTLESS = 1e-3  # a row whose dual variable is below this share of a typical one hardly shapes the fit
HIDDEN = 300  # a column is suspect if its scale is this many times the deviation of the rows that shape the fit
INVISIBLE = 1e11  # beyond this ratio, no sum in float64 shows those rows' part of it
TRIED = 16  # columns at a time, each of which costs a pass over the rows for each length
LENGTHS = (1.0, 0.03, 1e-3)  # of a gradient step; the shorter ones stay clear of the corners of a non-smooth loss
PINNED = 1e-4  # a rescaled coefficient that is still this small is held there by the row after all


class Finding(NamedTuple):
    scaling: Pooled | None = None  # new centres and scales, if any column needs them
    point: np.ndarray | None = None  # a start in those
    is_unresolved: bool = False  # whether a column stays invisible that could yet lower the objective


def look(run: Run, x: np.ndarray, duals: np.ndarray | None) -> Finding:
    """Costs one round trip, or up to five if a column is suspect. `duals` are those at x, if they are known."""
    problem, network = run.problem.rowwise, run.network
    rows, pooled, outputs = problem.rows, problem.pooled, problem.rows.outputs
    rescaled = np.zeros(rows.width, bool) if pooled.reweighted is None else pooled.reweighted
    if (pinned := rescaled & (np.abs(x).reshape(-1, outputs)[: rows.width].max(axis=1) < PINNED)).any():
        scaling = replace(pool_scaling(network, _weighted(rows, 1.0), pooled, pinned), reweighted=rescaled & ~pinned)
        return Finding(scaling, _rescaled(problem, scaling, x)[1])

    duals, counts = _duals_that_count(problem, problem.evaluate_for_check(x).duals if duals is None else duals)
    kept, flags = _weighted(rows, counts), np.zeros((len(rows.shards), 1))
    for flag, (_, means, variances) in zip(flags, kept.moments(), strict=True):
        squares = variances + (not rows.intercept) * means**2
        flag[0] = ((squares > 1e-26 * means**2) & (HIDDEN**2 * (squares + pooled.floor) < pooled.scale**2)).any()
    if not network.all_sum(flags, PURPOSE)[0]:
        return Finding()
    bulk = pool_scaling(network, kept, pooled, np.ones(rows.width, bool))
    ratios = np.where(bulk.constant & rows.intercept, 1.0, pooled.scale / bulk.scale)
    suspects = np.argsort(-ratios, kind="stable")[: min(TRIED, np.count_nonzero(ratios > HIDDEN))]
    if not len(suspects):
        return Finding()
    seen, start = _rescaled(problem, bulk, x)
    moves = _descents(run, seen, start, duals, suspects)
    freed = np.isin(np.arange(rows.width), suspects[moves.any(axis=1)])
    if not freed.any():  # with several classes the row may pin some and not others, which no one scale suits
        return Finding(is_unresolved=outputs > 1 and ratios.max() > INVISIBLE)
    scaling = replace(pool_scaling(network, kept, pooled, freed), reweighted=rescaled | freed)
    return Finding(scaling, _rescaled(seen, scaling, start + moves.sum(axis=0) / np.count_nonzero(freed))[1])


def _duals_that_count(problem: LinearProblem, duals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The dual variables, but zero where a row's loss has levelled off; and which rows are left."""
    rows = problem.rows
    low, high = problem.slope_range()
    counts = ~((low == 0) | (high == 0)) | (np.abs(duals) > WEIGHTLESS * min(problem.curvature, 0.125))
    counts = counts if rows.outputs == 1 else counts.any(axis=1)
    return (duals.T * counts).T, counts


def _descents(run: Run, problem: LinearProblem, x: np.ndarray, duals: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """For each column, a gradient step in it alone that lowers the objective of all rows, or else zeros."""
    network, penalty, outputs = run.network, problem.penalty, problem.rows.outputs
    places = columns[:, None] * outputs + np.arange(outputs)
    gradient = network.all_sum(problem.rows.backward(duals)[:, places.ravel()], PURPOSE).reshape(places.shape)
    trials = [x]
    for own, slope in zip(places, gradient, strict=True):
        for step in np.divide(LENGTHS, 2 * max(problem.curvature, 0.25)):
            ahead, trial = x.copy(), x.copy()
            ahead[own] -= step * slope
            trial[own] = penalty.prox(ahead, step)[own]
            trials.append(penalty.project(trial))
    losses = np.column_stack([problem.evaluate(trial)[0] for trial in trials])
    objectives = np.nan_to_num(network.all_sum(losses, PURPOSE), nan=np.inf) + list(map(penalty.value, trials))
    best = objectives[1:].reshape(len(columns), -1).argmin(axis=1) + 1 + len(LENGTHS) * np.arange(len(columns))
    return (np.array(trials)[best] - x) * (objectives[best] < objectives[0] * (1 - run.tol / 100))[:, None]


def _weighted(rows: RowBlock, factors: np.ndarray | float) -> RowBlock:
    """For its columns' moments alone."""
    return RowBlock(rows.shards, rows.intercept, 1, rows.given * [[0.0], [1.0], [0.0]] * factors)


def _rescaled(problem: LinearProblem, scaling: Pooled, x: np.ndarray) -> tuple[LinearProblem, np.ndarray]:
    """A copy of the problem with other centres and scales, and the point that predicts the same there."""
    rows = problem.rows
    other = problem.varied(rows=RowBlock(rows.shards, rows.intercept, rows.outputs, rows.given), pooled=scaling)
    return other, other.penalty.project(other.scaled(problem.unscaled(x)))
