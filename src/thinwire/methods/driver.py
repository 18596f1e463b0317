"""The only loop: it steps a method, schedules checks, keeps the history and decides when to stop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from thinwire.certificate.check import check
from thinwire.certificate.verdict import EXACT_FIT, GAP, PURPOSE, RESIDUAL, Verdict
from thinwire.methods import safeguards
from thinwire.methods.base import Method, Report, objective_at
from thinwire.methods.safeguards import Safeguards
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.run import Run
from thinwire.protocols.tracked import TrackedSum

ROUND_LIMIT, DIVERGED, STUCK, CALLBACK = "round limit", "divergence", "rounding errors", "callback"
INTERRUPTED = "an interruption"
LOOK_TRIPS = 8  # the most that a look at the scales of the columns, and a fresh start, take
CHECK_SHARE = 0.08  # of the bytes, rounds and time of the steps between two checks
CALL_WORK = 20_000  # the interpreter's part of a step, in entries read


@dataclass
class Progress:
    """All that the driver remembers. Only the coordinator has the history, and the objective at every step."""

    state: Any  # the method's
    point: np.ndarray  # the best so far
    tracked: TrackedSum | None  # the gradients that earlier checks have sent
    objective: float = math.inf
    lower_bound: float = -math.inf
    steps: int = 0
    next_check: int = 10
    stopped_by: str | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    safeguards: Safeguards = field(default_factory=Safeguards)
    multipliers: np.ndarray | None = None  # of a non-smooth loss, for each local row: part of the answer
    separation: np.ndarray | None = None  # that of the check that passed
    is_attained: bool = False  # likewise
    is_shared: bool = False  # likewise
    uploaded: tuple[Any, Any] | None = None  # see `Report`

    @property
    def users_objective(self) -> float:
        """`objective`, with the constant that solvers leave out."""
        return self.objective + self.safeguards.constant

    @property
    def converged(self) -> bool:
        return self.stopped_by in (GAP, RESIDUAL, EXACT_FIT)

    @property
    def gap(self) -> float | None:
        """A proven bound on (F - F*) / F, if there is one."""
        if self.lower_bound == -math.inf or self.stopped_by in (RESIDUAL, EXACT_FIT):
            return None
        if self.objective < 0:  # as under a user's penalty
            return max(0.0, self.lower_bound / self.objective - 1)
        return min(1.0, max(0.0, 1 - self.lower_bound / self.objective)) if self.objective else 0.0


Callback = Callable[[Run, Progress], bool | None]


class Supervisor(Protocol):
    """Saves, restores and interrupts the solves on a network. Every process makes the same calls."""

    def enter(self, run: Run, progress: Progress, max_rounds: int, method: Method[Any]) -> int:
        """Put back the saved progress and ledger of this solve, if there are any.

        Returns the round limit, which is higher if a solve that had ended must be checked again.
        """

    def pause(self, progress: Progress, near_limit: bool) -> bool:
        """Before each step; returns whether to stop. From the first pause `near_limit`, the limit shapes the run."""

    def suspend(self, progress: Progress) -> None:
        """A callback ends the solve, which could have gone on."""

    def leave(self, progress: Progress) -> None:
        """The solve is over."""


class _Limits(NamedTuple):
    """What a round limit leaves room for."""

    check: int  # the most rounds that one takes
    last_step: int  # the last round in which a step may begin
    unhurried: int  # the last in which the limit cannot yet change the run
    last_look: int  # likewise for a look at the columns' scales

    @classmethod
    def of(cls, run: Run, method: Method[Any], max_rounds: int) -> "_Limits":
        check, closing = (trips * run.network.round_trip for trips in safeguards.round_trips(run))
        ending = 0 if method.schedules_checks else 2 * check  # a last candidate, its check and a final point
        last_step = max_rounds - ending - closing - method.step_rounds(run)
        unhurried = (max_rounds if method.schedules_checks else last_step) - check - method.step_rounds(run)
        last_look = unhurried - LOOK_TRIPS * run.network.round_trip if safeguards.can_rescale(run) else 0
        return cls(check, last_step, unhurried, last_look)


def begin(run: Run, method: Method[Any], point: np.ndarray | None = None, earlier: Any = None) -> Progress:
    """The progress before the first step: from the problem's start, a point, or a point and an `earlier` state."""
    point = run.problem.start if point is None else run.problem.penalty.project(point)
    state = method.start(run, point) if earlier is None else method.restart(run, earlier, point)
    tracked = None if method.schedules_checks else TrackedSum.empty(run.network, len(point))
    return Progress(state, point, tracked, safeguards=Safeguards.of(run.problem))


