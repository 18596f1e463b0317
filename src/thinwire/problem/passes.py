"""The pass that gives each chunk's loss and gradient, or products with its rows, reading each row once."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import register_jitable

from thinwire._utils.jit import exact_part, intrinsic, kernel, kernel_part
from thinwire._utils.simd import WIDTH, less, load_part, plus, store_part, total, zero
from thinwire.problem import sliced
from thinwire.problem.chunks import BASE, FIRST, INDICES, LAST, NODE, ONES, VALUES, open_chunk
from thinwire.problem.losses import TILE, VALUE, Y, Z

# What `sweep` does.
LOSS_AND_GRADIENT, FORWARD, BACKWARD = range(3)
_CACHED = 200_000  # columns whose weights and sums stay near the core
_FAR = np.uint64(64)  # entries: about as many are read while one weight comes from memory
_TILE_ENTRIES = 3300  # few enough that the second reading finds them in the L1 cache
# While dense rows are read, later ones are asked for, evenly, so that memory is never idle: an address from which to
# fetch, and how many quarters of a tile.
Ahead = tuple[int, int]


@intrinsic
def call_loss(typing_context: Any, function: Any, tile: Any, count: Any, outputs: Any, p: Any, q: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = builder.inttoptr(args[1], ir.DoubleType().as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [data.type, *(arg.type for arg in args[2:])])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), [data, *args[2:]])
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.uint64, numba.int64, numba.int64, numba.float64, numba.float64), build


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, word = builder.inttoptr(args[0], context.get_value_type(numba.types.voidptr)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        builder.call(function, [pointer, word(0), word(2), word(1)])
        return context.get_dummy_value()

    return numba.void(numba.int64), build


@exact_part
def sparse_products(line: np.ndarray, rows: np.ndarray, count: int, w: np.ndarray, gap: Any, out: np.ndarray) -> None:
    """`sliced` sums in the same order."""
    values, indices, starts = open_chunk(line)
    one, two, are_ones = np.uint64(1), np.uint64(2), line[ONES] != 0
    fetched = np.uint64(starts[line[LAST]] if gap > 1 else 0)  # alternating weights lie past the caches
    for i in range(count):
        at, end, even, odd = np.uint64(starts[rows[i]]), np.uint64(starts[rows[i] + one]), 0.0, 0.0
        while at + one < end and at + _FAR + one < fetched:
            prefetch(w.ctypes.data + np.uint64(16) * indices[at + _FAR])
            prefetch(w.ctypes.data + np.uint64(16) * indices[at + _FAR + one])
            even += (1.0 if are_ones else values[at]) * w[gap * indices[at]]
            odd += (1.0 if are_ones else values[at + one]) * w[gap * indices[at + one]]
            at += two
        while are_ones and at + one < end:
            even += w[gap * indices[at]]
            odd += w[gap * indices[at + one]]
            at += two
        while at + one < end:
            even += values[at] * w[gap * indices[at]]
            odd += values[at + one] * w[gap * indices[at + one]]
            at += two
        out[i] = even + ((1.0 if are_ones else values[at]) * w[gap * indices[at]] if at < end else 0.0) + odd


@exact_part
def sparse_sums(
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
                prefetch(line[INDICES] + 4 * later)
                prefetch(line[VALUES] + values.itemsize * later)
                prefetch(line[VALUES] + values.itemsize * (later + 8))
            for at in range(first, end):
                out[gap * indices[at]] += factor * values[at]


@register_jitable(forceinline=True, _nrt=False)
def _centred(values: np.ndarray, starts: Any, centre: np.ndarray, j: Any, count: Any) -> Any:
    """So many entries of four rows, from column j."""
    (a, b, c, d), middle = starts, load_part(centre, j, count)
    first, second = less(load_part(values, a + j, count), middle), less(load_part(values, b + j, count), middle)
    return first, second, less(load_part(values, c + j, count), middle), less(load_part(values, d + j, count), middle)


@register_jitable(forceinline=True, _nrt=False)
def _each_plus(sums: Any, w: Any, x: Any) -> Any:
    return plus(sums[0], w, x[0]), plus(sums[1], w, x[1]), plus(sums[2], w, x[2]), plus(sums[3], w, x[3])


@register_jitable(forceinline=True, _nrt=False)
def _fetch(address: int, quarters: int, stride: int) -> int:
    """Ask for none, two or four strides of memory, and return the address after them."""
    if quarters:
        prefetch(address), prefetch(address + stride)
    if quarters > 2:
        prefetch(address + 2 * stride), prefetch(address + 3 * stride)
    return address + quarters * stride


@register_jitable(forceinline=True, _nrt=False)
def _sum_down(
    values: Any, rows: Any, count: int, centre: Any, f: Any, ahead: Ahead, j: Any, some: Any, out: Any
) -> Ahead:
    """`dense_sums` in `some` columns from j."""
    (address, quarters), width, even, odd = ahead, np.uint64(centre.size), load_part(out, j, some), zero()
    for i in range(np.uint64(0), np.uint64(count), np.uint64(4)):
        k, m, n = i + np.uint64(1), i + np.uint64(2), i + np.uint64(3)
        address = _fetch(address, quarters, np.int64(some) * values.itemsize)
        a, b, c, d = _centred(
            values, (rows[i] * width, rows[k] * width, rows[m] * width, rows[n] * width), centre, j, some
        )
        even, odd = plus(plus(even, f[i], a), f[m], c), plus(plus(odd, f[k], b), f[n], d)
    store_part(out, j, some, plus(even, 1.0, odd))
    return address, quarters


@exact_part
def dense_products(
    line: np.ndarray, rows: np.ndarray, count: int, centre: np.ndarray, w: np.ndarray, ahead: Ahead, out: np.ndarray
) -> None:
    """Four rows at a time; `rows` is padded to a multiple of four."""
    values, width, rest = open_chunk(line)[0], np.uint64(centre.size), np.uint64(centre.size % WIDTH)
    (address, quarters), whole = ahead, width - rest
    for i in range(0, count, 4):
        starts = rows[i] * width, rows[i + 1] * width, rows[i + 2] * width, rows[i + 3] * width
        sums = zero(), zero(), zero(), zero()
        for j in range(np.uint64(0), whole, np.uint64(WIDTH)):
            address = _fetch(address, quarters, WIDTH * values.itemsize)
            sums = _each_plus(sums, load_part(w, j, WIDTH), _centred(values, starts, centre, j, np.uint64(WIDTH)))
        if rest:
            address = _fetch(address, quarters, np.int64(rest) * values.itemsize)
            sums = _each_plus(sums, load_part(w, whole, rest), _centred(values, starts, centre, whole, rest))
        out[i], out[i + 1], out[i + 2], out[i + 3] = total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3])


@exact_part
def dense_sums(
    line: np.ndarray, rows: np.ndarray, count: int, centre: np.ndarray, f: np.ndarray, ahead: Ahead, out: np.ndarray
) -> None:
    """Add the rows times the factors `f`, a vector of columns at a time. Both are padded to a multiple of four."""
    values, width, rest = open_chunk(line)[0], np.uint64(centre.size), np.uint64(centre.size % WIDTH)
    for j in range(np.uint64(0), width - rest, np.uint64(WIDTH)):
        ahead = _sum_down(values, rows, count, centre, f, ahead, j, np.uint64(WIDTH), out)
    if rest:
        _sum_down(values, rows, count, centre, f, ahead, width - rest, rest, out)


@kernel_part
def unscale(point: np.ndarray, scaling: np.ndarray, gap: Any, w: np.ndarray, biases: np.ndarray) -> bool:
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


@kernel_part
def scale(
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
    spans: np.ndarray,
    slices: sliced.Slices,
    task: int,
    loss: tuple[int, float, float],
    points: np.ndarray,
    scaling: np.ndarray,
    given: np.ndarray,
    found: np.ndarray,
    curved: int,
    losses: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """One pass over the chunks of `table`, at one shared point or one per node. It reads their `slices`, if any.

    `given` holds each row's target, weight and offset; `found` its derivatives and curvatures, by output, after its
    predictions if there is room. Only the first `curved` nodes store curvatures.
    LOSS_AND_GRADIENT fills `found` and each chunk's line of `losses` and `gradients`.
    FORWARD writes products with the point to found[0]. BACKWARD sums weighted rows with the factors in found[0].
    """
    width, outputs, centre, is_sliced = scaling.shape[1], found.shape[1], scaling[1], spans.size > 0
    # Each output's weights, a zero, and its sums. Past the caches they alternate, so that one fetch serves both.
    w, biases, totals = np.zeros((outputs, 2 * width + 2)), np.empty((2, outputs)), np.zeros(outputs)
    alternate, tallest = width > _CACHED and not is_sliced, 0
    for chunk in range(table.shape[0]):
        alternate &= table[chunk, INDICES] != 0
        tallest = max(tallest, table[chunk, LAST] - table[chunk, FIRST])
    gap, first_sum = np.uint64(1 + alternate), 1 if alternate else width + 1
    tile, rows, factors = np.zeros((Z + 3 * outputs, TILE)), np.zeros(TILE, np.uint64), np.zeros(TILE)
    by_row = np.empty((outputs, (tallest + 1) * is_sliced))  # a sliced chunk's products, and then its factors
    skipped, has_weights = 3 - found.shape[0] if task == LOSS_AND_GRADIENT else 0, True
    for chunk in range(table.shape[0]):
        line = table[chunk]
        dense, available = line[INDICES] == 0, line[LAST] - line[FIRST]
        if task != BACKWARD and (chunk == 0 or points.shape[0] > 1):
            has_weights = unscale(points[line[NODE] if points.shape[0] > 1 else 0], scaling, gap, w, biases)
        for k in range(outputs if is_sliced and task != BACKWARD else 0):
            sliced.products(slices, spans[chunk], np.int64(sliced.ROWS), w[k], by_row[k])
        values, _, starts = open_chunk(line)
        per_row = width if dense else np.int64(starts[line[LAST]] - starts[line[FIRST]]) // (2 * available + 1)
        height = TILE  # a power of two leaves vectorised loops no remainder
        while height * per_row > _TILE_ENTRIES and height > (4 if outputs == 1 else 16):
            height //= 2
        total_loss = 0.0
        for done in range(0, available, height):
            count, start = min(height, available - done), np.uint64(line[BASE] + line[FIRST] + done)
            padded, length, own = (count + 3) & ~3, np.uint64(count), np.uint64(done)
            item, quarters = values.itemsize, 2 if task == LOSS_AND_GRADIENT else 4
            ahead = line[VALUES] + item * width * (line[FIRST] + done + count)
            for i in range(0 if is_sliced else padded):
                rows[i], factors[i] = line[FIRST] + done + (i if i < count else 0), 0.0
            for k in range(0 if task == BACKWARD else outputs):
                z, bias = tile[Z + k], biases[0 if dense else 1, k]
                if is_sliced:
                    for i in range(length):
                        z[i] = by_row[k, own + i]
                elif not has_weights:
                    for i in range(count):
                        z[i] = 0.0
                elif dense:
                    dense_products(line, rows, padded, centre, w[k], (ahead, quarters * (k == 0)), z)
                else:
                    sparse_products(line, rows, count, w[k], gap, z)
                for i in range(length):
                    z[i] += bias + (0.0 if task == FORWARD else given[2, start + i])
            if task == LOSS_AND_GRADIENT:
                for i in range(length):
                    tile[Y, i] = given[0, start + i]
                call_loss(loss[0], tile.ctypes.data, count, outputs, loss[1], loss[2])
                for i in range(length):
                    total_loss += given[1, start + i] * tile[VALUE, i]
            stored = found.shape[0] - (task == LOSS_AND_GRADIENT and line[NODE] >= curved)
            for part in range(0 if task == BACKWARD else stored):
                for k in range(outputs):
                    for i in range(length):
                        found[part, k, start + i] = tile[Z + (part + skipped) * outputs + k, i]
            for k in range(0 if task == FORWARD else outputs):
                slopes = found[0, k, start:] if task == BACKWARD else tile[Z + outputs + k]
                weighted, part_sum = by_row[k, done:] if is_sliced else factors, 0.0
                for i in range(length):
                    weighted[i] = given[1, start + i] * slopes[i]
                for i in range(length):
                    part_sum += weighted[i]
                totals[k] += part_sum
                if dense:
                    later = ahead + item * width * count * (4 - quarters) // 4, quarters * (k == 0)
                    dense_sums(line, rows, padded, centre, factors, later, w[k, first_sum:])
                elif not is_sliced:
                    sparse_sums(line, rows, count, factors, k == 0, gap, w[k, first_sum:])
        if task != FORWARD:
            for k in range(outputs if is_sliced else 0):
                by_row[k, available] = 0.0
                sliced.products(slices, spans[chunk], np.int64(sliced.COLUMNS), by_row[k], w[k, first_sum:])
            scale(w, first_sum, gap, totals, dense, scaling, gradients[chunk])
            losses[chunk] = total_loss
