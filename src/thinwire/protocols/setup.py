"""The round in which nodes pool their weights and column moments, so that methods can centre and scale."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError, MessageError
from thinwire.compression.integers import Reader, pack_integers, pack_scale, power
from thinwire.data.disagreement import ENOUGH_ROWS
from thinwire.network import Inbox, Network, Revealed
from thinwire.problem.functions import FunctionProblem
from thinwire.problem.linear import Pooled, View
from thinwire.problem.rows import RowBlock, pool_moments
from thinwire.protocols.masked_moments import FEW, Moments, pool_masked, refuse_extremes

Compare = Callable[[np.ndarray, np.ndarray], None]  # takes the means and the variances, with a row for each node
PURPOSE = "setup"
MAX_POOLED, MAX_PAIRS = 2048, 2e8  # the most coordinates of a pooled Hessian, and pairs of them over all nodes
WIDE = 4096  # beyond this many columns, moments are much of all traffic
ROUGH = 256  # beyond this many, a fresh scaling under masks may take more rounds, to save bytes
LEAST_REST = 1e-4  # of the weight: with less at the other nodes, their moments cannot be had by subtraction
CONSTANT = 2.0**-47  # a column whose spread is below this share of its mean counts as constant
MOST_HALF_OCTAVES = 1100  # from 1 to a deviation; float64 has no variance beyond
_ROOTS = power(2 * np.arange(-MOST_HALF_OCTAVES, MOST_HALF_OCTAVES + 1))


@dataclass(frozen=True)
class _Codec:
    """Deviations in half octaves and means in fractions of them: a few bits a column. `exact` sends float64."""

    width: int
    outputs: int
    floor: float  # see `Pooled`
    exact: bool
    half_octaves: int = 1  # the step for deviations
    mean_steps: int = 4  # per deviation

    def encode(self, moments: Moments) -> bytes:
        weight, means, variances = moments
        head = np.array([weight, *means[self.width :]]).tobytes() + pack_scale(variances[self.width :].sum())[0]
        means, variances = means[: self.width], variances[: self.width]
        if self.exact:
            return head + means.tobytes() + variances.tobytes()
        squares = np.maximum(variances + self.floor, (CONSTANT * means) ** 2) / (self.floor or 1)
        seen = squares > 0
        levels = np.rint(np.log2(np.where(seen, squares, 1)) / self.half_octaves).astype(np.int64)
        unseen = int(levels[seen].min(initial=0 if self.floor else 400)) - 1
        levels[~seen] = unseen
        middle = int(np.sort(sample)[len(sample) // 2]) if len(sample := levels[:: 1 + self.width // 500]) else 0
        steps = np.rint(self.mean_steps * means / self._deviations(levels)).astype(np.int64)
        return head + pack_integers(np.array([middle, unseen])) + pack_integers(levels - middle) + pack_integers(steps)

    def decode(self, message: bytes) -> Moments:
        reader = Reader(message)
        head, spread = reader.floats(1 + self.outputs), reader.scale()
        if self.exact:
            means, variances = reader.floats(self.width), reader.floats(self.width)
        else:
            middle, unseen = reader.integers(2)
            levels = reader.integers(self.width) + middle
            if np.abs(levels).max(initial=0) > MOST_HALF_OCTAVES // self.half_octaves:
                raise MessageError("a column's scale is out of range")
            deviations = self._deviations(levels)
            means = reader.integers(self.width) * deviations / self.mean_steps
            variances = np.where(levels == unseen, 0, np.maximum(deviations**2 - self.floor, 0))
        reader.finish()
        if head[0] < 0 or variances.min(initial=0) < 0:
            raise MessageError("a weight or variance is negative")
        return head[0], _joined(means, head[1:]), _joined(variances, [spread / self.outputs] * self.outputs)

    def _deviations(self, levels: np.ndarray) -> np.ndarray:
        return _ROOTS.take(self.half_octaves * levels + MOST_HALF_OCTAVES, mode="clip") * math.sqrt(self.floor or 1)


def _joined(columns: np.ndarray, targets: Any) -> np.ndarray:
    return np.concatenate([columns, targets], axis=None)


def can_pool(network: Network, size: int) -> bool:
    """Whether a Hessian in so many coordinates from every node fits in memory."""
    return size <= MAX_POOLED and network.nodes * size**2 <= MAX_PAIRS


def pool(
    network: Network,
    rows: RowBlock,
    floor: float,
    standardize: bool,
    precondition: bool,
    compare: Compare | None = None,
    rough_weight: float | None = None,
    moments: Sequence[Moments] | None = None,
) -> Pooled:
    """Pool the moments, and divide `rows.weights` by their pooled sum. A star's coordinator can `compare` them.

    Under masks a site compares its own with all others', and a `rough_weight` of all rows saves most bytes, but may
    cost up to two more rounds. `moments` are those of `rows`, if they are known.
    """
    width, codec = rows.width, _Codec(rows.width, rows.outputs, 0.0 if standardize else floor, standardize)
    (weight, means, variances), finer, own = _exchange(
        network, rows, moments or rows.moments(), codec, compare, rough_weight
    )
    if weight == 0:
        raise InputError("every row has weight zero")
    rows.weights /= weight

    target_mean, spread = means[width:], np.sqrt(variances[width:].sum() + (not rows.intercept) * means[width] ** 2)
    if spread <= 1e-100 + CONSTANT * abs(target_mean[0]):
        spread = abs(target_mean[0]) or 1.0
    scale, centre, constant = _scaling(rows, means[:width], variances[:width], codec.floor)
    if not precondition:
        scale, centre = np.ones(width), np.zeros(width)
    deviation = np.where(constant, 1.0, np.sqrt(variances[:width])) if standardize else None
    view = finer and _view(finer, own, scale, centre)
    return Pooled(weight, target_mean, float(spread), scale, centre, constant, codec.floor, None, deviation, view=view)


def pool_scaling(network: Network, rows: RowBlock, pooled: Pooled, columns: np.ndarray) -> Pooled:
    """`pooled` with the centres and scales that these rows, and their weights, give the marked `columns`."""
    codec, rough_weight = _Codec(rows.width, rows.outputs, pooled.floor, False), 1.0 if rows.width > ROUGH else None
    (_, means, variances), finer, own = _exchange(network, rows, rows.moments(), codec, None, rough_weight)
    fresh = _scaling(rows, means[: rows.width], variances[: rows.width], pooled.floor)
    old = pooled.scale, pooled.centre, pooled.constant
    scale, centre, constant = (np.where(columns, new, kept) for new, kept in zip(fresh, old, strict=True))
    view = finer and _view(finer, own, scale, centre)
    return replace(pooled, scale=scale, centre=centre, constant=constant, view=view)


def _exchange(
    network: Network,
    rows: RowBlock,
    columns: Sequence[Moments],
    codec: _Codec,
    compare: Compare | None,
    rough_weight: float | None,
) -> tuple[Moments, Moments | None, Moments]:
    """The moments as all processes have them; more finely on the coordinator; and those of the first local node."""
    if rows.width > WIDE:  # a coordinator with rows needs little of the moments; one without has nothing else
        own_flag = bytes([bool(rows.starts[1])]) if network.is_coordinator else None
        has_rows = network.broadcast(own_flag, PURPOSE) == b"\1"
        codec = replace(codec, half_octaves=2) if has_rows else replace(codec, mean_steps=16)
    own = [_with_targets(rows, node, moments) for node, moments in enumerate(columns)]

    def subtree(index: int, inbox: Inbox) -> Moments:
        parts = [own[index]]
        for child, message in inbox.items():
            with network.reading(child):
                parts.append(codec.decode(message))
        return pool_moments(parts)

    if network.is_masked:
        inbox, finer = None, pool_masked(network, own, rows.width, codec.floor, None if codec.exact else rough_weight)
        codec = replace(codec, exact=codec.exact or rows.width <= FEW)
    else:
        heavy = rows.width > 10_000
        inbox = network.reveal(Revealed.MOMENTS, lambda at, inbox: codec.encode(subtree(at, inbox)), PURPOSE, heavy)
        finer = None if inbox is None else subtree(0, inbox)
    if compare and inbox and network.topology is None:
        _, means, variances = zip(own[0], *map(codec.decode, inbox.values()), strict=True)
        compare(np.array(means), np.array(variances))
    reply = network.broadcast(finer and codec.encode(finer), PURPOSE)
    with network.reading(0):
        pooled = codec.decode(reply)
    if compare and network.is_masked and codec.exact and rows.starts[1] >= ENOUGH_ROWS:
        _compare_with_rest(compare, own[0], pooled, rows.width)
    return pooled, finer, own[0]


def _compare_with_rest(compare: Compare, own: Moments, pooled: Moments, width: int) -> None:
    """The pooled variance of the targets is rough, so theirs is left out where little remains of it."""
    (weight, means, variances), share = own, own[0] / (pooled[0] or 1)
    if weight and share < 1 - LEAST_REST:
        others = (pooled[1] - share * means) / (1 - share)
        spread = (pooled[2] - share * variances) / (1 - share) - share * (means - others) ** 2
        spread[width:] *= spread[width:] > pooled[2][width:] / 2
        compare(np.array([means, others]), np.array([variances, spread * (spread > LEAST_REST**2 * pooled[2])]))


def _scaling(rows: RowBlock, means: np.ndarray, variances: np.ndarray, floor: float) -> tuple[np.ndarray, ...]:
    """Each column's scale and centre, and whether it is constant."""
    constant = variances <= (4 * CONSTANT * means) ** 2
    squares = np.where(constant | (not rows.intercept), variances + means**2, variances) + floor
    return np.sqrt(np.where(squares > 0, squares, 1.0)), means * rows.intercept, constant


