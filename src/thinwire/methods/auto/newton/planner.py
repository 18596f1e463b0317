"""The coordinator's part of Newton's method: accept or shorten the last step, prove it, or take the next."""

import math
from dataclasses import dataclass, replace

import numpy as np

from thinwire.certificate import newton_gap
from thinwire.certificate.check import predicted_gap
from thinwire.methods.auto.newton.messages import NewtonMessage, Next
from thinwire.methods.auto.newton.subproblem import NewtonStep, continued, newton_step
from thinwire.methods.auto.tuning import TUNING
from thinwire.methods.auto.working_set import Thresholds
from thinwire.problem.expansion import Expansion
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.run import Run
from thinwire.protocols.setup import can_pool


@dataclass
class NewtonPlanner:
    """What the coordinator remembers between rounds."""

    base: np.ndarray  # the best point so far
    objective: float = math.inf  # there
    slope: float = 0.0  # of the objective from there to the point being evaluated, if it is known
    last: Expansion | None = None  # at the base, once one has been accepted
    plain: np.ndarray | None = None  # Newton's own step from there, unless a leap or a shorter one was taken
    quadratic: Expansion | None = None  # of a squared loss, which holds for the next penalty of a path too
    longest_row: float = 0.0
    rows: float = 0.0  # or their weight, if that is more
    is_rounding: bool = True  # large Hessians, until a step has gone where that hides the curvature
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
        is_quadratic = problem.loss.self_concordance == 0 and not (run.summands and run.summands.depends_on_point)
        if is_quadratic and not self._prove(run, start := start.moved(target), target, message):
            self._prove(run, start, newton_step(problem, start, run.tol).target, message)  # without the blur
        return message

    def plan(self, run: Run, last: NewtonMessage, at: Expansion, objective: float) -> NewtonMessage:
        """The answer to the expansion that the `last` message asked for, where the objective is this."""
        problem, message = run.problem.linear, NewtonMessage(last.point, last.coordinates, last.precision)
        at = self._with_last_hessian(run, at) if last.next == Next.EVALUATE_GRADIENT else at
        if objective <= self.objective + TUNING.objective_noise * abs(objective) and objective < math.inf:
            message.accepted, gained = True, self.objective - objective
            self.base, self.objective, self.quadratic = at.point, objective, None
            blur = TUNING.blur * last.precision * math.sqrt(len(at.coordinates) * run.network.nodes)
            step = newton_step(problem, at, run.tol, blur)
            may_be_last = step.decrease <= _last_decrease(run) * objective
            if may_be_last and self._prove(run, at, step.target, message):
                return message
            self._advance(run, at, step, blur, gained, message)
            self.last = at
        else:
            self._shorten(problem, at, objective, message)
        is_lost = self.objective == math.inf or not np.isfinite(message.point).all()
        if is_lost or self.setbacks > TUNING.newton_setbacks or not can_pool(run.network, len(message.coordinates)):
            return NewtonMessage(np.zeros(problem.size), message.coordinates[:0], 0.0, Next.HAND_OVER, message.accepted)
        return message

    def _with_last_hessian(self, run: Run, at: Expansion) -> Expansion:
        assert self.last is not None
        staleness = self._reach(run, self.last, at.point) + self.last.staleness
        return replace(
            at,
            hessian=self.last.hessian,
            coordinates=self.last.coordinates,
            hessian_error=self.last.hessian_error,
            staleness=staleness,
        )

    def _reach(self, run: Run, at: Expansion, point: np.ndarray) -> float:
        return newton_gap.reach(run.problem.linear, self.longest_row, _length(point - at.point))

    def _prove(self, run: Run, at: Expansion, target: np.ndarray, message: NewtonMessage) -> bool:
        """The target is not evaluated, so the expansion must be near enough to describe it."""
        found = newton_gap.bounds(run.problem.linear, at, target, self.longest_row) if at.is_whole else None
        if found is None or not found.objective > run.problem.negligible:
            return False
        allowed = run.tol * found.objective
        if found.objective - found.lower_bound > allowed or found.round_off > TUNING.round_off_share * allowed:
            return False
        if run.summands and not self._has_steady_errors(run, at, target, found):
            return False
        message.point, message.next = target, Next.PROVEN
        self.quadratic = None if run.problem.linear.loss.self_concordance else self.quadratic or at
        message.objective, message.lower_bound = found.objective, found.lower_bound
        return True

    def _has_steady_errors(self, run: Run, at: Expansion, target: np.ndarray, found: newton_gap.Bounds) -> bool:
        """Whether standard errors at the expansion hold at the target: provably, or to judge by the last step.

        The target itself is off by the same share of the step, which must be a small part of a standard error too.
        """
        if found.resolution > TUNING.inference_resolution:
            return False
        in_errors = math.sqrt(abs((move := target - at.point) @ at.hessian @ move) * self.rows)
        allowed = TUNING.error_change / max(in_errors, 1.0)
        if found.reach / 2 <= allowed or not self._has_trend(at):
            return found.reach / 2 <= allowed
        assert self.last is not None
        known = np.ix_(*[newton_gap.identified(run.problem.linear)] * 2)
        before, now = (np.linalg.pinv(each.hessian[known], hermitian=True).diagonal() for each in (self.last, at))
        change, moves = np.abs(np.log(now / before)).max() / 2, np.array([target, self.last.point]) - at.point
        shares = np.divide(*(moves**2).sum(axis=1)), np.divide(*(moves @ at.hessian * moves).sum(axis=1))
        return change * max(change, math.sqrt(max(shares))) <= allowed

    def final_hessian(self, run: Run, at: Expansion, target: np.ndarray) -> np.ndarray:
        """For standard errors at a proven target. A sandwich's Hessian must stay at the point of its other sum."""
        if run.summands is None or run.summands.sizes.get("meat") or not self._has_trend(at):
            return at.hessian
        assert self.last is not None
        return continued(self.last, at, target).hessian

    def _has_trend(self, at: Expansion) -> bool:
        return self.last is not None and np.array_equal(self.last.coordinates, at.coordinates)

    def _advance(
        self, run: Run, at: Expansion, step: NewtonStep, blur: float, gained: float, message: NewtonMessage
    ) -> None:
        problem, objective, (target, decrease) = run.problem.linear, self.objective, step
        is_tail = self._is_on_a_tail(run, move := target - at.point)
        if is_tail:
            target = at.point + TUNING.tail_steps * move
        elif self._has_trend(at) and len(at.coordinates) <= TUNING.whole_hessian and problem.loss.self_concordance:
            assert self.last is not None
            halfway = continued(self.last, at, (at.point + target) / 2, blur)  # as in Halley's method
            target = newton_step(problem, halfway, run.tol, blur).target
        change = problem.penalty.value(target) - problem.penalty.value(at.point)
        self.slope, self.plain = float(at.gradient @ (target - at.point)) + change, None if is_tail else move
        message.point, message.coordinates = target, _coordinates(run, target, at)
        self.is_rounding &= blur * float(move @ move) <= TUNING.blur_share * decrease
        message.precision = self.is_rounding * _precision(run, message.coordinates, decrease / (objective or 1))
        if decrease <= TUNING.maybe_last * math.sqrt(run.tol) * objective:
            message.next = Next.EVALUATE_LAST
        is_exact = at.is_whole and not (blur or at.staleness or run.summands)
        if (
            is_exact
            and decrease <= TUNING.reuse[0] * math.sqrt(run.tol) * objective
            and self._reach(run, at, target) <= TUNING.reuse[1]
        ):
            message.next = Next.EVALUATE_GRADIENT
        is_idle = not gained > TUNING.objective_noise * objective
        is_fast = self.last is None or _length(move) < TUNING.slow_steps * _length(at.point - self.last.point)
        will_be_proven = at.is_whole and is_fast and not is_idle
        is_settled = decrease <= run.tol * objective and predicted_gap(run, at.point, at.gradient, objective) <= 1
        if (is_settled and not will_be_proven) or objective <= problem.negligible:
            message.next, self.setbacks = Next.CHECK, self.setbacks + TUNING.check_setbacks
        else:
            self.setbacks += is_idle

    def _is_on_a_tail(self, run: Run, move: np.ndarray) -> bool:
        """Down an exponential tail, as under separation, each of Newton's steps is the same as the last."""
        if self.plain is None or not run.problem.penalty.is_zero:
            return False
        return _length(move - self.plain) < TUNING.tail_difference * _length(move)

    def _shorten(self, problem: LinearProblem, at: Expansion, objective: float, message: NewtonMessage) -> None:
        """Go to the minimum of a parabola through the base and the rejected point, with the slope at either."""
        (shortest, longest), rise, move = TUNING.backtracking, objective - self.objective, at.point - self.base
        slope = self.slope
        if self.last is None:
            slope = (
                2 * rise
                - float(at.gradient @ move)
                - problem.penalty.value(at.point)
                + problem.penalty.value(self.base)
            )
        length = min(max(-slope / (2 * (rise - slope)), shortest), longest) if slope < 0 < rise else shortest
        message.point = self.base + length * move
        self.slope, self.plain, self.setbacks = length * self.slope, None, self.setbacks + 1


def _last_decrease(run: Run) -> float:
    """The most that an unevaluated step may gain, as a share of the objective, which is then only predicted."""
    return min(TUNING.last_step[0] * run.tol, TUNING.last_step[1])


def _length(v: np.ndarray) -> float:
    return math.sqrt(float(v @ v))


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
    """A large Hessian is rounded, and more finely as the relative decrease falls."""
    is_final = run.summands or not run.problem.linear.loss.self_concordance  # for standard errors, or never changing
    if len(coordinates) <= TUNING.small_hessian or is_final:
        return 0.0
    finest, coarsest = TUNING.hessian_precision
    return run.problem.curvature * min(max(TUNING.hessian_share * decrease, finest), coarsest)
