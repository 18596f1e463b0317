"""Time scoring a file, and hashing, beside pandas with scikit-learn: `python benchmarks/predicting.py`.

Times are processor seconds, the best of five, without imports.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from formulas import ratio
from sklearn.feature_extraction import FeatureHasher

import thinwire
from thinwire.data import DataOptions, from_arrays, prepare


def clicks(count):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(count, 8)).round(4)).add_prefix("x")
    for name, levels in ("page", 200), ("device", 5):
        rows[name] = np.char.add(name, rng.integers(levels, size=count).astype(str))
    return rows.assign(id=np.arange(count), y=rng.integers(2, size=count))


def scoring(folder, count, suffix):
    rows, data, out = clicks(count), folder / f"rows.{suffix}", folder / f"scored.{suffix}"
    model = thinwire.fit(rows[:20_000], target="y", drop=["id"], loss="logistic", l2=0.01).model
    pipeline, read = model.to_sklearn(), getattr(pd, f"read_{suffix}")
    getattr(rows, f"to_{suffix}")(data, index=False)

    def with_pandas():
        whole = read(data)
        scored = whole[["id"]].assign(prediction=pipeline.predict(whole))
        getattr(scored, f"to_{suffix}")(out, index=False)

    return ratio(lambda: model.write_predictions(data, out, ["id"]), with_pandas)


def encoding(count, **choice):
    users = np.random.default_rng(0).zipf(1.05, count).astype(str)
    rows, options = pd.DataFrame({"user": np.char.add("u", users), "y": 1.0}), DataOptions(target="y", **choice)
    return ratio(
        lambda: prepare([from_arrays(rows, None, options=options)], options, lambda reports, decide: decide(reports)),
        lambda: FeatureHasher(2**18, input_type="string").transform(rows[["user"]].to_numpy()),
    )


if __name__ == "__main__":
    for count in 1_000, 1_000_000:
        with TemporaryDirectory() as folder:
            for suffix in "parquet", "csv":
                print(f"{count:,} rows of {suffix}: {scoring(Path(folder), count, suffix)} of pandas and scikit-learn")
        for choice in {"hashed": {"user": 2**18}}, {"min_frequency": {"user": 20}}:
            print(f"{count:,} IDs, {choice}: {encoding(count, **choice)} of FeatureHasher", flush=True)
