"""An exported model predicts what the model does: in scikit-learn, in ONNX Runtime and in DuckDB."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow.parquet import write_table
from scipy import sparse
from typer.testing import CliRunner

import thinwire
from thinwire import InputError
from thinwire.cli import app
from thinwire.data import from_arrays, prepare
from thinwire.runtime.formulation import loss_for
from thinwire.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::thinwire.DataWarning")
R = json.loads((Path(__file__).parents[1] / "data" / "answers_from_r.json").read_text())
TABLE = pd.DataFrame(R["table"]).assign(flag=lambda f: f.z > 3)
GAPPY = TABLE.assign(**R["gappy"], k=TABLE.k.where(TABLE.z > 2))
DATABASE = duckdb.connect()
NEW = TABLE.assign(a=TABLE.a.replace("r", "unseen"), k=TABLE.k + 1, x=TABLE.x * 1.3)


def model_of(*frames, **keywords):
    """A model with random coefficients, so that every one of them matters."""
    settings, rng = Settings(**keywords), np.random.default_rng(0)
    parts = [part if isinstance(part, tuple) else (part, None) for part in frames]
    nodes = [from_arrays(*part, name=f"s{at}", options=settings.data_options) for at, part in enumerate(parts)]
    shards, schema = prepare(nodes, settings.data_options, lambda reports, decide: decide(reports))
    loss = loss_for(settings.loss_function, schema)
    outputs = (len(schema.classes),) * (loss.name == "multinomial") if schema.classes else ()
    sizes = np.maximum(abs(sparse.csr_array(shards[0].X)).max(axis=0).toarray().ravel(), 1)
    return thinwire.Model(rng.normal(size=(*outputs, schema.width)) / sizes, rng.normal(size=outputs)[()], loss, schema)


def in_duckdb(model, rows, *choices, **named):
    with DATABASE.cursor() as database:
        database.register("rows", rows)
        return np.array(
            [value for (value,) in database.sql(f"SELECT {model.to_sql(*choices, **named)} FROM rows").fetchall()]
        )


def in_onnx(pipeline, rows):
    import onnxruntime
    from skl2onnx import to_onnx

    rows = rows[pipeline.feature_names_in_].rename(columns=str)
    rows = rows.astype({name: np.float32 for name in rows.select_dtypes([float, bool])})
    rows = rows.fillna(dict.fromkeys(rows.select_dtypes(object), ""))
    session = onnxruntime.InferenceSession(to_onnx(pipeline, rows).SerializeToString())
    return session.run(None, {name: rows[[name]].to_numpy() for name in rows})[0].ravel()


def assert_same(found, expected, tolerance=1e-9):
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found.astype(float), expected, rtol=tolerance, atol=tolerance)
    else:
        assert found.tolist() == expected.tolist()


CASES = {
    "squared": {"target": "y"},
    "penalised codes": {"target": "y", "l2": 1, "categorical": ["k", "flag"]},
    "two classes": {"target": "b", "loss": "logistic", "levels": {"b": ["v", "u"]}},
    "hinge": {"target": "flag", "loss": "hinge", "l2": 1},
    "three classes": {"target": "c", "loss": "logistic"},
    "offset": {"target": "k", "loss": "poisson", "offset": "z"},
    "gamma": {"target": "y", "loss": "gamma", "intercept": False},
    "cox": {"formula": "Surv(y, flag) ~ x + a + strata(b)", "loss": "cox"},
    "pooled": {"target": "y", "l2": 1, "min_frequency": {"a": 18, "k": 15}},
    "products": {"formula": "y ~ a * b * x + factor(k):z + I(x^2) + offset(z / 2)"},
    "polynomials": {"formula": "y ~ poly(x, 3) * b + scale(z) + I((z - mean(z))^2)"},
    **{missing: {"target": "y", "missing": missing, "categorical": ["k"]} for missing in ("drop", "mean", "indicator")},
    "filled products": {"formula": "y ~ a * x + I(x^2) + poly(k, 2)", "missing": "indicator"},
}


def case(keywords):
    rows = GAPPY if "missing" in keywords else TABLE
    return model_of(rows, **keywords), pd.concat([rows, NEW], ignore_index=True).iloc[:, ::-1]


@pytest.mark.parametrize("name", CASES)
def test_scikit_learn_and_sql(name):
    model, rows = case(CASES[name])
    saved = pickle.dumps(model.to_sklearn())
    assert b"thinwire" not in saved
    for found in pickle.loads(saved).predict(rows), in_duckdb(model, rows):
        assert_same(found, model.predict(rows))
    for at, label in enumerate(model.schema.classes if model.has_probabilities else ()):
        assert_same(pickle.loads(saved).predict_proba(rows)[:, at], expected := model.predict_proba(rows)[:, at])
        assert_same(in_duckdb(model, rows, "probability", label), expected)


@pytest.mark.parametrize("name", CASES)
def test_onnx(name):
    model, rows = case(CASES[name])
    assert_same(in_onnx(model.to_sklearn(), rows), model.predict(rows), 1e-4)


@pytest.mark.parametrize("formula", R["formulas"])
def test_every_formula_is_exported_to_sql_and_is_right_or_refused_in_scikit_learn(formula):
    model = model_of(rows := TABLE.drop(columns="flag"), formula=formula)
    assert_same(in_duckdb(model, rows), model.predict(rows))
    try:
        assert_same(model.to_sklearn().predict(rows), model.predict(rows))
    except InputError as error:
        assert "use to_sql()" in str(error) and "(" in formula


@pytest.mark.parametrize("condition", R["conditions"])
def test_conditions_with_missing_cells_in_sql(condition):
    model = model_of(GAPPY, formula=f"y ~ I({condition})", missing="indicator")
    assert_same(in_duckdb(model, GAPPY), model.predict(GAPPY))


def test_names_and_levels_stay_text_in_sql():
    words = ["it's", "'); DROP TABLE rows; --", 'back\\"slash', "None", "Größe"]
    rows = pd.DataFrame({'a "b"; --': np.resize(words, 60), "select": TABLE.x, "y": np.resize(words[:2], 60)})
    model = model_of(rows, target="y", loss="logistic", l2=1)
    assert_same(in_duckdb(model, rows), model.predict(rows))
    assert_same(in_duckdb(model, rows, "score"), model.decision_function(rows))
    assert_same(model.to_sklearn().decision_function(rows), model.decision_function(rows))


def test_cells_of_other_types_than_in_the_fit():
    model = model_of(GAPPY, target="y", missing="mean", categorical=["k"], columns=["k", "a", "x"])
    for rows in TABLE.astype({"k": str}), GAPPY.convert_dtypes(), GAPPY.astype({"a": "category"}):
        assert_same(in_duckdb(model, rows), model.predict(rows))
        assert_same(model.to_sklearn().predict(rows), model.predict(rows))


def test_sql_is_null_where_the_model_would_refuse_and_survives_huge_scores():
    model = model_of(TABLE, target="c", loss="logistic", columns=["x", "a"])
    assert pd.isna(in_duckdb(model, GAPPY)).tolist() == (GAPPY.x.isna() | GAPPY.a.isna()).tolist()
    steep = replace(model, coef=model.coef * 1e4)
    assert_same(in_duckdb(steep, TABLE, "probability", "f"), steep.predict_proba(TABLE)[:, 1])


def test_arrays_and_sites():
    X = np.random.default_rng(0).normal(size=(20, 2000))
    model = model_of((X, X[:, 0]), (X, X[:, 1]), site_intercepts=True)
    for site in "s0", "s1":
        assert_same(model.to_sklearn(site).predict(sparse.csr_array(X)), model.predict(X, site=site))
    assert_same(in_duckdb(model, pd.DataFrame(X).add_prefix("x"), site="s1"), model.predict(X, site="s1"))
    with pytest.raises(InputError, match="an intercept for each site"):
        model.to_sql()


def test_hashed_text_is_refused():
    model = model_of(TABLE, target="y", l2=1, hashed={"a": 16})
    for export in model.to_sql, model.to_sklearn:
        with pytest.raises(InputError, match="is hashed"):
            export()


def test_the_fits_marks_of_a_missing_cell():
    rows = GAPPY.fillna({"x": -99, "k": -99, "a": "unknown"})
    terms = "x * a + factor(k) + I(is.na(x) | a == 'p') + I(x > z)"
    model = model_of(rows, formula=f"y ~ {terms}", missing="indicator", na_values=["-99", "unknown"])
    assert_same(in_duckdb(model, rows), model.predict(GAPPY))
    with pytest.raises(InputError, match="cannot take -99"):
        model.to_sklearn()
    model = model_of(rows, formula="y ~ a * z", missing="mean", na_values=["unknown"])
    assert_same(model.to_sklearn().predict(rows), model.predict(GAPPY))


def test_sql_on_a_parquet_file_with_nan_and_a_partition_of_truth_values(tmp_path):
    for flag, rows in GAPPY.groupby("flag"):
        (folder := tmp_path / f"flag={str(flag).lower()}").mkdir()
        write_table(pa.table({"x": pa.array(rows.x.to_numpy(), from_pandas=False)}), folder / "part-0.parquet")
    model = model_of(GAPPY, formula="y ~ x + flag", missing="indicator")
    found = DATABASE.sql(f"SELECT {model.to_sql()} AS y FROM '{tmp_path}/*/*.parquet'").df().y
    assert_same(np.sort(found), np.sort(model.predict(tmp_path)))


@pytest.mark.parametrize("kind", ["dates", "instants", "long codes"])
def test_levels_that_are_no_words_go_to_sql_alone(kind):
    instants = pd.Timestamp("2026-01-01") + pd.to_timedelta(TABLE.k * 86_400.5, unit="s")
    rows = TABLE.assign(k={"dates": instants.dt.date, "instants": instants, "long codes": TABLE.k + 2**60}[kind])
    model = model_of(rows, formula="y ~ factor(k)")
    assert_same(in_duckdb(model, rows), model.predict(rows))
    with pytest.raises(InputError, match="use to_sql"):
        model.to_sklearn()


def test_a_result_exports_its_model():
    result = thinwire.fit(TABLE, formula="y ~ x")
    assert result.to_sql() == result.model.to_sql()
    assert_same(result.to_sklearn().predict(TABLE), result.predict(TABLE))


def test_refusals():
    with pytest.raises(InputError, match="offset was an array"):
        model_of((np.eye(3), np.ones(3), None, np.ones(3))).to_sql()
    with pytest.raises(InputError, match="no regressor for the binomial"):
        model_of(TABLE, formula="cbind(k, 5 - k) ~ x", loss="binomial").to_sklearn()
    with pytest.raises(InputError, match="one of the classes"):
        model_of(TABLE, target="c", loss="logistic").to_sql("probability")


def test_the_command(tmp_path):
    (model := model_of(TABLE, target="flag", loss="logistic")).save(tmp_path / "model.json")
    done = CliRunner().invoke(app, ["export", str(tmp_path / "model.json"), "--output", "probability", "--label", "0"])
    assert done.stdout == model.to_sql("probability", 0) + "\n" != model.to_sql("probability") + "\n"
