"""Join and reorder arrays without holding a second copy of them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from thinwire._utils import memory

BANDS = 8  # a dense matrix is reordered in this many bands of columns
BLOCK_CELLS, BLOCK_ROWS = 1 << 17, 256  # dense cells moved at a time, which stay in cache, and the fewest rows
CHUNK = 1 << 16  # sparse entries moved at a time


def drain(held: list[np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
    """Blocks of the rows of matrices laid end to end, from the last to the first, each with its place.

    A matrix to which only `held` refers shrinks as it is read. NumPy refuses to resize any other.
    """
    end = sum(map(len, held))
    while held:
        rest = max(0, len(held[-1]) - max(BLOCK_ROWS, BLOCK_CELLS // (held[-1].shape[1] + 1)))
        block = held[-1][rest:].copy() if held[-1].flags.owndata else held[-1][rest:]  # a view never shrinks
        try:
            held[-1].resize((rest, block.shape[1]))
        except ValueError:
            held[-1] = held[-1][:rest]
        if not rest:
            held.pop()
        yield slice(end - len(block), end), block
        end -= len(block)


def refill(held: list[np.ndarray], sizes: Sequence[int], keep: np.ndarray | None = None) -> list[np.ndarray]:
    """Drain the rows to `keep` into matrices of these sizes, whose pages take no memory until they are written."""
    kind = np.result_type(np.float32, *{matrix.dtype for matrix in held if len(matrix)})
    matrices = [memory.zeros((size, held[0].shape[1]), kind) for size in sizes]
    unfilled = list(matrices)
    for rows, drained in drain(held):
        block = drained if keep is None else drained[keep[rows]]
        while len(block):
            space = unfilled.pop()
            count = min(len(space), len(block))
            space[len(space) - count :], block = block[len(block) - count :], block[: len(block) - count]
            unfilled += [space[: len(space) - count]] * (count < len(space))
    return matrices


def reorder(matrix: np.ndarray | csr_array, order: np.ndarray) -> None:
    """`matrix[:] = matrix[order]` for a permutation, with at most a third of the matrix's memory besides."""
    if isinstance(matrix, np.ndarray):
        for band in np.array_split(matrix, BANDS, axis=1):
            band[:] = band[order]
        return
    lengths = np.diff(matrix.indptr)[order]
    indptr = np.concatenate([[0], np.cumsum(lengths)])
    shifts = matrix.indptr[order] - indptr[:-1]
    cuts = [*np.unique(indptr.searchsorted(np.arange(0, indptr[-1], CHUNK))), len(order)]
    moved, halves = np.empty(indptr[-1], np.int32), matrix.data.view(np.int32).reshape(-1, matrix.data.itemsize // 4)
    for lane in matrix.indices, *halves.T:
        for first, last in pairwise(cuts):
            places = np.arange(indptr[first], indptr[last]) + np.repeat(shifts[first:last], lengths[first:last])
            moved[indptr[first] : indptr[last]] = lane[places]
        lane[:] = moved
    matrix.indptr[:] = indptr
