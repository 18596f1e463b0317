"""Estimates of each node's loss and gradient from one random row in each of `batch` equal strata."""

import numpy as np

from thinwire._utils.jit import exact_kernel, kernel
from thinwire.problem.chunks import BASE, INDICES, LAST, NODE, ONES, VALUES, open_chunk
from thinwire.problem.losses import TILE, VALUE, Y, Z
from thinwire.problem.passes import (
    call_loss,
    dense_products,
    dense_sums,
    prefetch,
    scale,
    sparse_products,
    sparse_sums,
    unscale,
)
from thinwire.streams import uniform

_HEIGHT = TILE // 2 - 4  # rows in a tile, which has room for them at two points, and for padding
_FETCHED = 256  # rows in all nodes that are asked for at the start, so that their cache misses overlap


@exact_kernel
def _draw(key: np.uint64, place: int, wanted: int, available: int) -> int:
    """The row from a stratum. A node with too few rows takes them all."""
    if wanted >= available:
        return place
    return min(int((place + uniform(key, place)) * (available / wanted)), available - 1)


@exact_kernel
def _fetch(table: np.ndarray, width: int, given: np.ndarray, batch: int, keys: np.ndarray) -> None:
    for chunk in range(min(table.shape[0], _FETCHED)):
        (values, _, starts), line = open_chunk(table[chunk]), table[chunk]
        for place in range(min(batch, line[LAST], 1 + _FETCHED // table.shape[0])):
            row = _draw(keys[line[NODE]], place, batch, line[LAST])
            first = np.int64(starts[row]) if line[INDICES] else row * width
            prefetch(line[INDICES] + 4 * first)
            prefetch(line[INDICES] + 4 * first + 64 if line[ONES] else line[VALUES] + values.itemsize * first)
            for part in range(3):
                prefetch(np.int64(given.ctypes.data) + 8 * (part * given.shape[1] + line[BASE] + row))


@kernel
def add_estimates(
    table: np.ndarray,
    loss: tuple[int, float, float],
    outputs: int,
    points: np.ndarray,
    reference: np.ndarray,
    scaling: np.ndarray,
    given: np.ndarray,
    batch: int,
    keys: np.ndarray,
    factor: float,
    losses: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """For a `table` with a line for each node: set its loss, and add `factor` times its gradient to `gradients`.

    `points` is flat, and holds one shared point or one for each node. Unless `reference` is empty, the same rows'
    gradient at that point is subtracted.
    """
    width, size, centre, sides = scaling.shape[1], gradients.shape[1], scaling[1], 1 + (reference.size > 0)
    w, biases, gap = np.zeros((sides, outputs, 2 * width)), np.empty((sides, 2, outputs)), np.uint64(1)
    tile, rows, gradient = np.empty((Z + 3 * outputs, TILE)), np.empty(TILE, np.uint64), np.empty(size)
    weights, factors, totals, sums = np.empty(TILE), np.empty(TILE), np.zeros(outputs), w[0]
    nothing = np.int64(0), np.int64(0)  # to fetch ahead
    _fetch(table, width, given, batch, keys)
    if reference.size:
        unscale(reference, scaling, gap, w[1], biases[1])
    for chunk in range(table.shape[0]):
        line, node, available = table[chunk], table[chunk, NODE], table[chunk, LAST]
        is_dense, wanted, total_loss = line[INDICES] == 0, min(batch, available), 0.0
        if chunk == 0 or points.size > size:
            first = node * size * (points.size > size)
            unscale(points[first : first + size], scaling, gap, w[0], biases[0])
        for done in range(0, wanted, _HEIGHT):
            count, stratum = min(_HEIGHT, wanted - done), available / wanted
            padded = (count + 3) & ~3
            for i in range(count):
                rows[i] = _draw(keys[node], done + i, wanted, available)
                weights[i] = given[1, line[BASE] + np.int64(rows[i])] * stratum
            for i in range(count, padded):
                rows[i], factors[i] = rows[0], 0.0
            for side in range(sides):
                for k in range(outputs):
                    z, bias = tile[Z + k, side * count :], biases[side, 0 if is_dense else 1, k]
                    if is_dense:
                        dense_products(line, rows, padded, centre, w[side, k], nothing, z)
                    else:
                        sparse_products(line, rows, count, w[side, k], gap, z)
                    for i in range(count):
                        row = line[BASE] + np.int64(rows[i])
                        z[i], tile[Y, side * count + i] = z[i] + (bias + given[2, row]), given[0, row]
            call_loss(loss[0], tile.ctypes.data, sides * count, outputs, loss[1], loss[2])
            for i in range(count):
                total_loss += weights[i] * tile[VALUE, i]
            for k in range(outputs):
                slopes, total = tile[Z + outputs + k], 0.0
                for i in range(count):
                    factors[i] = weights[i] * (slopes[i] - slopes[count + i] if sides > 1 else slopes[i])
                for i in range(count):
                    total += factors[i]
                totals[k] += total
                if is_dense:
                    dense_sums(line, rows, padded, centre, factors, nothing, sums[k, width:])
                else:
                    sparse_sums(line, rows, count, factors, False, gap, sums[k, width:])
        scale(sums, width, gap, totals, is_dense, scaling, gradient)
        for j in range(size):
            gradients[node, j] += factor * gradient[j]
        if losses.size:
            losses[node] = total_loss
