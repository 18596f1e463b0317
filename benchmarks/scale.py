"""Time and peak memory at large sizes, on ranks, and over many nodes.

python benchmarks/scale.py sizes|ranks|nodes

Each fit runs in a process of its own, on generated data. `sizes` needs about 8 GB of memory.
"""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from common import random_sparse
from scipy.optimize import nnls

import thinwire
from thinwire._utils.text import byte_size
from thinwire.runtime.backends import make_backend

NODES = 4


def shard(kind, rows, width, node):
    """Made in place, so that making it does not raise the peak."""
    rng, truth = np.random.default_rng(node + 1), np.random.default_rng(0)
    w = truth.normal(size=width) * (truth.random(width) < 0.2)
    X = random_sparse(rows, width, 20, rng) if kind == "sparse" else rng.standard_normal((rows, width))
    return X, np.sign(X @ w * (1 if kind == "sparse" else 0.3) + rng.logistic(size=rows))


def one_fit(kind, rows, width):
    """Prints, on rank 0: seconds, rounds, the bytes of this rank's data, and its peak memory above that at rest."""
    rank = (backend := make_backend()).rank
    model = {"loss": "logistic", "l1": 2 / rows**0.5 / (300 if kind == "sparse" else 1)}
    thinwire.fit([shard(kind, 5000, 5000 if kind == "sparse" else 20, rank)], loss="logistic", l1=1e-3)  # loads kernels
    at_rest = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    shards = [shard(kind, rows // NODES, width, node) for node in backend.share(NODES)]
    arrays = [array for X, y in shards for array in ([y, X] if kind == "dense" else [y, X.data, X.indices, X.indptr])]
    result = thinwire.fit(shards, **model)
    peak = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - at_rest)
    assert result.converged
    if rank == 0:
        print(json.dumps([result.seconds, result.rounds, sum(array.nbytes for array in arrays), peak]))


def measure(kind, rows, width, ranks=0, **environment):
    launcher = [str(Path(sys.executable).with_name("mpiexec")), "-n", str(ranks)] if ranks else []
    command = [*launcher, sys.executable, __file__, kind, str(rows), str(width)]
    return json.loads(subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True).stdout)


def sizes():
    print("| data | size | rounds | seconds | peak memory / data |\n|---|---|---|---|---|")
    for case in (
        ("sparse", 500_000, 100_000),
        ("sparse", 5_000_000, 1_000_000),
        ("dense", 200_000, 200),
        ("dense", 2_000_000, 200),
    ):
        seconds, rounds, size, peak = measure(*case)
        print(
            "| {} {:,} x {:,} ".format(*case) + f"| {byte_size(size)} | {rounds} | {seconds:.2f} | {peak / size:.2f} |",
            flush=True,
        )


def ranks():
    print("| data | one rank | two ranks | speed-up | peak memory of rank 0 of two / its data |\n|---|---|---|---|---|")
    for case in ("sparse", 5_000_000, 1_000_000), ("dense", 2_000_000, 200):
        one, two = (min(measure(*case, count, THINWIRE_THREADS="1") for _ in range(2)) for count in (1, 2))
        cells = f"| {one[0]:.2f} s | {two[0]:.2f} s | {one[0] / two[0]:.2f} | {two[3] / two[2]:.2f} |"
        print("| {} {:,} x {:,} ".format(*case) + cells, flush=True)


def nodes():
    """Fit the coordinator's time a round, nodes (a + b columns + c bytes), on up to 100 nodes; predict 1,000."""
    from thinwire.methods.auto.planner import Planner
    from thinwire.protocols import tracked

    spent = {}

    def timed(function, name):
        def wrapper(*args):
            started, result = time.thread_time(), function(*args)
            spent[name] = spent.get(name, 0) + time.thread_time() - started
            return result

        return wrapper

    tracked._receive, Planner.plan = timed(tracked._receive, "decode"), timed(Planner.plan, "plan")

    def run(count, width):
        rng = np.random.default_rng(0)
        X = random_sparse(200_000, width, 20, rng)
        data = [(X, np.sign(X @ rng.normal(size=width) + rng.logistic(size=X.shape[0])))]
        thinwire.fit(data, nodes=2, loss="logistic", l2=1e-3)
        spent.clear()
        result = thinwire.fit(data, nodes=count, loss="logistic", l2=1e-3)
        return result, spent["decode"] / (result.rounds - 3), spent["plan"] / (result.rounds - 3)

    def terms(width, result):
        return [1, width, result.bytes_by_purpose["updates"] / (result.nodes - 1) / (result.rounds - 4)]

    small = [(width, *run(count, width)) for count in (4, 20, 100) for width in (400, 5000, 20_000)]
    relative = [np.divide(terms(width, result), decode / (result.nodes - 1)) for width, result, decode, _ in small]
    costs = nnls(relative, np.ones(len(small)))[0]
    print(
        "decoding a message takes {:.1f} us + {:.2f} ns a column + {:.1f} ns a byte\n".format(*costs * [1e6, 1e9, 1e9])
    )
    print("| columns | rounds | bytes per link | in all | planning, ms | decoding: predicted | measured |")
    print("|---" * 7 + "|")
    for width in (400, 5000, 20_000):
        result, decode, plan = run(1000, width)
        cells = [f"{width:,}", result.rounds, byte_size(result.bytes_per_link), byte_size(result.bytes_total)]
        cells += [f"{1e3 * seconds:.1f}" for seconds in (plan, 999 * costs @ terms(width, result), decode)]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        one_fit(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    else:
        {"sizes": sizes, "ranks": ranks, "nodes": nodes}[sys.argv[1]]()
