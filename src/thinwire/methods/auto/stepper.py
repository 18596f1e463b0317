"""Choosing the coordinates that may move, and the model's step in them."""

import numpy as np

from thinwire.methods.auto.curvature import Guess
from thinwire.methods.auto.lbfgs import conjugate_newest, two_loop_step
from thinwire.methods.auto.minimum import minimise
from thinwire.methods.auto.model import Model, Step
from thinwire.methods.auto.pairs import Pairs
from thinwire.methods.auto.reading import Reading
from thinwire.problem.linear import LinearProblem
from thinwire.problem.penalties import ElasticNetPenalty
from thinwire.protocols.run import Run

SMALL = 300  # up to this many coordinates, a model of all of them is cheap
MODEL_ENTRIES, LOOP_ENTRIES = 30_000, 1_000_000  # of the pairs kept; a model's cost grows faster with them
SAFE_MOVE = 0.7  # of a prediction, within which an exponential loss follows its model


class Stepper:
    """Holds no state of the run: only the penalty, split into its l2 part, which joins the model, and the rest."""

    def __init__(self, run: Run) -> None:
        problem = self.problem = run.problem
        self.nodes = run.network.nodes
        ridge, self.penalty = problem.penalty.split_ridge()
        self.ridge, self.thresholds = (
            np.ascontiguousarray(np.broadcast_to(ridge, problem.size)),
            self.penalty.thresholds((problem.size,)),
        )
        self._has_ridge = bool(self.ridge.any())
        self.groups = self.penalty.groups((problem.size,))
        self._never_rests = self.thresholds == 0
        self.is_sparse = not self._never_rests.all()
        self._two_loops = self.penalty.is_zero and problem.size > SMALL
        self._classes = problem.rows.outputs if isinstance(problem, LinearProblem) and self.penalty.is_zero else 1

    def centred(self, v: np.ndarray) -> np.ndarray:
        """Adding the same to every class changes no loss. Under l2 alone the optimum adds nothing, and so do steps."""
        if self._classes == 1:
            return v
        lines = v.reshape(-1, self._classes)
        return (lines - lines @ np.full((self._classes, 1), 1 / self._classes)).ravel()

    def smooth_gradient(self, gradient: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The losses' gradient plus the ridge's."""
        return gradient + self.ridge * x if self._has_ridge else gradient

    def learn(self, pairs: Pairs, step: np.ndarray, change: np.ndarray, known: np.ndarray, level: float) -> None:
        """Keep a step and the gradient's change over it, between points whose typical level is `level`."""
        pairs.add(step, change / level, known, LOOP_ENTRIES if self._two_loops else MODEL_ENTRIES)
        if self._two_loops:
            conjugate_newest(pairs, level, self.ridge)

    def step(self, base: Reading, guess: Guess, pairs: Pairs, damping: float) -> tuple[Step, Model | None]:
        problem, x = self.problem, self.centred(base.x)
        gradient = self.smooth_gradient(self.centred(base.gradient), x)
        working = self._working_set(x, gradient, guess.level)
        used = pairs.with_moved(working, len(x))
        guess.update(problem, working, used, self.nodes)
        squares, model = guess.describe_columns(problem)[0], None
        if self._two_loops:
            guess.flatten(problem, self.ridge)
            step = two_loop_step(x, gradient, guess, pairs, squares, self.ridge, damping)
        else:
            model = Model(working, used, guess, pairs, squares, self.ridge)
            if damping:
                model.stiffen(damping * squares[model.where])
            step = minimise(model, x, gradient, self.penalty)
            if isinstance(problem, LinearProblem) and problem.loss.is_exponential and len(guess.curvatures):
                step = self._cautious(step, model, guess, x, gradient)
        return step if self._classes == 1 else step._replace(target=self.centred(step.target)), model

    def _working_set(self, x: np.ndarray, gradient: np.ndarray, level: float) -> np.ndarray:
        """The non-zeros, the coordinates without a threshold, and the strongest of those that pass theirs."""
        separable = isinstance(self.penalty, ElasticNetPenalty) or self.groups is not None
        if not self.is_sparse if separable else len(x) <= SMALL:
            return np.arange(len(x))
        working = x != 0
        if not separable:
            return np.flatnonzero(working | (self.penalty.prox(x - gradient / level, 1 / level) != 0))
        room = max(SMALL, 2 * int(np.count_nonzero(working)))
        working |= self._never_rests
        excess = self.excess(np.abs(gradient))
        if self.groups is not None:
            working |= (np.bincount(self.groups.members, working)[self.groups.members] * self.groups.weights) > 0
        violators = (excess > 0) & ~working
        if np.count_nonzero(violators) > room:
            violators &= excess >= np.partition(excess[violators], -room)[-room]
        return (working | violators).nonzero()[0]

    def excess(self, sizes: np.ndarray) -> np.ndarray:
        """By how much gradients of these sizes pass their thresholds at zero. A group's entries share one value."""
        if self.groups is None:
            return sizes - self.thresholds
        (base, members, weights), grouped = self.groups, self.groups.weights > 0
        beyond = (sizes - base.l1).clip(0) / np.where(grouped, weights, np.inf)
        strain = np.sqrt(np.bincount(members, beyond**2))
        typical = np.bincount(members, self.thresholds) / np.bincount(members).clip(1)
        return np.where(grouped, ((strain - 1) * typical)[members], sizes - self.thresholds)

    def _cautious(self, step: Step, model: Model, guess: Guess, x: np.ndarray, gradient: np.ndarray) -> Step:
        """Curvature can grow e-fold for each unit that a prediction moves, and rare columns move their rows far.
        Stiffen the coordinates that would, so that they move by about the logarithm of that distance."""
        (squares, counts), where = guess.describe_columns(self.problem), model.where
        squares, counts = squares[where], counts[where]
        entries = np.sqrt(squares / (counts + 0.5)) * (
            (len(guess.curvatures) + 0.5) ** 0.5 / (SAFE_MOVE * guess.boldness)
        )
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
