"""Running a method while its objective is measured on the side, at no cost in rounds, bytes or seconds."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.experiments.gradients import GradientCount
from thinwire.methods import Method, driver
from thinwire.methods.base import objective_at
from thinwire.network import Network
from thinwire.protocols.run import Run

REACHED = "the target"
BLOWN = 1e9  # a run has diverged if its objective stays this many times above the start's

Measure = Callable[[Run, Any], float]  # of a method's state; the run's network is not the counted one


class Target(NamedTuple):
    """The error is (objective - optimum) / scale, and a run should bring it down to tol."""

    optimum: float = 0.0
    scale: float = 1.0
    tol: float = -math.inf

    def error(self, objective: Any) -> Any:
        return (objective - self.optimum) / self.scale


@dataclass(frozen=True)
class Link:
    """A modelled network: each round waits for one round trip, and for the busiest link's bytes."""

    latency_ms: float = 20.0
    bandwidth_mbit: float = 10.0

    def __post_init__(self) -> None:
        numbers = isinstance(self.latency_ms, Real) and isinstance(self.bandwidth_mbit, Real)
        if not (numbers and 0 <= self.latency_ms < math.inf and self.bandwidth_mbit > 0):
            raise InputError("the latency must be 0 ms or more, and the bandwidth above 0 Mbit/s")

    def seconds(self, cost: "Cost") -> Any:
        return cost.seconds + cost.rounds * self.latency_ms / 1e3 + 8 * cost.bytes / (1e6 * self.bandwidth_mbit)


class Cost(NamedTuple):
    """Cumulative; numbers, or arrays along a run. Bytes are the busiest link's, on the coordinator."""

    steps: Any = math.inf
    rounds: Any = math.inf
    bytes: Any = math.inf
    seconds: Any = math.inf
    gradients: Any = math.inf  # in passes over the rows; NaN if they are not the method's main work


@dataclass
class Trace:
    """One run: its measured objectives, what each had cost, and how it ended."""

    method: Method[Any]
    seed: int
    target: Target
    start: float  # the objective before any step
    objectives: np.ndarray = field(repr=False)
    costs: Cost = field(repr=False)
    total: Cost
    stopped_by: str
    converged: bool  # whether the run proved its own optimality
    point: np.ndarray = field(repr=False)  # the best that the run knew of, in the method's coordinates
    at_edge: bool = False  # whether tuning ended before it had tried both neighbours of this step size

    @property
    def errors(self) -> np.ndarray:
        return self.target.error(self.objectives)

    @property
    def to_target(self) -> Cost:
        """The cost of the first measurement within the tolerance; infinite if there is none."""
        within = np.flatnonzero(self.errors <= self.target.tol)
        return Cost(*(part[within[0]].item() for part in self.costs)) if within.size else Cost()

    def late_error(self, share: float = 0.25) -> float:
        """The mean error over the last part of the run."""
        late = self.errors[self.costs.steps >= (1 - share) * self.costs.steps[-1]]
        return math.inf if self.stopped_by == driver.DIVERGED else float(late.mean())

    @property
    def score(self) -> tuple[float, float]:
        """Lower is better: the rounds to the target, and failing that the error in the end."""
        return self.to_target.rounds, self.late_error()


