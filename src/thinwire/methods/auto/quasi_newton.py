"""A quasi-Newton round at every node: evaluate, send the rounded change of the gradient, follow the step message."""

from dataclasses import dataclass, field

import numpy as np

from thinwire.compression.integers import pack_scale
from thinwire.methods.auto.messages import Action, Check, PooledEvaluation, StepMessage
from thinwire.methods.auto.planner import Planner
from thinwire.methods.auto.tuning import TUNING
from thinwire.methods.base import Method, Report
from thinwire.problem.evaluation import Evaluation
from thinwire.problem.rows import Submatrix
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.run import Run
from thinwire.protocols.tracked import Precision, Runs, TrackedSum


@dataclass
class QuasiNewtonState:
    """What a process remembers between rounds. The last three fields are caches."""

    base: np.ndarray  # the last accepted point
    message: StepMessage  # the last one, which says what to evaluate
    tracked: TrackedSum  # the gradients as both ends of each link know them
    multipliers: np.ndarray  # of a non-smooth loss, for each local row
    planner: Planner | None  # the coordinator's part
    coarse: Precision | None = field(default=None, compare=False)
    submatrix: Submatrix | None = field(default=None, compare=False)
    candidate: Candidate | None = field(default=None, compare=False)


@dataclass(frozen=True)
class QuasiNewton(Method[QuasiNewtonState]):
    """Proximal quasi-Newton steps from rounded differences of gradients.

    Non-smooth losses are solved by the method of multipliers, which stay on their rows' nodes.
    """

    name = "quasi-newton"
    schedules_checks = True

    def start(self, run: Run, point: np.ndarray) -> QuasiNewtonState:
        problem, network = run.problem, run.network
        precision = pack_scale(problem.gradient_scale * TUNING.first_precision / network.nodes**0.5)[1]
        active = (point != 0) | (problem.penalty.thresholds(point.shape) == 0)
        message = StepMessage(point, active, precision, pack_scale(problem.curvature)[1])
        multipliers = np.zeros(problem.rowwise.rows.starts[-1] if problem.is_piecewise_linear else 0)
        planner = Planner.at(point) if network.is_coordinator else None
        tracked = TrackedSum.empty(network, problem.size)
        tracked.expect(problem.gradient_scale)
        return QuasiNewtonState(point, message, tracked, multipliers, planner)

    def restart(self, run: Run, state: QuasiNewtonState, point: np.ndarray) -> QuasiNewtonState:
        """Keeps the tracked gradients, the multipliers and the secant pairs. The first rounding suits the move."""
        fresh = self.start(run, point)
        fresh.tracked, fresh.multipliers, first = state.tracked.copy(), state.multipliers, fresh.message
        first.active |= state.message.active
        if move := np.abs(point - state.base).max():
            fresh.tracked.expect(2 * run.problem.curvature * float(np.linalg.norm(point - state.base)))
            wanted = TUNING.restart_precision * run.problem.curvature * move / run.network.nodes**0.5
            first.precision = pack_scale(min(max(wanted, TUNING.finest_restart * first.precision), first.precision))[1]
        if fresh.planner is not None and state.planner is not None:
            fresh.planner.pairs = state.planner.pairs
        return fresh

    def step(self, run: Run, state: QuasiNewtonState) -> Report:
        problem, last, encoded, objective, move = run.problem, state.message, None, 0.0, 0.0
        x, state.candidate = problem.penalty.project(last.point), None  # frees its memory first
        scalars, evaluation = _evaluate(run, state, x)
        coarse, runs = _coarse_precision(run, state)
        is_partial = last.action == Action.STEP_IN_SUBMATRIX
        precision = Precision(np.maximum(coarse, last.precision), runs.first if is_partial else runs)
        totals = state.tracked.update(run.network, evaluation.gradients, scalars, precision, "updates")
        if totals is not None and state.planner is not None:
            back = state.planner.acceptance.predicted_decrease**0.5
            message = state.planner.plan(run, last, _pool(run, state, x, evaluation, *totals))
            if message.action == Action.STEP_IN_SUBMATRIX and state.tracked.needs_reset(problem.gradient_scale):
                message.action = Action.STEP  # after a reset, every gradient must be sent again
            encoded, objective = message.encode(state.base, last), state.planner.acceptance.best_objective
            move = state.planner.move(message, back)
        encoded = state.tracked.reply(run, encoded, "updates", move)
        with run.network.reading(0):
            message = StepMessage.decode(encoded, state.base, last)
        _follow(run, state, message, x, None if is_partial else evaluation)
        multipliers, is_stuck = (
            evaluation.duals if problem.is_piecewise_linear else None,
            message.check == Check.GIVE_UP,
        )
        return Report(objective, x, message.is_best, state.candidate is not None, is_stuck, multipliers)

    def candidate(self, run: Run, state: QuasiNewtonState) -> Candidate:
        """The point to check, or else the last one accepted."""
        return state.candidate or Candidate(run.problem.penalty.project(state.base), tracked=state.tracked)


