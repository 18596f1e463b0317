"""Under l1 or groups: which coordinates may move, which are inactive, and for how long those need no look."""

import math
from dataclasses import dataclass

import numpy as np

from thinwire.methods.auto.messages import Action, Check, StepMessage
from thinwire.methods.auto.profile import Profile
from thinwire.methods.auto.tuning import TUNING
from thinwire.problem.penalties import ElasticNetPenalty, Penalty


class Thresholds:
    """The sizes of gradient below which a penalty holds each coordinate at zero."""

    def __init__(self, penalty: Penalty, size: int) -> None:
        self.penalty, self.groups, self.values = penalty, penalty.groups((size,)), penalty.thresholds((size,))
        self.is_sparse, self._is_free = bool(self.values.any()), self.values == 0
        self.is_separable = isinstance(penalty, ElasticNetPenalty) or self.groups is not None

    def scores(self, gradient: np.ndarray) -> np.ndarray:
        """What passes its threshold if a coordinate leaves zero: its gradient's size, or its group's in proportion."""
        if self.groups is None:
            return np.abs(gradient)
        (base, _, weights), grouped = self.groups, self.groups.weights > 0
        lengths = self.groups.lengths((np.abs(gradient) - base.l1).clip(0) / np.where(grouped, weights, np.inf))
        return np.where(grouped, base.l1 + lengths * (self.values - base.l1), np.abs(gradient))

    def working_set(self, x: np.ndarray, gradient: np.ndarray, curvature: float) -> np.ndarray:
        """A mask of the non-zeros, the coordinates without a threshold, and those that pass theirs by most."""
        if not self.is_sparse if self.is_separable else len(x) <= TUNING.small_model:
            return np.ones(len(x), bool)
        if not self.is_separable:
            return (x != 0) | (self.penalty.prox(x - gradient / curvature, 1 / curvature) != 0)
        nonzero, scores, (fewest, multiple) = self._whole_groups(x != 0), self.scores(gradient), TUNING.entering
        working, room = nonzero | self._is_free, max(fewest, multiple * int(np.count_nonzero(nonzero)))
        entering = ((scores > self.values) & ~working).nonzero()[0]
        if len(entering) > room:
            entering = entering[np.argpartition(self.values[entering] - scores[entering], room)[:room]]
        working[entering] = True
        return self._whole_groups(working)

    def _whole_groups(self, chosen: np.ndarray) -> np.ndarray:
        if self.groups is None:
            return chosen
        _, members, weights = self.groups
        return np.where(weights > 0, np.bincount(members, chosen)[members] > 0, chosen)


@dataclass
class Screening:
    """Inactive coordinates stay at zero, and their gradients are sent coarsely or, for a while, not even computed.

    The rule is not safe, and need not be: a check looks at every coordinate.
    """

    radius: float = 0.0  # how much further steps may go, as roots of their decreases, before all gradients are due
    least_step: float = 0.0  # what a step takes from it at least, if masks have widened it

    def active_set(self, thresholds: Thresholds, last: StepMessage, gradient: np.ndarray, x: np.ndarray) -> np.ndarray:
        """A mask of the non-zeros of x, and of the coordinates that a coarse gradient could not show to be zero."""
        if not thresholds.is_sparse:
            return last.active
        if last.action == Action.STEP_IN_SUBMATRIX:  # the others' gradients are old
            return last.active | (x != 0)
        margins = np.where(last.active, 1 - TUNING.hysteresis * TUNING.inactive_error, 1 - TUNING.inactive_error)
        return (thresholds.scores(gradient) >= margins * thresholds.values) | (x != 0)

    def renew(self, profile: Profile, thresholds: Thresholds, active: np.ndarray, curvature: float, steps: int) -> None:
        """Set the radius after all gradients were computed. It is 0 where an active submatrix would save little."""
        linear, self.radius = profile.linear, 0.0
        if profile.round_work < TUNING.submatrix_work or linear is None or linear.is_piecewise_linear:
            return
        share = TUNING.submatrix_share * min(1, steps / TUNING.submatrix_steps)
        if linear.rows.is_dense(0) and 0 < np.count_nonzero(active) * profile.outputs <= share * len(active):
            distances = (thresholds.values / np.sqrt(2 * curvature * profile.mean_squares))[~active]
            self.radius = TUNING.screening_factor * TUNING.inactive_error * float(distances.min())

    def widen(self, active: np.ndarray, predicted_decrease: float) -> None:
        """Under masks an inactive gradient costs bits even if it has not changed, so many are looked at less often."""
        count, (fewest, multiple) = int(np.count_nonzero(active)), TUNING.masked_inactive
        if count and len(active) - count > max(fewest, multiple * count):
            self.radius = max(self.radius, TUNING.masked_radius * math.sqrt(predicted_decrease))
            self.least_step = self.radius / TUNING.masked_steps

    def near_thresholds(self, thresholds: Thresholds, gradient: np.ndarray, nodes: int) -> np.ndarray:
        """The coordinates whose old, coarse gradients could fail a check by changing one rounding step."""
        margin = 1 - TUNING.inactive_error * (1 + 2 / max(nodes - 1, 1))
        return (thresholds.scores(gradient) >= margin * thresholds.values) & bool(self.least_step)

    def spend(self, predicted_decrease: float, check: Check) -> Action:
        """Take a step's length from the radius, and say how to evaluate it. A check ends the radius."""
        self.radius = self.radius - max(math.sqrt(predicted_decrease), self.least_step) if check == Check.NONE else 0.0
        return Action.STEP_IN_SUBMATRIX if self.radius > 0 else Action.STEP
