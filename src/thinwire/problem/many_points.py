"""The pass at several points at once, as a path needs. Eight of them share each reading of a row.

Arrays over points have the shape (groups, lines, `WIDTH`): a group is eight points side by side.
"""

from typing import Any

import numpy as np

from thinwire._utils import memory
from thinwire._utils.jit import THREAD_ENTRIES, in_threads, inline_kernel, kernel
from thinwire._utils.simd import WIDTH, lines, load, plus, store, zero
from thinwire.problem.chunks import BASE, FIRST, INDICES, LAST, minus, open_chunk
from thinwire.problem.losses import TILE, VALUE, Loss, Y, Z
from thinwire.problem.passes import call_loss, prefetch
from thinwire.problem.rows import RowBlock

FORWARD, LOSS, BACKWARD = 1, 2, 4  # the stages of a pass
HEIGHT, STRIP = TILE // WIDTH, 256  # rows in a tile, and dense columns that stay in the L1 cache
AHEAD = 24  # sparse entries, whose sums are asked for meanwhile


def evaluate(rows: RowBlock, loss: Loss, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each node and point, the loss and its gradient; and the rows' derivatives, for `backward`."""
    slopes = _by_row(rows, points)
    losses, gradients = _run(rows, FORWARD | LOSS | BACKWARD, (loss.address, *loss.parameters), points, slopes)
    return losses[:, : len(points)], gradients[:, : len(points)], slopes


def forward(rows: RowBlock, points: np.ndarray) -> np.ndarray:
    """Each row's predictions, with its offset."""
    predictions = _by_row(rows, points)
    _run(rows, FORWARD, (0, 0.0, 0.0), points, predictions)
    return predictions


def backward(rows: RowBlock, slopes: np.ndarray) -> np.ndarray:
    """For each node and point, the weighted sum of its rows times their `slopes`."""
    return _run(rows, BACKWARD, (0, 0.0, 0.0), np.empty((0, rows.size)), slopes)[1]


def _by_row(rows: RowBlock, points: np.ndarray) -> np.ndarray:
    return memory.zeros((-(-len(points) // WIDTH), int(rows.starts[-1]), WIDTH))


def _run(rows: RowBlock, stages: int, loss: Any, points: np.ndarray, by_row: np.ndarray) -> tuple[Any, Any]:
    """A thread takes whole nodes, or a lone node's chunks. Either way a node's chunks are summed in order."""
    table, count = rows.table, len(by_row) * WIDTH
    losses, gradients = np.empty((len(table), count)), np.empty((len(table), count, rows.size * (stages >= BACKWARD)))
    shared = stages, loss, np.ascontiguousarray(points), rows.scaling, rows.given, by_row
    if rows.work * len(by_row) < THREAD_ENTRIES:
        _sweep(table, *shared, losses, gradients)
    else:
        in_threads(lambda part: _sweep(table[part], *shared, losses[part], gradients[part]), rows.chunk_shares)
    return rows.by_node(losses), rows.by_node(gradients)


@inline_kernel
def _centre(values: np.ndarray, row: int, count: int, centre: np.ndarray, first: int, out: np.ndarray) -> Any:
    """Copy a strip of up to four dense rows less the centre, and return its width. Other lines of `out` stay finite."""
    width = np.uint64(min(STRIP, centre.size - first))
    for i in range(min(count, 4)):
        start = np.uint64((row + i) * centre.size + first)
        for j in range(width):
            out[i, j] = minus(values[start + j], centre[np.uint64(first) + j])
    return width


@inline_kernel
def _next_rows(values: np.ndarray, row: int, width: int, column: int) -> Any:
    """The address that is as far into the next four rows as this column is into these."""
    return np.int64(values.ctypes.data) + values.itemsize * ((row + 4) * width + 4 * column)


@kernel
def _dense_products(
    values: np.ndarray, row: int, count: int, centre: np.ndarray, x: np.ndarray, w: np.ndarray, z: np.ndarray
) -> None:
    """Four rows at a time, through the buffer x."""
    for i in range(0, count, 4):
        p, q, r, s = load(z, i), load(z, i + 1), load(z, i + 2), load(z, i + 3)
        for first in range(0, centre.size, STRIP):
            for j in range(_centre(values, row + i, count - i, centre, first, x)):
                prefetch(_next_rows(values, row + i, centre.size, first + np.int64(j)))
                own = load(w, np.uint64(first) + j)
                p, q, r, s = plus(p, x[0, j], own), plus(q, x[1, j], own), plus(r, x[2, j], own), plus(s, x[3, j], own)
        store(z, i, p), store(z, i + 1, q), store(z, i + 2, r), store(z, i + 3, s)


@kernel
def _dense_sums(
    values: np.ndarray, row: int, count: int, centre: np.ndarray, x: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    """The `factors` are padded with zeros to a multiple of four rows."""
    for i in range(0, count, 4):
        p, q, r, s = load(factors, i), load(factors, i + 1), load(factors, i + 2), load(factors, i + 3)
        for first in range(0, centre.size, STRIP):
            for j in range(_centre(values, row + i, count - i, centre, first, x)):
                prefetch(_next_rows(values, row + i, centre.size, first + np.int64(j)))
                near = plus(plus(load(out, np.uint64(first) + j), x[0, j], p), x[1, j], q)
                store(out, np.uint64(first) + j, plus(plus(near, x[2, j], r), x[3, j], s))


@kernel
def _sparse_products(line: np.ndarray, first: int, count: int, w: np.ndarray, z: np.ndarray) -> None:
    (values, indices, starts), one, two = open_chunk(line), np.uint64(1), np.uint64(2)
    for i in range(count):
        at, end, even, odd = np.uint64(starts[first + i]), np.uint64(starts[first + i + 1]), load(z, i), zero()
        while at + one < end:
            even = plus(even, values[at], load(w, indices[at]))
            odd = plus(odd, values[at + one], load(w, indices[at + one]))
            at += two
        if at < end:
            even = plus(even, values[at], load(w, indices[at]))
        store(z, i, plus(even, 1.0, odd))


@kernel
def _sparse_sums(line: np.ndarray, first: int, count: int, a: np.ndarray, out: np.ndarray) -> None:
    values, indices, starts = open_chunk(line)
    last = np.uint64(starts[first + count]) - np.uint64(1)
    for i in range(count):
        own = load(a, i)
        for at in range(np.uint64(starts[first + i]), np.uint64(starts[first + i + 1])):
            prefetch(np.int64(out.ctypes.data) + 8 * WIDTH * np.int64(indices[min(at + np.uint64(AHEAD), last)]))
            store(out, indices[at], plus(load(out, indices[at]), values[at], own))


@kernel
def _unscale(points: np.ndarray, scaling: np.ndarray, w: np.ndarray, biases: np.ndarray) -> None:
    """Each point's weights on raw columns; its bias for centred and for raw rows."""
    width = scaling.shape[1]
    for k in range(points.shape[0]):
        biases[0, k] = biases[1, k] = points[k, width] if points.shape[1] > width else 0.0
        for j in range(width):
            w[j, k] = points[k, j] * scaling[0, j]
            biases[1, k] -= w[j, k] * scaling[1, j]


@kernel
def _scale(sums: np.ndarray, is_centred: bool, scaling: np.ndarray, out: np.ndarray) -> None:
    """The gradients, from sums over raw columns and a last one over ones. The sums are left at zero."""
    width = scaling.shape[1]
    for first in range(0, width, STRIP):  # in strips, which keeps the transpose in cache
        for k in range(WIDTH):
            uncentred = 0.0 if is_centred else sums[width, k]
            for j in range(np.uint64(first), np.uint64(min(first + STRIP, width))):
                out[k, j], sums[j, k] = (sums[j, k] - uncentred * scaling[1, j]) * scaling[0, j], 0.0
    for k in range(WIDTH):
        if out.shape[1] > width:
            out[k, width] = sums[width, k]
        sums[width, k] = 0.0


@kernel
def _sweep(
    table: np.ndarray,
    stages: int,
    loss: tuple[int, float, float],
    points: np.ndarray,
    scaling: np.ndarray,
    given: np.ndarray,
    by_row: np.ndarray,
    losses: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """FORWARD writes predictions to `by_row`, LOSS replaces them by derivatives, and BACKWARD sums by them."""
    width, centre = scaling.shape[1], scaling[1]
    w, sums = lines(width * (stages & FORWARD)), lines((width + 1) * (stages >= BACKWARD))
    tile, small = lines((Z + 3) * HEIGHT), lines(3)
    x = lines(4 * STRIP // WIDTH).reshape(4, STRIP)
    targets, row_losses, z, slopes = tile[Y * HEIGHT :], tile[VALUE * HEIGHT :], tile[Z * HEIGHT :], lines(HEIGHT)
    derivatives, biases, ones = tile[(Z + 1) * HEIGHT :], small[:2], small[2:]
    for k in range(WIDTH):
        ones[0, k] = 1.0
    for group in range(by_row.shape[0]):
        own = by_row[group]
        if stages & FORWARD:
            _unscale(points[group * WIDTH : (group + 1) * WIDTH], scaling, w, biases)
        for chunk in range(table.shape[0]):
            line, total = table[chunk], zero()
            is_dense, values = line[INDICES] == 0, open_chunk(line)[0]
            for first in range(line[FIRST], line[LAST], HEIGHT):
                count, start = min(HEIGHT, line[LAST] - first), line[BASE] + first
                if stages & FORWARD:
                    for i in range(count):
                        store(z, i, plus(load(biases, 1 - is_dense), given[2, start + i], load(ones, 0)))
                        store(targets, i, plus(zero(), given[0, start + i], load(ones, 0)))
                    if is_dense:
                        _dense_products(values, first, count, centre, x, w, z)
                    else:
                        _sparse_products(line, first, count, w, z)
                if stages & LOSS:
                    call_loss(loss[0], tile.ctypes.data, count * WIDTH, 1, loss[1], loss[2])
                    for i in range(count):
                        total = plus(total, given[1, start + i], load(row_losses, i))
                        store(z, i, load(derivatives, i))
                for i in range(count * (stages & FORWARD)):
                    store(own, start + i, load(z, i))
                if stages & BACKWARD:
                    for i in range(count, HEIGHT):
                        store(slopes, i, zero())
                    for i in range(count):
                        store(slopes, i, plus(zero(), given[1, start + i], load(own, start + i)))
                        store(sums, width, plus(load(sums, width), 1.0, load(slopes, i)))
                    if is_dense:
                        _dense_sums(values, first, count, centre, x, slopes, sums)
                    else:
                        _sparse_sums(line, first, count, slopes, sums)
            store(losses[chunk], group, total)
            if stages & BACKWARD:
                _scale(sums, is_dense, scaling, gradients[chunk, group * WIDTH : (group + 1) * WIDTH])
