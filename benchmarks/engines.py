"""From a cached frame to a model: thinwire against dask-glm and MLlib, in seconds and in bytes on the sockets.

    unshare -rn sh -c 'ip link set lo up; python benchmarks/engines.py dask|spark [PROBLEM ...]'

In a network namespace of its own, the loopback interface carries this cluster's packets and no others, so its counter
has every byte: headers, task descriptions and heartbeats too. thinwire runs until it has proven a relative error of
1e-6. A peer is stopped at its first iterate that is so close, which it could not know by itself.
"""

import contextlib
import os
import sys
import time
import warnings
from itertools import pairwise, product
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from common import random_sparse
from local_clusters import dask_client, spark_session
from scipy import sparse

import thinwire

warnings.simplefilter("ignore", FutureWarning)  # of dask-glm's use of Dask
WORKERS, REPEATS, TOL = 2, 2, 1e-6
MOST_ITERATIONS, MOST_SECONDS = 300, 45  # after which MLlib, and dask-glm, are stopped short of the goal


def problem(name):
    """Rows, labels of 0 and 1, the ridge penalty, and whether it acts on standardised columns, as the peers' does."""
    rng = np.random.default_rng(0)
    if name == "sparse":
        X = random_sparse(100_000, 50_000, 30, rng)
    else:
        rows, width = (40_000, 300) if name == "wide" else (200_000, 50)
        X = rng.normal(size=(rows, width)) + rng.normal(size=(rows, 5)) @ rng.normal(size=(5, width)) / 2
    z = X @ rng.normal(size=X.shape[1])
    y = (2 * (z - z.mean()) / z.std() + rng.logistic(size=len(z)) > 0.5).astype(np.float64)
    if name == "scaled":  # skewed columns of very different sizes, some nearly copies of others
        X[:, ::2] = X[:, 1::2] + 0.05 * X[:, ::2]
        X = (np.exp(X / 2) + 3) * 10 ** rng.uniform(-3, 4, X.shape[1])
    return X, y, 1e-5, name != "sparse"


def counters():
    """The clock, the processor time of this process and its cluster, and the loopback interface's bytes."""
    busy = 0.0
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            busy += sum(process.cpu_times()[:4])
    return np.array([time.perf_counter(), busy, psutil.net_io_counters(pernic=True)["lo"].bytes_sent])


def compare(name, ours, theirs):
    """The best of some turns, taken in alternation. The peer has been warmed up."""
    result = ours()
    assert result.converged and result.nodes == WORKERS
    best = np.full((2, 3), np.inf)
    for _, (at, work) in product(range(REPEATS), enumerate([ours, theirs])):
        before, rounds = counters(), work()
        best[at] = np.minimum(best[at], counters() - before)
    times = (f"{own:.1f} / {peer:.1f} = {own / peer:.2f}" for own, peer in best.T[:2])
    sizes = "{:,.0f} / {:,.0f}".format(*best[:, 2] / 1e3), f"{result.bytes_total / 1e3:,.0f}"
    print("", name, *times, *sizes, f"{result.rounds} / {rounds}", "", sep=" | ", flush=True)


def dask_glm_fit(X, y, l2, standardize, goal):
    """Its L-BFGS, with a penalty that spares the intercept. Returns the passes over the rows."""
    from dask_glm import algorithms
    from dask_glm.regularizers import Regularizer

    mask, solve, losses = np.append(np.ones(X.shape[1] - 1), 0), algorithms.fmin_l_bfgs_b, []

    deadline = time.perf_counter() + MOST_SECONDS

    class Ridge(Regularizer):
        name = "ridge"
        f = staticmethod(lambda beta: (mask * beta**2).sum() / 2)
        gradient = staticmethod(lambda beta: mask * beta)

    def until_goal(function, start, args, **_):
        def noted(beta):
            loss, gradient = function(beta, *args)
            losses.append(float(loss) / len(y))
            if losses[-1] <= goal or time.perf_counter() > deadline:
                raise StopIteration
            return loss, gradient

        return solve(noted, start, factr=0, pgtol=0)

    with mock.patch.object(algorithms, "fmin_l_bfgs_b", until_goal), contextlib.suppress(StopIteration):
        algorithms.lbfgs(X, y, regularizer=Ridge(), lamduh=l2 * len(y), normalize=standardize)
    return f"{len(losses)}{'' if losses[-1] <= goal else ', not reached'}"


