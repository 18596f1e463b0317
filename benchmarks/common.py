"""What the benchmarks share: data, and timing side by side."""

import sys
import time
from pathlib import Path

import numpy as np
from scipy import sparse

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))  # relays, processes and transcriptions


def best_times(works, repeats=5):
    """The shortest time of each callable, from two turns each. A pause lets the last one's threads stop spinning."""
    best = [np.inf] * len(works)
    for at in 2 * list(range(len(works))):
        time.sleep(0.1)
        turn_ends, runs = time.perf_counter() + 0.1, 0
        while runs <= repeats // 2 or time.perf_counter() < turn_ends:
            runs += 1
            started = time.perf_counter()
            works[at]()
            best[at] = min(best[at], time.perf_counter() - started)
    return best


def load(folder, name):
    """A LIBSVM file, read by scikit-learn."""
    from sklearn.datasets import load_svmlight_file

    X, y = load_svmlight_file(str(folder / name))
    return sparse.csr_array((X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)), X.shape), y


def random_sparse(rows, width, per_row, rng):
    """Rows of positive values in columns whose frequencies follow a power law, as words do."""
    edges = np.unique(np.geomspace(1, width + per_row, 4 * per_row).astype(int)) - 1
    edges = np.minimum(
        edges[np.linspace(0, len(edges) - 1, per_row + 1).astype(int)], width - np.arange(per_row, -1, -1)
    )
    indices = np.empty((rows, per_row), np.int32)
    for at in range(per_row):  # one entry in each band of columns, so indices are sorted and distinct
        indices[:, at] = rng.integers(edges[at], edges[at + 1], rows, np.int32)
    values = rng.random(rows * per_row)
    return sparse.csr_array((values, indices.ravel(), per_row * np.arange(rows + 1, dtype=np.int32)), (rows, width))


def shuffled_shards(X, y, nodes=4, seed=0):
    return [(X[part], y[part]) for part in np.array_split(np.random.default_rng(seed).permutation(len(y)), nodes)]
