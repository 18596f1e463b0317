"""What every node does in a round of Newton's method: send its loss, gradient and Hessian, and take the next point."""

from dataclasses import dataclass, field

import numpy as np

from thinwire._utils.errors import MessageError
from thinwire.certificate.rounding import check_scaling, scaling_checksum
from thinwire.certificate.verdict import GAP, Verdict
from thinwire.methods.auto.newton.messages import NewtonMessage, Next
from thinwire.methods.auto.newton.planner import NewtonPlanner
from thinwire.methods.base import Method, Report
from thinwire.problem.evaluation import Evaluation
from thinwire.problem.expansion import Expansion, round_off
from thinwire.problem.hessians import from_triangle, triangle
from thinwire.problem.linear import LinearProblem
from thinwire.problem.rows import Keep
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.run import Run
from thinwire.protocols.setup import can_pool
from thinwire.protocols.tracked import Precision, TrackedSum

PURPOSE = "updates"
SCALARS = ("loss", "rows", "is sparse", "loss at the start", "bound on a row, to a power", "checksum of the scaling")
POWER = 8  # a maximum is no sum, but the root of a sum of high powers bounds it


@dataclass
class NewtonState:
    """What a process remembers between rounds."""

    base: np.ndarray  # the best point so far
    planner: NewtonPlanner | None  # the coordinator's part
    from_local_fits: bool  # whether the first point may come from the set-up's expansion
    message: NewtonMessage | None = None  # the last one
    steps: int = 0
    hessians: TrackedSum | None = None  # where they are rounded, as both ends of each link know them
    candidate: Candidate | None = field(default=None, compare=False)

    @property
    def has_given_up(self) -> bool:
        return self.message is not None and self.message.next == Next.HAND_OVER


@dataclass(frozen=True)
class Newton(Method[NewtonState]):
    """Damped proximal Newton steps on pooled Hessians, for a loss with a `self_concordance`."""

    name = "newton"
    schedules_checks = True

    def start(self, run: Run, point: np.ndarray) -> NewtonState:
        planner = NewtonPlanner(point) if run.network.is_coordinator else None
        return NewtonState(point, planner, point is run.problem.start)

    def restart(self, run: Run, state: NewtonState, point: np.ndarray) -> NewtonState:
        fresh = self.start(run, point)
        if fresh.planner is not None and state.planner is not None:
            fresh.planner.quadratic = state.planner.quadratic
        return fresh

    def step(self, run: Run, state: NewtonState) -> Report:
        problem, planner, state.candidate = run.problem.linear, state.planner, None
        if state.message is None:
            start = first = None
            if planner is not None:
                start = problem.expansion if state.from_local_fits else planner.quadratic
                first = planner.open(run, start)
            if _tell(run, state, first).next == Next.PROVEN:
                return _proven(run, state, start, None, True)
        last, reply, at, objective = state.message, None, None, 0.0
        assert last is not None
        x = problem.penalty.project(last.point)
        found = problem.evaluate(x, keep=Keep.CURVATURES)
        pooled = _upload(run, state, x, found)
        totals = None
        if run.summands and last.next == Next.EVALUATE_LAST:
            run.network.describe(*run.summands.sizes.items())
            totals = run.network.sum(run.summands.at(x), "inference")
        if pooled is not None and planner is not None:
            at, objective = pooled, pooled.value + problem.penalty.value(x)
            reply = planner.plan(run, last, at, objective)
        message, state.steps = _tell(run, state, reply), state.steps + 1
        if message.accepted:
            state.base = x
        if message.next == Next.PROVEN:
            return _proven(run, state, at, totals, last.next == Next.EVALUATE_LAST)
        if message.next == Next.CHECK:
            state.candidate = Candidate(x, None, found, TrackedSum.empty(run.network, len(x)), has_small_residual=True)
        return Report(objective, x, message.accepted, state.candidate is not None)

    def candidate(self, run: Run, state: NewtonState) -> Candidate:
        """The point to check, or else the best one."""
        return state.candidate or Candidate(state.base, tracked=TrackedSum.empty(run.network, len(state.base)))


