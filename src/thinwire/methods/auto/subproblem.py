"""The step from the base: the minimum of the quadratic model plus the penalty."""

import numpy as np

from thinwire.methods.auto.hessian_model import HessianModel, Step
from thinwire.methods.auto.initial_hessian import InitialHessian
from thinwire.methods.auto.lbfgs import conjugate_newest, lbfgs_step
from thinwire.methods.auto.messages import PooledEvaluation
from thinwire.methods.auto.profile import Profile
from thinwire.methods.auto.secant_pairs import SecantPair, SecantPairs
from thinwire.methods.auto.solvers import minimise
from thinwire.methods.auto.tuning import TUNING
from thinwire.methods.auto.working_set import Thresholds


class Subproblem:
    """Sets up each round's model, and picks its solver. It holds no state of the run."""

    def __init__(self, profile: Profile) -> None:
        self.profile, self.thresholds = profile, Thresholds(profile.penalty, profile.problem.size)
        self.uses_lbfgs = profile.penalty.is_zero and profile.problem.size > TUNING.small_model
        self._classes = profile.outputs if profile.penalty.is_zero else 1

    def centred(self, v: np.ndarray) -> np.ndarray:
        """Adding the same to every class changes no loss. Under l2 alone the optimum adds nothing, and so do steps."""
        if self._classes == 1:
            return v
        lines = v.reshape(-1, self._classes)
        return (lines - lines @ np.full((self._classes, 1), 1 / self._classes)).ravel()

    def secant_pair(self, base: PooledEvaluation, new: PooledEvaluation) -> SecantPair:
        """The pair between two points, centred as steps are."""
        coordinates, step, change = pair = SecantPair.between(base, new)
        return pair if len(coordinates) else SecantPair(coordinates, self.centred(step), self.centred(change))

    def keep(self, pairs: SecantPairs, pair: SecantPair, mean_curvature: float) -> None:
        """Add a pair between points where the rows have about this mean curvature."""
        pairs.add(pair, mean_curvature, TUNING.lbfgs_entries if self.uses_lbfgs else TUNING.bfgs_entries)
        if self.uses_lbfgs:
            conjugate_newest(pairs, mean_curvature, self.profile.ridge)

    def solve(self, base: PooledEvaluation, initial: InitialHessian, pairs: SecantPairs, damping: float) -> Step:
        """Bring the initial Hessian up to date, and minimise the model on the working set."""
        profile, x, gradient = self.profile, self.centred(base.x), self.centred(base.gradient)
        gradient = gradient + profile.ridge * x if profile.has_ridge else gradient
        working = self.thresholds.working_set(x, gradient, initial.mean_curvature)
        initial.update(profile, working, used := working | pairs.moved())
        if self.uses_lbfgs:
            step = lbfgs_step(profile, initial, pairs, x, gradient, damping)
        else:
            model = HessianModel(profile, initial, pairs, working, used)
            if damping:
                model.damp(damping)
            step = minimise(model, x, gradient, profile.penalty)
            if profile.own_rows and profile.linear.loss.is_exponential:
                step = self._limit_moves(step, model, initial, x, gradient)
        return step if self._classes == 1 else step._replace(target=self.centred(step.target))

    def _limit_moves(
        self, step: Step, model: HessianModel, initial: InitialHessian, x: np.ndarray, gradient: np.ndarray
    ) -> Step:
        """Curvature can grow e-fold for each unit that a prediction moves, and rare columns move their rows far.
        Stiffen the coordinates that would, so that they move by about the logarithm of that distance."""
        profile, where, added = self.profile, model.where, 0.0
        squares, shares = profile.mean_squares[where], (profile.counts[where] + 0.5) / (profile.own_rows + 0.5)
        entries = np.sqrt(squares / shares) / (TUNING.safe_move * initial.trust)  # a column's typical non-zero
        for _ in range(TUNING.move_passes):
            move = np.abs(step.target[where] - x[where])
            if not np.count_nonzero(move * entries >= TUNING.unsafe_ratio):
                break
            reach, along = np.maximum(move * entries, 1), 2 * step.predicted_decrease / float(squares @ move**2)
            curvature = min(initial.mean_curvature, TUNING.flat_stiffness * along)
            growth = (reach / (1 + np.log(reach)) - 1) * (added + curvature * squares)
            model.stiffen(growth)
            added += growth
            step = minimise(model, x, gradient, profile.penalty)._replace(inverse_trace=step.inverse_trace)
        return step
