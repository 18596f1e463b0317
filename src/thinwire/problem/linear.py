"""A linear model on rows, in the coordinates that methods work in."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from thinwire.problem.base import LocalProx, Problem, Smoothness
from thinwire.problem.losses import Kinked, Loss
from thinwire.problem.penalties import Penalty
from thinwire.problem.rows import NO_KEYS, Narrow, RowBlock

POWER_ITERATIONS = 30


@dataclass(frozen=True)
class View:
    """What only the coordinator knows after set-up."""

    squares: np.ndarray  # the pooled mean squares of the columns as methods see them
    own_squares: np.ndarray  # the same in its own rows
    varies: np.ndarray  # whether its own rows show how each column varies
    unlikeness: float  # the mean squared distance of its own columns' means from the pooled ones, in deviations


@dataclass(frozen=True)
class Pooled:
    """What every node knows of all rows after set-up."""

    weight: float
    target_mean: np.ndarray  # one entry per output
    target_spread: float
    scale: np.ndarray  # methods see the columns as (x - centre) / scale
    centre: np.ndarray
    deviation: np.ndarray | None = None  # exact standard deviations, when the penalty acts on standardised columns
    target_shift: float = 0.0  # taken from every target, so that a large mean costs the intercept no digits
    view: View | None = None


class LinearProblem(Problem):
    """The weighted mean loss of x.w + b over all rows, plus a penalty on w.

    `rows.weights` must sum to 1 over all nodes. `penalised` lists the columns that the penalty sees.
    """

    def __init__(self, rows: RowBlock, loss: Loss, penalty: Penalty, pooled: Pooled, penalised: np.ndarray) -> None:
        self.rows, self.loss, self.pooled, self.penalised = rows, loss, pooled, penalised
        self.size = rows.size
        self.description = f"the {loss.name} loss"
        self.is_kinked = isinstance(loss, Kinked)
        self.has_gradient = not self.is_kinked
        self.is_smooth = loss.max_curvature < np.inf
        rows.keeps_predictions = self.is_kinked
        rows.frame[0], rows.frame[1] = 1 / pooled.scale, pooled.centre
        places = penalised[:, None] * rows.outputs + np.arange(rows.outputs)
        factors = (1 if pooled.deviation is None else pooled.deviation[penalised]) / pooled.scale[penalised]
        self._shape = (rows.outputs,) if rows.outputs > 1 else ()
        places, factors = places.reshape(-1, *self._shape), np.repeat(factors, rows.outputs).reshape(-1, *self._shape)
        self.penalty = penalty.embedded(places, factors, self.size)
        start = np.zeros(self.size)  # zeros that are never written take no memory
        start[rows.width * rows.outputs :] = loss.link(pooled.target_mean)[: rows.outputs * rows.intercept]
        self.start = self.penalty.project(start)
        self.curvature, self.gradient_scale = loss.scales(pooled.target_mean, pooled.target_spread)

    def evaluate(self, points: np.ndarray, batch: int = 0, keys: Any = NO_KEYS) -> tuple[np.ndarray, np.ndarray]:
        return self.rows.loss_and_gradient(self.loss, self.loss.parameters, points, batch, keys)

    def evaluate_lean(self, point: np.ndarray, narrow: Narrow | None) -> tuple[np.ndarray, np.ndarray]:
        """`evaluate` by a lean pass. Outside `narrow` the point must be zero, and the gradients are left at zero."""
        if narrow is None:
            return self.rows.lean_pass(self.loss, point)
        gradients = np.zeros((len(self.rows.shards), self.size))
        losses, gradients[:, narrow.places] = narrow.rows.lean_pass(self.loss, point[narrow.places])
        return losses, gradients

    def evaluate_smoothed(self, point: np.ndarray, anchors: np.ndarray, sharpness: float) -> tuple[Any, np.ndarray]:
        """For a kinked loss: its augmented Lagrangian around each row's slope in `anchors`, and the gradient."""
        rows = self.rows
        offsets = rows.offsets.copy()
        rows.offsets += anchors / sharpness
        losses, gradients = rows.loss_and_gradient(self.loss, (sharpness, self.loss.parameters[1]), point)
        rows.predictions -= anchors / sharpness
        rows.offsets[:] = offsets
        return losses - rows.node_sums(anchors**2) / (2 * sharpness), gradients

    def kinked_losses(self) -> np.ndarray:
        """Each node's unsmoothed loss at the latest predictions."""
        residuals, (low, high) = self.rows.predictions - self.rows.targets, self.slope_range()
        return self.rows.node_sums(np.maximum(low * residuals, high * residuals))

    def dual_targets(self, rows: slice = slice(None)) -> np.ndarray:
        """Some rows' targets as `Loss.conjugate` takes them."""
        targets, outputs = self.rows.targets[rows], self.rows.outputs
        return targets if outputs == 1 else (targets == np.arange(outputs)[:, None]).astype(np.float64).T

    def slope_range(self, rows: slice = slice(None)) -> tuple[Any, Any]:
        return self.loss.slope_range(self.dual_targets(rows))

    @cached_property
    def negligible(self) -> float:
        """An objective this small is an exact fit, as far as float64 can tell."""
        if self.loss.target_kind == "class":  # below the first, no row can be misclassified
            return min(1e-6, 1e-4 / self.pooled.weight) if self.penalty.is_zero else 1e-14
        error = 1e-11 * self.pooled.target_spread + 1e-15 * (
            abs(self.pooled.target_shift) + abs(self.pooled.target_mean[0])
        )
        return error**2 if self.has_gradient and self.is_smooth else 1e-2 * error

    @cached_property
    def faint(self) -> np.ndarray | None:
        """Where the penalty is so faint that float64 cannot resolve its dual constraint, if anywhere."""
        scale = self.gradient_scale
        faint = self.penalty.tolerances((self.size,), 1e-4, 1e-7 * scale**2 / self.curvature) < 1e-13 * scale
        return faint if faint.any() else None

    @cached_property
    def first_share(self) -> float:
        """The first local node's share of the weight."""
        return float(self.rows.weights[self.rows.node_rows[0]].sum())

    def first_node(self) -> "LinearProblem":
        """The part of the problem that node 0 holds."""
        own = copy.copy(self)
        own.rows = self.rows.first_node()
        return own

    def smoothness(self) -> Smoothness:
        rows, bound = self.rows, self.loss.max_curvature if self.is_smooth else self.curvature
        vectors = np.tile(1.5 + np.cos(np.arange(self.size) ** 2), (len(rows.shards), 1))
        for _ in range(POWER_ITERATIONS):
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-300)
            vectors = rows.backward(rows.forward(vectors))
        norms = rows.squared_norms()
        samples = [(norms[own] * rows.weights[own]).max(initial=0) * (own.stop - own.start) for own in rows.node_rows]
        traces = rows.node_sums(norms) * rows.outputs / self.size
        return Smoothness(bound * np.linalg.norm(vectors, axis=1), bound * np.array(samples), bound * traces)

    def local_prox(self, memory: dict[str, np.ndarray]) -> LocalProx:
        from thinwire.problem.local_prox import make_local_prox

        return make_local_prox(self, memory)

    def work(self, batch: int = 0) -> float:
        rows = self.rows
        share = min(1.0, batch / max(rows.starts[1], 1)) if batch else 1.0
        return float(share * rows.entries[0] * rows.outputs + self.size)

    def point(self, coef: np.ndarray, intercept: Any) -> np.ndarray:
        """The point of a model in the user's units."""
        coef = np.reshape(coef, (self.rows.width, self.rows.outputs))
        shifted = (
            [np.ravel(intercept) - self.pooled.target_shift + self.pooled.centre @ coef] if self.rows.intercept else []
        )
        return np.concatenate([(coef * self.pooled.scale[:, None]).ravel(), *shifted])

    def model(self, point: np.ndarray) -> tuple[np.ndarray, Any]:
        """A point's coefficients and intercept in the user's units; with several classes, a column for each."""
        lines = point.reshape(-1, self.rows.outputs)
        coef = lines[: self.rows.width] / self.pooled.scale[:, None]
        intercept = lines[self.rows.width :].sum(axis=0) - self.pooled.centre @ coef + self.pooled.target_shift
        if self.rows.outputs == 1:
            return coef[:, 0], float(intercept[0])
        # Adding the same to every class changes no prediction; where it changes no penalty either, centre.
        centred = lines - lines.mean(axis=1, keepdims=True)
        free = self.penalty.unconstrained_duals(point) & self.penalty.unconstrained_duals(centred.ravel())
        free = free.reshape(lines.shape)[: self.rows.width].all(axis=1)
        coef[free] -= coef[free].mean(axis=1, keepdims=True)
        return coef, intercept - intercept.mean()
