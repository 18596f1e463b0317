"""Time a round of each method beside its NumPy transcription, and on up to 1,000 nodes.

    python benchmarks/rounds.py DIR        # DIR holds the LIBSVM sets mushrooms, a9a and a1a

Prints the best of several alternating blocks of rounds, in CPU time on one thread. thinwire's round includes encoding,
decoding and counting every message; the transcription, which is also the tests' oracle, does none of that.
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
from sklearn.datasets import load_svmlight_file

from thinwire.experiments.harness import open_harness
from thinwire.experiments.reproductions.datasets import find_libsvm
from thinwire.methods import DSADMM, ECLK, EControlDA
from thinwire.methods.baselines import NIDS
from thinwire.settings import Settings

L1 = 1e-3


def shards_of(X, y, nodes, rows=None):
    """Equal shards; with `rows`, of that many each, reusing rows if need be."""
    rows = rows or len(y) // nodes
    chosen = np.resize(np.random.default_rng(0).permutation(len(y)), (nodes, rows))
    return [(X[part], np.where(y[part] == y.max(), 1.0, -1.0)) for part in chosen]


def best_times(shards, loss, method, peer=None, topology="random:0.5", rounds=200, blocks=9):
    """Microseconds a step: thinwire's, then the peer's."""
    with open_harness(shards, Settings(loss=loss, l1=L1, intercept=False, topology=topology), "local") as harness:
        run = harness.run(method)
        steps = [partial(method.step, run, method.start(run, run.problem.start))]
        if peer:
            weights = run.network.topology and run.network.topology.weights.toarray()
            steps.append(peer(numpy_methods.Rows(shards, loss), weights).__next__)
        times = np.empty((blocks, len(steps)))
        for block, side in np.ndindex(times.shape):
            started = time.process_time()
            for _ in range(rounds):
                steps[side]()
            times[block, side] = (time.process_time() - started) / rounds * 1e6
    return times.min(axis=0)


def cases():
    generator, top = np.random.default_rng(0), numpy_methods.top(12)

    def econtrol(rows, _):
        return numpy_methods.econtrol(rows, top, 30.0, 0.02, L1)

    def eclk(rows, _):
        draw, coin = (lambda t: generator.integers(rows.m, size=rows.n)), (lambda t: generator.random())
        return numpy_methods.eclk(rows, top, draw, coin, 8.0, 0.1, 1 / 3, 0.1, L1, 0.0)

    katyusha = ECLK("topk:12", 1, smoothness=8.0, theta1=0.1, p=0.1, guard=False)
    yield "a9a", 20, "logistic", EControlDA("topk:12", gamma=30.0, eta=0.02), econtrol
    yield "mushrooms", 20, "logistic", katyusha, eclk
    yield "a9a", 20, "logistic", katyusha, eclk
    yield "a9a", 30, "squared", DSADMM(beta=1e-3), lambda rows, W: numpy_methods.ds_admm(rows, W, 1e-3, L1)
    yield "a1a", 30, "logistic", NIDS(step_size=10.0), lambda rows, W: numpy_methods.nids(rows, W, 10.0, L1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--no-scaling", action="store_true")
    arguments, data = parser.parse_args(), {}
    for name in ("mushrooms", "a9a", "a1a"):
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
            (ours,) = best_times(shards_of(*data["a9a"], nodes, 50), loss, method, None, "grid", 30, 4)
            line += f" {nodes:6}: {ours / nodes:5.2f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
