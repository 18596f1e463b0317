"""The exchange of vectors between neighbours in a graph."""

import numpy as np
from scipy import sparse

from thinwire._utils.jit import exact_kernel
from thinwire._utils.simd import WIDTH, lines, load, plus, store, zero
from thinwire.network.engine import Engine

_STRIP = 8 * WIDTH  # entries of a sum that stay in registers


class Neighbours:
    """Which rows this process sends to and needs from each other process, and the weighted sums over them."""

    def __init__(self, weights: sparse.csr_array, engine: Engine) -> None:
        self._engine = engine
        owners = engine.owners
        block = sparse.csr_array(weights[engine.local.start : engine.local.stop])
        block.sort_indices()
        visible = np.union1d(block.indices, engine.local)
        self._sums = (block.indptr.astype(np.int64), np.searchsorted(visible, block.indices), block.data)
        self._ranks: list[int] = np.unique(owners[visible]).tolist()
        rows = np.repeat(np.arange(len(engine.local)), np.diff(block.indptr))
        self._wanted = {
            rank: np.unique(rows[owners[block.indices] == rank]) for rank in self._ranks if rank != engine.rank
        }

    def mix(self, vectors: np.ndarray) -> np.ndarray:
        visible = np.ascontiguousarray(vectors)
        if self._wanted:
            outgoing = {rank: [visible[rows].tobytes()] for rank, rows in self._wanted.items()}
            incoming = self._engine.swap(outgoing, list(self._wanted))
            parts = [np.frombuffer(incoming[rank][0]) if rank in incoming else visible.ravel() for rank in self._ranks]
            visible = np.concatenate(parts).reshape(-1, vectors.shape[1])
        return _weighted_sums(*self._sums, visible)


@exact_kernel
def _weighted_sums(starts: np.ndarray, sources: np.ndarray, weights: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """A strip of all vectors at a time, from an aligned copy that stays in the cache.

    The last strip runs over into the next sums, so it goes first.
    """
    (count, size), nodes = vectors.shape, starts.size - 1
    sums, strip = np.empty(nodes * size + _STRIP), lines(8 * count).reshape(count, _STRIP)
    for first in range((size - 1) // _STRIP * _STRIP, -1, -_STRIP):
        for source in range(count):
            for j in range(min(_STRIP, size - first)):
                strip[source, j] = vectors[source, np.uint64(first + j)]
        for node in range(nodes):
            a = b = c = d = e = f = g = h = zero()
            for edge in range(np.uint64(starts[node]), np.uint64(starts[node + 1])):
                w, at = weights[edge], 8 * sources[edge]
                a, b = plus(a, w, load(strip, at)), plus(b, w, load(strip, at + 1))
                c, d = plus(c, w, load(strip, at + 2)), plus(d, w, load(strip, at + 3))
                e, f = plus(e, w, load(strip, at + 4)), plus(f, w, load(strip, at + 5))
                g, h = plus(g, w, load(strip, at + 6)), plus(h, w, load(strip, at + 7))
            out = sums[node * size + first :]
            store(out, 0, a), store(out, 1, b), store(out, 2, c), store(out, 3, d)
            store(out, 4, e), store(out, 5, f), store(out, 6, g), store(out, 7, h)
    return sums[: nodes * size].reshape(nodes, size)
