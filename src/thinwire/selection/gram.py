"""A least-squares path and its folds from one round, in which the nodes pool each fold's Gram matrix.

Least squares sees rows only through their means and covariances. The coordinator makes a few stand-in rows that have
the same, and walks the ordinary, certified path on those by itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError, NodeError
from thinwire.certificate.verdict import EXACT_FIT, GAP, RESIDUAL
from thinwire.data import Shard
from thinwire.methods import driver
from thinwire.network import LocalEngine, Network
from thinwire.problem import hessians
from thinwire.problem.linear import LinearProblem
from thinwire.problem.rows import RowBlock
from thinwire.results.metrics import Scorer
from thinwire.results.model import Model
from thinwire.runtime.checkpoint import is_in_turn, lend_interrupts
from thinwire.runtime.formulation import make_penalty
from thinwire.runtime.job import Job
from thinwire.selection.folds import Fold
from thinwire.selection.grid import strengths
from thinwire.selection.walks import Fit, Outcome, Walk, Walker, score_table, share_validation
from thinwire.selection.warm_path import HALTS, WarmPath
from thinwire.settings.path import PathSettings

MAX_ENTRIES = 650_000  # in all folds' Gram matrices: 5 MB from each node, or 500 columns in 5 folds
MAX_POOLED = 100_000_000  # the same over all nodes, which the coordinator holds at once
ROWS_PER_COLUMN = 2  # with fewer, the matrix is as large as the rows, and nearly gives them away
ROUNDING = 4e-16  # of an entry of a Gram matrix with a unit diagonal
BOUND = 4  # on its entries, since the columns are scaled. Masked sums have errors of that size, whatever the entry
ROUNDING_SHARE = 0.25  # of the tolerance, which is set aside for that
ENDINGS = (None, GAP, RESIDUAL, EXACT_FIT, driver.ROUND_LIMIT, driver.DIVERGED, driver.STUCK, *HALTS)


def suits(path: WarmPath, plan: PathSettings, folds: int) -> bool:
    """Whether Gram matrices hold all that the path needs, and are small. Every process says the same."""
    job, settings, width = path.job, path.job.settings, path.job.schema.width
    entries = max(folds, 1) * (width + 2) * (width + 3) // 2
    return (
        settings.loss_function.name == "squared"
        and settings.solver.name == "auto"
        and settings.prefer != "bytes"
        and plan.metric in ("loss", "mse", "rmse", *["r2"] * (not job.schema.has_offset))
        and path.problem.basis is None
        and entries <= min(MAX_ENTRIES, MAX_POOLED // job.network.nodes)
        and (job.schema.counts.used or 0) >= ROWS_PER_COLUMN * (width + 2)
        and not is_in_turn(job)
    )


def gram_path(
    path: WarmPath, plan: PathSettings, folds: Sequence[Fold], callback: driver.Callback | None
) -> Outcome | None:
    """Costs one round trip. None if the matrices' rounding errors could exceed the tolerance."""
    job, network = path.job, path.job.network
    masks: list[Any] = [fold.test for fold in folds] or [None]
    totals = network.sum(_own_grams(path.problem, masks), "updates", BOUND)
    outcome = table = raw_sums = None
    if job.settings.standardize and folds and not network.is_masked:
        raw_sums = network.sum(_own_raw_sums(path.problem, masks), "updates")
    if totals is not None:
        grams = [hessians.from_triangle(part) for part in totals.reshape(max(len(folds), 1), -1)]
        outcome, table = _Coordinator(path, plan, callback).solve(grams, raw_sums)
    header = None if totals is None else np.zeros(3)
    if outcome is not None:
        header = np.array([len(outcome.fits), table is not None, ENDINGS.index(outcome.shortfall)])
    header = network.share(header, 3, "result")
    count, is_scored, ending = map(int, np.nan_to_num(header).clip(-1, 2**31))
    if not (0 <= count <= plan.count and 0 <= ending < len(ENDINGS)):
        raise NodeError(f"{network.engine.names[0]} sent a malformed path")
    if not count:
        return None
    lines = network.share(_encode(outcome) if outcome else None, count * (job.schema.width + 5), "result").reshape(
        count, -1
    )
    fits = outcome.fits if outcome else [_decode(line, path) for line in lines]
    validation = share_validation(network, plan, [fold.name for fold in folds], table, count) if is_scored else None
    return Outcome(lines[:, 0].copy(), fits, validation, ENDINGS[ending])


