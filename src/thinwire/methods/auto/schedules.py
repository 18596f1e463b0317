"""When to give up, when to fetch the pooled Hessian, and how sharply to smooth a kinked loss."""

import math
from dataclasses import dataclass

PATIENCE = 40  # idle rounds, or failed checks, before giving up
FIRST_RESCUE, NEXT_RESCUE = 150, 20  # the fewest steps before a pooled Hessian


@dataclass
class Patience:
    idle_rounds: int = 0

    def doubts_model(self, is_idle: bool) -> bool:
        """Note whether a round was at the limit of float64. After a few, the model may be at fault instead."""
        self.idle_rounds = self.idle_rounds + 1 if is_idle else max(self.idle_rounds - 1, 0)
        return self.idle_rounds == PATIENCE // 8

    def is_spent(self, checks: int) -> bool:
        return max(self.idle_rounds, checks) > PATIENCE


@dataclass
class Rescue:
    """A pooled Hessian takes as many bytes as three steps for each coordinate. It is for fits that drag on."""

    steps: int = 0  # since the start, or the last one
    count: int = 0

    def is_due(self, size: int) -> bool:
        """Note a step in so many coordinates."""
        self.steps += 1
        if self.steps < (max(NEXT_RESCUE * self.count, size // 4) if self.count else max(FIRST_RESCUE, size)):
            return False
        self.steps, self.count = 0, self.count + 1
        return True


@dataclass
class Smoothing:
    """Sharper smoothing makes the multipliers converge in fewer updates, and each subproblem harder."""

    mismatch: float = math.inf  # when the multipliers last changed
    refusals: int = 0
    softenings: int = 0

    @property
    def is_too_sharp(self) -> bool:
        return self.mismatch == math.inf and self.refusals >= 4 * 2**self.softenings

    def soften(self, sharpness: float) -> float:
        self.refusals, self.softenings = 0, self.softenings + 1
        return sharpness / 10

    def sharpen(self, sharpness: float, mismatch: float, typical: float) -> float:
        """With each new set of multipliers, unless they converge fast: up to a point, and beyond it if slowly."""
        fall, self.mismatch = mismatch / self.mismatch, mismatch
        return sharpness * (3 if fall > 0.1 and sharpness < 60 * typical / 10**self.softenings else 1 + (fall > 0.5))
