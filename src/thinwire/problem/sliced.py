"""A copy of sparse rows and of their transpose in sliced ELLPACK form, for runs of many passes.

On short CSR rows the processor mispredicts the end of nearly every row, and the gradient needs a store for each entry.
Here a chunk's lines, that is its rows or its columns, are sorted by length and interleaved, so that both products are
regular loops that sum in registers. Every sum keeps the order that it has on the CSR rows, and so its bits: no result
depends on whether, or when, a process has made the copy.
"""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numba.extending import register_jitable

from thinwire._utils.jit import exact_kernel, exact_part
from thinwire.problem.chunks import FIRST, INDICES, LAST, ONES, open_chunk

LANES = 8  # sums in a slice. A column has one lane; a row has two, for its even and its odd entries
ROWS, COLUMNS = range(2)
START, END, TARGETS = range(3)  # a slice's head: its steps, and then the line that each lane belongs to
MOST_BYTES = 40_000_000  # of all copies in a process, such as those for the folds of a cross-validation
MOST_VALUES = 800_000  # unless they are all ones. More fall out of the caches, where one matrix is quicker than two

Slices = tuple[np.ndarray, np.ndarray, np.ndarray]  # the heads; and for each step and lane, a 32-bit index and a value
NO_SLICES = np.zeros((0, TARGETS + LANES), np.uint32), np.zeros((0, LANES // 2), np.uint64), np.zeros((0, LANES))
_held: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()  # the arrays of the copies that are in use


def slice_chunks(table: np.ndarray, width: int, entries: int, outputs: int) -> tuple[np.ndarray, Slices] | None:
    """Each chunk's first slice of rows, its first of columns, and its end; and the slices. None if they are too large.

    Padding refers to the entry after a vector's last, which must be zero.
    """
    heights, has_values = table[:, LAST] - table[:, FIRST], not table[:, ONES].all()
    most_heads = int(heights.sum()) // (LANES // 2) + len(table) * (width // LANES + 2)
    spare = MOST_BYTES - sum(getattr(held(), "nbytes", 0) for held in _held.valuerefs())
    spare -= 4 * (TARGETS + LANES) * most_heads + 8 * outputs * int(heights.max())
    if spare < 8 * entries or (has_values and entries > MOST_VALUES) or not table[:, INDICES].all():
        return None
    spans, heads = np.empty((len(table), 3), np.int64), np.empty((most_heads, TARGETS + LANES), np.uint32)
    steps = _plan(table, width, spans, heads)
    if steps * LANES * (4 + 8 * has_values) > spare:
        return None
    indices, values = np.empty((steps, LANES), np.uint32), np.zeros((steps * has_values, LANES))
    _fill(table, width, spans, heads, indices, values)
    _held.update({id(array): array for array in (heads, indices, values)})
    return spans, (heads, indices.view(np.uint64), values)


@register_jitable(forceinline=True)
def _two(vector: np.ndarray, pair: Any) -> tuple[float, float]:
    """Loads limit the speed, so two indices are read as one word."""
    return vector[pair & np.uint64(0xFFFFFFFF)], vector[pair >> np.uint64(32)]


@exact_part
def products(slices: Slices, span: np.ndarray, side: Any, vector: np.ndarray, out: np.ndarray) -> None:
    """The product with `vector` of each of a chunk's `ROWS` or `COLUMNS`."""
    heads, pairs, values = slices
    for own in range(np.uint64(span[side]), np.uint64(span[side + 1])):
        a = b = c = d = e = f = g = h = 0.0
        for t in range(np.uint64(heads[own, START]), np.uint64(heads[own, END])):
            (p, q), (r, s) = _two(vector, pairs[t, 0]), _two(vector, pairs[t, 1])
            (u, v), (w, x) = _two(vector, pairs[t, 2]), _two(vector, pairs[t, 3])
            if values.size:
                p, q, r, s = p * values[t, 0], q * values[t, 1], r * values[t, 2], s * values[t, 3]
                u, v, w, x = u * values[t, 4], v * values[t, 5], w * values[t, 6], x * values[t, 7]
            a, b, c, d, e, f, g, h = a + p, b + q, c + r, d + s, e + u, f + v, g + w, h + x
        if side == ROWS:
            out[heads[own, TARGETS]], out[heads[own, TARGETS + 2]] = a + b, c + d
            out[heads[own, TARGETS + 4]], out[heads[own, TARGETS + 6]] = e + f, g + h
        else:
            out[heads[own, TARGETS]], out[heads[own, TARGETS + 1]], out[heads[own, TARGETS + 2]] = a, b, c
            out[heads[own, TARGETS + 3]], out[heads[own, TARGETS + 4]], out[heads[own, TARGETS + 5]] = d, e, f
            out[heads[own, TARGETS + 6]], out[heads[own, TARGETS + 7]] = g, h


@exact_kernel
def _plan(table: np.ndarray, width: int, spans: np.ndarray, heads: np.ndarray) -> Any:
    """Write the spans and the heads, and return the number of steps."""
    used = steps = np.int64(0)
    for chunk in range(table.shape[0]):
        (_, indices, starts), first, last = open_chunk(table[chunk]), table[chunk, FIRST], table[chunk, LAST]
        of_rows, of_columns = np.empty(last - first, np.int64), np.zeros(width, np.int64)
        for row in range(first, last):
            of_rows[row - first] = (np.int64(starts[row + 1]) - np.int64(starts[row]) + 1) // 2
        for at in range(np.uint64(starts[first]), np.uint64(starts[last])):
            of_columns[indices[at]] += 1
        for side in range(COLUMNS + 1):
            spans[chunk, side] = used
            used, steps = _deal(of_rows if side == ROWS else of_columns, 2 - side, heads, used, steps)
        spans[chunk, 2] = used
    return steps


@exact_kernel
def _deal(lengths: np.ndarray, lanes: int, heads: np.ndarray, used: Any, steps: Any) -> tuple[Any, Any]:
    """Give each line so many `lanes` of new slices, the longest first, by a counting sort."""
    longest = 0
    for length in lengths:
        longest = max(longest, length)
    places, count = np.zeros(longest + 1, np.int64), 0
    for length in lengths:
        places[length] += lanes
    for length in range(longest, -1, -1):
        places[length], count = count, count + places[length]
    for place in range(count, count + -count % LANES):
        heads[used + place // LANES, TARGETS + place % LANES] = lengths.size
    for line in range(lengths.size):
        place = places[lengths[line]]
        heads[used + place // LANES, TARGETS + place % LANES], places[lengths[line]] = line, place + lanes
    for s in range(used, used + (count + LANES - 1) // LANES):
        heads[s, START], steps = steps, steps + lengths[heads[s, TARGETS]]
        heads[s, END], used = steps, used + 1
    return used, steps


@exact_kernel
def _fill(table: np.ndarray, width: int, spans: np.ndarray, heads: np.ndarray, at: Any, copies: Any) -> None:
    places, copied = at.reshape(-1), copies.reshape(-1)
    for chunk in range(table.shape[0]):
        (values, indices, starts), first = open_chunk(table[chunk]), table[chunk, FIRST]
        height = table[chunk, LAST] - first
        of_rows, of_columns = np.empty(height + 1, np.uint32), np.empty(width + 1, np.uint32)  # where each goes on
        for s in range(spans[chunk, 0], spans[chunk, 2]):
            are_rows, start = s < spans[chunk, 1], np.uint64(heads[s, START] * LANES)
            for lane in range(0, LANES, 1 + are_rows):
                (of_rows if are_rows else of_columns)[heads[s, TARGETS + lane]] = start + np.uint64(lane)
            for place in range(start, np.uint64(heads[s, END] * LANES)):
                places[place] = width if are_rows else height
        for row in range(height):
            here, stride = np.uint64(of_rows[row]), np.uint64(1)
            for entry in range(np.uint64(starts[first + row]), np.uint64(starts[first + row + 1])):
                column = indices[entry]
                there = of_columns[column]
                places[here], places[there], of_columns[column] = column, row, there + LANES
                if copied.size:
                    copied[here] = copied[there] = values[entry]
                here, stride = here + stride, np.uint64(LANES) - stride
