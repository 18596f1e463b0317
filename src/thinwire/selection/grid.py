"""The strengths of a path, from the weakest penalty that keeps every penalised column out of the model."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.compression.integers import Reader, pack_integers, pack_scale
from thinwire.methods import Auto, driver
from thinwire.problem.linear import LinearProblem
from thinwire.problem.penalties import ElasticNetPenalty
from thinwire.protocols.tracked import Precision, TrackedSum
from thinwire.runtime.formulation import column_groups, make_penalty
from thinwire.selection.warm_path import WarmPath
from thinwire.settings.path import PathSettings

PURPOSE = "setup"
EPS, WIDE_EPS, RIDGE_EPS = 1e-3, 1e-2, 1e-6  # default ranges; the second is for more columns than rows
NULL_TOL = 1e-12  # a gradient is only as precise as the root of the objective's error
NULL_ROUNDS = 2_000
SEPARATED = 1e-10  # a mean loss this small means that the classes are separated
REFITS = 20


def strengths(path: WarmPath, plan: PathSettings) -> np.ndarray:
    """Descending, and with the same bits in every process."""
    if isinstance(plan.alphas, Sequence):
        return np.array(plan.alphas)
    network, problem = path.job.network, path.problem
    if not len(problem.penalised):
        raise InputError("a path needs a column to penalise")
    largest, eps = (_largest(path, plan), EPS) if plan.l1_ratio else _ridge_range(problem)
    own = None
    if network.is_coordinator:
        is_wide = (path.job.schema.counts.used or 0) < problem.rows.width
        eps = plan.eps or (WIDE_EPS if plan.l1_ratio and is_wide else eps)
        own = np.array([largest or 1.0, eps ** (1 / max(plan.count - 1, 1))])
    largest, ratio = network.share(own, 2, PURPOSE)
    return np.cumprod([largest, *[ratio] * (plan.count - 1)])


def penalty_units(problem: LinearProblem) -> np.ndarray:
    """For each penalised column, a point's entry over the coefficient that the penalty sees."""
    pooled = problem.pooled
    return (pooled.scale / (1 if pooled.deviation is None else pooled.deviation))[problem.penalised]


def _ridge_range(problem: LinearProblem) -> tuple[float, float]:
    """The largest strength and eps, on the coordinator.

    No ridge penalty empties a model. The path runs between powers of ten: from one that leaves about a tenth of a
    degree of freedom, to one that hardly touches a typical column.
    """
    if problem.pooled.view is None:
        return 0.0, RIDGE_EPS
    squares = problem.pooled.view.squares[problem.penalised]
    curvatures = (problem.curvature * squares * penalty_units(problem) ** 2)[squares > 1e-20]
    if not len(curvatures):
        return 0.0, RIDGE_EPS
    top, bottom = math.ceil(math.log10(10 * curvatures.sum())), math.floor(math.log10(np.median(curvatures) / 100))
    return 10.0**top, min(RIDGE_EPS, 10.0 ** (bottom - top))


def _largest(path: WarmPath, plan: PathSettings) -> float:
    """The strength at which the first penalised column or group enters, once the other columns are fitted."""
    job, problem = path.job, path.problem
    width = len(problem.penalised)
    separable = replace(job.settings, l1=1.0, l2=0.0, group_l1=0.0, l1_ball=None, l2_ball=None, simplex=None)
    unit = make_penalty(separable, job.schema, 1, problem.pooled.deviation)
    assert isinstance(unit, ElasticNetPenalty)
    weights, _, lower, upper = unit.table((width,))
    members = None
    if plan.group:
        labels = column_groups(job.settings.groups, job.schema)
        _, members, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        weights = np.sqrt(sizes[members]) * (labels >= 0)
    held = weights > 0
    if not held.any():
        raise InputError("a path needs a column to penalise")
    rest = np.clip(0.0, lower, upper)
    box = np.where(held, rest, lower), np.where(held, rest, upper)
    entries = _EntryStrengths(
        path, np.where(held, weights * plan.l1_ratio, np.inf), members, rest > lower, rest < upper
    )
    largest = 0.0
    for _ in range(REFITS):  # an elastic net's l2 part also acts on the free columns, so their fit depends on it
        earlier, largest = largest, entries.largest(_null_gradients(path, largest * (1 - plan.l1_ratio), *box))
        if held.all() or plan.l1_ratio == 1 or abs(largest - earlier) <= 1e-6 * largest:
            break
    return largest


