"""The coordinator's side of `auto`: judge the last step, and order the next."""

import math
from dataclasses import dataclass, field

import numpy as np

from thinwire.methods.auto import rounding
from thinwire.methods.auto.curvature import Guess
from thinwire.methods.auto.order import Flag, Order
from thinwire.methods.auto.pairs import Pairs
from thinwire.methods.auto.reading import Reading
from thinwire.methods.auto.schedules import Patience, Smoothing
from thinwire.methods.auto.stepper import Stepper
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.certificate import foreseen_gap
from thinwire.protocols.run import Run


@dataclass
class Planner:
    base: Reading  # the last accepted point
    guess: Guess = field(default_factory=Guess)
    pairs: Pairs = field(default_factory=Pairs)
    patience: Patience = field(default_factory=Patience)
    smoothing: Smoothing = field(default_factory=Smoothing)
    best_objective: float = math.inf
    energy: float = 0.0  # s'Bs / 2 for the step under trial; 0 if the base is being evaluated again
    damping: float = 0.0
    refusals: int = 0  # in a row
    stepper: Stepper | None = field(default=None, compare=False)

    @classmethod
    def at(cls, point: np.ndarray) -> "Planner":
        nowhere = np.zeros(point.size, bool)
        return cls(Reading(point, np.zeros(point.size), nowhere, nowhere))

    def plan(self, run: Run, new: Reading) -> Order:
        stepper = self.stepper = self.stepper or Stepper(run)
        finest, earlier_energy = 2.0**-50 * run.problem.gradient_scale, self.energy
        flags = self._judge(stepper, new)
        base = self.base
        if base.value == math.inf or self.refusals % 3 == 2:
            # The first gradient was too large to send, or the base's rounded gradient may be what fails the steps.
            self.refusals += 1
            precision = max(new.precision * (1024 if base.value == math.inf else 1 / 8), finest)
            return self._stay(run, flags | self._note_idle(base.value == math.inf), precision, new)

        step, model = stepper.step(base, self.guess, self.pairs, self.damping)
        if not math.isfinite(step.energy + step.trace + step.inverse_trace):  # the base is near overflow
            return self._stay(run, flags | Flag.STUCK, new.precision, new)
        self.energy = step.energy
        spacing, point = rounding.round_step(step, model, stepper, base)
        precision = max(rounding.gradient_precision(step, earlier_energy, run.network.nodes - 1, new.precision), finest)
        if stepper.is_sparse:
            new.active = rounding.active_set(new.active, base.gradient, stepper.thresholds, point)
        if Flag.ACCEPT in flags:
            flags |= self._assess(run, new.active)
        flags |= self._note_idle(step.energy <= 1e-29 * abs(base.value) or precision == finest)
        if Flag.ANCHOR in flags or self.smoothing.is_too_sharp:
            return self._stay(run, flags, precision, new)
        return Order(flags, precision, new.active, point, spacing)

    def _judge(self, stepper: Stepper, new: Reading) -> Flag:
        """Learn from the step under trial, and accept it or damp the next."""
        problem, base, guess = stepper.problem, self.base, self.guess
        step, rise = stepper.centred(new.x - base.x), new.value - base.value
        level, accepted = guess.measure(problem), new.value < math.inf
        if self.energy and accepted:
            change = stepper.centred(new.gradient - base.gradient)
            bend = step @ (change + stepper.ridge * step) / (2 * self.energy)  # the true curvature over the model's
            if self.energy > 1e-10 * abs(base.value):
                accepted = rise < 0
            else:  # the objective's rounding errors hide the decrease, but the gradients show it
                accepted = bool(bend < 2 and rise <= 1e-9 * abs(base.value))
            if rise < -1.5 * self.energy and bend < 0.4 and self.damping < 1e-3 * guess.level:
                guess.embolden(2)
            if (accepted or rise < 30 * self.energy) and step.any():
                known = (new.known & base.known) | (step != 0)
                self.pairs.add(step, change / math.sqrt(level * guess.level), known, stepper.pair_entries)
        if accepted:
            self.base, self.damping, self.refusals = new, self.damping / 4, 0 if self.energy else self.refusals
            guess.move(problem, level)
        else:
            severity = min(max(rise / self.energy, 0.5), 10.0) if self.energy and rise < math.inf else 10.0
            length = float(guess.describe_columns(problem)[0] @ step**2)
            self.damping = 2 * self.damping + (severity * self.energy / (2 * length) if length else 0.0)
            self.refusals += 1
            self.smoothing.refusals += problem.is_kinked
            guess.embolden(1 / 4)
        is_best = new.objective < self.best_objective + accepted * 1e-13 * abs(new.objective)
        self.best_objective = new.objective if is_best else self.best_objective
        return Flag(int(Flag.ACCEPT * accepted + Flag.BEST * is_best))

    def _assess(self, run: Run, active: np.ndarray) -> Flag:
        """Whether the base should pass a check and, for a kinked loss, whether its multipliers are due to change."""
        problem, base, allowed = run.problem, self.base, run.tol * abs(self.base.objective)
        # Under a large l1 the start is optimal, and should not be left for the sake of a rounded gradient.
        is_still = not (self.pairs.steps or problem.is_kinked) and np.count_nonzero(active) <= 1 < len(active)
        if base.objective <= problem.negligible or is_still:
            return Flag.CHECK
        if isinstance(problem, LinearProblem) and self.energy > max(allowed, 0.1 * base.mismatch):
            return Flag(0)
        gap, mismatch = foreseen_gap(run, base.x, base.gradient, base.objective), base.mismatch / (allowed or 1)
        is_solved = bool(mismatch > 0.1 and gap < 0.3 * mismatch)
        return Flag(Flag.CHECK * self.patience.wants_check(gap + mismatch) + Flag.ANCHOR * is_solved)

    def _stay(self, run: Run, flags: Flag, precision: float, new: Reading) -> Order:
        """Order the base evaluated again."""
        base, sharpness, self.energy = self.base, new.sharpness, 0.0
        if Flag.ANCHOR in flags:
            sharpness = self.smoothing.sharpen(sharpness, base.mismatch, run.problem.curvature)
        elif self.smoothing.is_too_sharp:
            sharpness = self.smoothing.soften(sharpness)
        return Order(flags | Flag.STAY, precision, new.active | (base.x != 0), base.x, sharpness=sharpness)

    def _note_idle(self, is_idle: bool) -> Flag:
        if self.patience.doubts_model(is_idle):
            self.pairs, self.guess.boldness, self.damping = Pairs(), 1.0, 0.0
        return Flag(Flag.STUCK * self.patience.is_spent)
