"""When to give up, and how sharply to smooth a kinked loss."""

import math
from dataclasses import dataclass

PATIENCE = 40  # idle rounds, or failed checks, before giving up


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
