"""A series of fits to the same rows, each started from the last ones."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from thinwire.certificate.verdict import GAP, judge
from thinwire.methods import driver
from thinwire.methods.base import objective_at
from thinwire.network import Network
from thinwire.problem.linear import LinearProblem
from thinwire.problem.penalties import Penalty
from thinwire.protocols.run import Run
from thinwire.runtime.checkpoint import is_in_turn
from thinwire.runtime.formulation import make_penalty
from thinwire.runtime.job import Job
from thinwire.settings import Settings

HALTS = (driver.INTERRUPTED, driver.CALLBACK)  # these end the whole series
MAX_KNOTS = 5  # the solutions that a start is extrapolated from
MOST_MISSES = 2  # strengths that were not proven in a window, after which no more windows are tried
MAX_GAIN = 100  # the most by which that may amplify their errors


class WarmPath:
    """The job's rows, pooled once. All penalties share their coordinates, so that a method's state carries over."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._first = job.formulate(any_strength=True)
        self.problem: LinearProblem = self._first.problem.linear
        self.start: np.ndarray | None = None

    def on(self, network: Network) -> "WarmPath":
        """The same path, handed over to another lane. Only one of the two may go on."""
        moved = copy.copy(self)
        moved.job, moved._first = replace(self.job, network=network), replace(self._first, network=network)
        return moved

    def run(self, penalty: Penalty) -> Run:
        return replace(self._first, problem=self.problem.with_penalty(penalty))

    def run_at(self, settings_at: Callable[[float], Settings], alphas: np.ndarray, looks_ahead: bool = True) -> Run:
        """At the first of these strengths. A round limit holds for each fit alone, so it rules out looking ahead."""
        job, problem = self.job, self.problem
        run = self.run(make_penalty(settings_at(alphas[0]), job.schema, problem.rows.outputs, problem.pooled.deviation))
        looks_ahead &= job.settings.max_rounds is None and not job.settings.masked and not is_in_turn(job)
        return replace(run, ahead=alphas / alphas[0]) if looks_ahead else run

    def follow(self, progress: driver.Progress) -> bool:
        """Take over the columns' new scales if a solve has changed them, which outdates all earlier points."""
        if (scaling := progress.safeguards.scaling) is not None:
            self.problem.rescale(scaling)
            self.start = None
        return scaling is not None

    def along(
        self, settings_at: Callable[[float], Settings], alphas: np.ndarray, callback: driver.Callback, is_top: bool
    ) -> Iterator[tuple[Run, driver.Progress]]:
        """The finished fit at each strength in turn. The round limit holds for each fit on its own.

        `is_top` says that the series begins at the path's largest strength.
        """
        job, method, limit = self.job, self.job.settings.solver, self.job.settings.max_rounds
        points: list[np.ndarray] = []
        state, misses, is_shared = None, 0, False
        is_indifferent = job.settings.prefer == "rounds" and self.problem.loss.self_concordance == 0  # to its start
        for at in range(len(alphas)):
            run = self.run_at(settings_at, alphas[at:], misses < MOST_MISSES)
            points = points[-1:] if is_shared or is_indifferent else points
            start = _extrapolate(run, points, alphas[at - len(points) : at + 1]) if points else self.start
            progress = driver.begin(run, method, start, state)
            progress = driver.solve(run, method, progress, limit and job.network.ledger.rounds + limit, callback)
            if self.follow(progress):
                points, start = [], None
            if at == 0 and is_top:
                progress = _sparser(run, progress, start)
            points, state = [*points[-MAX_KNOTS:], progress.point], progress.state if progress.converged else None
            is_shared, misses = progress.is_shared, misses + (not progress.is_shared)
            yield run, progress
            if self.gives_up(progress):
                return

    def gives_up(self, progress: driver.Progress) -> bool:
        """A fit that uses up the method's own generous limit ends the series: weaker penalties would fare no better."""
        ending = progress.stopped_by
        return ending in HALTS or (ending == driver.ROUND_LIMIT and self.job.settings.max_rounds is None)


def _sparser(run: Run, progress: driver.Progress, start: np.ndarray | None) -> driver.Progress:
    """Go back to the start if it is as good with fewer columns: at the largest strength, one may just slip in."""
    start = run.problem.start if start is None else start
    if not (progress.converged and progress.point[start == 0].any()):
        return progress
    objective = objective_at(run, start, "certificate")
    is_proven = judge(run, objective, progress.lower_bound).passed == GAP
    is_as_good = objective <= progress.objective * (1 + max(1e-14, is_proven * run.tol / 100))
    return replace(progress, point=start, objective=objective) if is_as_good else progress


def _extrapolate(run: Run, points: list[np.ndarray], alphas: np.ndarray) -> np.ndarray:
    """Continue a polynomial through the last solutions: the one that would have foreseen the very last one best.

    It is a polynomial in alpha, since a lasso's path has straight pieces, or in the place on the grid.
    """
    if len(points) < 2:
        return points[-1]
    kinks = run.problem.penalty.thresholds(points[0].shape) > 0

    def guess(knots: list[float], count: int, place: int) -> np.ndarray:
        used, last = range(place - count, place), points[place - 1]
        weights = [math.prod((knots[place] - knots[j]) / (knots[i] - knots[j]) for j in used if j != i) for i in used]
        if not sum(map(abs, weights)) <= MAX_GAIN:
            return last
        point = sum(weight * points[i] for weight, i in zip(weights, used, strict=True))
        return np.where((last == 0) | (kinks & (point * last < 0)), 0.0, point)  # a coefficient stops at zero

    now, scales = len(points), (alphas.tolist(), [float(place) for place in range(len(alphas))])
    rules = [(knots, count) for count in range(2, now) for knots in scales] or [(scales[0], 2)]
    if len(rules) > 1:
        rules.sort(key=lambda rule: np.abs(guess(rule[0], rule[1], now - 1) - points[-1]).max())
    return guess(*rules[0], now)