def _own_grams(problem: LinearProblem, masks: Sequence[Sequence[np.ndarray] | None]) -> np.ndarray:
    """For each local node and mask, the weighted products of the scaled columns, a column of ones, and the target."""
    rows = RowBlock(problem.rows.shards, True, 1, problem.rows.given)
    rows.scaling, lines = problem.rows.scaling, np.arange(problem.rows.width + 1)
    targets, parts = (rows.targets - rows.offsets) / problem.pooled.target_spread, []
    for mask in masks:
        inside = np.ones(len(targets)) if mask is None else np.concatenate(list(mask)).astype(np.float64)
        own = np.where(inside > 0, targets, 0.0)
        parts += [hessians.triangles(rows, inside, lines), rows.backward(own), rows.node_sums(own**2)[:, None]]
    return np.hstack(parts)


def _own_raw_sums(problem: LinearProblem, masks: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """For each local node and mask, the sums of the uncentred columns, which are exactly zero where it lacks one."""
    rows = RowBlock(problem.rows.shards, False, 1, problem.rows.given)
    return np.hstack([rows.backward(np.concatenate(list(mask)).astype(np.float64)) for mask in masks])


class _Coordinator:
    """Works alone, on a network of one node."""

    def __init__(self, path: WarmPath, plan: PathSettings, callback: driver.Callback | None) -> None:
        job, self.plan, self.pooled = path.job, plan, path.problem.pooled
        self.least_square = job.network.is_masked * job.network.nodes**0.5 / 4  # below, `BOUND` sets the error
        self.network, self.tol = Network(LocalEngine(1)), job.settings.tol
        lend_interrupts(job, self.network)
        settings = replace(job.settings, tol=self.tol * (1 - ROUNDING_SHARE), max_rounds=None, prefer="rounds")
        self.job = replace(job, network=self.network, settings=settings)
        self.walker = Walker(self.job, plan, callback)

    def solve(self, grams: list[np.ndarray], raw_sums: np.ndarray | None) -> tuple[Outcome | None, np.ndarray | None]:
        """The path of all rows, and the table of the folds' scores. Standardising needs the folds' `raw_sums`."""
        if not np.isfinite(grams).all():
            return None, None
        path = WarmPath(self._job(whole := np.sum(grams, axis=0)))
        alphas = strengths(path, self.plan)
        walks = [self._walk(path, alphas, whole)]
        for at, held_out in enumerate(grams if len(grams) > 1 else ()):
            if self.walker.halted_by or None in walks:
                break
            rest = np.sum(grams[:at] + grams[at + 1 :], axis=0)  # a difference would lose digits
            if raw_sums is not None:  # a column that looks constant may vary by less than the matrix resolves
                is_present = np.delete(raw_sums.reshape(len(grams), -1), at, axis=0).any(axis=0)
                if (is_present & ~self.pooled.constant & (_deviations(rest)[:-1] == 0)).any():
                    return None, None
            walk = self._walk(WarmPath(self._job(rest)), alphas, rest)
            if walk is not None:
                scorer = Scorer(self.network, self._job(held_out).shards, walk.fits[0].model, [self.plan.metric])
                walk.scores = [scorer.pooled(fit.model) or {} for fit in walk.fits]
            walks.append(walk)
        found, halted_by = [walk for walk in walks if walk is not None], self.walker.halted_by
        if len(found) < len(walks):
            return None, None
        fits = [replace(fit, rounds=0, progress=replace(fit.progress, history=[])) for fit in found[0].fits]
        shortfall = halted_by or next(filter(None, (walk.shortfall for walk in found)), None)
        table = score_table(found[1:], self.plan.metric, len(fits)) if found[1:] and not halted_by else None
        return Outcome(alphas[: len(fits)], fits, None, shortfall), table

    def _walk(self, path: WarmPath, alphas: np.ndarray, gram: np.ndarray) -> Walk | None:
        """The fits, with their bounds lowered by what rounding may hide; None if they are not proven."""
        empty = gram[-1, -1] / gram[-2, -2] * self.pooled.target_spread**2 / 2  # the objective without any column
        if self._doubt(path, alphas[-1], empty, gram, 0.0) > ROUNDING_SHARE * self.tol:  # any model only adds to it
            return None
        walk = self.walker.fit(path, alphas, self.network)
        least = walk.fits[-1].progress.objective
        largest = np.abs([fit.model.coef for fit in walk.fits]).max(axis=0)
        doubt = self._doubt(path, alphas[len(walk.fits) - 1], least, gram, largest)
        for fit in walk.fits:
            fit.progress.lower_bound -= doubt * fit.progress.objective
        is_proven = doubt <= ROUNDING_SHARE * self.tol and not walk.shortfall
        return walk if is_proven or self.walker.halted_by else None

    def _doubt(self, path: WarmPath, alpha: float, objective: float, gram: np.ndarray, coef: Any) -> float:
        """The share of the objective by which rounding errors in the matrix could move the optimum.

        They change the gradient at `coef` in proportion to its length, in columns of unit mean square. By convexity,
        that counts times the distance to the true optimum. The fitted variance and the penalty together bound how far
        out that lies, and least tightly at the weakest strength.
        """
        if not objective > 0:
            return np.inf
        job, own, width = path.job, path.problem.pooled, path.job.schema.width
        problem = path.run(make_penalty(self.plan.at(job.settings, alpha), job.schema, 1, own.deviation)).problem
        stiffness = problem.penalty.thresholds((problem.size,)) ** 2 / objective + problem.penalty.split_ridge()[0] / 2
        if self.least_square and job.settings.standardize and (own.constant & ~self.pooled.constant).any():
            return np.inf  # the column may vary by less than masked sums resolve
        squares = gram.diagonal().clip(self.least_square) / gram[width, width]
        live = np.flatnonzero((squares[:width] > 0) & ~self.pooled.constant)
        matrix = (_moments(gram)[1] if job.settings.intercept else gram / gram[width, width])[np.ix_(live, live)]
        matrix += np.diag(stiffness[live] * (own.scale / self.pooled.scale)[live] ** 2)
        lowest = np.linalg.eigvalsh(matrix / np.sqrt(np.outer(squares[live], squares[live]))).min(initial=np.inf)
        target = squares[-1] * self.pooled.target_spread**2
        error = ROUNDING * np.sqrt(width + 2)
        length = np.sqrt(target) + np.linalg.norm(coef * self.pooled.scale * np.sqrt(squares[:width]))
        reach = np.sqrt((target + objective) / (lowest - error)) if lowest > error else np.inf
        return float(error * length * (length + reach) / objective)

    def _job(self, gram: np.ndarray) -> Job:
        """On one more row than columns, in the user's units, with the weight, means and covariances of the matrix."""
        pooled, size = self.pooled, len(gram) - 1
        if not gram[-2, -2] > 0:
            raise InputError("a fold has no row with weight; use fewer folds")
        means, covariance = _moments(gram)
        deviations = _deviations(gram) * ~np.append(pooled.constant, False)
        inverse = np.divide(1, deviations, out=np.zeros(size), where=deviations > 0)
        values, vectors = np.linalg.eigh(covariance * inverse * inverse[:, None])
        root = np.sqrt(values.clip(0))[:, None] * vectors.T * deviations
        # A Householder reflection's columns but the first: orthonormal, and each sums to zero.
        total, length = root.sum(axis=0), np.sqrt(size + 1)
        rows = means + np.vstack([-total, length * root - total / (length + 1)])
        X, y = rows[:, :-1] * pooled.scale + pooled.centre, rows[:, -1] * pooled.target_spread + pooled.target_shift
        weights = np.full(size + 1, gram[-2, -2] * pooled.weight / (size + 1))
        return replace(self.job, shards=[Shard(np.ascontiguousarray(X), y, weights)])


def _moments(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means and covariances of the columns and the target."""
    others = np.arange(len(gram)) != len(gram) - 2
    means = gram[-2, others] / gram[-2, -2]
    return means, gram[np.ix_(others, others)] / gram[-2, -2] - np.outer(means, means)


def _deviations(gram: np.ndarray) -> np.ndarray:
    """Those of the columns and the target; 0 where rounding could explain them."""
    means, covariance = _moments(gram)
    return np.sqrt(np.where(covariance.diagonal() > BOUND * ROUNDING * means**2, covariance.diagonal(), 0.0))


def _encode(outcome: Outcome) -> np.ndarray:
    """A line for each fit."""
    figures = [
        [fit.progress.objective, fit.progress.lower_bound, ENDINGS.index(fit.progress.stopped_by), fit.model.intercept]
        for fit in outcome.fits
    ]
    return np.column_stack([outcome.alphas, figures, [fit.model.coef for fit in outcome.fits]])


def _decode(line: np.ndarray, path: WarmPath) -> Fit:
    _, objective, lower_bound, ending, intercept = line[:5].tolist()
    if ending not in range(len(ENDINGS)):
        raise NodeError(f"{path.job.network.engine.names[0]} sent a malformed path")
    progress = driver.Progress(None, line[:0], None, objective, lower_bound, stopped_by=ENDINGS[int(ending)])
    return Fit(Model(line[5:], intercept, path.problem.loss, path.job.schema), progress)