def _view(pooled: Moments, own: Moments, scale: np.ndarray, centre: np.ndarray) -> View:
    (_, means, variances), (_, own_means, own_variances), width = pooled, own, len(scale)
    squares, own_squares = (((m[:width] - centre) ** 2 + v[:width]) / scale**2 for _, m, v in (pooled, own))
    unlikeness = float(np.sum(((own_means - means)[:width] / scale) ** 2)) / max(width, 1)
    return View(squares, own_squares, ((own_variances > 0) | (variances == 0))[:width], unlikeness)


def _with_targets(rows: RowBlock, node: int, moments: Moments) -> Moments:
    (weight, means, variances), own = moments, rows.node_rows[node]
    targets, shares = rows.targets[own], rows.weights[own] / (weight or 1)
    if rows.outputs > 1:
        mean = np.bincount(targets.astype(np.intp), shares, rows.outputs)
        variance = mean * (1 - mean).clip(0)
    else:
        origin = targets[:1].sum()
        mean = origin + shares @ (targets - origin)
        variance = shares @ (targets - mean) ** 2
    means, variances = _joined(means, mean), _joined(variances, variance)
    if not (np.isfinite(weight) and (means**2 + variances < 1e250).all()):
        raise InputError(f"{rows.shards[node].name or 'a node'} has values beyond 1e125; rescale them")
    return weight, means, variances


def survey(network: Network, problem: FunctionProblem) -> None:
    """Tell every process what the user's functions offer on all nodes, and their scale."""
    values, gradients = problem.evaluate(problem.start)
    lacking = [not problem.has_gradient, not problem.has_prox, problem.has_own_penalties]
    own = [problem.smoothness().nodes, (gradients**2).mean(axis=1), np.where(np.isfinite(values), values, 0.0)]
    if network.is_masked:
        refuse_extremes(np.abs(np.ravel(own)))
    totals = network.all_sum(np.column_stack([*own, [lacking] * len(gradients)]), PURPOSE)
    curvature, squares, problem.first_objective, no_gradient, no_prox, own_penalties = totals.tolist()
    if not np.isfinite(curvature + squares):
        raise InputError("a local gradient is not finite at the start")
    problem.curvature, problem.gradient_scale = curvature or 1.0, np.sqrt(squares * network.nodes) or 1.0
    problem.has_gradient = problem.is_smooth = not no_gradient
    problem.has_prox, problem.has_own_penalties = not no_prox, bool(own_penalties)
