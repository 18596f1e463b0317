"""The coordinator's side of `auto`: judge the last step, choose the next, and decide how finely to round."""

import math
from dataclasses import dataclass, field

import numpy as np

from thinwire.compression.integers import pack_scale
from thinwire.methods.auto.curvature import Memory
from thinwire.methods.auto.knobs import K
from thinwire.methods.auto.order import Flag, Order
from thinwire.problem.penalties import ElasticNetPenalty, Penalty
from thinwire.protocols.certificate import foreseen_gap
from thinwire.protocols.run import Run
from thinwire.protocols.tracked import Precision


@dataclass
class Planner:
    """`x`, `gradient` and `value` belong to the base point."""

    x: np.ndarray
    gradient: np.ndarray
    fine: np.ndarray  # where that gradient is precise
    memory: Memory
    value: float = math.inf
    best_objective: float = math.inf
    expected: float = 0.0  # s'Bs / 2 for the step under trial; 0 if the base is being evaluated again
    damping: float = 0.0
    refusals: int = 0
    checks: int = 0
    last_gap: float = math.inf
    split: tuple[np.ndarray, Penalty] | None = field(default=None, compare=False)

    @classmethod
    def at(cls, point: np.ndarray) -> "Planner":
        return cls(point, np.zeros(point.size), np.zeros(point.size, bool), Memory())

    def plan(
        self,
        run: Run,
        x: np.ndarray,
        gradient: np.ndarray,
        sums: np.ndarray,
        rounding: Precision,
        step: float,
        sharpness: float,
    ) -> Order:
        problem = run.problem
        if self.split is None:
            ridge, rest = problem.penalty.split_ridge()
            self.split = np.broadcast_to(ridge, x.shape), rest
        ridge, rest = self.split
        penalty_value = problem.penalty.value(x)
        value, objective = sums[0] + penalty_value, sums[-1] + penalty_value
        fine = rounding.steps <= 4 * step
        flags, earlier = self._judge(x, gradient, fine, value, ridge), self.expected
        if objective < self.best_objective or (flags and objective <= self.best_objective * (1 + 1e-13)):
            flags, self.best_objective = flags | Flag.BEST, objective
        if Flag.ACCEPT in flags:
            self.memory.observe(problem)
        assert rounding.fine is not None
        if self.value == math.inf or self.refusals % 3 == 2:
            self.expected, self.refusals = 0.0, self.refusals + 1
            finer = step * 1024 if self.value == math.inf else step / 8
            return Order(flags | Flag.STAY, self._floor(run, finer), rounding.fine | (self.x != 0), self.x)

        thresholds = rest.thresholds(x.shape)
        working = self._working_set(rest, thresholds)
        model = self.memory.model(problem, working, ridge, self.damping, sharpness if problem.is_kinked else None)
        total = self.gradient + ridge * self.x
        target = model.minimise(self.x, total, rest)
        self.expected = model.energy(target - self.x)

        spacing, point = self._round(model, target, total, rest)
        shrink = min(1.0, max(self.expected / earlier, 0.01)) if earlier else 0.3
        noise = model.inverse_trace * max(run.network.nodes - 1, 1) / 24
        precision = math.sqrt(K["up"] * shrink * self.expected / noise) if noise else 0.0
        precision = self._floor(run, min(max(precision, step / 64), step * 4))
        near = np.abs(self.gradient) >= thresholds * np.where(rounding.fine, 1 - 1.3 * K["rest"], 1 - K["rest"])
        active = near | (point != 0)

        if K["verbose"]:
            print(
                f"r{run.network.ledger.rounds} b{run.network.ledger.bytes_per_link} F={objective:.15g} {flags!r} exp={self.expected:.1e} damp={self.damping:.1e} W={working.sum()} nz={(point != 0).sum()} act={active.sum()} up={precision:.1e} dn={spacing:.1e}"
            )
        if Flag.ACCEPT in flags:
            mismatch = sums[-1] - sums[1] if problem.is_kinked else 0.0
            if (
                self.expected + mismatch <= run.tol * abs(objective)
                or objective <= problem.negligible
                or (self.expected < 1e-3 * run.tol * problem.gradient_scale**2 / problem.curvature and not mismatch)
            ):
                flags |= self._check(run, objective, mismatch)
            if (
                problem.is_kinked
                and self.expected < K.get("inner", 0.1) * mismatch
                and mismatch > 0.1 * run.tol * objective
            ):
                self.expected = 0.0
                return Order(flags | Flag.STAY | Flag.SHARPEN, precision, active | (self.x != 0), self.x)
        return Order(flags, precision, active, point, spacing)

    def _judge(self, x: np.ndarray, gradient: np.ndarray, fine: np.ndarray, value: float, ridge: np.ndarray) -> Flag:
        """Learn from the step under trial, and accept it or damp the next."""
        accepted = value < math.inf
        if self.expected and accepted:
            step = x - self.x
            change = np.where((fine & self.fine) | (step != 0), gradient - self.gradient, 0.0)
            ratio = (step @ change + ridge @ step**2) / (2 * self.expected)  # true curvature over the model's
            if self.expected > 1e-10 * abs(value):
                accepted = value < self.value
            else:  # the objective's rounding errors hide the decrease, but the gradients show it
                accepted = ratio < 2 and value <= self.value + 1e-9 * abs(value)
            if accepted or value - self.value < 30 * self.expected:
                self.memory.add(step, change)
        if accepted:
            self.x, self.gradient, self.fine, self.value = x, gradient, fine, value
            self.damping /= 4
            self.refusals *= not self.expected
            return Flag.ACCEPT
        self.refusals += 1
        if self.expected:
            step = x - self.x
            severity = min((value - self.value) / self.expected, 10.0) if value < math.inf else 10.0
            self.damping = 2 * self.damping + max(severity, 0.5) * 0.5 * self.expected / max(step @ step, 1e-300)
        return Flag(0)

    def _working_set(self, penalty: Penalty, thresholds: np.ndarray) -> np.ndarray:
        if not isinstance(penalty, ElasticNetPenalty):
            return np.ones(len(self.x), bool)
        working = (self.x != 0) | (thresholds == 0)
        excess = np.where(working, 0.0, np.abs(self.gradient) - thresholds)
        violators, room = np.flatnonzero(excess > 0), int(max(K["grow0"], K["grow"] * np.count_nonzero(self.x)))
        if len(violators) > room:
            violators = violators[np.argpartition(-excess[violators], room)[:room]]
        working[violators] = True
        return working

    def _round(
        self, model: "Model", target: np.ndarray, gradient: np.ndarray, penalty: Penalty
    ) -> tuple[float, np.ndarray]:
        """The coarsest grid on which the step loses little of its decrease, and the target on it."""
        allowed = K["down"] * self.expected
        finest = 2.0**-50 * max(np.abs(target).max(), np.abs(self.x).max())
        spacing = pack_scale(max(math.sqrt(24 * allowed / model.trace(target)), finest))[1]
        if isinstance(penalty, ElasticNetPenalty):
            levels = target / spacing
            if penalty.is_bounded:  # round outward, so that projecting lands on the bound
                levels = np.where(
                    target <= penalty.lower,
                    np.floor(levels),
                    np.where(target >= penalty.upper, np.ceil(levels), levels),
                )
            return spacing, np.rint(levels) * spacing
        slope = gradient + model.times(target - self.x)
        while True:
            point = np.rint(target / spacing) * spacing
            error = (landed := penalty.project(point)) - target
            lost = model.energy(error) + slope @ error + penalty.value(landed) - penalty.value(target)
            if lost <= 3 * allowed + 1e-15 * abs(self.value) or spacing <= 4 * finest:
                return spacing, point
            spacing = pack_scale(spacing / 4)[1]

    def _check(self, run: Run, objective: float, mismatch: float) -> Flag:
        """Ask for a check once it should pass; after a failed one, only on real progress or ever more rarely."""
        if objective <= run.problem.negligible:
            return Flag.CHECK
        gap = foreseen_gap(run, self.x, self.gradient, objective) + (mismatch and mismatch / (run.tol * objective))
        self.checks += self.expected < 1e-26 * abs(objective) or (
            self.last_gap < math.inf and not run.problem.is_kinked
        )
        if self.checks > 200:
            return Flag.CHECK | Flag.STUCK
        if gap <= min(0.7, self.last_gap / 2) or (gap <= 0.7 and self.checks % 5 == 4):
            self.last_gap = gap
            return Flag.CHECK
        return Flag(0)

    @staticmethod
    def _floor(run: Run, precision: float) -> float:
        return max(precision, 2.0**-50 * run.problem.gradient_scale)
