"""Pooled means and variances from masked sums, whose scale nobody knows beforehand.

Exact moments take 96 bytes a column, which a small model can afford. A larger one, which needs them only to scale its
columns, first tries a few bytes. The columns that those do not settle are asked for again, and more finely.
"""

import math

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.compression.integers import Reader, pack_integers, pack_scale
from thinwire.network import Network
from thinwire.network.fields import Counts, Field, FixedPoint, Integers
from thinwire.protocols.masked_levels import Room

Moments = tuple[float, np.ndarray, np.ndarray]  # weight, means, variances; the targets' come after the columns'
PURPOSE = "setup"
EXTREME = 1e20  # the squares of larger or smaller values, times a weight, would not fit in a masked sum
FEW, MANY = 64, 4096  # up to so many columns all moments are exact; and beyond so many, sparse columns' are rough
MEAN_WINDOW, SQUARE_WINDOW = (-10, 3), (-19, 5)  # the powers of two that suit indicators and standardised columns
OCTAVES = 7  # of a sparse column's deviation, on either side of the node's median
MOST_DENSE = 0.02  # the share of the columns that can be listed as dense, at a bit for each column
DENSE = 1 / 4  # of the deviation: a smaller mean is not worth sending
MARGIN = 8  # a variance is settled if it is so many times its rounding errors
SECOND_BITS = 36  # below the largest column's size, at the second try


def pool_masked(network: Network, own: list[Moments], width: int, floor: float, weight: float | None) -> Moments | None:
    """The moments of all nodes, on the coordinator, from those of the local ones.

    Given roughly the `weight` of all rows, they may be rough, and take up to three rounds. Otherwise they are exact,
    and take one. Variances that are far below the `floor` do not matter.
    """
    weights, means, variances = (np.array(part) for part in zip(*own, strict=True))
    refuse_extremes(np.append(weights[:, None] * (means**2 + variances), weights))
    if weight is None or width <= FEW:
        return _exactly(network, weights, means, variances)
    shares, squares = weights[:, None] / weight, means[:, :width] ** 2 + variances[:, :width]
    pooled = _exactly(network, weights, means[:, width:], variances[:, width:])
    largest = network.sum(shares * squares.max(axis=1, keepdims=True), PURPOSE)
    share = pooled[0] / weight if pooled and pooled[0] else 1.0
    if width > MANY:
        first = _by_octaves(network, weights > 0, means[:, :width], squares)
    else:
        first = _in_windows(network, shares, share, means[:, :width], squares, floor)
    found, is_open = first or (np.zeros((2, width)), np.zeros(width, bool))
    found[1] = np.maximum(found[1], shares[0] / share * variances[0, :width])  # what the coordinator's own rows show

    columns, bound = _ask_again(network, is_open, 0.0 if largest is None else largest[0])
    if len(columns):
        if second := _below_bound(network, shares, share, means[:, columns], squares[:, columns], floor, bound):
            found[:, columns], is_open[columns] = second
        columns, _ = _ask_again(network, is_open, bound)
    if len(columns) and (exact := _exactly(network, weights, means[:, columns], variances[:, columns])):
        found[:, columns] = exact[1:]
    return pooled and (pooled[0], np.append(found[0], pooled[1]), np.append(found[1], pooled[2]))


def refuse_extremes(squares: np.ndarray) -> None:
    """Raise `InputError` unless these sums of squares, and the like, keep their digits under masks."""
    sizes = np.sqrt(squares[squares > 0])
    if not ((sizes > 1 / EXTREME) & (sizes < 1e3 * EXTREME)).all():
        raise InputError(
            f"masked sums take columns, targets and weights of sizes from {1 / EXTREME:g} to {EXTREME:g}; rescale them"
        )


def _exactly(network: Network, weights: np.ndarray, means: np.ndarray, variances: np.ndarray) -> Moments | None:
    """A variance is the small difference of two large sums, so they are kept to twice the digits of float64."""
    weights, zeros = weights[:, None], np.zeros_like(means)
    first, rest = _product(weights, means)
    square, error = _product(first, means)
    terms = [[weights, first, square], [0 * weights, rest, error]]
    terms += [[0 * weights, zeros, rest * means], [0 * weights, zeros, weights * variances]]
    network.describe(("weight", 1), ("sum of the column", means.shape[1]), ("sum of its squares", means.shape[1]))
    totals = network.sum_twofold(np.stack([np.hstack(term) for term in terms], axis=1), PURPOSE)
    if totals is None:
        return None
    (weight, sums, squares), rests = (np.split(part, [1, 1 + means.shape[1]]) for part in totals)
    if not weight[0]:
        return 0.0, 0 * sums, 0 * sums
    mean = sums / weight
    left = _less_product(sums, rests[1], mean, weight, rests[0])
    spread = _less_product(squares, rests[2], mean, sums, rests[1]) - left * (mean + left / weight)
    return float(weight[0]), mean + left / weight, (spread / weight).clip(0)