def _tell(run: Run, state: NewtonState, message: NewtonMessage | None) -> NewtonMessage:
    """Broadcast the coordinator's message."""
    network, last = run.network, state.message
    encoded = network.broadcast(None if message is None else message.encode(), PURPOSE)
    with network.reading(0):
        message = state.message = NewtonMessage.decode(encoded, run.problem.size)
        if not can_pool(network, len(message.coordinates)):
            raise MessageError("it asks for too large a Hessian")
    if last is None or not message.accepted or not np.array_equal(last.coordinates, message.coordinates):
        state.hessians = None  # after a rejected step too, whose Hessian may have been huge
    return message


def _upload(run: Run, state: NewtonState, x: np.ndarray, found: Evaluation) -> Expansion | None:
    """Sum the nodes' expansions at x. The first upload also has what the proof and the damping need to begin."""
    problem, network, message, planner = run.problem.linear, run.network, state.message, state.planner
    assert message is not None
    rows, coordinates, nodes = problem.rows, message.coordinates, range(len(network.local))
    coordinates = coordinates[:0] if message.next == Next.EVALUATE_GRADIENT else coordinates
    columns = [found.losses, np.diff(rows.starts), [not rows.is_dense(node) for node in nodes]]
    if not state.steps:
        at_base = found.losses if np.array_equal(x, state.base) else problem.evaluate(state.base).losses
        columns += [at_base, _longest_rows(problem) ** POWER, [scaling_checksum(problem)] * len(nodes)]
    scalars = np.column_stack([*columns, found.gradients])
    triangles = np.array(
        [triangle(problem.hessian(found, node, coordinates)) if len(coordinates) else [] for node in nodes]
    )
    named = [(name, 1) for name in SCALARS[: len(columns)]]
    network.describe(("Hessian in scaled columns", triangles.shape[1]), *named, ("gradient", problem.size))
    sums, rounding = None, 0.0
    if message.precision:
        precision = Precision.even(triangles.shape[1], message.precision)
        state.hessians = state.hessians or TrackedSum.empty(network, triangles.shape[1])
        sums = state.hessians.update(network, triangles, scalars, precision, PURPOSE)
        rounding = float(np.max(state.hessians.error(network, precision), initial=0))
    elif (totals := network.sum(np.hstack([triangles, scalars]), PURPOSE)) is not None:
        sums = totals[: triangles.shape[1]], totals[triangles.shape[1] :]
    if sums is None or planner is None:
        return None
    hessian, (loss, count, is_sparse, *first), gradient = from_triangle(sums[0]), *np.split(sums[1], [len(columns)])
    if first:
        planner.objective = float(np.nan_to_num(first[0], nan=np.inf)) + problem.penalty.value(state.base)
        planner.longest_row = float(first[1]) ** (1 / POWER)
        planner.rows = max(float(count), problem.pooled.weight)
        check_scaling(problem, network.nodes, first[2])
    if not (np.isfinite(sums[0]).all() and np.isfinite(sums[1]).all()):
        loss, count = np.inf, 0
    share, sizes = round_off(count), problem.column_sizes(bool(is_sparse))
    sized = np.maximum(np.abs(hessian.diagonal()), problem.curvature * sizes[coordinates] ** 2)
    errors = share * abs(loss), share * problem.gradient_scale * sizes, np.sqrt(share * sized + rounding)
    return Expansion(x, float(loss), gradient, hessian, coordinates, *errors)


def _longest_rows(problem: LinearProblem) -> np.ndarray:
    """A bound on the length of each local node's rows, as a power of two, so that it describes no row."""
    rows = problem.rows
    if problem.loss.self_concordance == 0:
        return np.zeros(len(rows.shards))
    return np.ldexp(1.0, np.frexp(problem.longest_rows())[1])


def _proven(run: Run, state: NewtonState, at: Expansion | None, totals: np.ndarray | None, has_sums: bool) -> Report:
    """The last step is taken without an upload. The sums from just before it serve for standard errors."""
    message = state.message
    assert message is not None
    state.base = run.problem.penalty.project(message.point)
    verdict = Verdict(message.objective, message.lower_bound, GAP, is_attained=True)
    uploaded = None
    if run.summands and has_sums:
        uploaded = totals, at and state.planner and state.planner.final_hessian(run, at, state.base)
    return Report(message.objective, state.base, verdict=verdict, uploaded=uploaded)
