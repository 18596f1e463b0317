"""Time a round of each method beside its NumPy transcription, and on up to 1,000 nodes.

    python benchmarks/rounds.py DIR        # DIR holds the LIBSVM sets mushrooms, a9a, a1a and w8a

Prints the best of several alternating blocks of rounds, in CPU time on one thread. thinwire's round includes encoding,
decoding and counting every message; the transcription, which is also the tests' oracle, does none of that. It keeps the
rows in one sparse matrix, or, if they are dense, in one stack of matrices.
"""

import os

os.environ["THINWIRE_THREADS"] = "1"

import argparse
import time
from functools import partial
from pathlib import Path

import common  # noqa: F401 (finds tests/support)
import numpy as np
import transcriptions as numpy_methods
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from thinwire.experiments.harness import open_harness
from thinwire.experiments.reproductions.datasets import find_libsvm
from thinwire.methods import DSADMM, ECLK, EControlDA
from thinwire.methods.baselines import NIDS
from thinwire.settings import Settings

L1 = 1e-3
REAL = ("mushrooms", "a9a", "a1a", "w8a")
GENERATED = {
    "dense": (20_000, 50, 1.0),
    "sparse": (20_000, 500, 0.04),
    "wide": (4000, 5000, 0.01),
}  # rows, columns, density


def generated(rows, columns, density, seed):
    rng = np.random.default_rng(seed)
    X = sparse.random_array((rows, columns), density=density, format="csr", rng=rng, data_sampler=rng.standard_normal)
    y = X @ rng.normal(size=columns) + rng.normal(size=rows) > 0
    return X.toarray() if density == 1 else X, y


def shards_of(X, y, nodes, rows=None):
    """Equal shards; with `rows`, of that many each, reusing rows if need be."""
    rows = rows or len(y) // nodes
    chosen = np.resize(np.random.default_rng(0).permutation(len(y)), (nodes, rows))
    return [(X[part], np.where(y[part] == y.max(), 1.0, -1.0)) for part in chosen]


def best_times(shards, loss, method, peer=None, topology="random:0.5", seconds=0.05, blocks=9):
    """Microseconds a step: thinwire's, then the peer's."""
    with open_harness(shards, Settings(loss=loss, l1=L1, intercept=False, topology=topology), "local") as harness:
        run = harness.run(method)
        steps = [partial(method.step, run, method.start(run, run.problem.start))]
        if peer:
            weights = run.network.topology and run.network.topology.weights.toarray()
            steps.append(peer(numpy_methods.Rows(shards, loss), weights).__next__)
        steps[0]()  # it may compile
        times, ends, rounds = np.empty((blocks, len(steps))), time.process_time() + seconds, 0
        while rounds < 20 or time.process_time() < ends:
            steps[0]()
            rounds += 1
        for block, side in np.ndindex(times.shape):
            started = time.process_time()
            for _ in range(rounds):
                steps[side]()
            times[block, side] = (time.process_time() - started) / rounds * 1e6
    return times.min(axis=0)


def cases():
    generator = np.random.default_rng(0)

    def econtrol(k):
        method = EControlDA(f"topk:{k}", gamma=30.0, eta=0.02)
        return "logistic", method, lambda rows, _: numpy_methods.econtrol(rows, numpy_methods.top(k), 30.0, 0.02, L1)

    def eclk(k):
        def peer(rows, _):
            draw, coin = (lambda t: generator.integers(rows.m, size=rows.n)), (lambda t: generator.random())
            return numpy_methods.eclk(rows, numpy_methods.top(k), draw, coin, 8.0, 0.1, 1 / 3, 0.1, L1, 0.0)

        return "logistic", ECLK(f"topk:{k}", 1, smoothness=8.0, theta1=0.1, p=0.1, guard=False), peer

    ds_admm = "squared", DSADMM(beta=1e-3), lambda rows, W: numpy_methods.ds_admm(rows, W, 1e-3, L1)
    others = {
        "w8a": (10, 30),
        "dense": (10, 5),
        "sparse": (8, 50),
        "wide": (4, 500),
    }  # nodes, and a tenth of the columns
    yield "a9a", 20, *econtrol(12)
    yield from ((name, nodes, *econtrol(k)) for name, (nodes, k) in others.items())
    yield from ((name, 20, *eclk(12)) for name in ("mushrooms", "a9a"))
    yield from ((name, nodes, *eclk(k)) for name, (nodes, k) in others.items())
    yield "a9a", 30, *ds_admm
    yield from ((name, nodes, *ds_admm) for name, (nodes, _) in others.items() if name != "wide")
    yield "a1a", 30, "logistic", NIDS(step_size=10.0), lambda rows, W: numpy_methods.nids(rows, W, 10.0, L1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--no-scaling", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="of the generated rows")
    arguments = parser.parse_args()
    data = {name: generated(*shape, arguments.seed) for name, shape in GENERATED.items()}
    for name in REAL:
        path = find_libsvm(arguments.data, name) or parser.error(f"{arguments.data} has no file {name}")
        data[name] = load_svmlight_file(str(path))

    print(f"{'method':12} {'data':10} {'nodes':>5} {'thinwire':>11} {'NumPy':>11} {'ratio':>6}")
    for name, nodes, loss, method, peer in cases():
        ours, theirs = best_times(shards_of(*data[name], nodes), loss, method, peer)
        print(f"{method.name:12} {name:10} {nodes:5} {ours:8.0f} us {theirs:8.0f} us {theirs / ours:6.2f}", flush=True)
    if arguments.no_scaling:
        return
    print("\nMicroseconds a step for each node, with 50 rows of a9a on each; graph methods on a grid")
    for loss, method in {method.name: (loss, method) for _, _, loss, method, _ in cases()}.values():
        line = f"{method.name:12}"
        for nodes in (30, 100, 300, 1000):
            (ours,) = best_times(shards_of(*data["a9a"], nodes, 50), loss, method, None, "grid", 0.02, 4)
            line += f" {nodes:6}: {ours / nodes:5.2f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
