import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from cohort import cohort, run_part, sites
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import linprog

import thinwire
from thinwire.study.suppression import hidden_cells

ROWS = cohort()


def variables(frame, columns, top=None, **keys):
    return {each["name"]: each for each in run_part("table", frame, top, columns=columns, **keys).variables}


def groups(frame):
    return [frame, *(own for _, own in frame.groupby("arm"))]


@pytest.mark.parametrize("masked", [None, True])
def test_the_figures_are_those_of_the_pooled_rows_in_four_rounds(masked):
    frame = ROWS.assign(age=ROWS["age"].mask(ROWS.index % 9 == 0), stage=ROWS["stage"].mask(ROWS.index % 11 == 0))
    plan = {"masked": masked, "table": [{"name": "one", "columns": ["age", "stage", "sick"], "by": "arm"}]}
    study = thinwire.run_study(plan, sites(frame))
    table, parts = study.tables["one"], groups(frame)
    age, stage, sick = table.variables
    assert (study.rounds, table.groups, table.sizes) == (4, ["control", "treated"], list(map(len, parts)))
    for at, own in enumerate(parts):
        expected = own["age"].describe()[["count", "mean", "std", "25%", "50%", "75%"]].tolist()
        assert [age[name][at] for name in ("known", "mean", "sd", "q1", "median", "q3")] == pytest.approx(expected)
        assert [line[at] for line in stage["counts"]] == own["stage"].value_counts()[stage["levels"]].tolist()
        assert (age["missing"][at], stage["missing"][at]) == tuple(own[["age", "stage"]].isna().sum())
        assert sick["percents"][1][at] == pytest.approx(100 * own["sick"].mean())
    (_, first, second), (_, p, q) = (own["age"] for own in parts), (own["sick"].mean() for own in parts)
    assert age["smd"] == pytest.approx(abs(first.mean() - second.mean()) / np.sqrt((first.var() + second.var()) / 2))
    assert sick["smd"] == pytest.approx(abs(p - q) / np.sqrt((p * (1 - p) + q * (1 - q)) / 2))
    p, q = (own["stage"].value_counts(normalize=True)[["II", "III"]].to_numpy() for own in parts[1:])
    covariance = (np.diag(p + q) - np.outer(p, p) - np.outer(q, q)) / 2
    assert stage["smd"] == pytest.approx(np.sqrt((p - q) @ np.linalg.solve(covariance, p - q)))


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(30, 300), st.integers(-8, 8), st.sampled_from([0, 1e4]))
def test_quartiles_follow_the_values_at_any_scale(seed, rows, power, shift):
    rng = np.random.default_rng(seed)
    arm = np.arange(rows) % 6 == 0
    smooth, skewed = (rng.normal(size=rows) + shift + 9 * arm) * 10.0**power, rng.lognormal(0, 1, rows)
    skewed[rng.integers(rows)] = 1e4
    frame = pd.DataFrame({"smooth": smooth, "skewed": skewed, "whole": rng.poisson(20, rows), "arm": 1 * arm})
    found = variables(frame, ["smooth", "skewed", "whole"], by="arm")
    for at, own in enumerate(groups(frame)):
        close = {"smooth": {"abs": smooth.std() / 150}, "skewed": {"rel": 0.03}, "whole": {"abs": 1e-12}}
        for name, tolerance in close.items():
            quartiles = [found[name][figure][at] for figure in ("q1", "median", "q3")]
            assert quartiles == pytest.approx(own[name].quantile([0.25, 0.5, 0.75]).tolist(), **tolerance)
        assert found["smooth"]["sd"][at] == pytest.approx(own["smooth"].std())


def test_frequency_weights_describe_the_repeated_rows():
    times = np.arange(len(ROWS)) % 4
    weighted = variables(ROWS.assign(w=times), ["age", "stage"], by="arm", weights="w", weight_kind="frequency")
    repeated = variables(ROWS.loc[ROWS.index.repeat(times)], ["age", "stage"], by="arm")
    for figure in ("mean", "sd", "q1", "median", "q3", "smd"):
        assert weighted["age"][figure] == pytest.approx(repeated["age"][figure])
    np.testing.assert_allclose(weighted["stage"]["percents"], repeated["stage"]["percents"])


def test_other_weights_give_weighted_quartiles_and_deviations():
    age = variables(ROWS, ["age"], weights="w")["age"]
    expected = np.quantile(ROWS["age"], [0.25, 0.5, 0.75], weights=ROWS["w"], method="inverted_cdf")
    assert [*age["q1"], *age["median"], *age["q3"]] == expected.tolist()
    assert age["sd"] == pytest.approx([np.cov(ROWS["age"], aweights=ROWS["w"]) ** 0.5])


