"""Second-order summaries of one node's rows: Gram matrices, Hessians and leading directions."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from thinwire._utils import simd
from thinwire._utils.jit import THREAD_ENTRIES, exact_kernel, in_threads
from thinwire._utils.simd import WIDTH, load, plus, store, zero
from thinwire.problem.chunks import open_chunk, row_entries
from thinwire.problem.rows import RowBlock

BLOCK_ENTRIES = 65_536  # dense rows are handed to BLAS in blocks that stay in cache
TILED_COLUMNS = 256  # beyond so many, BLAS is the quicker
TILED_ROWS = 32  # in a block of tiles, which stays in the first cache; its square are summed apart, to keep digits
RESOLUTION = 1e-12  # of the largest eigenvalue: smaller ones of a sum over rows may be rounding errors
STRIP = 16  # rows that are transposed together, which keeps them in cache
PARTS = 4  # a large sum over rows is cut into this many, whatever the number of threads


class Spectrum(NamedTuple):
    """A symmetric matrix that may be singular, split by its eigenvalues once its diagonal is scaled to 1."""

    roots: np.ndarray  # its pseudo-inverse is roots @ roots.T
    null_space: np.ndarray  # a column for each direction in which it is zero, as far as it can tell

    @classmethod
    def of(cls, matrix: np.ndarray, resolution: float | None = None) -> "Spectrum":
        scale = np.where(matrix.diagonal() > 0, matrix.diagonal(), 1.0) ** -0.5
        values, vectors = np.linalg.eigh(matrix * scale * scale[:, None])
        firm, vectors = values > (resolution or RESOLUTION) * values.max(initial=1), vectors * scale[:, None]
        return cls(vectors[:, firm] / np.sqrt(values[firm]), vectors[:, ~firm])

    def solve(self, v: np.ndarray) -> np.ndarray:
        return self.roots @ (v @ self.roots)


def hessian(rows: RowBlock, node: int, curvatures: np.ndarray, coordinates: np.ndarray, stride: int = 1) -> np.ndarray:
    """A node's weighted Hessian in some sorted coordinates, estimated from every `stride`-th row."""
    own = rows.node_rows[node]
    if rows.outputs == 1:
        return gram(rows, node, curvatures[own], coordinates, stride)
    lines, outputs = np.divmod(coordinates, rows.outputs)
    (used, places), order = np.unique(lines, return_inverse=True), outputs.argsort(kind="stable")
    columns, ends = used[used < rows.width], np.bincount(outputs, minlength=rows.outputs).cumsum().tolist()
    chances, roots = curvatures[own].T, np.sqrt(stride * rows.weights[own])

    def summed(sample: np.ndarray) -> np.ndarray:
        """With the coordinates in the order of their classes. A row's curvature is diag(c) - c c'."""
        total = np.zeros((len(coordinates),) * 2)
        for part, block in dense_blocks(rows, node, sample, columns, roots[sample]):
            weighted = np.ascontiguousarray(block.T)[places[order]]
            for chance, first, last in zip(np.sqrt(chances.take(sample[part], axis=1)), [0, *ends], ends, strict=False):
                same = weighted[first:last]
                same *= chance
                total[first:last, first:last] += same @ same.T
                same *= chance
            total -= weighted @ weighted.T
        return total

    total = _in_parts(summed, np.arange(0, own.stop - own.start, stride), rows.entries[node] // stride, len(lines))
    back, scale = order.argsort(), np.append(rows.scaling[0, columns], 1.0)[places]
    return total[np.ix_(back, back)] * scale * scale[:, None]


def triangles(rows: RowBlock, curvatures: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Each node's `hessian`, as it is sent."""
    return np.array([triangle(hessian(rows, node, curvatures, coordinates)) for node in range(len(rows.shards))])


def triangle(matrix: np.ndarray) -> np.ndarray:
    """The lower one, row by row."""
    entries = np.empty(len(matrix) * (len(matrix) + 1) // 2)
    _copy_triangle(np.ascontiguousarray(matrix, np.float64), entries, False)
    return entries


def from_triangle(entries: np.ndarray) -> np.ndarray:
    """The symmetric matrix with this lower triangle."""
    matrix = np.empty((math.isqrt(2 * len(entries)),) * 2)
    if len(entries) != len(matrix) * (len(matrix) + 1) // 2:
        raise ValueError(f"{len(entries)} entries make no triangle")
    _copy_triangle(matrix, np.array(entries, np.float64), True)
    return matrix


def gram(rows: RowBlock, node: int, factors: np.ndarray, lines: np.ndarray, stride: int = 1) -> np.ndarray:
    """sum(weight factor x x') over a node's rows, in some sorted lines of a point. Negative factors count as 0."""
    factors, weights = factors[::stride], rows.weights[rows.node_rows[node]][::stride]
    factors, line, is_dense = factors * weights * stride, rows.node_table[node], rows.is_dense(node)
    kept, columns = (factors > 0).nonzero()[0], lines[lines < rows.width]
    scaling = rows.scaling.take(columns, axis=1)

    def summed(part: np.ndarray) -> np.ndarray:
        if not is_dense:
            return _sparse_gram(line, part * stride, factors[part], columns, rows.width)
        if len(columns) < TILED_COLUMNS:
            return _tiled_gram(line, rows.width, part * stride, columns, scaling[1], np.sqrt(factors[part]))
        blocks = dense_blocks(rows, node, part * stride, columns, np.sqrt(factors[part]))
        return sum((block.T @ block for _, block in blocks), np.zeros((len(columns) + 1,) * 2)) / 2

    return _scaled(_in_parts(summed, kept, rows.entries[node] // stride, len(columns)), scaling, is_dense, len(lines))


def _in_parts(summed: Callable[[np.ndarray], np.ndarray], sample: np.ndarray, entries: int, size: int) -> np.ndarray:
    """`summed(sample)`, in threads if the sample's `entries` outweigh the parts' own matrices."""
    if entries <= max(THREAD_ENTRIES, PARTS * size**2):
        return summed(sample)
    return np.add.reduce(in_threads(summed, np.array_split(sample, PARTS)))


def leading_directions(rows: RowBlock, node: int, count: int, stride: int, trace: float) -> np.ndarray:
    """A few columns V for which V V' is the part of a node's mean x x' that stands out from its sampling noise.

    V has a line for each column and for the intercept. `trace` is that of the mean x x'. One step of subspace
    iteration, from `count` of the rows, finds the directions.
    """
    weights, width = rows.weights[rows.node_rows[node]][::stride], rows.width
    X, roots, (scale, centre) = rows.shards[node].X[::stride], np.sqrt(weights / (weights.sum() or 1)), rows.scaling
    some = stride * np.flatnonzero(weights)[:: max(np.count_nonzero(weights) // count, 1)][:count]
    if not len(some):
        return np.zeros((width + rows.intercept, 0))
    probes = next(dense_blocks(rows, node, some, np.arange(width), np.ones(len(some))))[1][:, :width] * scale**2
    basis = roots[:, None] * np.linalg.qr(roots[:, None] * (X @ probes.T - probes @ centre + rows.intercept))[0]
    sums = basis.sum(axis=0)[:, None]
    spans = np.hstack([(basis.T @ X - sums * centre) * scale, sums[:, : int(rows.intercept)]])
    values, vectors = (part[..., ::-1] for part in np.linalg.eigh(spans @ spans.T))
    effective = 1 / float(np.sum(roots**4))
    noise = (trace - values.cumsum()).clip(0) / (1 - np.arange(1, len(values) + 1) / effective).clip(1e-9)
    noise *= (width**-0.5 + effective**-0.5) ** 2  # the largest eigenvalue that Marchenko and Pastur's law expects
    kept = np.flatnonzero(np.logical_and.accumulate(values > 1.5 * noise + 1e-9 * trace))
    return spans.T @ (vectors[:, kept] * np.sqrt(1 - noise[kept] / (2 * values[kept])))


def dense_blocks(
    rows: RowBlock, node: int, sample: np.ndarray, columns: np.ndarray, roots: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """Some of a node's rows, each times its root, in some centred raw columns and a column of ones.

    Yields each block's place in `sample`, and the block, whose memory the next one reuses.
    """
    X, centre, height = rows.shards[node].X, rows.scaling[1, columns], max(512, BLOCK_ENTRIES // (len(columns) + 1))
    memory = np.empty((min(height, len(sample)), len(columns) + 1))
    for first in range(0, len(sample), height):
        part = slice(first, first + height)
        block = memory[: len(sample[part])]
        if rows.is_dense(node):
            _fill_block(rows.node_table[node], rows.width, sample[part], columns, centre, roots[part], block)
        else:
            block[:, :-1], block[:, -1] = X[sample[part]][:, columns].toarray() - centre, 1.0
            block *= roots[part, None]
        yield part, block


@exact_kernel
def _copy_triangle(matrix: np.ndarray, entries: np.ndarray, into_matrix: bool) -> None:
    size = len(matrix)
    for i in range(size):
        row, run = matrix[i], entries[i * (i + 1) // 2 :]
        source, target = (run, row) if into_matrix else (row, run)
        for j in range(i + 1):
            target[j] = source[j]
    for first in range(0, size * into_matrix, STRIP):
        for j in range(min(first + STRIP, size)):
            for i in range(max(first, j), min(first + STRIP, size)):
                matrix[j, i] = matrix[i, j]


@exact_kernel
def _scaled(half: np.ndarray, scaling: np.ndarray, is_centred: bool, size: int) -> np.ndarray:
    """The first `size` lines of half + half', centred and scaled. Its last line is the column of ones."""
    last, out = len(half) - 1, half if size == len(half) else np.empty((size, size))
    scale, centre = np.ones(last + 1), np.zeros(last + 1)
    for i in range(last):
        scale[i], centre[i] = scaling[0, i], 0.0 if is_centred else scaling[1, i]
    sums = np.empty(centre.size)
    for i in range(centre.size):
        sums[i] = half[last, i] + half[i, last] - half[last, last] * centre[i]
    for first in range(0, size, STRIP):
        for j in range(min(first + STRIP, size)):
            for i in range(max(first, j), min(first + STRIP, size)):
                entry = half[i, j] + half[j, i] - centre[i] * sums[j] - centre[j] * sums[i]
                out[i, j] = out[j, i] = entry * scale[i] * scale[j]
    return out


@exact_kernel
def _fill_block(
    line: np.ndarray,
    width: int,
    sample: np.ndarray,
    columns: np.ndarray,
    centre: np.ndarray,
    roots: np.ndarray,
    out: np.ndarray,
) -> None:
    values = open_chunk(line)[0]
    for i in range(sample.size):
        row, block_row, root = values[sample[i] * width : (sample[i] + 1) * width], out[i], roots[i]
        if columns.size == width:
            for j in range(width):
                block_row[j] = root * (row[j] - centre[j])
        else:
            for j in range(columns.size):
                block_row[j] = root * (row[np.uint64(columns[j])] - centre[j])
        block_row[columns.size] = root


@exact_kernel
def _tiled_gram(
    line: np.ndarray, width: int, sample: np.ndarray, columns: np.ndarray, centre: np.ndarray, roots: np.ndarray
) -> np.ndarray:
    """A matrix whose sum with its transpose is the sum of B'B over the `dense_blocks` B.

    BLAS would first copy each block into panels, which takes as long as the product when there are few columns.
    """
    size, padded = columns.size + 1, (columns.size // WIDTH + 1) * WIDTH
    half, recent = np.zeros((size, size)), np.zeros((padded, padded))
    block = simd.lines(TILED_ROWS * padded // WIDTH).reshape(TILED_ROWS, padded)
    for first in range(0, sample.size, TILED_ROWS):
        last = min(first + TILED_ROWS, sample.size)
        _fill_block(line, width, sample[first:last], columns, centre, roots[first:last], block)
        _add_tiles(block[: last - first], size, recent)
        if last == sample.size or last % TILED_ROWS**2 == 0:
            for i in range(size):
                recent[i, i] /= 2
                for j in range(i + 1):
                    half[i, j], recent[i, j] = half[i, j] + recent[i, j], 0.0
    return half


@exact_kernel
def _add_tiles(block: np.ndarray, size: int, out: np.ndarray) -> None:
    """Add B'B to `out`, in those tiles that touch its lower triangle. Four vectors of sums stay in registers."""
    vectors = block.shape[1] // WIDTH
    for i in range(0, size, 4):
        for j in range(i // WIDTH + 1):
            a = b = c = d = zero()
            for row in range(len(block)):
                left, right = block[row, i:], load(block, row * vectors + j)
                a, b = plus(a, left[0], right), plus(b, left[1], right)
                c, d = plus(c, left[2], right), plus(d, left[3], right)
            for below, sums in enumerate((a, b, c, d)):
                store(out, (i + below) * vectors + j, plus(load(out, (i + below) * vectors + j), 1.0, sums))


@exact_kernel
def _sparse_gram(
    line: np.ndarray, sample: np.ndarray, factors: np.ndarray, columns: np.ndarray, width: int
) -> np.ndarray:
    """A matrix whose sum with its transpose is sum(factor x x') over `sample`, in raw columns and a column of ones."""
    (values, indices, starts), size = open_chunk(line), columns.size
    half, kept, entries = np.zeros((size + 1, size + 1)), np.empty(size + 2, np.uint32), np.empty(size + 2)
    places = np.full(width, size, np.uint32)
    for place in range(size):
        places[columns[place]] = place
    for i in range(sample.size):
        count, one = np.uint64(0), np.uint64(1)
        for at in row_entries(starts, sample[i]):
            kept[count], entries[count] = places[indices[at]], values[at]
            count += np.uint64(kept[count] < size)
        kept[count], entries[count], kept[count + one], entries[count + one] = size, 1.0, size, 0.0
        for a in range(np.uint64(0), count + one, np.uint64(2)):  # two lines at once; the zero makes their number even
            p, q, first, second = kept[a], kept[a + one], factors[i] * entries[a], factors[i] * entries[a + one]
            for b in range(a):
                place, entry = kept[b], entries[b]
                half[p, place] += first * entry
                half[q, place] += second * entry
            half[p, p] += 0.5 * first * entries[a]
            half[q, q] += 0.5 * second * entries[a + one]
            half[q, p] += second * entries[a]
    return half
