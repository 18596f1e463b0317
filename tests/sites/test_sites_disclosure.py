"""What a site declines, judged without a network, and the arithmetic behind it against plain NumPy."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from statsmodels.api import OLS

from thinwire.network import LocalEngine, Network
from thinwire.sites import disclosure
from thinwire.sites.analyses import read_holding
from thinwire.sites.audit import Audit
from thinwire.sites.disclosure import leverages, profile
from thinwire.sites.gate import Gate
from thinwire.sites.policy import Policy, PolicyError
from thinwire.sites.request import Request

ROWS = np.arange(200)
DRAW = np.random.default_rng(3)
AGE, Y, NOISE = DRAW.normal(50, 9, 200), DRAW.normal(size=200), DRAW.normal(size=200)
SEEDS = st.integers(0, 10**6)


def objection(data, policy=None, **job):
    """Why a site that is the only node declines, or the empty string."""
    if isinstance(data, dict):
        data, job = pd.DataFrame({"age": AGE, "y": Y} | data), {"target": "y"} | job
    request, gate = Request.make(job, False), Gate(policy or Policy(), Audit(None))
    try:
        rows, analyses = read_holding(request, data, {})
        gate.check_alone(analyses, False)
        gate.agree(analyses[0], Network(LocalEngine(1)), rows)
    except PolicyError as error:
        return str(error)
    return ""


KINDS = {
    "true": lambda few: few,
    "false": lambda few: ~few,
    "one": lambda few: 1 * few,
    "zero": lambda few: 1 * ~few,
    "otherwise constant": lambda few: np.where(few, 7.5, -2.0),
    "on both sides": lambda few: np.where(few, NOISE, 0.25),
    "level": lambda few: np.where(few, "z", np.where(ROWS % 2, "m", "n")),
    "reference level": lambda few: np.where(few, "a", np.where(ROWS % 2, "m", "n")),
    "known cells": lambda few: np.where(few, NOISE, np.nan),
    "missing cells": lambda few: np.where(few, np.nan, 3.0),
    "among missing cells": lambda few: np.where(ROWS < 100, 1.0 * few, np.nan),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [1, 4, 6])
def test_a_column_of_any_type_must_set_enough_rows_apart(kind, count):
    said = objection({"x": KINDS[kind](count > ROWS)}, missing="mean")
    assert ("column 'x'" in said and "--min-level-rows" in said) if count < 5 else not said


@pytest.mark.parametrize("kind", KINDS)
def test_so_it_must_in_every_fold_and_under_weights(kind):
    assert "folds" in objection({"x": KINDS[kind](ROWS < 8)}, missing="mean", cv=4)
    weights = 1 * ((ROWS < 2) | (ROWS >= 20))
    assert "column 'x'" in objection({"x": KINDS[kind](ROWS < 20), "w": weights}, missing="mean", weights="w")


@pytest.mark.parametrize(("role", "odd"), [("weights", 2.0), ("weights", 0.0), ("offset", 0.5)])
def test_weights_and_offsets_are_columns_too(role, odd):
    assert f"their {role.rstrip('s')}" in objection({"x": np.where(ROWS < 4, odd, 1.0)}, **{role: "x"})
    assert not objection({"x": np.where(ROWS < 5, odd, 1.0)}, **{role: "x"})


def test_rare_words_are_declined_with_advice(tmp_path):
    lines = [f"{y} 1:{age}" + " 7:0.3" * (row == 5) for row, age, y in zip(range(200), AGE, Y, strict=True)]
    (file := tmp_path / "words.svm").write_text("\n".join(lines))
    assert "column 'x7'" in (said := objection(file)) and "lower --min-level-rows, to 1" in said
    assert not objection(file, Policy(min_level_rows=1))


def test_what_sets_no_row_apart_is_taken():
    columns = {"same": 3.0, "twice": 2 * AGE, "one level": "a", "skewed": np.exp(NOISE), "w": 0.1}
    columns["ward"] = [None, *["east", "west"] * 99, "east"]
    assert not objection(columns | {"gap": np.where(ROWS == 3, np.nan, NOISE)}, missing="mean", weights="w", cv=4)


@pytest.mark.parametrize("column", ["y", "x"])
def test_a_cell_that_the_variance_would_give_away_is_declined(column):
    assert "nearly all the variance" in objection({column: np.where(ROWS == 9, 1000.0, NOISE)})
    assert not objection({column: np.where(ROWS == 9, 30.0, NOISE)})


def test_an_offset_cannot_weigh_one_row_above_all():
    counts = {"y": ROWS % 4, "years": np.log(1 + ROWS % 7)}
    assert "exposures" in objection(counts, loss="poisson", offset="age")
    assert not objection(counts, loss="poisson", offset="years")


@pytest.mark.parametrize(("level", "taken"), [(0.5, True), (0.975, True), (0.025, True), (0.98, False), (1e-4, False)])
def test_a_quantile_needs_rows_beyond_it(level, taken):
    assert ("beyond the quantile" not in objection({}, loss=f"quantile:{level}")) == taken


def test_a_quantile_needs_them_in_each_level_and_each_fit():
    assert "column 'x'" in objection({"x": np.where(ROWS < 12, "a", "b")}, loss="quantile:0.9")
    assert "beyond the quantile" in objection({}, loss="quantile:0.975", cv=2)


def test_a_combination_of_columns_cannot_pick_out_a_row():
    dummies = {"west": 1 * (ROWS >= 100), "east": 1 * ((ROWS > 0) & (ROWS < 100))}  # row 0 is neither
    assert "combination" in objection(dummies)
    assert "combination" in objection({"later": AGE + (ROWS == 4)})


@pytest.mark.parametrize("columns", [30, 300])
def test_rows_must_outnumber_columns(columns):
    X = np.random.default_rng(0).normal(size=(2 * columns, columns))
    assert "outnumber" in objection((X[:columns], X[:columns, 0]))
    assert not objection((X, X[:, 0]))
    assert "in one of 2 folds" in objection((X, X[:, 0]), cv=2)


@pytest.mark.parametrize("method", ["eclk", "ec-lsvrg", "econtrol-da"])
def test_a_batch_must_hide_each_row(method):
    def said(batch=16, **columns):
        return objection({"w": 1.0} | columns, weights="w", method=method, method_options={"batch": batch})

    assert not said() and not said(w=1 * (ROWS % 5 > 0)) and not said(x=ROWS % 2)
    for columns in {"w": 1 * (ROWS % 10 == 0)}, {"w": np.where(ROWS < 12, 1e3, 1.0)}, {"x": 1 * (ROWS < 20)}:
        assert "larger batch" in said(**columns)
        assert not said(0, **columns)


def test_the_papers_rule_is_declined_for_sending_the_longest_row():
    job = {"method": "eclk", "method_options": {"rule": "paper"}, "l2": 0.1}
    assert "longest row" in objection({}, **job)
    assert not objection({}, Policy(min_batch=1), **job)


def kish(weights):
    return weights.sum() ** 2 / (weights**2).sum() if weights.any() else np.inf


@settings(max_examples=150)
@given(SEEDS, st.booleans(), st.booleans())
def test_the_profile_agrees_with_trying_every_value_and_row(seed, is_sparse, is_weighted):
    draw = np.random.default_rng(seed)
    X = np.where(draw.random((30, 6)) < draw.random(6) ** 2, draw.integers(-2, 3, (30, 6)), draw.integers(-1, 2, 6))
    weights = draw.exponential(size=30) * (draw.random(30) < 0.8) if is_weighted else np.full(30, 0.3)
    found = profile(sparse.csr_array(1.0 * X) if is_sparse else 1.0 * X, weights)
    for column, apart, dominance in zip(X.T, found.apart, found.dominance, strict=True):
        x, w = column[weights > 0], weights[weights > 0]
        sizes = {value: kish(w[x != value]) for value in set(x)}
        assert apart >= min(sizes.values()) - 1e-6
        for value, size in sizes.items():
            if value in (x.min(), x.max()) or w[x == value].sum() > 0.501 * w.sum():
                assert apart <= size + 1e-6
        if len(sizes) > 1:
            squares = [np.cov(x, aweights=v, ddof=0) * v.sum() for v in (w, *(w * (1 - np.eye(len(w)))))]
            share = 1 - min(squares[1:]) / squares[0]
            assert dominance <= share + 1e-9 and (share < 0.9 or dominance == pytest.approx(share))


@given(SEEDS, st.booleans())
def test_the_largest_leverage_is_that_of_statsmodels(seed, is_sparse):
    draw = np.random.default_rng(seed)
    X, weights = draw.normal(size=(25, 4)) * [1, 1e4, 1e-3, 1] + [0, 0, 5, 0], draw.exponential(size=25)
    design = np.column_stack([X, np.ones(25)]) * np.sqrt(weights)[:, None]
    expected = OLS(np.ones(25), design).fit().get_influence().hat_matrix_diag.max()
    X = sparse.csr_array(X) if is_sparse else X
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disclosure, "BLOCK_ENTRIES", 30)
        assert leverages(X, weights, np.arange(4), profile(X, weights)).max() == pytest.approx(expected)
