"""What the coordinator does in a round: judge the last step, and choose the next."""

import math
from dataclasses import dataclass, field

import numpy as np

from thinwire.methods.auto import quantiser
from thinwire.methods.auto.acceptance import Acceptance
from thinwire.methods.auto.initial_hessian import InitialHessian
from thinwire.methods.auto.messages import Action, Check, PooledEvaluation, StepMessage
from thinwire.methods.auto.profile import Profile
from thinwire.methods.auto.schedules import CheckSchedule, MultiplierSchedule, forecast_gap
from thinwire.methods.auto.secant_pairs import SecantPairs
from thinwire.methods.auto.subproblem import Subproblem
from thinwire.methods.auto.tuning import TUNING
from thinwire.methods.auto.working_set import Screening
from thinwire.protocols.run import Run


@dataclass
class Planner:
    """The coordinator's state, one record for each concern."""

    base: PooledEvaluation  # at the last accepted point
    pairs: SecantPairs
    initial: InitialHessian = field(default_factory=InitialHessian)
    acceptance: Acceptance = field(default_factory=Acceptance)
    screening: Screening = field(default_factory=Screening)
    checks: CheckSchedule = field(default_factory=CheckSchedule)
    multipliers: MultiplierSchedule = field(default_factory=MultiplierSchedule)
    subproblem: Subproblem | None = field(default=None, compare=False)

    @classmethod
    def at(cls, x: np.ndarray) -> "Planner":
        """Before the first evaluation."""
        return cls(PooledEvaluation(x, np.zeros(len(x)), np.zeros(len(x), bool)), SecantPairs.empty(len(x)))

    def plan(self, run: Run, last: StepMessage, new: PooledEvaluation) -> StepMessage:
        """The answer to the evaluation that the `last` message asked for."""
        subproblem = self.subproblem = self.subproblem or Subproblem(Profile(run.problem, run.network.nodes, run.tol))
        message = StepMessage(last.point, last.active, last.precision, last.penalty_parameter, Action.REPEAT)
        if last.check == Check.ONE_ROUND and run.network.is_masked:
            self.checks.allow_second_try()
        message.accepted = self._learn(subproblem, last, new)
        message.is_best = self.acceptance.is_best(new.objective, message.accepted)
        if self.acceptance.distrusts(self.base):
            message.precision = quantiser.retry_precision(run.problem, self.base, last.precision)
            is_idle = self.base.value == math.inf
        else:
            is_idle = self._propose(run, subproblem, last, message)
        if self.checks.gives_up(is_idle):
            message.check = Check.GIVE_UP
        if message.action >= Action.REPEAT:
            message.active, self.acceptance.predicted_decrease = message.active | (self.base.x != 0), 0.0
        return message

    def move(self, message: StepMessage, last_step: float) -> float:
        """How far the next evaluation is from the last, as the root of a decrease. `last_step` is that of the last."""
        jump = self.base.multiplier_gap if message.action == Action.UPDATE_MULTIPLIERS else 0.0
        return math.sqrt(self.acceptance.predicted_decrease + abs(jump)) + (0.0 if message.accepted else last_step)

    def _learn(self, subproblem: Subproblem, last: StepMessage, new: PooledEvaluation) -> bool:
        """Accept or reject the new point, and correct the Hessian model by it. Returns whether it was accepted."""
        profile, initial = subproblem.profile, self.initial
        if last.action == Action.STEP_IN_SUBMATRIX:
            new.gradient = np.where(last.active, new.gradient, self.base.gradient)
        pair, mean_curvature = subproblem.secant_pair(self.base, new), initial.measure(profile, new)
        outcome = self.acceptance.judge(profile, self.base, new, pair, initial.mean_curvature)
        if outcome.is_informative and np.count_nonzero(pair.step):
            subproblem.keep(self.pairs, pair, math.sqrt(mean_curvature * initial.mean_curvature))
        initial.adjust_trust(outcome.is_flat, outcome.accepted)
        if outcome.accepted:
            self.base, initial.mean_curvature, initial.curvatures = new, mean_curvature, new.curvatures
        return outcome.accepted

    def _propose(self, run: Run, subproblem: Subproblem, last: StepMessage, message: StepMessage) -> bool:
        """Write the next step into the message. Returns whether it is at the limit of float64."""
        profile, base, steps, acceptance = subproblem.profile, self.base, len(self.pairs), self.acceptance
        step = subproblem.solve(base, self.initial, self.pairs, acceptance.damping)
        if not math.isfinite(step.predicted_decrease + step.trace + step.inverse_trace):  # the base is near overflow
            message.check = Check.GIVE_UP
            return True
        remaining = quantiser.remaining_decrease(step.predicted_decrease, acceptance.predicted_decrease)
        decrease = acceptance.predicted_decrease = step.predicted_decrease
        share = quantiser.usable_share(step, self.initial.ridge_multiple, run.tol * base.value)
        message.spacing, message.point = quantiser.round_step(subproblem, base, step, share)
        message.precision = quantiser.gradient_precision(profile, step, share * remaining, last.precision)
        message.active = self.screening.active_set(subproblem.thresholds, last, base.gradient, message.point)
        if last.action != Action.STEP_IN_SUBMATRIX:
            self.screening.renew(profile, subproblem.thresholds, message.active, self.initial.mean_curvature, steps)
            if run.network.is_masked:
                self.screening.widen(message.active, decrease)
        gap = forecast_gap(run, base, decrease) if message.accepted else math.inf
        if message.accepted:
            message.check = self.checks.choose(profile, base, message.active, steps, remaining, gap)
        if message.check == Check.ONE_ROUND and run.network.is_masked:
            message.active = message.active | self.screening.near_thresholds(
                subproblem.thresholds, base.gradient, profile.nodes
            )
        message.action, message.objective = self.screening.spend(decrease, message.check), base.objective
        if self.multipliers.is_due(run, base, gap):
            message.action = Action.UPDATE_MULTIPLIERS
            message.penalty_parameter *= self.multipliers.growth(run.problem, base, last.penalty_parameter)
        is_finest = message.precision == TUNING.resolution * run.problem.gradient_scale
        return is_finest or decrease <= TUNING.idle_decrease * abs(base.value)
