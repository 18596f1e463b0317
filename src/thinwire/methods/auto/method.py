"""The nodes' side of `auto`: evaluate, send the rounded change of the gradient, follow the coordinator's order."""

from dataclasses import dataclass, field, replace

import numpy as np

from thinwire.compression.integers import pack_scale
from thinwire.methods.auto.costs import can_pool_hessian
from thinwire.methods.auto.order import (
    ACCEPT,
    ANCHOR,
    BEST,
    CHECK,
    HESSIAN,
    NARROW,
    RESTING_ERROR,
    SHORT,
    STAY,
    STUCK,
    Order,
)
from thinwire.methods.auto.planner import Planner
from thinwire.methods.auto.reading import Reading
from thinwire.methods.base import Method, Report
from thinwire.problem import hessians
from thinwire.problem.evaluation import Evaluation
from thinwire.problem.linear import LinearProblem
from thinwire.problem.rows import Keep, Submatrix
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.run import Run
from thinwire.protocols.tracked import Precision, Runs, TrackedSum

FIRST_PRECISION = 2e-3  # of the first gradient, relative to its typical entry
RESTART_PRECISION = 3e-4  # relative to the largest change of the gradient since the last solution


@dataclass
class Solved:
    point: np.ndarray
    tracked: TrackedSum


@dataclass
class AutoState:
    base: np.ndarray  # the last accepted point, on its grid: constraints are applied to a copy
    trial: np.ndarray
    active: np.ndarray
    precision: float
    tracked: TrackedSum
    anchors: np.ndarray  # kinked losses: each local row's multiplier
    sharpness: float
    planner: Planner | None  # the coordinator's part
    earlier: Solved | None = None  # on a path: the end of the last solve
    is_narrow: bool = False  # whether the next evaluation skips the coordinates that are not active
    owes_hessian: bool = False
    resting: tuple[np.ndarray, Runs] | None = field(default=None, compare=False)
    narrow: Submatrix | None = field(default=None, compare=False)
    candidate: Candidate | None = field(default=None, compare=False)  # for the check that the last step asked for


@dataclass(frozen=True)
class Auto(Method[AutoState]):
    """Needs no setting. Kinked losses are solved by the method of multipliers, which stay on their rows' nodes."""

    name = "auto"
    network_kind = "any"
    needs = "gradient"
    default_max_rounds = 20_000
    schedules_checks = True

    def start(self, run: Run, point: np.ndarray) -> AutoState:
        problem, network = run.problem, run.network
        precision = pack_scale(problem.gradient_scale * FIRST_PRECISION / network.nodes**0.5)[1]
        active = (point != 0) | (problem.penalty.thresholds(point.shape) == 0)
        anchors = np.zeros(problem.rows.starts[-1] if isinstance(problem, LinearProblem) and problem.is_kinked else 0)
        planner = Planner.at(point) if network.is_coordinator else None
        tracked = TrackedSum.empty(network, problem.size)
        return AutoState(point, point, active, precision, tracked, anchors, pack_scale(problem.curvature)[1], planner)

    def restart(self, run: Run, state: AutoState, point: np.ndarray) -> AutoState:
        """Keeps the multipliers and the pairs. Both ends of each link carry the tracked gradients on, as far as the
        point was carried on from the last two solutions, and the first rounding suits the length of that move."""
        fresh, move, tracked = self.start(run, point), point - state.base, state.tracked.copy()
        if state.earlier is not None and (last_move := state.base - state.earlier.point).any():
            j = np.abs(last_move).argmax()
            tracked.extrapolate(state.earlier.tracked, np.clip(move[j] / last_move[j], 0, 2) * (point != 0))
        if move.any():
            wanted = RESTART_PRECISION * run.problem.curvature * np.abs(move).max() / run.network.nodes**0.5
            fresh.precision = pack_scale(min(max(wanted, 1e-5 * fresh.precision), fresh.precision))[1]
        if fresh.planner is not None and state.planner is not None:
            fresh.planner.pairs = state.planner.pairs
        fresh.active |= state.active
        return replace(fresh, tracked=tracked, anchors=state.anchors, earlier=Solved(state.base, state.tracked))

    def step(self, run: Run, state: AutoState) -> Report:
        problem, network = run.problem, run.network
        x = problem.penalty.project(state.trial)
        state.candidate = None  # frees its memory first
        (scalars, found), (coarse, runs) = _evaluate(run, state, x), _resting(run, state)
        precision = Precision(np.maximum(coarse, state.precision), runs.first if state.is_narrow else runs)
        totals = state.tracked.update(network, found.gradients, scalars, precision, "updates")
        evaluation, message, objective = None if state.is_narrow else found, None, 0.0
        if totals is not None and state.planner is not None:
            order = state.planner.plan(run, _reading(run, state, x, *totals, coarse, found))
            if state.tracked.needs_reset(problem.gradient_scale):
                order.flags &= ~NARROW
            message = order.encode(state.trial if order.flags & ACCEPT else state.base, state.active)
            objective = state.planner.best_objective
        message = state.tracked.reply(run, message, "updates")
        with network.reading(0):
            order = Order.decode(message, state.base, state.trial, state.active)

        flags = order.flags
        if flags & ACCEPT:
            state.base = state.trial
        if flags & ANCHOR and problem.is_kinked:
            state.anchors = found.duals.copy()
        if flags & STAY:
            state.sharpness = order.sharpness
        if order.active is not state.active:
            state.resting = state.narrow = None
        state.trial, state.active, state.precision = order.point, order.active, order.precision
        state.is_narrow = bool(flags & NARROW and order.active.any())
        state.owes_hessian = bool(flags & HESSIAN)
        if flags & CHECK:
            point, evaluation = (problem.penalty.project(state.trial), None) if flags & SHORT else (x, evaluation)
            coarse = _resting(run, state)[0]
            state.candidate = Candidate(
                point, None, evaluation, state.tracked, coarse, None, order.objective or None, True
            )
        multipliers = found.duals if problem.is_kinked else None
        return Report(objective, x, bool(flags & BEST), bool(flags & CHECK), bool(flags & STUCK), multipliers)

    def candidate(self, run: Run, state: AutoState) -> Candidate:
        """The point to check, or else the last one accepted."""
        return state.candidate or Candidate(run.problem.penalty.project(state.base), tracked=state.tracked)

    def step_rounds(self, run: Run) -> int:
        return run.network.round_trip