def trace(
    make_run: Callable[[], Run],
    method: Method[Any],
    target: Target,
    max_rounds: int,
    *,
    certify: bool = False,
    measure: Measure | None = None,
    resolution: float = 40,
) -> Trace:
    """Run until the target is met, counting only the steps' messages, as papers do. With `certify`, run as a fit does:
    until the method's own checks prove it, and counting those and the set-up too.

    Measurements lie 1 / `resolution` of the steps so far apart. Every process must make the same call.
    """
    started, run = time.perf_counter(), make_run()
    progress, ledger = driver.begin(run, method), run.network.ledger
    side, gradients = replace(run, network=Network(run.network.engine)), GradientCount(method, run.problem)
    gradients.watch(run.problem)
    gradients.watch(getattr(getattr(progress.state, "centring", None), "problem", None))
    if not certify:
        progress.next_check, ledger.rounds, ledger.spent = sys.maxsize, 0, {}
    rows: list[tuple[float, ...]] = []
    spent, due, sane_at, ending = time.perf_counter() - started, 1, 0, None
    with gradients.paused():
        first = objective_at(side, run.problem.start)

    def record(objective: float) -> None:
        rows.append((objective, progress.steps, ledger.rounds, ledger.bytes_per_link, spent, gradients.passes))

    def watch(_: Run, progress: driver.Progress) -> bool:
        nonlocal started, spent, due, sane_at, ending
        if progress.steps < due:
            return False
        spent += time.perf_counter() - started
        with gradients.paused():
            objective = measure(side, progress.state) if measure else _objective(side, method, progress)
        record(objective)
        due = progress.steps + max(1, int(progress.steps / resolution))
        sane_at = progress.steps if objective <= BLOWN * (abs(first) + target.scale) else sane_at
        if not objective < math.inf or progress.steps > 2 * sane_at + 200:  # a guard has had time to act
            ending = driver.DIVERGED
        elif not certify and target.error(objective) <= target.tol:
            ending = REACHED
        started = time.perf_counter()
        return ending is not None

    started = time.perf_counter()
    driver.solve(run, method, progress, max_rounds, watch)
    spent += time.perf_counter() - started
    if progress.converged and certify:
        record(progress.objective)
    elif sane_at < rows[-1][1]:
        ending = driver.DIVERGED
    objectives, *costs = np.array(rows).T
    counts = run.network.final_counts()
    total, stopped_by = Cost(progress.steps, *counts[:2], spent, gradients.passes), ending or str(progress.stopped_by)
    converged = progress.converged and ending is None
    return Trace(
        method, run.seed, target, first, objectives, Cost(*costs), total, stopped_by, converged, progress.point
    )


def tune(attempt: Callable[[float, int], Trace], trials: int, max_rounds: int, spare: int = 0) -> Trace:
    """The best of `trials` calls of `attempt(factor, max_rounds)`, each at the power of two nearest the best so far.

    While the best lies at the edge of what was tried, up to `spare` more trials follow. A trial is cut short once it
    has taken more rounds than the best.
    """
    tried = {0: attempt(1.0, max_rounds)}
    while True:
        best = min(tried, key=lambda power: tried[power].score)
        tried[best].at_edge = not {best - 1, best + 1} <= tried.keys()
        if len(tried) >= trials + spare * tried[best].at_edge:
            return tried[best]
        nearby = sorted(range(best + trials, best - trials - 1, -1), key=lambda power: abs(power - best))
        if tried[best].stopped_by == driver.DIVERGED:
            nearby = [min(tried) - 2]
        power = next(power for power in nearby if power not in tried)
        enough = tried[best].total.rounds if tried[best].to_target.rounds < math.inf else max_rounds
        tried[power] = attempt(2.0**power, min(max_rounds, int(1.05 * enough)))


def scaled(method: Method[Any], factor: float) -> Method[Any]:
    """A `TunableMethod` with its step multiplied."""
    return replace(method, step_factor=factor * method.step_factor)  # type: ignore[attr-defined, call-arg]


def median_trace(traces: Sequence[Trace]) -> Trace:
    """The middle run by score; of two, the worse."""
    return sorted(traces, key=lambda trace: trace.score)[len(traces) // 2]


def _objective(side: Run, method: Method[Any], progress: driver.Progress) -> float:
    """At the point that the method would return now."""
    if not method.schedules_checks:
        return objective_at(side, method.candidate(side, progress.state).point)
    known = np.array([progress.objective]) if side.network.is_coordinator else None
    return float(side.network.share(known, 1, "measurement")[0])
