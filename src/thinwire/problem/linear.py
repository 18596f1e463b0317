"""A linear model on rows, in the coordinates that methods work in."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from thinwire.data.shard import Shard
from thinwire.problem import many_points
from thinwire.problem.base import LocalProx, Problem, Smoothness
from thinwire.problem.basis import Basis
from thinwire.problem.evaluation import Evaluation
from thinwire.problem.expansion import Expansion
from thinwire.problem.hessians import hessian, triangles
from thinwire.problem.local_prox import make_local_prox
from thinwire.problem.losses import Loss, PiecewiseLinear
from thinwire.problem.penalties import Penalty
from thinwire.problem.rows import NO_KEYS, NOTHING, Keep, RowBlock, Submatrix
from thinwire.problem.winsorised import Winsorised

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
    constant: np.ndarray  # whether a column is
    floor: float = 0.0  # added to each variance: columns that the l2 penalty dominates need no scale of their own
    reweighted: np.ndarray | None = None  # the columns, if any, whose scale comes from the rows that shape the fit
    deviation: np.ndarray | None = None  # exact standard deviations, when the penalty acts on standardised columns
    target_shift: float = 0.0  # taken from every target, so that a large mean costs the intercept no digits
    view: View | None = None


class LinearProblem(Problem):
    """The weighted mean loss of x.w + b over all rows, plus a penalty on w.

    `rows.weights` must sum to 1 over all nodes. `penalised` lists the columns that the penalty sees.
    """

    is_nonnegative = has_prox = True
    basis: Basis | None = None  # if `rows` are not in the user's columns
    winsorised: Winsorised | None = None
    warm_start: np.ndarray | None = None  # an earlier model's point, unless the `expansion` was taken there
    expansion: Expansion | None = None  # on the coordinator: the sum of the nodes' quadratic models, from the set-up
    least: np.ndarray | None = None  # each row's lowest loss, unless all are zero; losses here are measured from it

    def __init__(self, rows: RowBlock, loss: Loss, penalty: Penalty, pooled: Pooled, penalised: np.ndarray) -> None:
        self.rows, self.loss, self.given_penalty, self.penalised = rows, loss, penalty, penalised
        self.size = rows.size
        self._longest: list[Any] = [None] * 3  # the rows and scales last measured, and their lengths; copies share it
        self.description = f"the {loss.name} loss"
        self.is_piecewise_linear = isinstance(loss, PiecewiseLinear)
        self.has_gradient = not self.is_piecewise_linear
        self.is_smooth = loss.max_curvature < np.inf
        self.curvature, self.gradient_scale = loss.scales(pooled.target_mean, pooled.target_spread)
        self.rescale(pooled)

    @staticmethod
    def equivalent_rows(shards: Sequence[Shard]) -> Sequence[Shard]:
        """Rows that give the same loss for the same coefficients, and suit it better."""
        return shards

    def varied(self, **changes: Any) -> "LinearProblem":
        """A copy with some attributes changed, such as `given_penalty`."""
        other = copy.copy(self)
        vars(other).update(changes)
        other.rescale(other.pooled)
        return other

    def with_loss(self, loss: Loss) -> "LinearProblem":
        """A copy with the same kind of loss, but other parameters."""
        curvature, gradient_scale = loss.scales(self.pooled.target_mean, self.pooled.target_spread)
        return self.varied(loss=loss, curvature=curvature, gradient_scale=gradient_scale)

    def rescale(self, pooled: Pooled) -> None:
        """Take these centres and scales for the columns, which changes what a point means."""
        rows, penalised, self.pooled = self.rows, self.penalised, pooled
        rows.scaling[0], rows.scaling[1] = 1 / pooled.scale, pooled.centre
        places = penalised[:, None] * rows.outputs + np.arange(rows.outputs)
        factors = (1 if pooled.deviation is None else pooled.deviation[penalised]) / pooled.scale[penalised]
        shape = (rows.outputs,) if rows.outputs > 1 else ()
        self._embedding = places.reshape(-1, *shape), np.repeat(factors, rows.outputs).reshape(-1, *shape)
        self._null = np.zeros(self.size)  # zeros that are never written take no memory
        self._null[rows.width * rows.outputs :] = self.loss.link(pooled.target_mean)[: rows.outputs * rows.intercept]
        self._embed_penalty()

    def with_penalty(self, penalty: Penalty) -> "LinearProblem":
        """A copy with another penalty, in the user's units."""
        other = copy.copy(self)
        other.given_penalty = penalty
        other._embed_penalty()
        return other

    def _embed_penalty(self) -> None:
        self.penalty = self.given_penalty.embedded(*self._embedding, self.size)
        self.start, self.negligible = self.penalty.project(self._null), self._negligible()
        for name in ("faint", "free"):
            vars(self).pop(name, None)

    @property
    def linear(self) -> "LinearProblem":  # type: ignore[override]
        return self

    @property
    def rowwise(self) -> "LinearProblem":  # type: ignore[override]
        return self

    def evaluate(
        self, points: np.ndarray, batch: int = 0, keys: Any = NO_KEYS, keep: Keep = Keep.NOTHING
    ) -> Evaluation:
        return self._above_least(self.rows.evaluate(self.loss, self.loss.parameters, points, keep, batch, keys))

    def add_gradient_change(
        self, out: np.ndarray, factor: float, x: np.ndarray, reference: np.ndarray, batch: int, keys: Any
    ) -> None:
        self.rows.add_estimates(
            (self.loss.address, *self.loss.parameters), x, reference, batch, keys, factor, NOTHING, out
        )

    def evaluate_for_check(self, x: np.ndarray) -> Evaluation:
        return self.evaluate(x, keep=Keep.DUALS)

    def evaluate_in(self, submatrix: Submatrix, point: np.ndarray) -> Evaluation:
        """Outside the `submatrix` the point must be zero, and the gradients are left at zero."""
        found = self._evaluate_rows(submatrix.rows, point[submatrix.places])
        gradients = np.zeros((len(self.rows.shards), self.size))
        gradients[:, submatrix.places], found.gradients = found.gradients, gradients
        return self._above_least(found)

    def _evaluate_rows(self, rows: RowBlock, point: np.ndarray) -> Evaluation:
        return rows.evaluate(self.loss, self.loss.parameters, point, Keep.DUALS)

    def evaluate_many(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each local node and point, the loss and its gradient; and the rows' derivatives. See `many_points`."""
        losses, gradients, slopes = many_points.evaluate(self.rows, self.loss, points)
        return losses if self.least is None else losses - self.rows.node_sums(self.least)[:, None], gradients, slopes

    def evaluate_smoothed(self, point: np.ndarray, multipliers: np.ndarray, parameter: float) -> Evaluation:
        """For a non-smooth loss: its augmented Lagrangian, with this penalty `parameter`."""
        rows = self.rows
        offsets = rows.offsets.copy()
        rows.offsets += multipliers / parameter
        found = rows.evaluate(self.loss, (parameter, self.loss.parameters[1]), point, Keep.PREDICTIONS)
        found.predictions -= multipliers / parameter
        found.losses -= rows.node_sums(multipliers**2) / (2 * parameter)
        rows.offsets[:] = offsets
        return found

    def unsmoothed_losses(self, predictions: np.ndarray) -> np.ndarray:
        """Each node's non-smooth loss."""
        residuals, (low, high) = predictions - self.rows.targets, self.slope_range()
        return self.rows.node_sums(np.maximum(low * residuals, high * residuals))

    def _above_least(self, found: Evaluation) -> Evaluation:
        if self.least is not None:
            found.losses -= self.rows.node_sums(self.least)
        return found

    def conjugates(self, x: np.ndarray, at: Evaluation, scales: Sequence[float]) -> np.ndarray:
        """The weighted sums of loss*(s a), for any dual variables a; infinite where a leaves its domain."""

        def values(rows: slice) -> list[np.ndarray]:
            targets, own = self.dual_targets(rows), at.duals[rows]
            inside = own.clip(*self.loss.slope_range(targets))
            linear = (inside.T * self.rows.offsets[rows]).T
            sums = [self.loss.conjugate(s * inside, targets) - s * linear for s in scales]
            return [np.abs(inside - own), *(sums if self.least is None else sums + self.least[rows])]

        totals = self.rows.summed(values, 1 + len(scales))
        return np.where(totals[:, :1] > 1e-15 * self.gradient_scale, np.inf, totals[:, 1:])

    def hessians(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A non-smooth loss has no curvature, so a typical one stands in."""
        rows, curvatures = self.rows, np.full(self.rows.starts[-1], self.curvature)
        if not self.is_piecewise_linear:
            curvatures = self.evaluate(x, keep=Keep.CURVATURES).curvatures
        return triangles(rows, curvatures, np.arange(self.size)), np.zeros(len(rows.shards))

    def hessian(self, found: Evaluation, node: int, coordinates: np.ndarray, stride: int = 1) -> np.ndarray:
        """A local node's, in some sorted coordinates, from every `stride`-th row of an evaluation with curvatures."""
        return hessian(self.rows, node, found.curvatures, coordinates, stride)

    def longest_rows(self) -> np.ndarray:
        """The length of each local node's longest row that has weight. A path asks at every strength."""
        rows, (measured, pooled, lengths) = self.rows, self._longest
        if measured is not rows or pooled is not self.pooled:
            squares = np.where(rows.weights > 0, rows.squared_norms(), 0.0)
            lengths = np.sqrt([squares[own].max(initial=0) for own in rows.node_rows])
            self._longest[:] = rows, self.pooled, lengths
        return lengths

    def first_curvatures(self, found: Evaluation) -> np.ndarray:
        """Those of the first local node's rows, from which the coordinator guesses the Hessian."""
        return found.curvatures[self.rows.node_rows[0]].copy()

    def dual_targets(self, rows: slice = slice(None)) -> np.ndarray:
        """Some rows' targets as `Loss.conjugate` takes them."""
        targets, outputs = self.rows.targets[rows], self.rows.outputs
        return targets if outputs == 1 else (targets == np.arange(outputs)[:, None]).astype(np.float64).T

    def slope_range(self, rows: slice = slice(None)) -> tuple[Any, Any]:
        return self.loss.slope_range(self.dual_targets(rows))

    def _negligible(self) -> float:
        """An objective this small is an exact fit, as far as float64 can tell."""
        pooled = self.pooled
        if not self.given_penalty.is_nonnegative:
            return -np.inf
        if self.loss.target_kind == "class":  # below the first, no row can be misclassified
            return min(1e-6, 1e-4 / pooled.weight) if self.penalty.is_zero else 1e-14
        level = abs(pooled.target_shift) + abs(pooled.target_mean[0])
        return self.objective_of_error(1e-11 * pooled.target_spread + 1e-15 * level)

    def objective_of_error(self, error: float) -> float:
        """Roughly the loss of predictions that are all off by so much."""
        if self.has_gradient and self.is_smooth and not self.loss.is_exponential:
            return error**2
        return 1e-2 * error * (self.gradient_scale / self.pooled.target_spread if self.loss.is_exponential else 1)

    def rounding_cost(self, point: np.ndarray) -> float:
        """What the objective can lose when the point is rounded to float64 in the user's own columns."""
        if self.basis is None:
            return 0.0
        terms = self.basis.outward(self.unscaled(point))[self.basis.lines] * self.basis.sizes[:, None]
        error = 2.0**-53 * float(np.linalg.norm(terms))
        return error * self.gradient_scale / 10 if self.is_piecewise_linear else self.curvature * error**2 / 2

    def column_sizes(self, uncentred: bool) -> np.ndarray:
        """On the coordinator: for each coordinate, its column's root mean square, or 1 if that is more."""
        assert self.pooled.view is not None
        squares = self.pooled.view.squares + uncentred * (self.pooled.centre / self.pooled.scale) ** 2
        return np.repeat(np.append(np.sqrt(squares.clip(1)), 1.0), self.rows.outputs)[: self.size]

    @cached_property
    def faint(self) -> np.ndarray | None:
        """Where the penalty is so faint that float64 cannot resolve its dual constraint, if anywhere."""
        scale = self.gradient_scale
        faint = self.penalty.tolerances((self.size,), 1e-4, 1e-7 * scale**2 / self.curvature) < 1e-13 * scale
        return faint if faint.any() else None

    @cached_property
    def free(self) -> np.ndarray:
        """The coordinates that neither a penalty nor a bound touches."""
        return np.flatnonzero(self.penalty.always_free(self.size))

    @cached_property
    def first_share(self) -> float:
        """The first local node's share of the weight."""
        return float(self.rows.weights[self.rows.node_rows[0]].sum())

    def first_node(self) -> "LinearProblem":
        """The part of the problem that node 0 holds."""
        return self.on(self.rows.first_node())

    def on(self, rows: RowBlock) -> "LinearProblem":
        """The same data term on a part of the rows or of the columns. Its other attributes are still the whole's."""
        own = copy.copy(self)
        own.rows = rows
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
        return make_local_prox(self, self.rows, self.loss, memory, self.pooled.target_spread)

    def work(self, batch: int = 0) -> float:
        rows = self.rows
        share = min(1.0, batch / max(rows.starts[1], 1)) if batch else 1.0
        return float(share * rows.entries[0] * rows.outputs + self.size)

    def point(self, coef: np.ndarray, intercept: Any) -> np.ndarray:
        """The point of a model in the user's units."""
        coef = np.reshape(coef, (self.rows.width, self.rows.outputs))
        lines = np.vstack([coef, np.broadcast_to(intercept, self.rows.outputs) - self.pooled.target_shift])
        return self.scaled(lines if self.basis is None else self.basis.inward(lines))

    def direction(self, points: np.ndarray) -> np.ndarray:
        """For changes of the point, as columns: those of each coefficient and then the intercept, by output."""
        rows = self.rows
        lines = self.unscaled(points.reshape(rows.width + rows.intercept, rows.outputs * points.shape[1]))
        if self.basis is not None:
            lines[self.basis.lines] = self.basis.matrix @ lines[self.basis.lines]
        return lines.reshape(rows.width + 1, rows.outputs, -1)

    def scaled(self, lines: np.ndarray) -> np.ndarray:
        """The inverse of `unscaled`."""
        shifted = [lines[-1] + self.pooled.centre @ lines[:-1]] if self.rows.intercept else []
        return np.concatenate([(lines[:-1] * self.pooled.scale[:, None]).ravel(), *shifted])

    def unscaled(self, point: np.ndarray) -> np.ndarray:
        """A line for each of the rows' own columns, and last the intercept's, which is zero if there is none."""
        lines = point.reshape(self.rows.width + self.rows.intercept, -1 if point.size else 0)
        coef = lines[: self.rows.width] / self.pooled.scale[:, None]
        return np.vstack([coef, lines[self.rows.width :].sum(axis=0) - self.pooled.centre @ coef])

    def model(self, point: np.ndarray) -> tuple[np.ndarray, Any]:
        """A point's coefficients and intercept in the user's units; with several classes, a column for each."""
        lines, own = point.reshape(-1, self.rows.outputs), self.unscaled(point)
        own = own if self.basis is None else self.basis.outward(own)
        coef, intercept = own[:-1], own[-1] + self.pooled.target_shift
        if self.rows.outputs == 1:
            return coef[:, 0], float(intercept[0])
        # Adding the same to every class changes no prediction; where it changes no penalty either, centre.
        centred = lines - lines.mean(axis=1, keepdims=True)
        free = self.penalty.unconstrained_duals(point) & self.penalty.unconstrained_duals(centred.ravel())
        free = free.reshape(lines.shape)[: self.rows.width].all(axis=1)
        coef[free] -= coef[free].mean(axis=1, keepdims=True)
        return coef, intercept - intercept.mean()
