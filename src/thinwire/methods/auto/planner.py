"""The coordinator's side of `auto`: judge the last step, choose the next, and decide how finely to round."""

import math
from dataclasses import dataclass, field

import numpy as np

from thinwire.compression.integers import pack_scale
from thinwire.methods.auto.curvature import Guess
from thinwire.methods.auto.models import Model, Step, smooth_step
from thinwire.methods.auto.order import RESTING_ERROR, Flag, Order
from thinwire.methods.auto.pairs import Pairs
from thinwire.problem.linear import LinearProblem
from thinwire.problem.penalties import ElasticNetPenalty, Penalty
from thinwire.protocols.certificate import foreseen_gap
from thinwire.protocols.run import Run

STEP_ROUNDING, GRADIENT_ROUNDING = 0.01, 0.02  # the shares of a step's decrease that each may cost
SAFE_MOVE = 0.7  # of a prediction, within which an exponential loss follows its model
TWO_LOOP_SIZE = 300  # smooth problems above this size never form the model's matrix
PATIENCE = 40  # rounds at the limit of float64 before giving up


@dataclass
class Reading:
    """What the coordinator has learnt about a point."""

    x: np.ndarray
    gradient: np.ndarray
    active: np.ndarray
    known: np.ndarray  # where the gradient was rounded to about `precision`: there, and wherever that is coarse anyway
    precision: float
    sharpness: float
    value: float  # of the function being minimised
    objective: float  # differs from it where a kinked loss is smoothed
    mismatch: float  # there, the part of the duality gap that the rows' multipliers cause


