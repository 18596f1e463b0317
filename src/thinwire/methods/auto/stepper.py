"""The step that the model takes from the base, and what it learns from the last one."""

import numpy as np

from thinwire.methods.auto.curvature import Guess
from thinwire.methods.auto.lbfgs import conjugate_newest, two_loop_step
from thinwire.methods.auto.minimum import minimise
from thinwire.methods.auto.model import Model, Step
from thinwire.methods.auto.pairs import Pairs
from thinwire.methods.auto.reading import Difference, Reading
from thinwire.methods.auto.sieve import SMALL, Sieve
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.run import Run

MODEL_ENTRIES, LOOP_ENTRIES = 30_000, 1_000_000  # of the pairs kept; a model's cost grows faster with them
SAFE_MOVE = 0.7  # of a prediction, within which an exponential loss follows its model


class Stepper:
    """Holds no state of the run: only the penalty, split into its l2 part, which joins the model, and the rest."""

    def __init__(self, run: Run) -> None:
        problem = self.problem = run.problem
        self.nodes = run.network.nodes
        ridge, self.penalty = problem.penalty.split_ridge()
        self._has_ridge, self.sieve = bool(np.any(ridge)), Sieve(self.penalty, problem.size)
        self.ridge = np.zeros(problem.size)  # zeros that are never written take no memory
        if self._has_ridge:
            self.ridge += ridge
        self._two_loops = self.penalty.is_zero and problem.size > SMALL
        self._classes = problem.rows.outputs if isinstance(problem, LinearProblem) and self.penalty.is_zero else 1

    def centred(self, v: np.ndarray) -> np.ndarray:
        """Adding the same to every class changes no loss. Under l2 alone the optimum adds nothing, and so do steps."""
        if self._classes == 1:
            return v
        lines = v.reshape(-1, self._classes)
        return (lines - lines @ np.full((self._classes, 1), 1 / self._classes)).ravel()

    def difference(self, new: Reading, base: Reading) -> Difference:
        places, step, change = found = new.less(base)
        return found if len(places) or self._classes == 1 else Difference(places, *map(self.centred, (step, change)))

    def curvature_along(self, difference: Difference) -> float:
        """s'Hs for the true Hessian H, the ridge's part included."""
        step = difference.step
        return float(step @ difference.change) + (difference.weigh(self.ridge) if self._has_ridge else 0.0)

    def learn(self, pairs: Pairs, difference: Difference, level: float) -> None:
        """Keep a difference between points whose typical level is `level`."""
        pairs.add(difference, level, LOOP_ENTRIES if self._two_loops else MODEL_ENTRIES)
        if self._two_loops:
            conjugate_newest(pairs, level, self.ridge)

    def step(self, base: Reading, guess: Guess, pairs: Pairs, damping: float) -> tuple[Step, Model | None]:
        problem, x = self.problem, self.centred(base.x)
        gradient = self.centred(base.gradient) + self.ridge * x if self._has_ridge else self.centred(base.gradient)
        working = self.sieve.working_set(x, gradient, guess.level)
        used = pairs.with_moved(working, len(x))
        guess.update(problem, working, used, self.nodes)
        squares, model = guess.describe_columns(problem)[0], None
        if self._two_loops:
            guess.flatten(problem, self.ridge)
            step = two_loop_step(x, gradient, guess, pairs, squares, self.ridge, damping)
        else:
            model = Model(working, used, guess, pairs, squares, self.ridge)
            if damping:
                model.damp(damping)
            step = minimise(model, x, gradient, self.penalty)
            if isinstance(problem, LinearProblem) and problem.loss.is_exponential and len(guess.curvatures):
                step = self._cautious(step, model, guess, x, gradient)
        return step if self._classes == 1 else step._replace(target=self.centred(step.target)), model

    def _cautious(self, step: Step, model: Model, guess: Guess, x: np.ndarray, gradient: np.ndarray) -> Step:
        """Curvature can grow e-fold for each unit that a prediction moves, and rare columns move their rows far.
        Stiffen the coordinates that would, so that they move by about the logarithm of that distance."""
        (squares, counts), where = guess.describe_columns(self.problem), model.where
        squares, counts = squares[where], counts[where]
        safe_move = SAFE_MOVE * guess.boldness / (len(guess.curvatures) + 0.5) ** 0.5
        entries = np.sqrt(squares / (counts + 0.5)) / safe_move
        added = 0.0
        for _ in range(2):
            move = np.abs(step.target[where] - x[where])
            if not np.count_nonzero(move * entries >= 1.3):
                break
            reach = np.maximum(move * entries, 1)
            level = min(guess.level, 6 * step.energy / float(squares @ move**2))  # along a flat step, far lower
            growth = (reach / (1 + np.log(reach)) - 1) * (added + level * squares)
            model.stiffen(growth)
            added += growth
            step = minimise(model, x, gradient, self.penalty)._replace(inverse_trace=step.inverse_trace)
        return step
