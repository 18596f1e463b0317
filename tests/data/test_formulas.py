"""Formulas and conditions mean what they mean in R, at any number of nodes and in a saved model."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from one_process import agree, dense, pooled, prepared, write

import thinwire
from thinwire import InputError
from thinwire.data import DataOptions, RareValueError, clean, encode_alone, from_arrays, prepare, read_file, read_for
from thinwire.data.formula.syntax import parse
from thinwire.network import LocalEngine
from thinwire.runtime.inputs import own_rows
from thinwire.runtime.job import Job
from thinwire.settings import Settings

R = json.loads((Path(__file__).parent / "answers_from_r.json").read_text())
TABLE = pd.DataFrame(R["table"])
GAPPY = TABLE.assign(**R["gappy"])


def nodes_of(frame, count=3, **options):
    cuts = np.array_split(np.arange(len(frame)), count)
    return [from_arrays(frame.iloc[cut], None, options=DataOptions(**options)) for cut in cuts]


def design(frame, count=3, **options):
    options = {"reference_levels": True} | options
    return prepared(nodes_of(frame, count, **options), **options)


def people(count=600, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": rng.uniform(20, 80, count).round(), "arm": rng.choice(list("abc"), count)})
    frame["years"], frame["income"] = rng.uniform(1, 3, count), rng.lognormal(8, 1.5, count)
    frame["visits"] = rng.poisson(frame.years * np.exp(np.sin(frame.age / 15) + 0.3 * (frame.arm == "b")))
    return frame


@pytest.mark.parametrize("formula", R["formulas"])
def test_features_are_those_of_r_at_the_nodes_and_from_the_saved_schema(formula):
    shards, schema = design(TABLE, formula=formula)
    X, y = pooled(shards)
    constant = [np.sin(np.arange(1, 61)).sum()] * DataOptions(formula=formula).intercept
    assert [*constant, *np.sin(np.arange(1, 61)) @ X] == pytest.approx(R["formulas"][formula], rel=1e-8, abs=1e-9)
    assert len(set(schema.features)) == X.shape[1] == schema.width and (y == TABLE.y).all()
    new = from_arrays(TABLE.drop(columns="y").iloc[:, ::-1], None, options=schema.options_for_new_rows())
    np.testing.assert_allclose(dense(schema.transform(new).X), X, atol=1e-13)
    assert parse(str(parse(formula))) == parse(formula)


@pytest.mark.parametrize("where", R["conditions"])
def test_a_condition_keeps_the_rows_that_r_keeps(where):
    options = DataOptions(formula="y ~ z", where=where, missing="drop")
    rows = clean(from_arrays(GAPPY, None, options=options), options)
    assert rows.positions().tolist() == R["conditions"][where]
    assert len(rows) + rows.excluded + rows.dropped == len(GAPPY)


@pytest.mark.parametrize(
    "where", ["x > 45 and not k == 0", "a in ['p', 'q'] or z < 2", "a not in ('p', 'q')", "k % 2 == 1", "b == 'u'"]
)
def test_conditions_as_pandas_spells_them(where):
    _, schema = design(TABLE, formula="y ~ z", where=where)
    assert (schema.counts.used, schema.counts.excluded) == (kept := len(TABLE.query(where)), 60 - kept)


def test_names_of_features_and_terms():
    frame = TABLE.rename(columns={"x": "dose (mg)", "z": "ph.ecog"})
    _, schema = design(frame, formula="log(Y) ~ `dose (mg)` * b + I(ph.ecog**2) + poly(`dose (mg)`, 2) + C(k):b")
    assert schema.features[:4] == ["dose (mg)", "b=v", "I(ph.ecog^2)", "poly(`dose (mg)`, 2)[1]"]
    assert schema.features[5:8] == ["dose (mg):b=v", "b=u:C(k)=1", "b=v:C(k)=1"]
    assert schema.terms["b:C(k)"] == range(6, 12) and schema.groups.tolist()[3:7] == [3, 3, 4, 5]
    assert schema.options.target == "log(Y)"


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ __import__('os').system('true')", "unexpected"),
        ("y ~ eval('x')", "names no column"),
        ("y ~ exec(x)", "no function 'exec'"),
        ("y ~ I(x.__class__())", "unexpected"),
        ("y ~ {x + 1}", "unexpected"),
        ("y ~ x[0]", "unexpected"),
        ("y ~ I(lambda: x)", "cannot stand there"),
        ("y x", "backquotes"),
        ("y + x", "needs a ~"),
        ("y ~ x +", "ends too soon"),
        ("y ~ log(x", r"\) is missing"),
        ("y ~ x)", "closes nothing"),
        ("y ~ x ~ z", "cannot stand there"),
        ("y ~ x^2", r"write I\(x\^2\)"),
        ("y ~ 2 * x", "put arithmetic in I"),
        ("y ~ y + x", "both sides"),
        ("y ~ x + (1 | a)", "no random effects"),
        ("y ~ log(x, 2, 3)", "takes x, and may take base"),
        ("y ~ log(bs(x))", "cannot stand there"),
        ("y ~ x:offset(z)", "only be added"),
        ("y ~ I(z - mean(x))", "nothing but x"),
        ("y ~ bs(x, df = 2)", "df is 3 more"),
        ("y ~ ns(x, knots = c(1, 1))", "must differ"),
        ("y ~ poly(x, 1e9)", "from 1 to 8"),
        ("y ~ C(a, Sum)", "only treatment"),
        ("y ~ I(1 < x < 2)", "1 < x & x < 2"),
        ("y ~ x + strata(a)", "for Cox"),
        ("Surv(x, k) ~ z", "--loss cox"),
        ("y ~ " + "(" * 5000 + "x" + ")" * 5000, "nested more than"),
        ("y ~ I(" + "-" * 5000 + "x)", "nested more than"),
        ("y ~ " + "*".join(f"x{at}" for at in range(30)), "more than 50,000 terms"),
        ("y ~ " + "x + " * 30_000 + "x", "characters, the limit"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_refused_without_any_data(formula, message):
    with pytest.raises(InputError, match=message):
        Settings(formula=formula)


def test_any_text_is_a_formula_or_an_input_error():
    pieces = [
        "x",
        "a",
        "(",
        ")",
        "(",
        ")",
        "+",
        "-",
        "*",
        ":",
        "/",
        "^",
        ",",
        "=",
        "==",
        "!",
        "&",
        "1",
        "2",
        "0",
        ".",
        "NA",
        "'p'",
        "I(",
        "log(",
        "c(",
        "bs(",
        "cut(",
        "factor(",
        "mean(",
        "ifelse(",
        "%in%",
        "~",
    ]
    rng, fitted = np.random.default_rng(0), 0
    for _ in range(1500):
        text = " ".join(rng.choice(pieces, rng.integers(1, 7)))
        text += ")" * (text.count("(") - text.count(")"))
        for options in {"formula": f"y ~ {text}"}, {"target": "y", "where": text}:
            try:
                fitted += bool(design(TABLE, 1, **DataOptions(**options) and options))
            except InputError:
                continue
    assert fitted > 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "y ~ log(n)"}, r"line 3: log\(n\) is infinite in 1 rows"),
        ({"formula": "y ~ sqrt(n - 1)", "missing": "drop"}, "line 3: sqrt.* is not a number"),
        ({"formula": "y ~ . - nn"}, "no column 'nn'"),
        ({"formula": "y ~ log(sex)"}, "line 2: 'f' in column 'sex' is not a number"),
        ({"formula": "y ~ cut(n, c(0, 9))"}, "line 3: n lies in no interval"),
        ({"formula": "y ~ n", "where": "sex == 'm'"}, "line 4: sex has 'M', but is compared to 'm'"),
        ({"formula": "y ~ n", "where": "sex > 'f'"}, "has no order"),
        ({"formula": "y ~ n", "where": "n == 'one'"}, "n has numbers"),
        ({"formula": "y ~ n", "where": "age > 18"}, "line 3: missing .* --missing drop"),
        ({"formula": "y ~ n", "where": "n > 99"}, "no rows to fit: none has n > 99"),
        ({"formula": "y ~ n", "where": "n"}, "neither true nor false"),
        ({"formula": "y ~ n", "where": "n = 1"}, "write =="),
        ({"formula": "y ~ n", "target": "age"}, "leave out --target"),
        ({"formula": "Surv(y, n) ~ sex", "target_kind": "survival"}, r"line 4: .* Surv\(time, n == 2\)"),
        ({"formula": "Surv(n, y, y > 0) ~ n", "target_kind": "survival"}, "line 2: the end is not after the entry"),
    ],
)
def test_cells_that_cannot_be_used_are_named(tmp_path, options, message):
    path = write(tmp_path / "a.csv", "y,n,sex,age\n1,1,f,30\n2,0,m,\n3,2,M,50\n")
    with pytest.raises(InputError, match=message):
        prepared([read_file(path, DataOptions(**options))], **options)


def test_only_the_rows_and_columns_used_need_to_be_clean(tmp_path):
    text = "y,x,code,day,note,g\n1,2,038,2020-01-05,?,a\n2,oops,38,2020-03-01,1,b\n3,5,038,2021-01-01,x,c\n4,7,038,2019-01-01,,c\n"  # noqa: E501
    options = {"formula": "y ~ x + g", "where": "code == '038' & day >= '2020-01-01'", "levels": {"g": list("bca")}}
    shards, schema = prepared([read_file(write(tmp_path / "a.csv", text), DataOptions(**options))], **options)
    assert schema.features == ["x", "g=c", "g=a"] and shards[0].X.tolist() == [[2, 0, 1], [5, 1, 0]]
    typed = pd.DataFrame({"y": [1.0, 2], "x": [3, 4], "day": pd.to_datetime(["2020-01-01", "2020-01-02"])})
    assert design(typed, 1, formula="y ~ x", where="day <= '2020-01-01'")[0][0].y.tolist() == [1]


@pytest.mark.parametrize("missing", ["mean", "indicator"])
def test_filled_cells_take_part_in_products(missing):
    shards, schema = design(GAPPY, formula="y ~ x * a + I(x^2)", missing=missing)
    X = pd.DataFrame(pooled(shards)[0], columns=schema.features)
    level = (GAPPY.a == "q").astype(float).where(GAPPY.a.notna())
    level = level.fillna(level.mean() if missing == "mean" else 0)
    np.testing.assert_allclose(X["x:a=q"], GAPPY.x.fillna(GAPPY.x.mean()) * level)
    flags = ["a=(missing)", "x:a=(missing)", "x=(missing)"] * (missing == "indicator")
    assert [name for name in X if "missing" in name] == flags


def test_many_levels_in_a_product_stay_sparse():
    frame = people(3000).assign(town=lambda f: [f"t{at % 50}" for at in f.index])
    shards, schema = design(frame, formula="visits ~ age + town:arm:years", site_intercepts=True)
    assert shards[1].X.nnz == 3 * 1000
    expected = frame.years * (frame.town == "t7") * (frame.arm == "c")
    assert (pooled(shards)[0][:, schema.features.index("town=t7:arm=c:years")] == expected).all()


@pytest.mark.parametrize(
    ("term", "rounds"),
    [("arm * scale(age) + poly(age, 3)", 1), ("bs(age, knots = 50)", 1), ("ns(age, df = 4) + bs(years, df = 5)", 2)],
)
def test_constants_cost_a_round_only_for_quantiles_and_do_not_depend_on_the_split(term, rounds):
    frame, options, calls = people().sort_values("age"), DataOptions(formula=f"visits ~ {term}"), []
    _, alone = prepare(nodes_of(frame, 1), options, agree)
    _, split = prepare(nodes_of(frame, 5), options, lambda *both: calls.append(1) or agree(*both))
    masked = Job.agree(LocalEngine(5), nodes_of(frame, 5), Settings(formula=options.formula, masked=True)).schema
    assert len(calls) == rounds
    for own, *others in zip(alone.columns, split.columns, masked.columns, strict=True):
        assert all(other.constants == pytest.approx(own.constants, abs=1e-10) for other in others)


@pytest.mark.parametrize("column", ["age", "years", "income"])
def test_knots_lie_near_the_quantiles(column):
    frame = people(2000)
    knots = design(frame, formula=f"visits ~ ns({column}, df = 5)")[1].columns[0].constants
    assert [(frame[column] < knot).mean() for knot in knots[1:-1]] == pytest.approx([0.2, 0.4, 0.6, 0.8], abs=0.05)


def test_a_site_keeps_sums_that_would_give_its_values_away():
    with pytest.raises(RareValueError, match="give knots="):
        prepare(nodes_of(TABLE), DataOptions(formula="y ~ ns(x, df = 3)"), agree, min_level_rows=5)
    options = DataOptions(formula="y ~ ns(x, df = 3) + a:b", missing="mean")
    own = encode_alone(nodes_of(GAPPY, 1)[0], options)
    assert list(own.columns) == ["ns(x, df = 3)"] + ["a:b"] * 6 and np.isnan(own.shard.X[:, 0]).sum() == 15


def test_a_fit_and_its_saved_model_match_statsmodels(tmp_path):
    frame, terms = people(), "arm * age + I(age**2) + bs(years, knots=[2], lower_bound=1, upper_bound=3)"
    adults = frame.query("age >= 30")
    theirs = smf.glm(f"visits ~ {terms}", adults, offset=np.log(adults.years), family=sm.families.Poisson()).fit()
    formula = f"visits ~ {terms} + offset(log(years))"
    ours = thinwire.fit(frame, formula=formula, where="age >= 30", loss="poisson", nodes=3, tol=1e-12)
    assert (ours.counts.used, ours.counts.excluded) == (len(adults), len(frame) - len(adults))
    ours.save(tmp_path / "model.json")
    model, new = thinwire.Model.load(tmp_path / "model.json"), frame.drop(columns="visits")
    new.to_csv(tmp_path / "new.csv", index=False)
    expected = theirs.predict(new, offset=np.log(new.years))
    np.testing.assert_allclose(model.predict(tmp_path / "new.csv"), expected, rtol=1e-4)
    np.testing.assert_allclose(model.predict(new, offset=np.zeros(len(new))), expected / new.years, rtol=1e-4)
    assert thinwire.evaluate(model, frame).pooled["weight"] == len(frame)


def test_a_model_of_the_intercept_alone_and_one_without_it():
    frame = people()
    rate = thinwire.fit(frame, formula="visits ~ offset(log(years))", loss="poisson", nodes=2, tol=1e-12)
    assert np.exp(rate.intercept) == pytest.approx(frame.visits.sum() / frame.years.sum(), rel=1e-5)
    assert rate.model.predict(frame).sum() == pytest.approx(frame.visits.sum(), rel=1e-5)
    means = thinwire.fit(frame, formula="years ~ arm - 1", nodes=2, tol=1e-12)
    assert means.intercept == 0 and means.coef == pytest.approx(frame.groupby("arm").years.mean(), rel=1e-5)


def test_responses():
    (shard,), schema = design(TABLE, 1, formula="Surv(z, x, k == 2) ~ . + strata(a, b)", target_kind="survival")
    assert schema.features == ["y", "c=f", "c=g"] and schema.counts.events == (TABLE.k == 2).sum() == shard.y.sum()
    assert (shard.time == TABLE.x).all() and (shard.entry == TABLE.z).all() and schema.strata == ["a", "b"]
    assert (pd.factorize(shard.strata)[0] == pd.factorize(TABLE.a + TABLE.b)[0]).all()
    (shard,), _ = design(TABLE, 1, formula="cbind(k, 5 - k) ~ x", weights="z")
    assert shard.y == pytest.approx(TABLE.k / 5) and shard.weights == pytest.approx(5 * TABLE.z)
    assert design(TABLE, formula="a ~ x", target_kind="class")[1].classes == ["p", "q", "r"]
    assert design(TABLE, formula="x > 50 ~ z", target_kind="class")[1].counts.classes[1] == (TABLE.x > 50).sum()


@pytest.mark.parametrize("split", ["shuffled", "contiguous", "sorted"])
def test_splitting_keeps_clusters_whole(split):
    frame = people().assign(patient=lambda f: [f"p{at}" for at in np.minimum(f.index % 40, 30)])
    nodes = own_rows(frame, Settings(target="visits", cluster="patient", nodes=7, split=split))
    owned = [set(rows.keys["clusters"].to_pylist()) for rows in nodes]
    assert all(owned) and sum(map(len, owned)) == 31 and sum(map(len, nodes)) == 600
    assert "patient" not in nodes[0].columns
    with pytest.raises(InputError, match="would cut a stratum or a cluster"):
        own_rows(frame, Settings(formula="visits ~ age + cluster(arm)", nodes=4, split=split))


def test_a_code_for_a_missing_value(tmp_path):
    path = write(tmp_path / "a.csv", "y,x,z,g\n1,2,1,a\n2,unknown,2,b\n3,4,99,b\n4,5,3,x\n5,6,4,b\n")
    terms = "ifelse(x == 'unknown', NA, x) + ifelse(z == 99, NA, z) + ifelse(g == 'x', NA, g)"
    options = {"formula": f"y ~ {terms}", "missing": "drop", "reference_levels": True}
    (shard,), schema = prepared([read_file(path, DataOptions(**options))], **options)
    assert shard.X.tolist() == [[2, 1, 0], [6, 4, 1]] and schema.counts.dropped == 3


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_one_reading_serves_several_analyses(tmp_path, kind):
    getattr(TABLE.assign(unused="2020-01-01"), f"to_{kind}")(path := tmp_path / f"a.{kind}", index=False)
    analyses = [
        {"formula": "k ~ x", "target_kind": "class", "where": "b == 'u'"},
        {"formula": "y ~ k + factor(z > 3)"},
        {"formula": "y ~ . - unused", "categorical": ["k"]},
    ]
    raws = read_for(path, [DataOptions(**options) for options in analyses])
    assert raws[0] is raws[2] and "unused" not in raws[0].columns
    raws += read_for(path, [DataOptions(**options) for options in analyses[:2]])
    for raw, options in zip(raws, analyses + analyses[:2], strict=True):
        (shared,), (own,) = (prepared([rows], **options)[0] for rows in (raw, read_file(path, DataOptions(**options))))
        assert np.array_equal(shared.X, own.X) and np.array_equal(shared.y, own.y)
