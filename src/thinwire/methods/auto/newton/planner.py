"""The coordinator's part of Newton's method: accept or shorten the last step, prove it, or take the next."""

import math
from dataclasses import dataclass

import numpy as np

from thinwire.certificate import newton_gap
from thinwire.certificate.check import predicted_gap
from thinwire.methods.auto.newton.messages import NewtonMessage, Next
from thinwire.methods.auto.newton.subproblem import newton_step
from thinwire.methods.auto.tuning import TUNING
from thinwire.methods.auto.working_set import Thresholds
from thinwire.problem.expansion import Expansion
from thinwire.protocols.run import Run
from thinwire.protocols.setup import can_pool


@dataclass
class NewtonPlanner:
    """What the coordinator remembers between rounds."""

    base: np.ndarray  # the best point so far
    objective: float = math.inf  # there
    slope: float = 0.0  # of the objective from there to the point being evaluated, if it is known
    promised: float = math.inf  # the decrease of the last Newton step
    direction: np.ndarray | None = None  # that step, unless it was lengthened
    longest_row: float = 0.0
    setbacks: int = 0  # rejected steps, failed checks and steps that gained nothing

    def open(self, run: Run, start: Expansion | None) -> NewtonMessage:
        """The first message: the minimum of the nodes' summed models, if there are any, and else the base."""
        problem, coordinates = run.problem.linear, _coordinates(run, self.base)
        message = NewtonMessage(self.base, coordinates, _precision(run, coordinates, 1.0))
        if start is None:
            if self.base is not problem.start:  # a warm start may be at the optimum already
                message.next = Next.EVALUATE_LAST
            return message
        start = start.moved(self.base)
        target = newton_step(problem, start, run.tol, start.hessian_error**2).target
        if not np.isfinite(target).all():
            return message
        message.point, message.coordinates, message.next = target, start.coordinates, Next.EVALUATE_LAST
        if problem.loss.self_concordance == 0 and not (run.summands and run.summands.depends_on_point):
            start = start.moved(target)
            self._prove(run, start, newton_step(problem, start, run.tol).target, message)
        if problem.loss.self_concordance == 0:
            message.precision = 0.0
        return message

    def plan(self, run: Run, last: NewtonMessage, at: Expansion, objective: float) -> NewtonMessage:
        """The answer to the expansion that the `last` message asked for, where the objective is this."""
        problem, message = run.problem.linear, NewtonMessage(last.point, last.coordinates, last.precision)
        if objective <= self.objective + TUNING.objective_noise * abs(objective) and objective < math.inf:
            message.accepted, gained = True, self.objective - objective
            self.base, self.objective = at.point, objective
            blur = TUNING.blur * last.precision * math.sqrt(len(at.coordinates) * run.network.nodes)
            target, decrease = newton_step(problem, at, run.tol, blur)
            if decrease <= run.tol * objective and self._prove(run, at, target, message):
                return message
            self._advance(run, at, target, decrease, gained, message)
        else:
            self._shorten(at.point, objective, message)
        is_lost = self.objective == math.inf or not np.isfinite(message.point).all()
        if is_lost or self.setbacks > TUNING.newton_setbacks or not can_pool(run.network, len(message.coordinates)):
            return NewtonMessage(np.zeros(problem.size), message.coordinates[:0], 0.0, Next.HAND_OVER, message.accepted)
        return message

    def _prove(self, run: Run, at: Expansion, target: np.ndarray, message: NewtonMessage) -> bool:
        """The point of the expansion must itself be within the tolerance, so that its Hessian serves the target."""
        problem = run.problem.linear
        found = newton_gap.bounds(problem, at, target, self.longest_row) if at.is_whole else None
        if found is None or not found.objective > problem.negligible:
            return False
        allowed = run.tol * found.objective
        is_near = max(at.value + problem.penalty.value(at.point), found.objective) - found.lower_bound <= allowed
        is_resolved = run.summands is None or found.resolution <= TUNING.inference_resolution
        if not (is_near and is_resolved and found.round_off <= TUNING.round_off_share * allowed):
            return False
        message.point, message.next = target, Next.PROVEN
        message.objective, message.lower_bound = found.objective, found.lower_bound
        return True

    def _advance(
        self, run: Run, at: Expansion, target: np.ndarray, decrease: float, gained: float, message: NewtonMessage
    ) -> None:
        problem, objective, move = run.problem.linear, self.objective, target - at.point
        self.slope = float(at.gradient @ move) + problem.penalty.value(target) - problem.penalty.value(at.point)
        length = self._length(run, move, gained)
        message.point = target if length == 1 else at.point + length * move
        self.direction, self.promised, self.slope = move if length == 1 else None, decrease, length * self.slope
        message.coordinates = _coordinates(run, message.point, at)
        message.precision = _precision(run, message.coordinates, decrease / (objective or 1))
        if decrease <= TUNING.maybe_last * math.sqrt(run.tol) * objective:
            message.next = Next.EVALUATE_LAST
        is_settled = decrease <= run.tol * objective and predicted_gap(run, at.point, at.gradient, objective) <= 1
        if is_settled or objective <= problem.negligible:
            message.next, self.setbacks = Next.CHECK, self.setbacks + TUNING.check_setbacks
        elif not gained > TUNING.objective_noise * objective:
            self.setbacks += 1

    def _length(self, run: Run, move: np.ndarray, gained: float) -> float:
        """Down an exponential tail, each step points the same way and gains more than it promised. Take several."""
        if self.direction is None or not run.problem.penalty.is_zero or not gained > TUNING.tail_gain * self.promised:
            return 1.0
        overlap, lengths = float(move @ self.direction), float(np.linalg.norm(move) * np.linalg.norm(self.direction))
        is_tail = overlap > TUNING.tail_cosine * max(lengths, float(self.direction @ self.direction))
        return TUNING.tail_steps if is_tail else 1.0

    def _shorten(self, point: np.ndarray, objective: float, message: NewtonMessage) -> None:
        """Go to the minimum of the parabola through the base and the rejected point."""
        (shortest, longest), rise = TUNING.backtracking, objective - self.objective - self.slope
        length = min(max(-self.slope / (2 * rise), shortest), longest) if self.slope < 0 < rise else longest
        message.point = self.base + length * (point - self.base)
        self.slope, self.direction, self.setbacks = length * self.slope, None, self.setbacks + 1


def _coordinates(run: Run, x: np.ndarray, at: Expansion | None = None) -> np.ndarray:
    """All, or in a large model the working set, with the coordinates that are near to joining it."""
    if len(x) <= TUNING.whole_hessian:
        return np.arange(len(x))
    ridge, rest = run.problem.penalty.split_ridge()
    gradient = np.zeros(len(x)) if at is None else TUNING.near_threshold * (at.gradient + ridge * at.point)
    thresholds = Thresholds(rest, len(x))
    working = thresholds.working_set(x, gradient, run.problem.curvature) | (not thresholds.is_separable)
    return np.flatnonzero(working if at is None else working | (at.point != 0))


def _precision(run: Run, coordinates: np.ndarray, decrease: float) -> float:
    """A large Hessian is rounded, and more finely as the relative decrease falls. Standard errors need it exact."""
    if len(coordinates) <= TUNING.small_hessian or run.summands:
        return 0.0
    finest, coarsest = TUNING.hessian_precision
    return run.problem.curvature * min(max(TUNING.hessian_share * decrease, finest), coarsest)
