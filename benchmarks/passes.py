"""One pass for the logistic loss and its gradient, against SciPy's two products and against reading a matrix once.

python benchmarks/passes.py [FOLDER OF LIBSVM FILES]
"""

import os
import sys
from pathlib import Path

import numpy as np
from common import best_times, load, random_sparse
from scipy.special import expit
from threadpoolctl import threadpool_limits

from thinwire.data import Shard
from thinwire.problem.losses import Logistic
from thinwire.problem.rows import Keep, RowBlock


def fused_pass(X, y, w, threads):
    os.environ["THINWIRE_THREADS"] = str(threads)
    rows, loss, point = RowBlock([Shard(X, y)], intercept=True), Logistic(), np.append(w, 0.0)

    def work():
        os.environ["THINWIRE_THREADS"] = str(threads)
        rows.evaluate(loss, loss.parameters, point, Keep.DUALS)

    return work


def compare(name, X):
    rng = np.random.default_rng(0)
    w, y = rng.normal(size=X.shape[1]) / 10, rng.choice([-1.0, 1.0], X.shape[0])
    transposed = X.T

    def with_loss():
        margins = y * (X @ w)
        return np.logaddexp(0, -margins).sum(), transposed @ (-y * expit(-margins))

    peers = (
        {"X @ w, one reading": lambda: X @ w}
        if isinstance(X, np.ndarray)
        else {"the two products": lambda: (X @ w, transposed @ y), "with the loss": with_loss}
    )
    one, two, *others = best_times([fused_pass(X, y, w, 1), fused_pass(X, y, w, 2), *peers.values()], repeats=30)
    for peer, theirs in zip(peers, others, strict=True):
        print(f"| {name} | {peer} | {theirs * 1e3:.2f} | {theirs / one:.2f}x | {theirs / two:.2f}x |", flush=True)


if __name__ == "__main__":
    print("| data | peer, on one thread | its ms | speed on one thread | on two |\n|---|---|---|---|---|")
    with threadpool_limits(1):
        for name in ("a9a", "w8a", "imdb_tfidf") if sys.argv[1:] else ():
            compare(name, load(Path(sys.argv[1]), f"{name}.svm.gz")[0])
        compare("sparse 400,000 x 5,000, 30 a row", random_sparse(400_000, 5000, 30, np.random.default_rng(1)))
        for shape in (400_000, 100), (20_000, 2000), (2_000_000, 20):
            compare(f"dense {shape[0]:,} x {shape[1]:,}", np.random.default_rng(1).normal(size=shape))
