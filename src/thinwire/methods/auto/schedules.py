"""When to check, to give up, and to update the multipliers."""

import math
from dataclasses import dataclass

import numpy as np

from thinwire.certificate.check import predicted_gap
from thinwire.certificate.duality import has_gap
from thinwire.methods.auto.messages import Check, PooledEvaluation
from thinwire.methods.auto.profile import Profile
from thinwire.methods.auto.tuning import TUNING
from thinwire.problem.base import Problem
from thinwire.protocols.run import Run


def forecast_gap(run: Run, base: PooledEvaluation, predicted_decrease: float) -> float:
    """The gap that a full check would find, less the multipliers' part, as a multiple of what passes.

    It is infinite while the next step alone promises too much, which spares computing it.
    """
    negligible = max(run.tol * abs(base.objective), TUNING.multiplier_gap * base.multiplier_gap)
    if run.problem.is_nonnegative and predicted_decrease > negligible:
        return math.inf
    return predicted_gap(run, base.x, base.gradient, base.objective)


@dataclass
class CheckSchedule:
    """A check costs rounds, so it is asked for only when it will probably pass."""

    full_checks: int = 0
    tried_one_round: bool = False  # if that failed, the coordinator's rows may miss a direction
    has_second_try: bool = True  # under masks, where old inactive gradients make a first failure likelier
    checked_gap: float = math.inf  # the forecast at the last full check
    rounds_since: int = 0
    idle_rounds: int = 0

    def choose(
        self, profile: Profile, base: PooledEvaluation, active: np.ndarray, steps: int, remaining: float, gap: float
    ) -> Check:
        """For a new base with this forecast `gap`, after so many steps. The next leaves the `remaining` decrease."""
        problem, allowed = profile.problem, profile.tol * abs(base.objective)
        # Under a large l1 the start is optimal, and should not be left for the sake of a rounded gradient.
        is_all_zero = not (steps or problem.is_piecewise_linear) and np.count_nonzero(active) <= 1 < len(active)
        if is_all_zero or base.objective <= problem.negligible:
            return Check.FULL
        if allowed and not self.tried_one_round and _one_round_pays(profile, active, steps, remaining / allowed):
            self.tried_one_round = True
            return Check.ONE_ROUND
        gap, (fall, wait) = gap + base.multiplier_gap / (allowed or 1), TUNING.recheck
        self.rounds_since += 1
        if not (gap <= TUNING.check_gap and (gap < fall * self.checked_gap or self.rounds_since > wait)):
            return Check.NONE
        self.checked_gap, self.rounds_since, self.full_checks = gap, 0, self.full_checks + 1
        return Check.FULL

    def allow_second_try(self) -> None:
        """After a failed one-round certificate."""
        self.tried_one_round, self.has_second_try = not self.has_second_try, False

    def gives_up(self, is_idle: bool) -> bool:
        """Note whether a round was at the limit of float64, and say whether there is no hope left."""
        self.idle_rounds = self.idle_rounds + 1 if is_idle else max(self.idle_rounds - 1, 0)
        return max(self.idle_rounds, self.full_checks) > TUNING.patience


def _one_round_pays(profile: Profile, active: np.ndarray, steps: int, error: float) -> bool:
    """The coordinator's rows alone must repair the dual point, at less than the cost of the steps saved."""
    problem, factor = profile.problem, 1 if profile.round_work > 2 * TUNING.call_work else TUNING.cheap_round_factor
    if error >= TUNING.one_round_error * factor or problem.is_piecewise_linear or not profile.own_share:
        return False
    if problem.rowwise is None:  # only a sum over rows can be repaired in some of them
        return False
    if not 0 < np.count_nonzero(active) <= min(profile.own_rows / 2, TUNING.max_block):
        return False
    is_cheap = profile.block_work(active, 1, factored=True) <= TUNING.steps_saved * steps * profile.round_work
    return is_cheap and has_gap(problem, problem.start)


@dataclass
class MultiplierSchedule:
    """The outer loop of the method of multipliers, for a non-smooth loss."""

    last_gap: float = math.inf  # the multipliers' part of the duality gap when they last changed

    def is_due(self, run: Run, base: PooledEvaluation, gap: float) -> bool:
        """Whether the multipliers, and no longer the smooth problem with its forecast `gap`, hold the fit back."""
        own = base.multiplier_gap / (run.tol * abs(base.objective) or 1)
        return bool(own > TUNING.multiplier_gap and gap < TUNING.inner_gap * own)

    def growth(self, problem: Problem, base: PooledEvaluation, parameter: float) -> float:
        """The factor on the penalty parameter at an update. It is 1 while the multipliers converge fast."""
        fall, self.last_gap = base.multiplier_gap / self.last_gap, base.multiplier_gap
        slow, factor = TUNING.growth if parameter < TUNING.large_parameter * problem.curvature else TUNING.late_growth
        return factor if fall > slow else 1
