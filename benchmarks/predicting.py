"""Time predictions through each interface, and hashing, beside scikit-learn: `python benchmarks/predicting.py`.

Ratios are of processor time, the least of five; those of the command, Dask and Spark are of wall-clock time. The peer
is the same model as a scikit-learn pipeline, with pandas to read and write files; on Spark it is MLlib's model.
"""

import pickle
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from common import COMMAND, best_times, encoded, least_times, people, print_row, run
from local_clusters import dask_client, spark_session
from sklearn.feature_extraction import FeatureHasher
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder

import thinwire

NUMBERS = [f"x{at}" for at in range(8)]
SCRIPT = """
import pickle, sys, pandas
rows, pipeline = pandas.read_parquet(sys.argv[1]), pickle.load(open(sys.argv[2], "rb"))
rows[["id"]].assign(prediction=pipeline.predict(rows)).to_parquet(sys.argv[3])
"""


def in_process(folder, rows, model, pipeline):
    def with_pandas(data, out, suffix):
        whole = getattr(pd, f"read_{suffix}")(data)
        getattr(whole[["id"]].assign(prediction=pipeline.predict(whole)), f"to_{suffix}")(out, index=False)

    for suffix in "parquet", "csv":
        data, out = folder / f"rows.{suffix}", folder / f"scored.{suffix}"
        getattr(rows, f"to_{suffix}")(data, index=False)
        yield (
            f"a {suffix} file",
            partial(model.write_predictions, data, out, ["id"]),
            partial(with_pandas, data, out, suffix),
        )
    yield "a frame", partial(model.predict_proba, rows), partial(pipeline.predict_proba, rows)
    X = rows[NUMBERS].to_numpy()
    ours, theirs = (
        kind().fit(X[:1000], rows.dead[:1000]) for kind in (thinwire.LogisticRegression, LogisticRegression)
    )
    yield "an array", partial(ours.results_[0].predict_proba, X), partial(theirs.predict_proba, X)
    yield "an array, by the estimator", partial(ours.predict_proba, X), partial(theirs.predict_proba, X)

    users = pd.DataFrame(
        {"user": np.char.add("u", np.random.default_rng(0).zipf(1.05, len(rows)).astype(str)), "y": 1.0}
    )
    hasher, pooler = FeatureHasher(2**18, input_type="string"), OneHotEncoder(min_frequency=20)
    yield (
        "hashing IDs",
        partial(encoded, users, target="y", hashed={"user": 2**18}),
        lambda: hasher.transform(users[["user"]].to_numpy()),
    )
    yield (
        "pooling rare IDs",
        partial(encoded, users, target="y", min_frequency={"user": 20}),
        lambda: pooler.fit_transform(users[["user"]]),
    )


def elsewhere(folder, rows, model, pipeline):
    import dask.dataframe as dd
    from pyspark.ml import Pipeline, classification, feature
    from pyspark.ml.functions import vector_to_array
    from pyspark.sql.functions import avg

    data, out = folder / "rows.parquet", folder / "scored.parquet"
    model.save(folder / "model.json")
    (folder / "model.pickle").write_bytes(pickle.dumps(pipeline))
    command = [*COMMAND, "predict", folder / "model.json", data, "--keep", "id", "--out", out]
    yield (
        "the command",
        partial(run, command),
        partial(run, [sys.executable, "-c", SCRIPT, data, folder / "model.pickle", out]),
    )

    with dask_client():
        held = dd.from_pandas(rows, npartitions=4).persist()
        theirs = held.map_partitions(lambda part: pd.Series(pipeline.predict(part), part.index), meta=(None, int))
        yield "Dask", lambda: model.predict(held).mean().compute(), lambda: theirs.mean().compute()

    with spark_session() as session:
        held = session.read.parquet(str(data)).repartition(2).cache()
        indexer = feature.StringIndexer(inputCols=["town", "arm"], outputCols=["i", "j"])
        encoder = feature.OneHotEncoder(inputCols=["i", "j"], outputCols=["u", "v"])
        assembler = feature.VectorAssembler(inputCols=[*NUMBERS, "u", "v"], outputCol="features")
        stages = [indexer, encoder, assembler, classification.LogisticRegression(labelCol="dead", maxIter=2)]
        mllib = Pipeline(stages=stages).fit(held)
        yield (
            "Spark",
            lambda: held.select(model.predict_proba(held)[1].alias("risk")).select(avg("risk")).collect(),
            lambda: mllib.transform(held).select(avg(vector_to_array("probability")[1])).collect(),
        )


if __name__ == "__main__":
    print_row("rows", "job", "thinwire, ms", "ratio", is_header=True)
    for count in 1_000, 500_000:
        rows = people(count, len(NUMBERS), 200)[[*NUMBERS, "town", "arm", "id", "dead"]]
        model = thinwire.fit(rows[:20_000], target="dead", drop=["id"], loss="logistic", l2=0.01).model
        with TemporaryDirectory() as folder:
            for jobs, timer in (in_process, least_times), (elsewhere, partial(best_times, repeats=0)):
                for name, *works in jobs(Path(folder), rows, model, model.to_sklearn()):
                    ours, theirs = timer(works)
                    print_row(f"{count:,}", name, f"{1000 * ours:,.1f}", f"{ours / theirs:.2f}")
