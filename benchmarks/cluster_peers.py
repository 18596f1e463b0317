"""Spark MLlib and dask-glm on thinwire's logistic objective. Each run gives a curve of (rounds, bytes, objective).

Neither counts its bytes, so they are computed from the dense float64 vectors that cross each worker's link. For Spark
that is uploads alone, because it compresses its broadcasts. Framing and task descriptions are left out for both.
"""

import contextlib
import os
import tempfile
import uuid
from functools import cache
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.special import expit
from single_machine import objective
from sklearn.datasets import dump_svmlight_file


@cache
def _spark_session():
    from pyspark.sql import SparkSession

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    builder.config("spark.ui.showConsoleProgress", "false").config("spark.driver.memory", "4g")
    builder.config("spark.driver.host", "127.0.0.1").config("spark.driver.bindAddress", "127.0.0.1")
    session = builder.config("spark.sql.files.openCostInBytes", 2**30).getOrCreate()  # one partition per file
    session.sparkContext.setLogLevel("ERROR")
    return session


def spark(shards, l1, l2, goal, stops=1):
    """L-BFGS or OWL-QN. A round is a Spark job, so each point of the curve is a run of its own."""
    from pyspark.ml.classification import LogisticRegression

    session, width = _spark_session(), shards[0][0].shape[1]
    with tempfile.TemporaryDirectory() as folder:
        for node, (X, y) in enumerate(shards):
            dump_svmlight_file(X, (y > 0) * 1, str(Path(folder, f"{node}.svm")), zero_based=False)
        rows = session.read.format("libsvm").option("numFeatures", width).load(folder).cache()
        rows.count()

        def fit(iterations):
            session.sparkContext.setJobGroup(group := uuid.uuid4().hex, "fit")
            options = {"regParam": l1 + l2, "elasticNetParam": l1 / (l1 + l2), "standardization": False}
            model = LogisticRegression(maxIter=iterations, tol=1e-12, **options).fit(rows)
            return len(session.sparkContext.statusTracker().getJobIdsForGroup(group)), model.summary.objectiveHistory

        reached = np.flatnonzero(np.array(fit(250)[1]) <= goal)
        last = int(reached[0]) if reached.size else 250
        runs = [fit(last * stop // stops) for stop in range(1, stops + 1)]
    return [(jobs, jobs * 8 * (width + 2), history[-1]) for jobs, history in runs]


class _Reached(Exception):
    pass


class _Logistic:
    """dask-glm's family, for sparse rows and labels -1 and 1."""

    @staticmethod
    def pointwise_loss(beta, X, y):
        return np.logaddexp(0, -y * (X @ beta)).sum()

    @staticmethod
    def pointwise_gradient(beta, X, y):
        return X.T @ (-y * expit(-y * (X @ beta)))


def dask_glm(shards, l1, l2, goal, limit, rho=None):
    """Its ADMM for a given rho, or else its L-BFGS, with a regulariser that spares the intercept."""
    import dask.array as da
    from dask_glm import algorithms
    from dask_glm.regularizers import Regularizer

    blocks = [sparse.hstack([sparse.csr_matrix(X), np.ones((len(y), 1))], format="csr") for X, y in shards]
    X, y = sparse.vstack(blocks, format="csr"), np.concatenate([y for _, y in shards])
    per_round, curve = 8 * X.shape[1] * (4 if rho else 2), []  # ADMM sends three vectors down and one up

    def note(beta):
        value = objective(X, y, beta, 0.0, "logistic") + l1 * np.abs(beta[:-1]).sum() + l2 / 2 * beta[:-1] @ beta[:-1]
        curve.append((len(curve) + 1, (len(curve) + 1) * per_round, value))
        if value <= goal or len(curve) >= limit:
            raise _Reached

    class Penalty(Regularizer):
        name = "thinwire's"

        def f(self, beta):
            note(beta)
            return l2 / 2 * beta[:-1] @ beta[:-1]

        def gradient(self, beta):
            return np.append(l2 * beta[:-1], 0.0)

        def proximal_operator(self, beta, t):
            note(z := np.append((beta[:-1] - beta[:-1].clip(-t * l1, t * l1)) / (1 + t * l2), beta[-1]))
            return z

    common = {"regularizer": Penalty(), "lamduh": len(y), "family": _Logistic, "normalize": False, "max_iter": limit}
    with contextlib.suppress(_Reached):
        if rho:
            heights = tuple(block.shape[0] for block in blocks)
            chunked = da.from_array(X, (heights, X.shape[1]), asarray=False), da.from_array(y, (heights,))
            algorithms.admm(*chunked, rho=rho, abstol=0, reltol=0, **common)
        else:
            algorithms.lbfgs(X, y, tol=0, **common)
    return curve