@settings(max_examples=60)
@given(
    arrays(int, st.tuples(st.integers(2, 4), st.integers(1, 3)), elements=st.sampled_from([0, 0, 1, 3, 4, 5, 6, 40]))
)
def test_no_linear_programme_recovers_a_small_cell_from_the_margins(counts):
    counts[0] += 5 * (counts.sum(axis=0) < 5)
    hidden, (lines, columns) = hidden_cells(counts, 5), counts.shape
    whole = np.column_stack([counts.sum(axis=1), counts])
    assert hidden[(whole > 0) & (whole < 5)].all() and hidden.any() == ((counts > 0) & (counts < 5)).any()
    cells = np.eye(counts.size).reshape(lines, columns, -1)
    figures = np.concatenate([cells.sum(axis=1, keepdims=True), cells], axis=1)
    known = np.vstack([figures[~hidden], cells.sum(axis=0)])
    for place in product(range(lines), range(columns + 1)):
        if 0 < whole[place] < 5:
            low, high = (s * linprog(s * figures[place], A_eq=known, b_eq=known @ counts.ravel()).fun for s in (1, -1))
            assert high >= 5 and high - low >= 1


def test_a_small_cell_takes_its_percentage_and_the_difference_with_it():
    frame = ROWS.assign(stage=ROWS["stage"].mask(ROWS.index < 3, "IV"))
    stage = variables(frame, ["stage"], by="arm")["stage"]
    assert stage["levels"] == ["I", "II", "III", "IV"] and stage["smd"] is None
    assert stage["counts"][2:] == stage["percents"][2:] == [[None] * 3] * 2 and None not in stage["counts"][1]
    assert variables(frame, ["stage"], {"min_cell": 1})["stage"]["counts"][3] == [3]


def test_means_give_back_no_small_count():
    first = ROWS.index < 2
    frame = ROWS.assign(code=1 + first, flag=1 * first, gain=ROWS["gain"].mask(first), lone=ROWS["age"].where(first))
    frame["rare"] = frame["marker"].where((frame["arm"] == "control") | (ROWS.index < 4))
    found = variables(frame, ["code", "flag", "gain", "lone", "rare"], by="arm")
    assert found["code"]["mean"] == found["lone"]["mean"] == found["lone"]["median"] == [None] * 3
    assert found["flag"]["counts"] == [[None] * 3] * 2
    assert found["rare"]["median"][1:] == found["rare"]["mean"][1:] == [None] * 2 != found["rare"]["mean"][:1]
    overall, control, treated = found["gain"]["mean"]
    assert found["gain"]["missing"] == [None] * 3 and overall == pytest.approx(frame["gain"].mean(), abs=0.01)
    assert all(round(mean, 2) == mean for mean in (overall, control, treated))


def test_a_small_group_is_joined_and_rows_without_a_group_are_counted():
    frame = ROWS.assign(arm=ROWS["arm"].mask(ROWS.index < 2, "both").mask(ROWS.index >= 590))
    table = run_part("table", frame, columns=["age"], by="arm", where="age > 30")
    kept = frame[frame["age"] > 30]
    assert len(table.groups) == 2 and table.groups[0].startswith("both + ") and "joined" in str(table)
    assert (table.rows, table.dropped, table.excluded) == (
        kept["arm"].count(),
        kept["arm"].isna().sum(),
        600 - len(kept),
    )


def test_under_masks_a_node_names_no_level_that_it_has_few_rows_of():
    frame = ROWS.assign(stage=ROWS["stage"].mask(ROWS.index.isin([0, 1, 200, 201, 400, 401]), "secret"))
    table = run_part("table", frame, {"masked": True}, columns=["stage"])
    assert "secret" not in json.dumps(table.to_json()) and table.variables[0]["counts"][3] == [6]
    declared = variables(frame, ["stage"], {"masked": True}, levels={"stage": ["secret", "I"]})["stage"]
    assert declared["levels"] == ["secret", "I", "(other)"] and declared["counts"][0] == [6]


def test_constant_and_empty_columns_are_described():
    found = variables(ROWS.assign(same=7.25, none=np.nan), ["same", "none"], by="arm")
    assert (found["same"]["median"], found["same"]["sd"], found["same"]["smd"]) == ([7.25] * 3, [0] * 3, None)
    assert found["none"]["missing"][0] == 600


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"columns": ["age"], "where": "age > 200"}, "table 'one': fewer than 5 rows"),
        ({"columns": ["stage"], "by": "marker"}, "levels|like an ID"),
        ({"columns": ["agee"]}, "node 0: there is no column 'agee'.*in table 'one'"),
    ],
)
def test_tables_that_cannot_be_made_are_refused(keys, message):
    with pytest.raises(thinwire.InputError, match=message):
        run_part("table", ROWS, **keys)