def on_dask(client, name, X, y, settings, goal):
    import dask.array as da
    import sparse as pydata
    from distributed import wait

    def cached(values, convert=lambda block: block):
        cuts, workers = np.linspace(0, len(y), 2 * WORKERS + 1).astype(int), sorted(client.nthreads())
        blocks = [convert(values[first:last]) for first, last in pairwise(cuts)]
        held = [client.scatter([each], [workers[at // 2]], hash=False)[0] for at, each in enumerate(blocks)]
        parts = [da.from_delayed(own, each.shape, meta=each[:0]) for own, each in zip(held, blocks, strict=True)]
        wait(whole := da.concatenate(parts).persist())
        return whole

    if sparse.issparse(X):
        with_ones = cached(sparse.hstack([X, np.ones((len(y), 1))], format="csr"), pydata.COO.from_scipy_sparse)
    else:
        with_ones = cached(np.column_stack([X, np.ones(len(y))]))
    rows, labels = cached(X), cached(y)
    arguments = with_ones, labels, settings["l2"], settings["standardize"], goal
    dask_glm_fit(*arguments[:-1], np.inf)
    compare(name, lambda: thinwire.fit((rows, labels), **settings), lambda: dask_glm_fit(*arguments))


def on_spark(session, name, X, y, settings, goal):
    from pyspark.ml.classification import LogisticRegression
    from pyspark.ml.functions import array_to_vector
    from sklearn.datasets import dump_svmlight_file

    with TemporaryDirectory() as folder:
        for at, part in enumerate(np.array_split(np.arange(len(y)), WORKERS)):
            if sparse.issparse(X):
                dump_svmlight_file(X[part], y[part], f"{folder}/{at}", zero_based=False)
            else:
                lists = pa.FixedSizeListArray.from_arrays(X[part].ravel(), X.shape[1])
                pq.write_table(pa.table({"label": y[part], "features": lists}), f"{folder}/{at}")
        if sparse.issparse(X):
            rows = session.read.format("libsvm").option("numFeatures", X.shape[1]).load(folder)
        else:
            rows = session.read.parquet(folder).withColumn("features", array_to_vector("features"))
        rows.cache().count()

        def mllib(iterations):
            own = {"regParam": settings["l2"], "standardization": settings["standardize"], "tol": 1e-10}
            return LogisticRegression(maxIter=iterations, **own).fit(rows)

        reached = np.flatnonzero(np.array(mllib(MOST_ITERATIONS).summary.objectiveHistory) <= goal)
        needed, note = (int(reached[0]), "") if reached.size else (MOST_ITERATIONS, ", not reached")
        ours = lambda: thinwire.fit(rows, target="label", **settings)  # noqa: E731
        compare(name, ours, lambda: mllib(needed) and f"{needed}{note}")
        rows.unpersist()


@contextlib.contextmanager
def spark_cluster():
    """Executors of their own, as on a cluster. Rows pass from each to its Python worker through a Unix socket."""
    import pyspark

    options = {"python.unix.domain.socket.enabled": "true", "executor.memory": "2g", "driver.memory": "1g"}
    options |= {"sql.files.openCostInBytes": 2**31, "sql.files.maxPartitionBytes": 2**31}  # a partition a file
    with TemporaryDirectory() as home:  # executors keep their logs in SPARK_HOME
        for name in "bin", "jars", "python":
            Path(home, name).symlink_to(Path(pyspark.__file__).with_name(name))
        os.environ["SPARK_HOME"] = home
        master = f"local-cluster[{WORKERS},1,2048]"
        with spark_session(master, **{f"spark.{name}": value for name, value in options.items()}) as session:
            yield session


if __name__ == "__main__":
    cluster, benchmark = (dask_client(WORKERS), on_dask) if sys.argv[1] == "dask" else (spark_cluster(), on_spark)
    print("| rows | seconds | processor seconds | kB on the sockets | kB of thinwire's messages | rounds |")
    with cluster as started:
        for name in sys.argv[2:] or ("dense", "wide", "scaled", "sparse"):
            X, y, l2, standardize = problem(name)
            settings = {"loss": "logistic", "l2": l2, "standardize": standardize, "tol": TOL}
            optimum = thinwire.fit((X, y), **settings | {"tol": 1e-10}).objective
            benchmark(started, name, X, y, settings, optimum * (1 + TOL))
