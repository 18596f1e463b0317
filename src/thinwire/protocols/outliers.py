"""Keeping a few huge targets or scores from setting the scale of all the others."""

import numpy as np

from thinwire.network import Network
from thinwire.problem.losses import Loss
from thinwire.problem.rows import RowBlock
from thinwire.problem.winsorised import Winsorised
from thinwire.protocols.setup import PURPOSE

SAMPLE = 2000  # rows of a node, which are plenty to place its fences
FEWEST = 5  # a node with fewer rows cannot tell an outlier from the rest
FENCE = 10  # times the distance from the median within which four fifths of a node's other values lie
INFLATED = 10  # outliers that raise the deviation by this factor are worth two more checks
LIMIT = 30  # deviations; few predictions reach this far, and rows held here add little to the objective


def robust_moments(network: Network, rows: RowBlock, values: np.ndarray, purpose: str) -> tuple[float, ...]:
    """The rows' weight; the mean and deviation of `values` once each node has clipped its outliers; and their plain
    deviation. In every process, from one round of sums."""
    sums = np.zeros((len(rows.shards), 8))
    for line, own in zip(sums, rows.node_rows, strict=True):
        counted = rows.weights[own] > 0
        weights, plain = rows.weights[own][counted], values[own][counted]
        if len(plain):
            sample = plain[:: 1 + len(plain) // SAMPLE]
            distances = np.abs(sample - (median := np.sort(sample)[len(sample) // 2]))
            distances = np.sort(distances[distances > 0])
            fence = FENCE * distances[(len(distances) - 1) * 4 // 5] if len(distances) else np.inf
            line[4:] = _sums(weights, plain)
            line[:4] = _sums(weights, plain.clip(median - fence, median + fence)) if len(plain) >= FEWEST else 0
    totals, reply = network.sum(sums, purpose), None
    if totals is not None:
        reply = np.array([totals[4], *_moments(totals[:4] if totals[0] else totals[4:]), _moments(totals[4:])[1]])
    return tuple(network.share(reply, 4, purpose).tolist())


def _sums(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The squares within the node stay apart from that of its mean, which may be far larger.

    The deviation is rounded to a power of two and the mean to a step of it. Exact sums, with and without clipping,
    would differ by the value of a single clipped row.
    """
    total = weights.sum()
    mean = weights @ values / total
    if deviation := np.sqrt(weights @ (values - mean) ** 2 / total):
        deviation = 2.0 ** np.rint(np.log2(deviation))
        mean = np.rint(2 * mean / deviation) * deviation / 2
    return total * np.array([1, mean, mean**2, deviation**2])


def _moments(sums: np.ndarray) -> tuple[float, float]:
    mean, square, within = sums[1:] / (sums[0] or 1)
    return mean, np.sqrt(within + max(square * (1 - 1e-15) - mean**2, 0))


def winsorise(network: Network, rows: RowBlock, loss: Loss) -> Winsorised | None:
    """Pull far targets in, if there are any. It costs one round trip, and is for losses with straight tails."""
    residuals = (rows.targets - rows.offsets).clip(-1e125, 1e125)  # larger ones are refused next
    _, mean, deviation, plain = robust_moments(network, rows, residuals, PURPOSE)
    if not 0 < INFLATED * deviation < plain < 1e120:
        return None
    limit = LIMIT * deviation
    is_far = (np.abs(residuals - mean) > limit) & (rows.weights > 0)
    for own in rows.node_rows:  # a sum over a few rows would give them away, so they stay unless they do harm
        weights, squares = rows.weights[own], (residuals[own] - mean) ** 2
        is_far[own] &= is_far[own].sum() >= FEWEST or weights @ squares > (INFLATED * deviation) ** 2 * weights.sum()
    far = np.flatnonzero(is_far)
    given = rows.targets[far]
    rows.targets[far] = rows.offsets[far] + mean + limit * np.sign(residuals[far] - mean)
    return Winsorised(rows, loss, far, given - rows.targets[far], limit)
