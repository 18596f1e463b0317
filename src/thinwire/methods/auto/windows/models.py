"""A quadratic model for each strength of a window: the pooled Hessian, scaled and corrected by its own secant pairs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire._utils.jit import in_threads, kernel
from thinwire.methods.auto.active_set import by_coordinates
from thinwire.methods.auto.descent import Quadratic, descend_groups
from thinwire.methods.auto.hessian_model import Matrix, dot, make_conjugate, times, with_bfgs
from thinwire.methods.auto.tuning import TUNING
from thinwire.methods.auto.windows.accuracy import Aims
from thinwire.methods.auto.windows.hessian import WindowHessian
from thinwire.methods.auto.windows.messages import middle_of, taken
from thinwire.methods.auto.windows.terms import L1, L2, LOWER, UPPER, WEIGHTS, Terms
from thinwire.methods.auto.windows.tuning import WINDOW


@dataclass
class Models:
    """Arrays have a line for each strength, and last a column for each coordinate of the working set."""

    x: np.ndarray  # the last accepted points
    gradient: np.ndarray
    is_fine: np.ndarray  # where that was rounded finely
    steps: np.ndarray  # the last few, oldest first,
    changes: np.ndarray  # and the gradient's over them; NaN where they are not known
    curvature: np.ndarray  # s'Bs of the steps under way
    scales: np.ndarray  # on the Hessian

    @classmethod
    def at(cls, points: np.ndarray, gradients: np.ndarray, is_fine: np.ndarray) -> "Models":
        """With no pairs."""
        count, size = points.shape
        steps, changes = np.zeros((2, count, WINDOW.pairs, size))
        return cls(points.copy(), gradients, is_fine.copy(), steps, changes, np.zeros(count), np.ones(count))

    def spread(self, count: int) -> "Models":
        """So many copies of the last strength's. Their one pair is the path's last step."""
        last, before = np.full(count, -1), max(len(self.x) - 2, 0)
        new = self.at(self.x[last], self.gradient[last], self.is_fine[last])
        is_known = self.is_fine[-1] & self.is_fine[before]
        new.steps[:, -1] = self.x[-1] - self.x[before]
        new.changes[:, -1] = np.where(is_known, self.gradient[-1] - self.gradient[before], np.nan)
        return new

    def middle(self, chosen: np.ndarray, is_ahead: bool) -> np.ndarray:
        """The point of the middle `chosen` strength; or, before any step, where the path's last step points to."""
        middle = middle_of(chosen)
        return self.x[middle] + is_ahead * middle * self.steps[middle, -1] * (self.x[middle] != 0)

    def move_to(self, places: np.ndarray, added: np.ndarray) -> None:
        """Another working set, whose coordinates had these `places` in the last; or -1, and the `added` gradients."""
        self.x, self.gradient, self.is_fine = (taken(part, places) for part in (self.x, self.gradient, self.is_fine))
        self.steps, self.changes = taken(self.steps, places), taken(self.changes, places, np.nan)
        self.gradient[:, places < 0] = added

    def learn(
        self,
        points: np.ndarray,
        gradients: np.ndarray,
        is_fine: np.ndarray,
        is_live: np.ndarray,
        rounding: np.ndarray,
        coarse: np.ndarray,
    ) -> np.ndarray:
        """Take in an evaluation. Returns which steps are accepted: those that met under twice their curvature.

        `rounding` is the most curvature that the points' rounding can explain, and `coarse` the most change of a
        gradient that is not fine.
        """
        known = self.x, self.gradient, self.is_fine, self.steps, self.changes, self.curvature
        return _learn(*known, rounding, coarse, points, gradients, is_fine, is_live)

    def minimise(
        self, hessian: WindowHessian, terms: Terms, aims: Aims, chosen: np.ndarray, is_exact: bool, is_far: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """For the `chosen` strengths: the minimum of the model plus the penalty, and the gradient's change up to it."""
        targets, moved, (count, pairs, size) = self.x.copy(), np.zeros(self.x.shape), self.steps.shape
        products, used = np.zeros(self.steps.shape), np.zeros((count, pairs), bool)
        used[chosen] = np.any(self.steps[chosen], axis=2)
        products[used] = self.steps[used].astype(np.float32) @ hessian.matrix
        models = hessian.matrix, hessian.blur, self.scales, self.x, self.gradient, self.steps, self.changes, products
        limits = WINDOW.efforts[is_exact], TUNING.conjugacy, TUNING.bfgs_limits, TUNING.group_search, WINDOW.most_scale
        penalties = terms.table, terms.by_group(), aims.ratios, aims.inner_ratios

        def solve(share: np.ndarray) -> None:
            _minimise(*models, *penalties, share, is_far, limits, targets, moved)

        if size > TUNING.small_block:
            in_threads(solve, [chosen[first :: WINDOW.shares] for first in range(WINDOW.shares)])
        elif size:
            solve(chosen)
        return targets, moved


@kernel
def _learn(
    x: np.ndarray,
    gradient: np.ndarray,
    was_fine: np.ndarray,
    steps: np.ndarray,
    changes: np.ndarray,
    curvature: np.ndarray,
    rounding: np.ndarray,
    coarse: np.ndarray,
    points: np.ndarray,
    gradients: np.ndarray,
    is_fine: np.ndarray,
    is_live: np.ndarray,
) -> np.ndarray:
    accepted = np.empty(x.shape[0], np.bool_)
    for k in range(x.shape[0]):
        found = 0.0
        for j in range(x.shape[1]):
            step, is_known = points[k, j] - x[k, j], is_fine[k, j] and was_fine[k, j]
            found += step * (gradients[k, j] - gradient[k, j]) - (0.0 if is_known else abs(step) * coarse[j])
        accepted[k] = curvature[k] <= 0 or found <= 2 * curvature[k] + rounding[k]
        if is_live[k] and curvature[k] > rounding[k] / 12:  # else the step is mostly its rounding
            for pair in range(1, steps.shape[1]):
                for j in range(x.shape[1]):
                    steps[k, pair - 1, j], changes[k, pair - 1, j] = steps[k, pair, j], changes[k, pair, j]
            for j in range(x.shape[1]):
                steps[k, -1, j] = points[k, j] - x[k, j]
                changes[k, -1, j] = gradients[k, j] - gradient[k, j] if is_fine[k, j] and was_fine[k, j] else np.nan
        for j in range(x.shape[1] * accepted[k]):
            x[k, j], gradient[k, j], was_fine[k, j] = points[k, j], gradients[k, j], is_fine[k, j]
    return accepted


@kernel
def _minimise(
    hessian: np.ndarray,
    blur: float,
    scales: np.ndarray,
    x: np.ndarray,
    gradient: np.ndarray,
    steps: np.ndarray,
    changes: np.ndarray,
    products: np.ndarray,
    table: np.ndarray,
    groups: tuple[np.ndarray, np.ndarray] | None,
    ratios: np.ndarray,
    aims: np.ndarray,
    chosen: np.ndarray,
    is_far: bool,
    limits: Any,
    targets: np.ndarray,
    moved: np.ndarray,
) -> None:
    """Each problem is divided by its model's scale. If the minima are far, each search starts from the one before."""
    (effort, conjugacy, bfgs_limits, (tries, overshoot), most_scale), size = limits, hessian.shape[0]
    order = np.arange(size) if groups is None else groups[0]
    for at, k in enumerate(chosen):
        S, Y, BS = steps[k].copy(), changes[k].copy(), products[k]
        scale = scales[k] = _scale(S, Y, BS, blur, most_scale) or scales[k]
        ridge, extra, slope, l1, weights = np.empty((5, size))
        for j in range(size):
            ridge[j] = ratios[k] * table[L2, j] / scale
            extra[j], slope[j] = blur + ridge[j], gradient[k, j] / scale + ridge[j] * x[k, j]
            l1[j], weights[j] = table[L1, j] * aims[k] / scale, table[WEIGHTS, j] * aims[k] / scale
        for pair in range(S.shape[0]):
            for j in range(size):
                Y[pair, j] = Y[pair, j] / scale + ridge[j] * S[pair, j]
                BS[pair, j] += extra[j] * S[pair, j]
        make_conjugate(S, Y, BS, conjugacy)
        block, extra, factors, signs, diagonal = with_bfgs(hessian, extra, np.empty((size, 0)), S, Y, BS, bfgs_limits)
        B, u = Matrix(block, extra, factors, signs, diagonal), targets[k]
        quadratic = Quadratic(B, order, x[k], slope, l1, table[LOWER], table[UPPER])
        for j in range(size * (is_far and at > 0)):
            u[j] = targets[chosen[at - 1], j]
        if groups is None:
            by_coordinates(quadratic, u, effort)
        if groups is not None:
            descend_groups(quadratic, u, groups[1], weights, (effort[1][2], effort[0], tries, overshoot))
        for j, change in enumerate(times(B, u - x[k])):
            moved[k, j] = scale * change


@kernel
def _scale(S: np.ndarray, Y: np.ndarray, HS: np.ndarray, blur: float, most: float) -> float:
    """The pairs' mean curvature over the Hessian's, or 0. Those that are off by over `most` times are erased."""
    total = count = 0.0
    for pair in range(S.shape[0]):
        found, assumed = 0.0, dot(S[pair], HS[pair])
        for j in range(S.shape[1]):
            found += S[pair, j] * (HS[pair, j] if np.isnan(Y[pair, j]) else Y[pair, j])
        assumed += blur * dot(S[pair], S[pair])
        if assumed / most < found < assumed * most:
            total, count = total / 2 + np.log(found / assumed), count / 2 + 1
        else:
            S[pair], Y[pair], HS[pair] = 0.0, 0.0, 0.0
    return np.exp(total / count) if count else 0.0
