"""What makes the practical defaults safe and quick: a guard on the objective, and restarts with extrapolation.

The papers have neither, and no theorem covers them.
"""

import math
from dataclasses import dataclass

import numpy as np

ROUNDING = 1e-13  # a smaller relative change of the objective says nothing
RISE_COST = 8  # the new bests that one rise cancels


@dataclass
class Guard:
    """Watches the objectives that a method learns, and remembers where to start again."""

    best: np.ndarray
    first_objective: float = math.inf
    best_objective: float = math.inf
    last_objective: float = math.inf
    setbacks: int = 0  # objectives since the last best one
    rose: bool = False  # whether the latest was above the one before
    credit: int = 0  # new bests since the step last changed, less the cost of rises
    patience: int = 8  # how many of them earn a longer step

    def trips(self, point: np.ndarray, objective: float, most_setbacks: float) -> bool:
        """Whether the step has proven too long: the objective is above the first, or has long been off its best."""
        self.first_objective = objective if self.first_objective == math.inf else self.first_objective
        slack = ROUNDING * abs(min(objective, self.best_objective))
        self.rose = objective > self.last_objective + slack
        self.credit += -RISE_COST if self.rose else objective < self.best_objective - slack
        self.last_objective, self.setbacks = objective, self.setbacks + 1
        if objective <= self.best_objective + slack:
            self.best, self.best_objective, self.setbacks = point, min(objective, self.best_objective), 0
        if objective <= self.first_objective + 10 * slack and self.setbacks <= most_setbacks:
            return False
        self.last_objective, self.setbacks, self.credit, self.patience = math.inf, 0, 0, 4 * self.patience
        return True

    def growth(self) -> float:
        """A factor on the step: up after steady progress, as curvature is often far below its bound; down in noise."""
        if self.credit < -2 * RISE_COST:
            self.credit, self.patience = 0, 2 * self.patience
            return math.sqrt(1 / 2)
        if self.credit < self.patience:
            return 1.0
        self.credit = 0
        return math.sqrt(2)


@dataclass
class Restarts:
    """Cuts a run into stages. Each starts beyond the end of the last: Nesterov's method with a stage for a step."""

    length: int  # rounds in a stage
    origin: np.ndarray  # where this stage started
    previous: np.ndarray  # where the last one ended
    guard: Guard
    streak: int = 0  # stages since the momentum was dropped

    def advance(self, x: np.ndarray, objective: float) -> tuple[float, bool]:
        """Set the next `origin`. Returns a factor on the step, and whether the run has gone back to its best point."""
        if retreats := self.guard.trips(x, objective, most_setbacks=3):
            x, factor, self.streak = self.guard.best, 1 / 2, 0
        else:
            turned = self.guard.rose or np.sum((self.origin - x) * (x - self.previous)) > 0
            factor, self.streak = self.guard.growth(), 0 if turned else self.streak + 1
        self.origin, self.previous = x + self.streak / (self.streak + 3) * (x - self.previous), x
        return factor, retreats
