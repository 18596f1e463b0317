"""When to ask for a check, and for which."""

import math
from dataclasses import dataclass

import numpy as np

from thinwire.certificate.check import predicted_gap
from thinwire.certificate.duality import has_gap
from thinwire.methods.auto.costs import BLOCK_LIMIT, CALL_WORK, block_work, round_work
from thinwire.methods.auto.curvature import Guess
from thinwire.methods.auto.reading import Reading
from thinwire.protocols.run import Run

# The true error at a short check, as a share of the tolerance. Coefficients are only as steady as its root, so a
# problem whose passes cost less than the interpreter's time takes a step or two more.
MARGIN, SMALL_MARGIN = 0.03, 1e-4


@dataclass
class Checks:
    """Gaps are multiples of what passes."""

    count: int = 0
    short_count: int = 0
    checked_gap: float = math.inf  # foreseen when a full check was last asked for
    rounds_since: int = 0
    gap_per_energy: float = 0.0  # at the last forecast

    def wants_short(self, run: Run, guess: Guess, active: np.ndarray, steps: int, error: float) -> bool:
        """For a point that is likely to be within `error` times the tolerance, after so many steps.

        If one has failed, the own rows may miss a direction: try once more, much later, and then leave it.
        """
        problem, rows = run.problem.rowwise, len(guess.curvatures)
        if error > MARGIN or self.short_count > 1 or problem is None or problem.is_kinked:
            return False
        work = round_work(problem, run.network.nodes)
        if error > (MARGIN if work > 2 * CALL_WORK else SMALL_MARGIN) * 0.02**self.short_count:
            return False
        size = np.count_nonzero(active)
        if not (0 < size <= min(rows / 2, BLOCK_LIMIT) and has_gap(problem, problem.start)):
            return False
        if 2 * error >= problem.first_share * (1 - size / rows):
            return False
        saved = steps * (0.5 if size == problem.size else 0.8)  # the steps that a full check would need
        if block_work(problem, guess.describe_columns(problem)[1][active], 1, factored=True) > saved * work:
            return False
        self.short_count += 1
        return True

    def forecast(self, run: Run, base: Reading, energy: float) -> float:
        """The gap of a full check. It falls no faster than the steps' energy, which often spares computing it."""
        if not run.problem.is_kinked and self.gap_per_energy * energy > 10:
            self.gap_per_energy /= 2
            return math.inf
        gap = predicted_gap(run, base.x, base.gradient, base.objective)
        self.gap_per_energy = gap / energy if energy and gap < math.inf else 0.0
        return gap

    def wants_full(self, gap: float) -> bool:
        """After a failed check, wait for real progress, or for a few rounds."""
        self.rounds_since += 1
        if not (gap <= 0.8 and (gap < self.checked_gap / 2 or self.rounds_since > 5)):
            return False
        self.checked_gap, self.rounds_since, self.count = gap, 0, self.count + 1
        return True
