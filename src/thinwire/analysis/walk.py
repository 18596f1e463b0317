"""A series of fits to the same rows, each started from the last ones."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from thinwire import driver
from thinwire.analysis.plan import PathSettings
from thinwire.formulation import make_penalty
from thinwire.job import Job
from thinwire.problem.linear import LinearProblem
from thinwire.problem.penalties import Penalty
from thinwire.protocols.run import Run

HALTS = (driver.INTERRUPTED, driver.CALLBACK)  # these end the whole series


class Walk:
    """The job's rows, pooled once. All penalties share their coordinates, so that a method's state carries over."""

    def __init__(self, job: Job, callback: driver.Callback | None = None) -> None:
        self.job, self.callback = job, callback
        self._first = replace(job, settings=replace(job.settings, l2=0.0)).formulate()
        assert isinstance(self._first.problem, LinearProblem)
        self.problem = self._first.problem
        self.start: np.ndarray | None = None

    def run(self, penalty: Penalty) -> Run:
        first = self.problem
        problem = LinearProblem(first.rows, first.loss, penalty, first.pooled, first.penalised)
        problem.min_batch = first.min_batch
        return replace(self._first, problem=problem)

    def along(self, plan: PathSettings, alphas: np.ndarray) -> Iterator[tuple[Run, driver.Progress]]:
        """The finished fit at each strength in turn. The round limit holds for each fit on its own."""
        job, method, limit = self.job, self.job.settings.solver, self.job.settings.max_rounds
        points: list[np.ndarray] = []
        state = None
        for at, alpha in enumerate(alphas):
            settings, outputs = plan.at(job.settings, alpha), self.problem.rows.outputs
            run = self.run(make_penalty(settings, job.schema, outputs, self.problem.pooled.deviation))
            start = _extrapolate(run, points, alphas[at - len(points) : at + 1]) if points else self.start
            progress = driver.begin(run, method, start, state)
            progress = driver.solve(run, method, progress, limit and job.network.ledger.rounds + limit, self.callback)
            points, state = [*points[-1:], progress.point], progress.state if progress.converged else None
            yield run, progress
            if progress.stopped_by in HALTS:
                return


def _extrapolate(run: Run, points: list[np.ndarray], alphas: np.ndarray) -> np.ndarray:
    """Continue the line through the last two solutions; a sparse model's coefficient stops at zero."""
    if len(points) < 2:
        return points[-1]
    (before, last), (older, old, new) = points, alphas
    guess = last + (last - before) * min((new - old) / (old - older), 1.0)
    stops = (last == 0) | ((guess * last < 0) & (run.problem.penalty.thresholds(last.shape) > 0))
    return np.where(stops, 0.0, guess)
