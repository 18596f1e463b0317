"""Hashing and pooling give scikit-learn's features however the rows are split, and keep the agreement small."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from one_process import agree, pooled, prepared
from sklearn.feature_extraction import FeatureHasher
from sklearn.preprocessing import OneHotEncoder

import thinwire
from thinwire import InputError
from thinwire.data import DataOptions, from_arrays, prepare


def log(count, seed=0):
    rng = np.random.default_rng(seed)
    users = np.where(rng.random(count) < 0.4, rng.zipf(1.5, count) % 50, rng.integers(10**9, size=count))
    return pd.DataFrame({"user": np.char.add("u", users.astype(str)), "x": rng.normal(size=count), "y": users % 2})


def nodes_of(frame, count, **options):
    cuts = np.array_split(np.arange(len(frame)), count)
    return [from_arrays(frame.iloc[cut], None, options=DataOptions(**options)) for cut in cuts]


def test_hashed_features_are_those_of_scikit_learn():
    frame, options = log(300), {"target": "y", "hashed": {"User": 64}, "missing": "mean"}
    frame.loc[::7, "user"] = None
    shards, schema = prepared(nodes_of(frame, 3, **options), **options)
    hasher = FeatureHasher(64, input_type="string", alternate_sign=False)
    assert (pooled(shards)[0][:, :64] == hasher.transform(frame[["user"]].fillna("(missing)").to_numpy())).all()
    assert schema.features[63:] == ["user#63", "x"]
    new = from_arrays(frame, None, options=schema.options_for_new_rows())
    assert (pooled(shards)[0] == schema.transform(new).X).all()


@pytest.mark.parametrize("least", [2, 7, 0.01])
@pytest.mark.parametrize(("count", "order"), [(1, "x"), (4, "x"), (9, "user")])
def test_pooled_levels_are_those_of_scikit_learn_however_rows_are_split(least, count, order):
    frame, options = log(1500).sort_values(order), {"target": "y", "min_frequency": {"user": least}}
    shards, schema = prepared(nodes_of(frame, count, **options), **options)
    encoder = OneHotEncoder(min_frequency=least, handle_unknown="infrequent_if_exist").fit(frame[["user"]])
    assert (pooled(shards)[0][:, :-1] == encoder.transform(frame[["user"]])).all()
    new = log(200, seed=1)
    found = schema.transform(from_arrays(new, None, options=schema.options_for_new_rows())).X
    assert (found[:, :-1] == encoder.transform(new[["user"]]).toarray()).all() and schema.features[-2] == "user=(other)"


@pytest.mark.parametrize("choice", [{"hashed": {"user": 2**18}}, {"min_frequency": {"user": 50}}])
def test_more_ids_than_the_limit_of_levels_cost_few_bytes(choice):
    sizes, options = [], {"target": "y", **choice}

    def counted(reports, decide):
        sizes.append(len(json.dumps([reports, reply := agree(reports, decide)])))
        return reply

    prepare(nodes_of(log(350_000), 2, **options), DataOptions(**options), counted)
    assert sum(sizes) < 10_000


def test_a_site_names_no_level_of_few_rows():
    frame, options, heard = log(1500), DataOptions(target="y", min_frequency={"user": 40}), []
    prepare(nodes_of(frame, 2), options, lambda *both: heard.append(both[0]) or agree(*both), min_level_rows=5)
    named = set(json.dumps(heard).split('"'))
    assert "u1" in named and not named & set(frame.user[frame.groupby("user").y.transform("size") < 5])


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("choice", [{"hashed": {"user": 512}}, {"min_frequency": {"user": 10}}])
def test_fits_with_a_formula_and_numeric_ids(choice, masked):
    frame = log(900).assign(user=lambda f: f.user.str[1:].astype(int))
    keywords = {"formula": "y ~ factor(user) * x", "loss": "logistic", "l2": 1e-3, "missing": "mean", **choice}
    result = thinwire.fit(frame, nodes=3, masked=masked, **keywords)
    assert result.objective == pytest.approx(thinwire.fit(frame, **keywords).objective, rel=1e-5)
    common = frame[frame.user < 4]
    assert (result.predict(common) == common.y).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hashed": {"user": 2**40}}, "from 2 to"),
        ({"min_frequency": {"user": 0}}, "rows or a share"),
        ({"hashed": {"user": 8}, "min_frequency": {"user": 2}}, "no other levels"),
        ({"hashed": {"y": 8}}, "only as a feature"),
        ({"hashed": {"nobody": 8}}, "no column 'nobody'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        thinwire.fit(log(10), target="y", **options)


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_an_instant_is_one_level_whatever_its_unit_and_time_zone(zone):
    when = pd.Series(pd.date_range("2026-01-01", periods=4, freq="1500ms", tz=zone))
    other = (when.dt.tz_convert("Asia/Tokyo") if zone else when).dt.as_unit("ms")
    options = {"target": "y", "categorical": ["when"]}
    frames = [pd.DataFrame({"when": cells, "y": 1.0}) for cells in (when, other, other.astype("category"))]
    if zone and not pa.array(frames[-1]["when"]).type.value_type.tz:  # old PyArrow drops a category's zone
        del frames[-1]
    _, schema = prepared([nodes_of(frame, 1, **options)[0] for frame in frames], **options)
    assert schema.columns[0].levels == [f"2026-01-01 00:00:0{end}{'Z' * bool(zone)}" for end in (0, 1.5, 3, 4.5)]