@dataclass
class Planner:
    base: Reading
    guess: Guess = field(default_factory=Guess)
    pairs: Pairs = field(default_factory=Pairs)
    best_objective: float = math.inf
    energy: float = 0.0  # s'Bs / 2 for the step under trial; 0 if the base is being evaluated again
    damping: float = 0.0
    refusals: int = 0  # in a row
    checked_gap: float = math.inf  # foreseen when a check was last asked for
    checks: int = 0
    since_check: int = 0
    idle_rounds: int = 0
    anchored_mismatch: float = math.inf  # kinked losses: when the multipliers last changed
    setbacks: int = 0  # refusals since then
    softenings: int = 0
    split: tuple[np.ndarray, Penalty, np.ndarray] | None = field(default=None, compare=False)

    @classmethod
    def at(cls, point: np.ndarray) -> "Planner":
        return cls(
            Reading(point, np.zeros(point.size), *[np.zeros(point.size, bool)] * 2, 0.0, 0.0, math.inf, math.inf, 0.0)
        )

    def plan(self, run: Run, new: Reading) -> Order:
        problem, earlier = run.problem, self.energy
        if self.split is None:
            ridge, rest = problem.penalty.split_ridge()
            self.split = np.zeros(problem.size) + ridge, rest, np.array(rest.thresholds((problem.size,)))
        ridge, rest, thresholds = self.split
        flags = self._judge(run, new, ridge)
        base = self.base
        if base.value == math.inf or self.refusals % 3 == 2:  # the fault may lie in the base's rounded gradient
            self.refusals += 1
            precision = _floored(run, new.precision * (1024 if base.value == math.inf else 1 / 8))
            return self._stay(run, flags | self._idle(run, base.value == math.inf), precision, new.active)

        step, model = self._step(run, ridge, rest, thresholds)
        step = step._replace(target=self._centred(run, step.target))
        self.energy = step.energy
        spacing, point = self._round(step, model, ridge, rest)
        # Rounding the next gradients may cost a small share of the decrease that is then likely to be left.
        left = step.energy * (min(1.0, max(step.energy / earlier, 0.01)) if earlier else 0.3)
        precision = math.sqrt(24 * GRADIENT_ROUNDING * left / (step.inverse_trace * max(run.network.nodes - 1, 1) or 1))
        precision = _floored(run, min(max(precision, new.precision / 64), new.precision * 4))
        active = new.active
        if thresholds.any():
            margin = np.where(active, 1 - 1.3 * RESTING_ERROR, 1 - RESTING_ERROR)
            active = (np.abs(base.gradient) >= margin * thresholds) | (point != 0)

        flags |= self._idle(run, step.energy <= 1e-29 * abs(base.value) or precision == _floored(run, 0))
        if Flag.ACCEPT in flags:
            # A start that is optimal, as under a large l1, is not left for the sake of rounded gradients.
            still = (
                not self.pairs.steps
                and np.count_nonzero(thresholds == 0) <= 1 < len(point)
                and not active[thresholds > 0].any()
            )
            flags |= self._assess(run, still and not problem.is_kinked)
        if Flag.ANCHOR in flags or self._is_too_sharp(run):
            return self._stay(run, flags, precision, active)
        return Order(flags, precision, active, point, spacing)

    def _stay(self, run: Run, flags: Flag, precision: float, active: np.ndarray) -> Order:
        """Evaluate the base again. A kinked loss is smoothed less with each new set of multipliers, up to a point
        and beyond it while they converge slowly; it is smoothed more when many of the first steps fail."""
        base, sharpness, self.energy = self.base, self.base.sharpness or run.problem.curvature, 0.0
        if Flag.ANCHOR in flags:
            slow = base.mismatch > self.anchored_mismatch / 2
            sharpness *= 3 if sharpness < 60 * run.problem.curvature / 10**self.softenings else 1 + slow
            self.anchored_mismatch, self.setbacks = base.mismatch, 0
        elif self._is_too_sharp(run):
            sharpness, self.setbacks, self.softenings = sharpness / 10, 0, self.softenings + 1
        return Order(flags | Flag.STAY, precision, active | (base.x != 0), base.x, sharpness=sharpness)

    def _centred(self, run: Run, v: np.ndarray) -> np.ndarray:
        """Adding the same to every class changes no loss. Under l2 alone the optimum adds nothing, and so do steps."""
        problem = run.problem
        if not (
            isinstance(problem, LinearProblem) and problem.rows.outputs > 1 and self.split and self.split[1].is_zero
        ):
            return v
        lines, share = v.reshape(-1, problem.rows.outputs), np.full(problem.rows.outputs, 1 / problem.rows.outputs)
        return (lines - (lines @ share)[:, None]).ravel()

    def _takes_two_loops(self, run: Run) -> bool:
        return self.split is not None and self.split[1].is_zero and run.problem.size > TWO_LOOP_SIZE

    def _is_too_sharp(self, run: Run) -> bool:
        return run.problem.is_kinked and self.anchored_mismatch == math.inf and self.setbacks >= 4 * 2**self.softenings

    def _judge(self, run: Run, new: Reading, ridge: np.ndarray) -> Flag:
        """Learn from the step under trial, and accept it or damp the next."""
        base, level, accepted = self.base, self.guess.measure(run.problem), new.value < math.inf
        step, rise = self._centred(run, new.x - base.x), new.value - base.value
        if self.energy and accepted:
            change = self._centred(run, new.gradient - base.gradient)
            bend = step @ (change + ridge * step) / (2 * self.energy)  # the true curvature over the model's
            if self.energy > 1e-10 * abs(base.value):
                accepted = rise < 0
            else:  # the objective's rounding errors hide the decrease, but the gradients show it
                accepted = bend < 2 and rise <= 1e-9 * abs(base.value)
            if rise < -1.5 * self.energy and bend < 0.4 and not self.damping * 1e3 > self.guess.level:
                self.guess.embolden(2)
            known = (new.known & base.known) | (step != 0)
            if (accepted or rise < 30 * self.energy) and step.any():
                places, change = np.flatnonzero(known), change / math.sqrt(level * self.guess.level)
                pair = (places[:0], step, change) if known.all() else (places, step[places], change[places])
                self.pairs.add(*pair, 1_000_000 if self._takes_two_loops(run) else 30_000)
        if accepted:
            self.base, self.damping, self.refusals = new, self.damping / 4, 0 if self.energy else self.refusals
            self.guess.move(run.problem, level)
        else:
            severity = min(max(rise / self.energy, 0.5), 10.0) if self.energy and rise < math.inf else 10.0
            length = float(self.guess.describe_columns(run.problem)[0] @ step**2)
            self.damping = 2 * self.damping + (severity * self.energy / (2 * length) if length else 0.0)
            self.guess.embolden(1 / 4)
            self.refusals, self.setbacks = self.refusals + 1, self.setbacks + 1
        is_best = new.objective < self.best_objective + accepted * 1e-13 * abs(new.objective)
        self.best_objective = new.objective if is_best else self.best_objective
        return Flag(Flag.ACCEPT * accepted + Flag.BEST * is_best)

    def _step(self, run: Run, ridge: np.ndarray, rest: Penalty, thresholds: np.ndarray) -> tuple[Step, Model | None]:
        problem, x = run.problem, self._centred(run, self.base.x)
        gradient = self._centred(run, self.base.gradient) + ridge * x
        working = _working_set(x, gradient, thresholds, rest, self.guess.level)
        used = self.pairs.with_moved(working, len(x))
        self.guess.update(problem, working, used, run.network.nodes)
        squares, counts = self.guess.describe_columns(problem)
        if self._takes_two_loops(run):
            self.guess.spread(problem, ridge)
            return smooth_step(x, gradient, self.guess, self.pairs, squares, ridge, self.damping), None
        model = Model(working, used, self.guess, self.pairs, squares, ridge)
        squares, counts = squares[model.where], counts[model.where]
        model.stiffen(self.damping * squares)
        step = model.minimise(x, gradient, rest)
        if isinstance(problem, LinearProblem) and problem.loss.is_exponential and len(self.guess.curvatures):
            # Curvature can grow e-fold for each unit that a prediction moves, and rare columns move their rows far.
            entries, stiffness = np.sqrt(squares * (len(self.guess.curvatures) + 0.5) / (counts + 0.5)), 1.0
            for _ in range(2):
                reach = (
                    np.abs(step.target[model.where] - x[model.where]) * entries / (SAFE_MOVE * self.guess.boldness)
                ).clip(1)
                if reach.max(initial=0) < 1.3:
                    break
                growth = stiffness * (reach / (1 + np.log(reach)) - 1)
                model.stiffen(growth * self.guess.level * squares)
                stiffness += growth
                step = model.minimise(x, gradient, rest)._replace(inverse_trace=step.inverse_trace)
        return step, model

    def _round(self, step: Step, model: Model | None, ridge: np.ndarray, penalty: Penalty) -> tuple[float, np.ndarray]:
        """The coarsest grid on which the step loses little of its decrease, and the target on it."""
        target, x, allowed = step.target, self.base.x, STEP_ROUNDING * step.energy
        finest = 2.0**-50 * max(np.abs(target).max(), np.abs(x).max(), 1e-200)
        spacing = pack_scale(max(math.sqrt(24 * allowed / step.trace), finest))[1]
        if isinstance(penalty, ElasticNetPenalty) or model is None:
            levels = np.rint(target / spacing)
            if isinstance(penalty, ElasticNetPenalty) and penalty.is_bounded:  # round outward, to land on the bound
                levels = np.where(target <= penalty.lower, np.floor(target / spacing), levels)
                levels = np.where(target >= penalty.upper, np.ceil(target / spacing), levels)
            return spacing, levels * spacing
        slope = self.base.gradient + ridge * x + model.times(target - x)
        while True:
            point = np.rint(target / spacing) * spacing
            landed = penalty.project(point)
            lost = (slope + model.times(landed - target) / 2) @ (landed - target)
            lost += penalty.value(landed) - penalty.value(target)
            if lost <= 3 * allowed + 1e-15 * abs(self.base.value) or spacing <= 4 * finest:
                return spacing, point
            spacing = pack_scale(spacing / 4)[1]

    def _assess(self, run: Run, is_first_and_still: bool) -> Flag:
        """Whether the base should pass a check and, for a kinked loss, whether its multipliers are due to change."""
        base, allowed = self.base, run.tol * abs(self.base.objective)
        if base.objective <= run.problem.negligible or is_first_and_still:
            return Flag.CHECK
        if isinstance(run.problem, LinearProblem) and self.energy > max(allowed, 0.1 * base.mismatch):
            return Flag(0)
        gap = foreseen_gap(run, base.x, base.gradient, base.objective)
        mismatch, flags = base.mismatch / allowed if base.mismatch else 0.0, Flag(0)
        self.since_check += 1
        # After a failed check, wait for real progress, or for a few rounds.
        if gap + mismatch <= 0.8 and (gap + mismatch < self.checked_gap / 2 or self.since_check > 5):
            self.checked_gap, self.since_check, self.checks = gap + mismatch, 0, self.checks + 1
            flags = Flag.CHECK | Flag(Flag.STUCK * (self.checks > PATIENCE))
        return flags | Flag(Flag.ANCHOR * bool(mismatch > 0.1 and gap < 0.3 * mismatch))

    def _idle(self, run: Run, is_idle: bool) -> Flag:
        self.idle_rounds = self.idle_rounds + 1 if is_idle else max(self.idle_rounds - 1, 0)
        if self.idle_rounds == PATIENCE // 8:  # the model may be at fault, and not float64
            self.pairs, self.guess.boldness, self.damping = Pairs(), 1.0, 0.0
        return Flag(Flag.STUCK * (self.idle_rounds > PATIENCE))


def _working_set(
    x: np.ndarray, gradient: np.ndarray, thresholds: np.ndarray, penalty: Penalty, level: float
) -> np.ndarray:
    """The non-zeros, the coordinates without a threshold, and the strongest of those that pass theirs."""
    if len(x) <= TWO_LOOP_SIZE and not isinstance(penalty, ElasticNetPenalty):
        return np.arange(len(x))
    if not isinstance(penalty, ElasticNetPenalty):
        return np.flatnonzero((x != 0) | (penalty.prox(x - gradient / level, 1 / level) != 0))
    working = (x != 0) | (thresholds == 0)
    violators = np.flatnonzero((np.abs(gradient) > thresholds) & ~working)
    room = int(max(300, 2 * np.count_nonzero(x)))
    if len(violators) > room:
        violators = violators[np.argpartition(thresholds[violators] - np.abs(gradient[violators]), room)[:room]]
    working[violators] = True
    return np.flatnonzero(working)


def _floored(run: Run, precision: float) -> float:
    return max(precision, 2.0**-50 * run.problem.gradient_scale)