def _evaluate(run: Run, state: AutoState, x: np.ndarray) -> tuple[np.ndarray, Evaluation]:
    """Each node's scalars, and the evaluation. The first scalar is the function being minimised, and the last the loss.

    Between them comes a kinked loss's linear part, or a Hessian that is owed.
    """
    problem, places = run.problem, state.active.nonzero()[0] if state.owes_hessian else np.zeros(0, np.int64)
    linear = problem.rowwise
    if can_pool_hessian(problem, run.network.nodes, len(places)):
        found = linear.evaluate(x, keep=Keep.CURVATURES)
        triangles = hessians.triangles(linear.rows, found.curvatures, places)
        return np.column_stack([found.losses, triangles, found.losses]), found
    if not problem.is_kinked:
        if state.is_narrow and linear is not None:
            state.narrow = state.narrow or linear.rows.submatrix(state.active)
        found = linear.evaluate_in(state.narrow, x) if state.is_narrow and linear else problem.evaluate_for_check(x)
        return found.losses[:, None], found
    found = linear.evaluate_smoothed(x, state.anchors, state.sharpness)
    smoothed, found.losses = found.losses, linear.unsmoothed_losses(found.predictions)
    parts = linear.rows.node_sums(found.duals * (found.predictions - linear.rows.targets))
    return np.column_stack([smoothed, parts, found.losses]), found


def _reading(
    run: Run,
    state: AutoState,
    x: np.ndarray,
    gradient: np.ndarray,
    sums: np.ndarray,
    coarse: np.ndarray,
    found: Evaluation,
) -> Reading:
    penalty, known = run.problem.penalty.value(x), state.active if state.is_narrow else coarse <= 4 * state.precision
    value, objective = float(sums[0]) + penalty, float(sums[-1]) + penalty
    mismatch = float(sums[-1] - sums[1]) if run.problem.is_kinked and value < np.inf else 0.0
    scales = state.precision, state.sharpness
    hessian = hessians.from_triangle(sums[1:-1]) if state.owes_hessian and len(sums) > 2 and value < np.inf else None
    own = run.problem.rowwise and found.curvatures[run.problem.rowwise.rows.node_rows[0]]
    return Reading(x, gradient, state.active, known, *scales, value, objective, mismatch, state.is_narrow, hessian, own)


def _resting(run: Run, state: AutoState) -> tuple[np.ndarray, Runs]:
    """Coarse steps that show resting coordinates to stay below their thresholds, or else 0; and the runs to code."""
    if state.resting is None:
        thresholds = run.problem.penalty.thresholds(state.active.shape)
        coarse = np.where(state.active, 0.0, thresholds) * (2 * RESTING_ERROR / max(run.network.nodes - 1, 1))
        state.resting = coarse, Runs.split(coarse == 0)
    return state.resting