def _null_gradients(path: WarmPath, l2: float, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Each node's gradient at the best model within these bounds."""
    first, rows = path.problem, path.problem.rows
    # A huge l1 changes nothing where a coefficient is held at zero, but tells the method not to send its gradient.
    l1 = 1e6 * first.gradient_scale * penalty_units(first) * ((lower == 0) & (upper == 0))
    l1, low, high = (part[:, None] if rows.outputs > 1 else part for part in (l1, lower, upper))
    run = path.run(ElasticNetPenalty(l1, l2, low, high))
    problem = run.problem
    if (lower == upper).all() and not problem.is_piecewise_linear:  # the start is often the answer
        gradients = problem.evaluate(problem.start)[1]
        free = gradients[:, len(lower) * rows.outputs :]
        if not free.size or np.abs(run.network.all_sum(free, PURPOSE)).max() <= 1e-9 * problem.gradient_scale:
            return gradients
    run = replace(run, tol=run.tol if problem.is_piecewise_linear else min(run.tol, NULL_TOL))
    limit = run.network.ledger.rounds + NULL_ROUNDS * run.network.round_trip
    progress = driver.solve(run, Auto(), driver.begin(run, Auto()), limit)
    unbounded = progress.stopped_by == driver.ROUND_LIMIT and not progress.lower_bound > 0
    if first.loss.target_kind == "class" and (unbounded or progress.objective < SEPARATED):
        raise InputError("the unpenalised columns have no best fit, as when they separate the classes; penalise them")
    path.follow(progress)
    path.start = point = progress.point
    return problem.evaluate(point).gradients if progress.multipliers is None else rows.backward(progress.multipliers)


class _EntryStrengths:
    """For each column, the strength at which it, or its group, would enter the model."""

    def __init__(
        self, path: WarmPath, weights: np.ndarray, members: np.ndarray | None, falls: np.ndarray, rises: np.ndarray
    ) -> None:
        self.network, self.problem, self.members = path.job.network, path.problem, members
        units = penalty_units(self.problem) / weights
        self.down, self.up = (units * falls)[:, None], (units * rises)[:, None]

    def largest(self, gradients: np.ndarray) -> float:
        """A coarse sum of all columns' gradients finds the contenders, and only theirs are sent in full."""
        network, outputs, width = self.network, self.problem.rows.outputs, len(self.up)
        gradients = gradients[:, : width * outputs]
        step = pack_scale(self.problem.gradient_scale / 64 / network.nodes)[1]
        precision, scalars = Precision.even(width * outputs, step), np.zeros((len(gradients), 1))
        sums = TrackedSum.empty(network, width * outputs).update(network, gradients, scalars, precision, PURPOSE)
        message = None
        if sums is not None:
            error = step * network.nodes / 2 + min(sums[1][0], 1e100)
            close = self._of(sums[0], error) >= self._of(sums[0], -error).max()
            message = pack_integers(-close.astype(np.int64))
        reader = Reader(network.broadcast(message, PURPOSE))
        with network.reading(0):
            contenders = np.repeat(reader.integers(width) != 0, outputs)
            reader.finish()
        exact, whole = network.sum(gradients[:, contenders], PURPOSE), np.zeros(width * outputs)
        if exact is not None:
            whole[contenders] = exact * (np.abs(exact) > 1e-14 * self.problem.gradient_scale)
        return float(network.share(self._of(whole, 0.0).max(keepdims=True), 1, PURPOSE)[0])

    def _of(self, gradient: np.ndarray, error: float) -> np.ndarray:
        lines = gradient.reshape(len(self.up), -1)
        entries = np.maximum((error + lines) * self.down, (error - lines) * self.up).clip(0)
        if self.members is None:
            return entries.max(axis=1)
        return np.sqrt(np.bincount(self.members, (entries**2).sum(axis=1)))[self.members]
