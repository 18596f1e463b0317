"""Whether a step is accepted, and how much the next one is damped."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from thinwire.methods.auto.messages import PooledEvaluation
from thinwire.methods.auto.profile import Profile
from thinwire.methods.auto.secant_pairs import SecantPair
from thinwire.methods.auto.tuning import TUNING


class Outcome(NamedTuple):
    """What became of a step."""

    accepted: bool
    is_informative: bool = False  # whether its secant pair describes the Hessian near the base
    is_flat: bool = False  # whether it met far less curvature than the model has


@dataclass
class Acceptance:
    """Any decrease is accepted. A rejection adds to the model's diagonal, as in Levenberg and Marquardt's method."""

    predicted_decrease: float = 0.0  # s'Bs / 2 for the step under trial; 0 if the base is being evaluated again
    damping: float = 0.0  # added to the rows' mean curvature
    rejections: int = 0  # since a step was accepted or the gradient refined
    best_objective: float = math.inf

    def judge(
        self, profile: Profile, base: PooledEvaluation, new: PooledEvaluation, pair: SecantPair, mean_curvature: float
    ) -> Outcome:
        """Judge the step from `base` to `new`, and set the damping for the next."""
        predicted, rise, outcome = self.predicted_decrease, new.value - base.value, Outcome(new.value < math.inf)
        if predicted and outcome.accepted:
            curvature = float(pair.step @ pair.change) + (pair.squared_norm(profile.ridge) if profile.has_ridge else 0)
            curvature_ratio, accepted = curvature / (2 * predicted), rise < 0
            if predicted <= TUNING.visible_decrease * abs(base.value):  # a quadratic falls while the ratio is below 2
                accepted = curvature_ratio < 2 and rise <= TUNING.round_off_rise * abs(base.value)
            is_flat = rise < -TUNING.flat_decrease * predicted and curvature_ratio < TUNING.flat_ratio
            is_flat = is_flat and self.damping < TUNING.slight_damping * mean_curvature
            outcome = Outcome(bool(accepted), accepted or rise < TUNING.informative_rise * predicted, is_flat)
        if not outcome.accepted:
            self.damping, self.rejections = self.damping * TUNING.damping_factors[1], self.rejections + 1
            if predicted and (length := pair.squared_norm(profile.mean_squares)):
                least, most = TUNING.missed_rise
                self.damping += min(most * predicted, max(rise, least * predicted)) / (2 * length)
        elif predicted:
            self.damping, self.rejections = self.damping * TUNING.damping_factors[0], 0
        return outcome

    def is_best(self, objective: float, accepted: bool) -> bool:
        """Note a point's objective, and say whether it is the lowest so far."""
        is_lowest = bool(objective < self.best_objective + accepted * TUNING.tie * abs(objective))
        self.best_objective = objective if is_lowest else self.best_objective
        return is_lowest

    def distrusts(self, base: PooledEvaluation) -> bool:
        """Whether to fetch the base's gradient again: it was too large to send, or may be what fails the steps."""
        is_distrusted = base.value == math.inf or self.rejections >= TUNING.rejections_to_refine
        self.rejections *= not is_distrusted
        return is_distrusted
