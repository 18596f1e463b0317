"""The pass that gives each chunk's loss and gradient, or products with its rows, reading each row once."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir

from thinwire._utils.jit import exact_kernel, intrinsic, kernel
from thinwire.problem.chunks import BASE, FIRST, INDICES, LAST, NODE, ONES, VALUES, minus, open_chunk
from thinwire.problem.losses import TILE, VALUE, Y, Z
from thinwire.streams import uniform

# What `sweep` does.
LOSS_AND_GRADIENT, FORWARD, BACKWARD = range(3)
_CACHED = 200_000  # columns whose weights and sums stay near the core
_TILE_ENTRIES = 2048  # few enough that the second reading finds them in the L1 cache


@intrinsic
def call_loss(typing_context: Any, function: Any, tile: Any, count: Any, outputs: Any, p: Any, q: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = builder.inttoptr(args[1], ir.DoubleType().as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [data.type, *(arg.type for arg in args[2:])])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), [data, *args[2:]])
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.uint64, numba.int64, numba.int64, numba.float64, numba.float64), build


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, word = builder.inttoptr(args[0], context.get_value_type(numba.types.voidptr)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        builder.call(function, [pointer, word(0), word(2), word(1)])
        return context.get_dummy_value()

    return numba.void(numba.int64), build


@exact_kernel
def _sparse_products(line: np.ndarray, rows: np.ndarray, count: int, w: np.ndarray, gap: Any, out: np.ndarray) -> None:
    values, indices, starts = open_chunk(line)
    one, two = np.uint64(1), np.uint64(2)
    for i in range(count):
        at, end, even, odd = np.uint64(starts[rows[i]]), np.uint64(starts[rows[i] + one]), 0.0, 0.0
        if line[ONES]:
            while at + one < end:
                even += w[gap * indices[at]]
                odd += w[gap * indices[at + one]]
                at += two
        while at + one < end:
            even += values[at] * w[gap * indices[at]]
            odd += values[at + one] * w[gap * indices[at + one]]
            at += two
        out[i] = even + odd + ((1.0 if line[ONES] else values[at]) * w[gap * indices[at]] if at < end else 0.0)


@exact_kernel
def _sparse_sums(
    line: np.ndarray, rows: np.ndarray, count: int, factors: np.ndarray, fetch: bool, gap: Any, out: np.ndarray
) -> None:
    values, indices, starts = open_chunk(line)
    ahead = np.int64(starts[rows[count - 1] + np.uint64(1)]) - np.int64(starts[rows[0]])
    for i in range(count):
        factor = factors[i]
        first, end = np.uint64(starts[rows[i]]), np.uint64(starts[rows[i] + np.uint64(1)])
        if factor != 0 and line[ONES]:
            for at in range(first, end):
                out[gap * indices[at]] += factor
        elif factor != 0:
            for later in range(np.int64(first) + ahead, (np.int64(end) + ahead) * fetch, 16):
                _prefetch(line[INDICES] + 4 * later)
                _prefetch(line[VALUES] + values.itemsize * later)
                _prefetch(line[VALUES] + values.itemsize * (later + 8))
            for at in range(first, end):
                out[gap * indices[at]] += factor * values[at]


@kernel
def _dense_products(
    line: np.ndarray, rows: np.ndarray, count: int, centre: np.ndarray, w: np.ndarray, out: np.ndarray
) -> None:
    """Four rows at a time; `rows` is padded to a multiple of four."""
    values, width = open_chunk(line)[0], np.uint64(centre.size)
    for i in range(0, count, 4):
        a, b, c, d = rows[i] * width, rows[i + 1] * width, rows[i + 2] * width, rows[i + 3] * width
        p = q = r = s = 0.0
        for j in range(width):
            p += minus(values[a + j], centre[j]) * w[j]
            q += minus(values[b + j], centre[j]) * w[j]
            r += minus(values[c + j], centre[j]) * w[j]
            s += minus(values[d + j], centre[j]) * w[j]
        out[i], out[i + 1], out[i + 2], out[i + 3] = p, q, r, s


@kernel
def _dense_sums(
    line: np.ndarray,
    rows: np.ndarray,
    count: int,
    centre: np.ndarray,
    factors: np.ndarray,
    fetch: bool,
    out: np.ndarray,
) -> None:
    """With `fetch`, the next tile is asked for meanwhile, so that memory is never idle."""
    values, width = open_chunk(line)[0], np.uint64(centre.size)
    for i in range(0, count, 4):
        a, b, c, d = rows[i] * width, rows[i + 1] * width, rows[i + 2] * width, rows[i + 3] * width
        p, q, r, s = factors[i], factors[i + 1], factors[i + 2], factors[i + 3]
        for first in range(np.uint64(0), width, np.uint64(64)):
            end = min(first + np.uint64(64), width)
            for at in range(4 * np.int64(first), 4 * np.int64(end) * fetch, 8):
                _prefetch(line[VALUES] + values.itemsize * (np.int64(a) + count * centre.size + at))
            for j in range(first, end):
                middle = centre[j]
                near = p * minus(values[a + j], middle) + q * minus(values[b + j], middle)
                out[j] += near + r * minus(values[c + j], middle) + s * minus(values[d + j], middle)


@kernel
def _unscale(point: np.ndarray, scaling: np.ndarray, gap: Any, w: np.ndarray, biases: np.ndarray) -> bool:
    """Each output's weights on raw columns; its bias for centred and for raw rows. False if no weight is set."""
    outputs, width, nonzeros = w.shape[0], scaling.shape[1], 0
    for k in range(outputs):
        for j in range(width):
            w[k, gap * np.uint64(j)] = point[np.uint64(j * outputs + k)] * scaling[0, j]
        shift = 0.0
        for j in range(width):
            weight = point[np.uint64(j * outputs + k)] * scaling[0, j]
            shift += weight * scaling[1, j]
            nonzeros += weight != 0
        biases[0, k] = point[width * outputs + k] if point.size > width * outputs else 0.0
        biases[1, k] = biases[0, k] - shift
    return nonzeros > 0


