"""When to ask for a check, when to give up, and how sharply to smooth a kinked loss."""

import math
from dataclasses import dataclass

PATIENCE = 40  # idle rounds, or failed checks, before giving up


@dataclass
class Patience:
    checked_gap: float = math.inf  # foreseen when a check was last asked for
    checks: int = 0
    since_check: int = 0
    short_checks: int = 0
    idle_rounds: int = 0

    def wants_check(self, gap: float) -> bool:
        """`gap` is a multiple of what passes. After a failed check, wait for real progress, or for a few rounds."""
        self.since_check += 1
        if not (gap <= 0.8 and (gap < self.checked_gap / 2 or self.since_check > 5)):
            return False
        self.checked_gap, self.since_check, self.checks = gap, 0, self.checks + 1
        return True

    def wants_short_check(self, gap: float) -> bool:
        """If one has failed, the own rows may miss a direction: try once more, much later, and then leave it."""
        wanted = self.short_checks < 2 and gap <= 0.02**self.short_checks
        self.short_checks += wanted
        return wanted

    def doubts_model(self, is_idle: bool) -> bool:
        """Note whether a round was at the limit of float64. After a few, the model may be at fault instead."""
        self.idle_rounds = self.idle_rounds + 1 if is_idle else max(self.idle_rounds - 1, 0)
        return self.idle_rounds == PATIENCE // 8

    @property
    def is_spent(self) -> bool:
        return max(self.idle_rounds, self.checks) > PATIENCE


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
