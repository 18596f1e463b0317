"""One problem, read and split once, on which many methods run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from thinwire.certificate.verdict import EXACT_FIT
from thinwire.data import Rows
from thinwire.experiments.tracing import Target, Trace, scaled, trace, tune
from thinwire.methods import Method, TunableMethod, driver
from thinwire.methods.base import objective_at
from thinwire.network import Engine
from thinwire.problem.base import Problem
from thinwire.protocols.run import Run
from thinwire.runtime import job
from thinwire.runtime.backends import Backend, process
from thinwire.runtime.inputs import own_rows
from thinwire.settings import Settings

REFERENCE_ROUNDS = 3000


@dataclass(frozen=True)
class Reference:
    """What errors are measured against."""

    optimum: float
    gap: float | None  # proven for it
    start: float  # the objective before any step
    is_exact_fit: bool

    def relative(self, tol: float) -> Target:
        """(F - F*) / F*, as a fit's tolerance; where F* is zero, relative to the start."""
        return Target(self.optimum, (self.start if self.is_exact_fit else self.optimum) or 1.0, tol)

    def from_start(self, tol: float) -> Target:
        """(F - F*) / (F(start) - F*), as in the papers."""
        return Target(self.optimum, self.start - self.optimum, tol)


@dataclass(frozen=True)
class Harness:
    """The topology in `settings` is for the methods that can use one. A run's seed changes neither split nor graph."""

    rows: list[Rows]
    settings: Settings
    engine: Engine

    @cached_property
    def problem(self) -> Problem:
        return self.run("auto").problem

    def having(self, **settings: Any) -> "Harness":
        return replace(self, settings=replace(self.settings, **settings))

    def run(self, method: Method[Any] | str, seed: int = 0) -> Run:
        on_star = getattr(method, "network_kind", "star") == "star"
        settings = replace(self.settings, method=method, topology=None if on_star else self.settings.topology)
        return replace(job.Job.agree(self.engine, self.rows, settings).formulate(), seed=seed, rescales=False)

    def reference(self, tol: float) -> Reference:
        """Fit with the default method, on a star, to well within `tol`."""
        harness = self.having(method="auto", tol=max(tol / 1000, 1e-13))
        run, method = replace(harness.run("auto"), rescales=True), harness.settings.solver
        progress = driver.solve(run, method, driver.begin(run, method), REFERENCE_ROUNDS)
        start = objective_at(run, run.problem.start)
        return Reference(progress.objective, progress.gap, start, progress.stopped_by == EXACT_FIT)

    def trace(self, method: Method[Any], target: Target, max_rounds: int, seed: int = 0, **options: Any) -> Trace:
        return trace(lambda: self.run(method, seed), method, target, max_rounds, **options)

    def tune(
        self, method: Method[Any], target: Target, max_rounds: int, trials: int, spare: int = 0, **options: Any
    ) -> Trace:
        """The best trial's trace, which holds the tuned method."""
        if not isinstance(method, TunableMethod):
            return self.trace(method, target, max_rounds, **options)
        return tune(
            lambda by, rounds: self.trace(scaled(method, by), target, rounds, **options), trials, max_rounds, spare
        )


@contextmanager
def open_harness(data: Any, settings: Settings, engine: str | Backend = "auto") -> Iterator[Harness]:
    with process(engine) as backend:
        rows = own_rows(data, settings, backend)
        yield Harness(rows, settings, backend.make_engine([part.name for part in rows]))