@kernel
def _scale(
    sums: np.ndarray, first: int, gap: Any, totals: np.ndarray, centred: bool, scaling: np.ndarray, out: np.ndarray
) -> None:
    """The gradient, from each output's sums over raw columns, which start at `first`, and its sum of factors."""
    outputs, width = totals.size, scaling.shape[1]
    for k in range(outputs):
        uncentred, own = 0.0 if centred else totals[k], sums[k, first:]
        for j in range(width):
            out[np.uint64(j * outputs + k)] = (own[gap * np.uint64(j)] - uncentred * scaling[1, j]) * scaling[0, j]
            own[gap * np.uint64(j)] = 0.0
        if out.size > width * outputs:
            out[width * outputs + k] = totals[k]
        totals[k] = 0.0


@kernel
def sweep(
    table: np.ndarray,
    task: int,
    loss: tuple[int, float, float],
    points: np.ndarray,
    scaling: np.ndarray,
    given: np.ndarray,
    found: np.ndarray,
    curved: int,
    batch: int,
    keys: np.ndarray,
    losses: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """One pass over the chunks of `table`, at one shared point or one per node.

    `given` holds each row's target, weight and offset; `found` its derivatives and curvatures, by output, after its
    predictions if there is room. Only the first `curved` nodes store curvatures.
    LOSS_AND_GRADIENT fills `found` and each chunk's line of `losses` and `gradients`. With a `batch`, it estimates
    those two from one random row in each of `batch` equal strata, and leaves `found` alone.
    FORWARD writes products with the point to found[0]. BACKWARD sums weighted rows with the factors in found[0].
    """
    width, outputs, centre = scaling.shape[1], found.shape[1], scaling[1]
    # Each output's weights, then its sums. Past the caches they alternate, so that one fetch serves both.
    w, biases, totals, alternate = (
        np.zeros((outputs, 2 * width)),
        np.empty((2, outputs)),
        np.zeros(outputs),
        width > _CACHED,
    )
    for chunk in range(table.shape[0]):
        alternate &= table[chunk, INDICES] != 0
    gap, first_sum = np.uint64(1 + alternate), 1 if alternate else width
    tile, rows = np.zeros((Z + 3 * outputs, TILE)), np.zeros(TILE, np.uint64)
    weights, offsets, factors = np.zeros(TILE), np.zeros(TILE), np.zeros(TILE)
    skipped, has_weights = 3 - found.shape[0] if task == LOSS_AND_GRADIENT else 0, True
    for chunk in range(table.shape[0]):
        line = table[chunk]
        dense, base, available = line[INDICES] == 0, np.uint64(line[BASE]), line[LAST] - line[FIRST]
        if task != BACKWARD and (chunk == 0 or points.shape[0] > 1):
            has_weights = _unscale(points[line[NODE] if points.shape[0] > 1 else 0], scaling, gap, w, biases)
        sampled = 0 < batch < available
        wanted, stratum = (batch, available / batch) if sampled else (available, 1.0)
        starts = open_chunk(line)[2]
        per_row = width if dense else np.int64(starts[line[LAST]] - starts[line[FIRST]]) // (2 * available + 1)
        height = min(TILE, max(4 if outputs == 1 else 16, _TILE_ENTRIES // (per_row + 1) & ~3))
        total_loss = 0.0
        for done in range(0, wanted, height):
            count = min(height, wanted - done)
            padded, length, start = (count + 3) & ~3, np.uint64(count), base + np.uint64(line[FIRST] + done)
            if sampled:
                for i in range(count):
                    place = int((done + i + uniform(keys[line[NODE]], done + i)) * stratum)
                    rows[i] = line[FIRST] + min(place, available - 1)
                    row = base + rows[i]
                    tile[Y, i], weights[i], offsets[i] = given[0, row], given[1, row] * stratum, given[2, row]
            else:
                for i in range(count):
                    rows[i] = line[FIRST] + done + i
                for i in range(length):
                    tile[Y, i] = given[0, start + i]
                for i in range(length):
                    weights[i], offsets[i] = given[1, start + i], given[2, start + i]
            for i in range(count, padded):
                rows[i], factors[i] = rows[0], 0.0
            for k in range(0 if task == BACKWARD else outputs):
                z, bias = tile[Z + k], biases[0 if dense else 1, k]
                if not has_weights:
                    for i in range(count):
                        z[i] = 0.0
                elif dense:
                    _dense_products(line, rows, padded, centre, w[k], z)
                else:
                    _sparse_products(line, rows, count, w[k], gap, z)
                for i in range(count):
                    z[i] += bias + (0.0 if task == FORWARD else offsets[i])
            if task == LOSS_AND_GRADIENT:
                call_loss(loss[0], tile.ctypes.data, count, outputs, loss[1], loss[2])
                for i in range(count):
                    total_loss += weights[i] * tile[VALUE, i]
            stored = found.shape[0] - (task == LOSS_AND_GRADIENT and line[NODE] >= curved)
            for part in range(0 if sampled or task == BACKWARD else stored):
                for k in range(outputs):
                    for i in range(length):
                        found[part, k, start + i] = tile[Z + (part + skipped) * outputs + k, i]
            for k in range(0 if task == FORWARD else outputs):
                if task == BACKWARD:
                    for i in range(length):
                        factors[i] = weights[i] * found[0, k, start + i]
                else:
                    for i in range(count):
                        factors[i] = weights[i] * tile[Z + outputs + k, i]
                total = 0.0
                for i in range(count):
                    total += factors[i]
                totals[k] += total
                if dense:
                    _dense_sums(line, rows, padded, centre, factors, k == 0, w[k, first_sum:])
                else:
                    _sparse_sums(line, rows, count, factors, k == 0 and not sampled, gap, w[k, first_sum:])
        if task != FORWARD:
            _scale(w, first_sum, gap, totals, dense, scaling, gradients[chunk])
            losses[chunk] = total_loss