def solve(
    run: Run, method: Method[Any], progress: Progress, max_rounds: int | None = None, callback: Callback | None = None
) -> Progress:
    """Step until a test is met, or the ledger would pass `max_rounds`.

    `callback` runs in every process after each step; it ends the run by returning True, which it must do in all.
    """
    network, ledger = run.network, run.network.ledger
    if max_rounds is None:
        max_rounds = ledger.rounds + method.default_max_rounds * (network.round_trip if method.schedules_checks else 1)
    supervisor: Supervisor | None = network.supervisor
    if supervisor is not None:
        max_rounds = supervisor.enter(run, progress, max_rounds, method)
        progress.safeguards.restore(run.problem.linear)
        if progress.stopped_by is not None:  # it had ended before the checkpoint
            return progress
    limits = cache(partial(_Limits.of, run, method, max_rounds))  # a fit that its first step proves needs none
    with np.errstate(all="ignore"):  # overflow shows as an infinite objective, which every method handles
        while progress.stopped_by is None:
            if (
                supervisor is not None
                and supervisor.pause(progress, ledger.rounds > limits().unhurried)
                and progress.steps
            ):
                progress.stopped_by = INTERRUPTED
                break
            if progress.steps and ledger.rounds > limits().last_step:
                progress.stopped_by = ROUND_LIMIT
                break
            report = method.step(run, progress.state)
            progress.steps += 1
            if report is not None and report.verdict is not None:
                _conclude(run, progress, Candidate(report.point), report.verdict)
                progress.uploaded = report.uploaded if progress.converged else None
            elif report is not None:
                _note(run, progress, report)
            if not method.schedules_checks:
                if progress.steps >= progress.next_check and ledger.rounds + limits().check <= limits().last_step:
                    _check_and_schedule(run, method, progress)
            elif report is not None and report.wants_check and ledger.rounds + limits().check <= max_rounds:
                _check(run, progress, method.candidate(run, progress.state), noted=True)
            guards, is_stuck = progress.safeguards, report is not None and report.is_stuck
            is_due = is_stuck or (method.schedules_checks and progress.steps >= guards.next_look)
            if is_due and ledger.rounds < limits().last_look and progress.stopped_by is None and guards.restart is None:
                guards.rescale(run, Candidate(progress.point, progress.multipliers), progress.steps)
            if progress.stopped_by is None and (is_stuck or progress.steps % safeguards.FIRST_LOOK == 0):
                safeguards.check_hazards(run, progress.point)
            if guards.restart is not None:
                _start_afresh(run, method, progress)
            elif is_stuck:
                progress.stopped_by = progress.stopped_by or STUCK
            if callback is not None and callback(run, progress) and progress.stopped_by is None:
                if supervisor is not None:
                    supervisor.suspend(progress)
                progress.stopped_by = CALLBACK
        _finish(run, method, progress)
        if not progress.converged and progress.safeguards.conclude(run, progress.point, progress.objective):
            progress.lower_bound = -math.inf
    if supervisor is not None:
        supervisor.leave(progress)
    return progress


def _start_afresh(run: Run, method: Method[Any], progress: Progress) -> None:
    """The problem has changed under the method, so nothing that it or the checks have learnt holds."""
    fresh, progress.safeguards.restart = begin(run, method, progress.safeguards.restart), None
    progress.state, progress.point, progress.tracked = fresh.state, fresh.point, fresh.tracked
    progress.objective, progress.lower_bound = objective_at(run, fresh.point, "adaptation"), -math.inf


