"""The exchange of vectors between neighbours in a graph."""

import numpy as np
from scipy import sparse

from thinwire._utils.jit import kernel
from thinwire.network.engine import Engine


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


@kernel
def _weighted_sums(starts: np.ndarray, sources: np.ndarray, weights: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    sums = np.zeros((starts.size - 1, vectors.shape[1]))
    for node in range(starts.size - 1):
        out, at, end = sums[node], starts[node], starts[node + 1]
        while at + 4 <= end:  # four neighbours per sweep over the output
            a, b, c, d = (
                vectors[sources[at]],
                vectors[sources[at + 1]],
                vectors[sources[at + 2]],
                vectors[sources[at + 3]],
            )
            p, q, r, s = weights[at], weights[at + 1], weights[at + 2], weights[at + 3]
            for j in range(out.size):
                out[j] += p * a[j] + q * b[j] + r * c[j] + s * d[j]
            at += 4
        for rest in range(at, end):
            a, p = vectors[sources[rest]], weights[rest]
            for j in range(out.size):
                out[j] += p * a[j]
    return sums
