"""Fits to Spark's frames give the model of the pooled rows, and its users' faults give prompt errors."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from os.path import abspath

import numpy as np
import pytest
from local_clusters import run_example, spark_session
from oracle import make_rows

import thinwire

pytest.importorskip("pyspark")
from py4j.protocol import Py4JError
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.linalg import Vectors
from pyspark.sql import DataFrameReader, functions

pytestmark = pytest.mark.skipif(not (shutil.which("java") or os.environ.get("JAVA_HOME")), reason="Spark needs Java")
MODEL = {"target": "y", "drop": ["z"], "weights": "w", "loss": "logistic", "l2": 0.01, "tol": 1e-10}


@pytest.fixture(scope="module")
def spark():
    session = spark_session()
    yield session
    session.stop()


@pytest.fixture(scope="module")
def frame(spark, table):
    return spark.createDataFrame(table).cache()


def assert_pooled(result, table, nodes):
    pooled = thinwire.fit(table, **MODEL)
    assert result.converged and nodes in (None, result.nodes) and result.counts.used == len(table)
    assert result.features == pooled.features and result.objective == pytest.approx(pooled.objective, rel=1e-9)


@pytest.mark.filterwarnings("error::UserWarning")
def test_fit_evaluate_and_predict(frame, table):
    assert_pooled(result := thinwire.fit(frame, **MODEL), table, 2)
    assert thinwire.evaluate(result, frame).pooled == pytest.approx(thinwire.evaluate(result, table).pooled)
    scored = frame.select(result.predict(frame), result.predict_proba(frame).alias("chances")).collect()
    assert [row.prediction for row in scored] == list(result.predict(table))
    np.testing.assert_allclose([row.chances for row in scored], result.predict_proba(table))


def test_a_lacking_column_is_named_before_anything_is_computed(frame, table):
    result = thinwire.fit(table, formula="z ~ a + log(w)")
    with pytest.raises(thinwire.InputError, match="there is no column 'w'"):
        result.predict(frame.drop("w"))


def test_any_number_of_partitions(spark, frame, table):
    """More than there are slots, some empty; coalesced ones, which a barrier stage refuses; and a task without rows."""
    assert_pooled(thinwire.fit(frame.repartition(7, "kind", "y"), **MODEL), table, 2)
    assert not list(filter(lambda rdd: rdd.isCheckpointed(), spark.sparkContext._jsc.getPersistentRDDs().values()))
    assert_pooled(thinwire.fit(frame.union(frame.where("a > 99")).coalesce(2), **MODEL), table, None)
    assert_pooled(thinwire.fit(frame.where("kind = 'z'"), **MODEL), table[table.kind == "z"], 1)
    with pytest.raises(thinwire.InputError, match="no rows"):
        thinwire.fit(frame.where("a > 99"), **MODEL)


def test_vector_columns_agree_with_mllib(spark):
    X, y = make_rows("logistic", uneven=False)
    X[X < 0] = 0
    vectors = [Vectors.dense(x) if at % 3 else Vectors.sparse(8, x.nonzero()[0], x[x != 0]) for at, x in enumerate(X)]
    rows = [(vector, float(label > 0), 1.0 + at % 2) for at, (vector, label) in enumerate(zip(vectors, y, strict=True))]
    frame = spark.createDataFrame(rows, ["features", "label", "my.weight"]).cache()
    theirs = LogisticRegression(regParam=0.01, standardization=False, weightCol="w", tol=1e-12)
    theirs = theirs.fit(frame.withColumnRenamed("my.weight", "w"))
    settings = {"target": "label", "loss": "logistic", "l2": 0.01, "tol": 1e-12}
    ours = thinwire.fit(frame, weights="my.weight", **settings)
    np.testing.assert_allclose(ours.coef, theirs.coefficients.toArray(), atol=1e-4)
    both = theirs.transform(frame).withColumn("ours", ours.predict_proba(frame)[1]).collect()
    np.testing.assert_allclose([row.ours for row in both], [row.probability[1] for row in both], atol=1e-4)

    beside = thinwire.fit(frame, columns=["my.weight", "features"], **settings)
    assert beside.features[:2] == ["my.weight", "features[0]"]
    expected = beside.model.decision_function(np.column_stack([1 + np.arange(len(y)) % 2, X]))
    np.testing.assert_allclose(frame.select(beside.model.decision_function(frame)).toPandas().prediction, expected)

    estimator = thinwire.LogisticRegression(C=1 / 3.6, tol=1e-12).fit(frame, "label", "my.weight")
    np.testing.assert_allclose(estimator.coef_[0], ours.coef, atol=1e-4)
    assert [row[0] for row in frame.select(estimator.predict(frame)).collect()] == list(ours.predict(X))
    assert estimator.score(frame, "label") == estimator.score(X, y > 0)
    assert thinwire.evaluate(ours, frame).pooled["weight"] == 360


def test_the_manuals_example(spark, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    read = DataFrameReader.csv  # Java keeps the folder in which it started
    monkeypatch.setattr(DataFrameReader, "csv", lambda own, files, **how: read(own, list(map(abspath, files)), **how))
    names = run_example("pyspark")
    assert names["result"].converged and names["model"].converged_


def test_two_fits_at_once(frame, table):
    with ThreadPoolExecutor(2) as pool:
        fit, path = pool.submit(thinwire.fit, frame, **MODEL), pool.submit(thinwire.path, frame, target="z", alphas=3)
        assert_pooled(fit.result(120), table, 2)
        assert path.result(120).converged


def test_one_tasks_error_reaches_the_user(frame):
    with pytest.raises(thinwire.InputError, match=r"task 1, row \d+: first of the missing"):
        thinwire.fit(frame.withColumn("a", functions.expr("if(kind = 'z', null, a)")), **MODEL)
    with pytest.raises(thinwire.NodeError, match="ZeroDivisionError"):
        thinwire.fit(frame, callback=lambda run, _: 1 / run.network.is_coordinator < 0, **MODEL)
    with pytest.raises(thinwire.NodeError, match="bad row"):
        thinwire.fit(frame.withColumn("a", functions.expr("if(kind = 'z', raise_error('bad row'), a)")), **MODEL)


def test_dynamic_allocation_is_refused(spark, frame):
    configuration = spark.sparkContext._conf.set("spark.dynamicAllocation.enabled", "true")
    try:
        with pytest.raises(thinwire.InputError, match="dynamic allocation"):
            thinwire.fit(frame, **MODEL)
    finally:
        configuration.set("spark.dynamicAllocation.enabled", "false")


def test_ctrl_c_and_a_dead_task_free_the_slots(frame, table):
    threading.Timer(3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises((KeyboardInterrupt, Py4JError)):  # the second under PySpark 4.1
        thinwire.fit(frame, callback=lambda *_: time.sleep(600), **MODEL)
    with pytest.raises(thinwire.NodeError, match="Spark could not finish"):
        thinwire.fit(frame, callback=lambda run, _: run.network.is_coordinator or os._exit(1), **MODEL)
    assert_pooled(thinwire.fit(frame, **MODEL), table, 2)