def _note(run: Run, progress: Progress, report: Report) -> None:
    if report.multipliers is not None:
        progress.multipliers = report.multipliers
    if report.objective < progress.objective if report.is_best is None else report.is_best:
        progress.point, progress.objective = report.point, report.objective
    if run.network.is_coordinator and math.isfinite(report.objective):
        ledger = run.network.ledger
        objective = float(report.objective) + progress.safeguards.constant
        progress.history.append(
            {"round": ledger.rounds, "bytes_per_link": ledger.bytes_per_link, "objective": objective}
        )


def _check(run: Run, progress: Progress, candidate: Candidate, noted: bool = False) -> Verdict:
    tracked = progress.tracked if candidate.tracked is None else candidate.tracked
    assert tracked is not None
    return _conclude(run, progress, candidate, check(run, candidate, progress.lower_bound, tracked), noted)


def _conclude(run: Run, progress: Progress, candidate: Candidate, verdict: Verdict, noted: bool = False) -> Verdict:
    """Review a verdict, and take it over."""
    if verdict.passed:
        verdict = progress.safeguards.review(run, candidate, verdict, progress.steps)
    progress.lower_bound, progress.separation = verdict.lower_bound, verdict.separation if verdict.passed else None
    # A point that passes is returned, even if a less sparse one was lower by a rounding error.
    is_best = True if verdict.passed else (False if noted else None)
    _note(run, progress, Report(verdict.objective, candidate.point, is_best, multipliers=candidate.duals))
    if verdict.passed or verdict.objective == math.inf:
        progress.stopped_by, progress.is_attained = verdict.passed or DIVERGED, verdict.is_attained
        progress.is_shared = verdict.is_shared
    return verdict


def _check_and_schedule(run: Run, method: Method[Any], progress: Progress) -> None:
    """Check, then space the next check by what this one cost, and further apart as the run goes on."""
    network, problem, ledger = run.network, run.problem, run.network.ledger
    rounds, spent = ledger.rounds, ledger.bytes_by_purpose.get(PURPOSE, 0)
    _check(run, progress, method.candidate(run, progress.state))
    if progress.stopped_by or progress.safeguards.restart is not None:
        return
    spacing = None
    if network.is_coordinator:
        purposes, call = ledger.bytes_by_purpose, CALL_WORK / network.nodes
        stepping = sum(purposes.values()) - purposes[PURPOSE] - purposes.get("setup", 0)
        work, stepping_work = problem.work(), method.step_work(run, progress.state) + call
        in_steps = max(
            (purposes[PURPOSE] - spent) * progress.steps / max(stepping, 1),
            (ledger.rounds - rounds + 1) / method.exchanges,
            8 * work / stepping_work,
        )
        # On tiny problems a check is mostly the interpreter's time, which must not make a run much longer.
        for_interpreter = min((8 * work + 20 * call) / stepping_work / CHECK_SHARE, progress.steps)
        spacing = np.array([max(in_steps / CHECK_SHARE, for_interpreter, progress.steps / 10)])
    progress.next_check = progress.steps + int(np.nan_to_num(network.share(spacing, 1, PURPOSE)[0]))


def _finish(run: Run, method: Method[Any], progress: Progress) -> None:
    """Judge the point that the run ends with, and tell every process its objective."""
    if method.schedules_checks and progress.converged:  # the check has told them
        return
    if method.schedules_checks:
        own = np.array([progress.objective]) if run.network.is_coordinator else None
        progress.objective = float(run.network.announce(own, 1)[0])
        return
    if progress.stopped_by in (ROUND_LIMIT, CALLBACK, INTERRUPTED):
        _check(run, progress, method.candidate(run, progress.state))
    if progress.safeguards.restart is not None:
        _start_afresh(run, method, progress)
        return
    point = method.final_point(run, progress.state)
    if point is None and progress.stopped_by == DIVERGED and progress.objective == math.inf:
        point = progress.point
    if point is not None:
        ended = ROUND_LIMIT if progress.converged else progress.stopped_by
        progress.objective, progress.stopped_by = math.inf, ended
        _check(run, progress, Candidate(point))
        if progress.safeguards.restart is not None:
            _start_afresh(run, method, progress)
