"""Products with a symmetric matrix for each node. They are bound by memory, so only half of each is stored.

The half is the lower triangle L with its diagonal halved, so that the matrix is L + L'. It is cut into panels of four
rows, and these into vectors, in the order in which the product reads them.
"""

from functools import lru_cache

import numpy as np

from thinwire._utils.jit import exact_kernel
from thinwire._utils.simd import WIDTH, lines, load, plus, store, total, zero

PANEL = 4  # rows, which share each load of the vector


def halves(count: int, size: int) -> np.ndarray:
    """Room for so many matrices."""
    return lines(count * len(_layout(size)) // WIDTH).reshape(count, -1)


def half(matrix: np.ndarray) -> np.ndarray:
    """A symmetric matrix as a row of `halves`."""
    lower = np.tril(matrix)
    lower.flat[:: len(matrix) + 1] /= 2
    return np.append(lower, 0.0)[_layout(len(matrix))]


@lru_cache(4)
def _layout(size: int) -> np.ndarray:
    """The flat index of each stored entry; padding has the one after the last."""
    panels, vectors = np.nonzero(np.arange(0, size, WIDTH) <= np.arange(0, size, PANEL)[:, None])
    rows = PANEL * panels[:, None, None] + np.arange(PANEL)[:, None]
    columns = WIDTH * vectors[:, None, None] + np.arange(WIDTH)
    return np.where(np.maximum(rows, columns) < size, rows * size + columns, size**2).ravel()


@exact_kernel
def products(matrices: np.ndarray, vectors: np.ndarray, offsets: np.ndarray, backwards: bool) -> np.ndarray:
    """Each matrix times its vector, plus its offset. Going `backwards` every other time finds some in the cache."""
    (nodes, size), out = vectors.shape, np.empty(vectors.shape)
    count = (size + WIDTH - 1) // WIDTH
    v, across, down = lines(count).ravel(), lines(count).ravel(), lines(count).ravel()
    for turn in range(nodes):
        node, at = nodes - 1 - turn if backwards else turn, 0
        L = matrices[node]
        for j in range(size):
            v[j], down[j] = vectors[node, j], 0.0
        for i in range(0, size, PANEL):
            a = b = c = d = zero()
            p, q, r, s = v[i], v[i + 1], v[i + 2], v[i + 3]
            for j in range(i // WIDTH + 1):
                e, f, g, h, own = load(L, at), load(L, at + 1), load(L, at + 2), load(L, at + 3), load(v, j)
                a, b, c, d, at = plus(a, e, own), plus(b, f, own), plus(c, g, own), plus(d, h, own), at + PANEL
                store(down, j, plus(plus(plus(plus(load(down, j), p, e), q, f), r, g), s, h))
            across[i], across[i + 1], across[i + 2], across[i + 3] = total(a), total(b), total(c), total(d)
        for j in range(size):
            out[node, j] = offsets[node, j] + (across[j] + down[j])
    return out
