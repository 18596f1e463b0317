"""Multinomial l1 regression on FashionMNIST with one class on each of 10 nodes, beside scikit-learn's SAGA.

python benchmarks/fashion_mnist.py [FOLDER]

SAGA, its only solver for this model, gets at least as long as thinwire needs for a certified fit.
"""

import sys
import time
from pathlib import Path

from single_machine import objective
from sklearn.linear_model import LogisticRegression

import thinwire
from thinwire._utils.text import byte_size
from thinwire.experiments.reproductions.datasets import read_fashion_mnist

L1 = 1e-3

if __name__ == "__main__":
    X, y = read_fashion_mnist(Path(*sys.argv[1:] or ["/usr/share/datasets/fashion-mnist"]), "train", 60_000)
    shards, trace = [(X[y == label], y[y == label]) for label in range(10)], []
    started = time.perf_counter()
    result = thinwire.fit(
        shards,
        loss="multinomial",
        l1=L1,
        callback=lambda _, now: trace.append((time.perf_counter() - started, now.objective)),
    )
    traffic = f"{result.rounds} rounds, {byte_size(result.bytes_per_link)}"
    print(f"thinwire: gap {result.gap:.0e} in {result.seconds:.0f} s, {traffic}")
    for epochs in (4, 16, 64, 256):
        started = time.perf_counter()
        saga = LogisticRegression(C=1 / (L1 * len(y)), l1_ratio=1, solver="saga", tol=0, max_iter=epochs).fit(X, y)
        seconds, reached = (
            time.perf_counter() - started,
            objective(X, y, saga.coef_, saga.intercept_, "multinomial", L1),
        )
        ours = next((at for at, value in trace if value <= reached), result.seconds)
        error = 1 - result.objective / reached
        print(f"SAGA, {epochs} epochs: error {error:.0e} in {seconds:.0f} s; thinwire got there in {ours:.1f} s")
        if seconds > result.seconds:
            break