def _product(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """a b, and the error of its rounding (Dekker, 1971)."""
    a1, b1 = (134_217_729.0 * x - (134_217_729.0 * x - x) for x in (a, b))
    a2, b2 = a - a1, b - b1
    return a * b, a1 * b1 - a * b + a1 * b2 + a2 * b1 + a2 * b2


def _less_product(x: np.ndarray, x_rest: np.ndarray, a: np.ndarray, b: np.ndarray, b_rest: np.ndarray) -> np.ndarray:
    """x - a b, where x and b come as two floats each."""
    product, error = _product(a, b)
    return (x - product) + (x_rest - error - a * b_rest)


def _central(raw: np.ndarray) -> np.ndarray:
    """Means and variances from means and mean squares."""
    with np.errstate(invalid="ignore"):
        return np.array([raw[0], (raw[1] - raw[0] ** 2).clip(0)])


def _in_windows(
    network: Network, shares: np.ndarray, share: float, means: np.ndarray, squares: np.ndarray, floor: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Means and variances from sums in a fixed range, and which columns they leave open. The `shares` of the weight
    add up to `share`, which only the coordinator knows.

    For a mean square that is too large, or too small and not zero, a node sends the end of the range, which no settled
    total reaches.
    """
    spare = (network.nodes - 1).bit_length()
    (mean_unit, mean_top), (square_unit, square_top) = MEAN_WINDOW, SQUARE_WINDOW
    most = 2 ** (square_top - square_unit)
    mean_levels = np.rint(np.ldexp(shares * means, spare - mean_unit).clip(-1e18, 1e18)).astype(np.int64)
    square_levels = np.rint(np.ldexp(shares * squares, -square_unit)).clip(0, most)
    square_levels[(square_levels == 0) & (shares * squares > 0) & (floor < network.nodes * 2.0**square_unit)] = most
    fields = Integers(mean_levels, mean_top - mean_unit + spare + 1), Counts(square_levels, most)
    totals = network.sum_fields(fields, PURPOSE)
    if totals is None:
        return None
    raw = np.array([np.ldexp(totals[0], mean_unit - spare), np.ldexp(totals[1], square_unit)])
    if not 1 / 4 < share < 4:  # the rows weigh far more or less than was thought
        return raw, np.ones(len(raw[0]), bool)
    error = network.nodes * 2.0**square_unit / 2 + np.abs(raw[0]) * 2.0**mean_unit
    found = _central(raw / share)
    is_clear = (found[1] + floor > MARGIN / 4 * error) | (2 * found[1] >= raw[1] / share)
    return found, (totals[1] >= most) | ~is_clear


def _below_bound(
    network: Network,
    shares: np.ndarray,
    share: float,
    means: np.ndarray,
    squares: np.ndarray,
    floor: float,
    bound: float,
) -> tuple[np.ndarray, np.ndarray] | None:
    """Like `_in_windows`, in a range that ends at a `bound` on the sums of squares."""
    top, fields = math.frexp(2 * bound)[1], []
    for values, end in ((shares * means, top // 2 + 2), (shares * squares, top)):
        fields.append(FixedPoint(values[:, None], end - SECOND_BITS, SECOND_BITS + 1))
    if (totals := network.sum_fields(fields, PURPOSE)) is None:
        return None
    found = _central(np.array([first for first, _ in totals]) / share)
    error = network.nodes * (math.ldexp(1, top) + np.abs(found[0]) * math.ldexp(1, top // 2 + 3)) / share
    return found, ~(found[1] + floor > MARGIN * np.ldexp(error, -SECOND_BITS)) | (share > 4)


def _by_octaves(
    network: Network, has_rows: np.ndarray, means: np.ndarray, squares: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Means of zero and the geometric mean of the nodes' variances; and the columns that some node finds dense.

    A node that lacks a column takes it to be somewhat rarer than its rarest ones. Each rounds coarsely, but at other
    points, so that the mean is finer. If too many columns are dense to be listed, all count as dense.
    """
    levels, middles, step = np.log2(np.where(squares > 0, squares, np.inf)) / 2, [], math.sqrt(network.nodes) / 2
    for own in levels:
        seen = own[own < np.inf]
        rare, middle = np.quantile(seen, [0.05, 0.5]) if len(seen) else (0.0, 0.0)
        own[own == np.inf] = max(rare - 1, middle - OCTAVES)
        own -= np.rint(middle)
        middles.append([np.rint(middle)])
    is_open = ((means**2 > DENSE**2 * squares) | (np.abs(levels) > OCTAVES + 0.5)) & has_rows[:, None]
    offsets = (np.array(network.local)[:, None] + 0.5) / network.nodes
    codes = np.floor((levels.clip(-OCTAVES, OCTAVES) + OCTAVES) / step + offsets)
    room = Room(np.zeros(means.shape[1], np.int64), int(MOST_DENSE * means.shape[1]))
    fields: list[Field] = [Counts(codes * has_rows[:, None], math.ceil(2 * OCTAVES / step)), Counts(has_rows[:, None])]
    fields += [Integers(np.array(middles, np.int64), 24), *room.fields(is_open.astype(np.int64))]
    if (totals := network.sum_fields(fields, PURPOSE)) is None:
        return None
    variances = np.exp2(2 * ((totals[0] * step + totals[2][0]) / max(totals[1][0], 1) - OCTAVES))
    dense = room.read(*totals[3:])
    is_dense = np.ones(len(variances), bool) if dense is None else dense > 0
    return np.array([np.zeros(len(variances)), variances]), is_dense


def _ask_again(network: Network, is_open: np.ndarray, bound: float) -> tuple[np.ndarray, float]:
    """Tell all nodes the columns that the coordinator finds open, and a bound on their mean squares."""
    own = pack_scale(bound)[0] + pack_integers(-is_open.astype(np.int64)) if is_open.any() else b""
    if not (message := network.broadcast(own if network.is_coordinator else None, PURPOSE)):
        return np.zeros(0, np.intp), bound
    with network.reading(0):
        reader = Reader(message)
        bound, columns = reader.scale(), np.flatnonzero(reader.integers(len(is_open)))
        reader.finish()
    return columns, bound
