"""The coordinator's side of `auto`: judge the last step, and order the next."""

import math
from dataclasses import dataclass, field

import numpy as np

from thinwire.methods.auto import rounding
from thinwire.methods.auto.checks import Checks
from thinwire.methods.auto.costs import can_pool_hessian
from thinwire.methods.auto.curvature import Guess
from thinwire.methods.auto.order import ACCEPT, ANCHOR, BEST, CHECK, HESSIAN, NARROW, SHORT, STAY, STUCK, Order
from thinwire.methods.auto.pairs import Pairs
from thinwire.methods.auto.reading import Difference, Reading
from thinwire.methods.auto.schedules import Patience, Rescue, Smoothing
from thinwire.methods.auto.stepper import Stepper
from thinwire.problem.base import Problem
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.run import Run


@dataclass
class Planner:
    base: Reading  # the last accepted point
    guess: Guess = field(default_factory=Guess)
    pairs: Pairs = field(default_factory=Pairs)
    checks: Checks = field(default_factory=Checks)
    patience: Patience = field(default_factory=Patience)
    rescue: Rescue = field(default_factory=Rescue)
    smoothing: Smoothing = field(default_factory=Smoothing)
    best_objective: float = math.inf
    energy: float = 0.0  # s'Bs / 2 for the step under trial; 0 if the base is being evaluated again
    damping: float = 0.0
    refusals: int = 0  # in a row
    leeway: float = 0.0  # what is left of `Sieve.leeway` since all gradients were renewed
    stepper: Stepper | None = field(default=None, compare=False)

    @classmethod
    def at(cls, point: np.ndarray) -> "Planner":
        nowhere = np.zeros(point.size, bool)
        return cls(Reading(point, np.zeros(point.size), nowhere, nowhere))

    def plan(self, run: Run, new: Reading) -> Order:
        stepper = self.stepper = self.stepper or Stepper(run)
        finest, earlier_energy = 2.0**-50 * run.problem.gradient_scale, self.energy
        if new.is_narrow:
            new.gradient = np.where(new.active, new.gradient, self.base.gradient)
        flags = self._judge(stepper, new)
        base = self.base
        if new.hessian is not None:
            self.guess.adopt(run.problem, new.active.nonzero()[0], new.hessian)
            self.pairs, self.damping, new.hessian = Pairs(), 0.0, None
        if base.value == math.inf or self.refusals % 3 == 2:
            # The first gradient was too large to send, or the base's rounded gradient may be what fails the steps.
            self.refusals += 1
            precision = max(new.precision * (1024 if base.value == math.inf else 1 / 8), finest)
            flags |= self._note_idle(base.value == math.inf)
            return self._stay(run, flags, precision, new.active, new.sharpness)

        step, model = stepper.step(base, self.guess, self.pairs, self.damping)
        if not math.isfinite(step.energy + step.trace + step.inverse_trace):  # the base is near overflow
            return self._stay(run, flags | STUCK, new.precision, new.active, new.sharpness)
        self.energy = step.energy
        care = rounding.care(step, self.guess.bulk, run.tol * base.value)
        spacing, point = rounding.round_step(step, care, model, stepper, base)
        left = rounding.energy_left(step.energy, earlier_energy)
        precision = max(rounding.gradient_precision(step, care * left, run.network.nodes - 1, new.precision), finest)
        is_slow = bool(flags & ACCEPT) and len(self.pairs.values) > 2 and left > step.energy / 20
        active = self._active_set(run, stepper, new, point, is_slow)
        if flags & ACCEPT:
            flags |= self._assess(run, active, left)
        flags |= self._note_idle(step.energy <= 1e-29 * abs(base.value) or precision == finest)
        size = int(np.count_nonzero(active))
        if not flags & CHECK and can_pool_hessian(run.problem, run.network.nodes, size) and self.rescue.is_due(size):
            flags |= HESSIAN
        if flags & (ANCHOR | HESSIAN) or self.smoothing.is_too_sharp:
            return self._stay(run, flags, precision, active, new.sharpness)
        self.leeway = 0.0 if flags & CHECK else self.leeway - math.sqrt(step.energy)
        return Order(flags | NARROW * (self.leeway > 0), precision, active, point, spacing, objective=base.objective)

    def _judge(self, stepper: Stepper, new: Reading) -> int:
        """Learn from the step under trial, and accept it or damp the next."""
        problem, base, guess = stepper.problem, self.base, self.guess
        difference, rise = stepper.difference(new, base), new.value - base.value
        level, accepted = guess.measure(problem, new.curvatures), new.value < math.inf
        if self.energy and accepted:
            bend = stepper.curvature_along(difference) / (2 * self.energy)  # the true curvature over the model's
            if self.energy > 1e-10 * abs(base.value):
                accepted = rise < 0
            else:  # the objective's rounding errors hide the decrease, but the gradients show it
                accepted = bool(bend < 2 and rise <= 1e-9 * abs(base.value))
            if rise < -1.5 * self.energy and bend < 0.4 and self.damping < 1e-3 * guess.level:
                guess.embolden(2)
            if (accepted or rise < 30 * self.energy) and np.count_nonzero(difference.step):
                stepper.learn(self.pairs, difference, math.sqrt(level * guess.level))
        if accepted:
            self.base = new
            if self.energy:  # and not just the base, evaluated again
                self.damping, self.refusals = self.damping / 4, 0
            guess.move(problem, level, new.curvatures)
            new.curvatures = None  # a view of all rows' arrays
        else:
            self.damping = 2 * self.damping + self._extra_damping(problem, new, difference)
            self.refusals += 1
            self.smoothing.refusals += problem.is_kinked
            guess.embolden(1 / 4)
        is_best = new.objective < self.best_objective + accepted * 1e-13 * abs(new.objective)
        self.best_objective = new.objective if is_best else self.best_objective
        return ACCEPT * bool(accepted) | BEST * bool(is_best)

    def _extra_damping(self, problem: Problem, new: Reading, refused: Difference) -> float:
        """The curvature that the model missed along a step, within limits: a rise can be astronomical."""
        base, length = self.base, refused.weigh(self.guess.describe_columns(problem)[0])
        if not (self.energy and length):
            return 0.0
        # Along a flat direction the model promises far more than the step's energy.
        promised = (
            problem.penalty.value(base.x) - problem.penalty.value(new.x) - float(base.gradient @ (new.x - base.x))
        )
        size = max(self.energy, promised / 2)
        return min(10 * size, max(new.value - base.value, size / 2)) / (2 * length)

    def _active_set(self, run: Run, stepper: Stepper, new: Reading, point: np.ndarray, is_slow: bool) -> np.ndarray:
        """It changes only when all gradients were renewed. Skipping the others then pays if many steps are to come."""
        sieve, steps = stepper.sieve, len(self.pairs.values)
        if not sieve.is_sparse:
            return new.active
        if new.is_narrow:
            return new.active | (point != 0)
        active = sieve.active_set(new.active, self.base.gradient, point)
        self.leeway = sieve.leeway(run.problem, run.network.nodes, self.guess, active, steps) if is_slow else 0.0
        return active

    def _assess(self, run: Run, active: np.ndarray, left: float) -> int:
        """Whether the base should pass a check and, for a kinked loss, whether its multipliers are due to change."""
        problem, base, allowed = run.problem, self.base, run.tol * abs(self.base.objective)
        # Under a large l1 the start is optimal, and should not be left for the sake of a rounded gradient.
        is_still = not (self.pairs.values or problem.is_kinked) and np.count_nonzero(active) <= 1 < len(active)
        if base.objective <= problem.negligible or is_still:
            return CHECK
        if allowed and self.checks.wants_short(run, self.guess, active, len(self.pairs.values), left / allowed):
            return CHECK | SHORT
        if problem.is_nonnegative and self.energy > max(allowed, 0.1 * base.mismatch):
            return 0
        gap, mismatch = self.checks.forecast(run, base, self.energy), base.mismatch / (allowed or 1)
        is_solved = bool(mismatch > 0.1 and gap < 0.3 * mismatch)
        return CHECK * self.checks.wants_full(gap + mismatch) | ANCHOR * is_solved

    def _stay(self, run: Run, flags: int, precision: float, active: np.ndarray, sharpness: float) -> Order:
        """Order the base evaluated again."""
        base, problem, self.energy = self.base, run.problem, 0.0
        if flags & ANCHOR:
            # The multipliers of nearly separable classes are as small as the objective.
            is_class = isinstance(problem, LinearProblem) and problem.loss.target_kind == "class"
            typical = problem.curvature * (min(1.0, 2 * base.objective) if is_class else 1)
            sharpness = self.smoothing.sharpen(sharpness, base.mismatch, typical)
        elif self.smoothing.is_too_sharp:
            sharpness = self.smoothing.soften(sharpness)
        return Order(flags | STAY, precision, active | (base.x != 0), base.x, sharpness=sharpness)

    def _note_idle(self, is_idle: bool) -> int:
        if self.patience.doubts_model(is_idle):
            self.pairs, self.guess.boldness, self.damping = Pairs(), 1.0, 0.0
        return STUCK * self.patience.is_spent(self.checks.count)