def _evaluate(run: Run, state: QuasiNewtonState, x: np.ndarray) -> tuple[np.ndarray, Evaluation]:
    """Each local node's scalars, and the evaluation.

    The first scalar is the function being minimised, and the last is the loss. Between them comes the linear part of
    a non-smooth loss.
    """
    problem, linear, message = run.problem, run.problem.linear, state.message
    if problem.is_piecewise_linear:
        found = linear.evaluate_smoothed(x, state.multipliers, message.penalty_parameter)
        smoothed, found.losses = found.losses, linear.unsmoothed_losses(found.predictions)
        parts = linear.rows.node_sums(found.duals * (found.predictions - linear.rows.targets))
        return np.column_stack([smoothed, parts, found.losses]), found
    if message.action == Action.STEP_IN_SUBMATRIX and linear is not None and message.active.any():
        state.submatrix = state.submatrix or linear.rows.submatrix(message.active)
        found = linear.evaluate_in(state.submatrix, x)
    else:
        found = problem.evaluate_for_check(x)
    return found.losses[:, None], found


def _coarse_precision(run: Run, state: QuasiNewtonState) -> Precision:
    """Steps that suffice to show that inactive gradients stay below their thresholds; 0 in the active set."""
    if state.coarse is None:
        active, share = state.message.active, 2 * TUNING.inactive_error / max(run.network.nodes - 1, 1)
        steps = np.where(active, 0.0, run.problem.penalty.thresholds(active.shape)) * share
        state.coarse = Precision(steps, Runs.split(steps == 0))
    return state.coarse


def _pool(
    run: Run, state: QuasiNewtonState, x: np.ndarray, own: Evaluation, gradient: np.ndarray, sums: np.ndarray
) -> PooledEvaluation:
    """What the sums of `_evaluate`'s gradients and scalars tell the coordinator."""
    problem, last, penalty = run.problem, state.message, run.problem.penalty.value(x)
    new = PooledEvaluation(x, gradient, last.active, float(sums[0]) + penalty, float(sums[-1]) + penalty)
    if last.action != Action.STEP_IN_SUBMATRIX:
        new.is_fine = _coarse_precision(run, state).steps <= TUNING.fine_ratio * last.precision
    if problem.linear is not None:
        new.curvatures = problem.linear.first_curvatures(own)
    if new.value < np.inf and problem.is_piecewise_linear:
        new.multiplier_gap = float(sums[-1] - sums[1])
    return new


def _follow(
    run: Run, state: QuasiNewtonState, message: StepMessage, x: np.ndarray, evaluation: Evaluation | None
) -> None:
    """Take the answer to the `evaluation` at x."""
    if message.accepted:
        state.base = state.message.point
    if message.action == Action.UPDATE_MULTIPLIERS and run.problem.is_piecewise_linear and evaluation is not None:
        state.multipliers = evaluation.duals.copy()
    if message.active is not state.message.active:
        state.coarse = state.submatrix = None
    state.message = message
    if message.check == Check.ONE_ROUND:
        x, evaluation = run.problem.penalty.project(message.point), None
    if message.check in (Check.FULL, Check.ONE_ROUND):
        coarse = _coarse_precision(run, state).steps
        state.candidate = Candidate(x, None, evaluation, state.tracked, coarse, None, message.objective, True)
