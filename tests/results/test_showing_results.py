"""Results as text, as HTML and as DataFrames."""

import re
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from typer.testing import CliRunner

import thinwire
from thinwire.cli import app

ODD = "<script>$a$ & \x1b[2J"
LOGISTIC = {"target": "sick", "loss": "logistic"}


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(size=200), ODD: rng.normal(size=200)})
    return table.assign(sick=1 * (table.age + rng.logistic(size=200) > 0))


def test_a_result_prints_as_the_commands_summary(rows, tmp_path):
    rows.to_csv(file := tmp_path / "rows.csv", index=False)
    printed = (
        CliRunner().invoke(app, ["fit", str(file), "--target", "sick", "--loss", "logistic", "--inference"]).stdout
    )
    result = thinwire.fit(file, inference=True, **LOGISTIC)
    assert str(result) == repr(result) and "odds ratio" in printed
    assert re.sub(r"[\d.]+ s\n", "", printed) == re.sub(r"[\d.]+ s\n", "", f"{result}\n")


@pytest.mark.parametrize("kind", ["fit", "inference", "path", "metrics", "solution"])
def test_html_holds_the_words_of_the_text_and_no_markup_of_the_users(rows, tmp_path, kind):
    files = [tmp_path / "<b>.csv", tmp_path / "other.csv"]
    for at, file in enumerate(files):
        rows[at::2].to_csv(file, index=False)
    bowl = thinwire.LocalFunction(lambda x: np.sum((x - 1) ** 2) + 1, lambda x: 2 * (x - 1))
    shown = {
        "fit": lambda: thinwire.fit(files, metrics=True, **LOGISTIC),
        "inference": lambda: thinwire.fit(files, inference=True, **LOGISTIC),
        "path": lambda: thinwire.path(files, alphas=3, cv="sites", **LOGISTIC),
        "metrics": lambda: thinwire.evaluate(thinwire.fit(files, **LOGISTIC), files),
        "solution": lambda: thinwire.minimize([bowl], np.zeros((40, 2))),
    }[kind]()
    page = ElementTree.fromstring(shown._repr_html_())
    assert (
        {"table", "td"}
        <= {part.tag for part in page.iter()}
        <= {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
    )
    assert " ".join(page.itertext()).split() == str(shown).split() and "\x1b" not in str(shown)
    assert ("<b>.csv" in str(shown)) == (kind != "solution")


def test_the_frame_of_an_inference_is_that_of_statsmodels(rows):
    frame = thinwire.fit(rows, inference=True, tol=1e-12, **LOGISTIC).to_frame()
    peer = sm.Logit(rows.sick, sm.add_constant(rows[["age", ODD]])).fit(disp=False)
    expected = np.column_stack([peer.params, peer.bse, peer.tvalues, peer.pvalues, peer.conf_int()])
    assert list(frame.index) == ["(intercept)", "age", ODD]
    assert list(frame)[:6] == ["coefficient", "standard_error", "statistic", "p_value", "lower", "upper"]
    np.testing.assert_allclose(frame, np.column_stack([expected, np.exp(expected[:, [0, 4, 5]])]), rtol=1e-3)


def test_several_classes_are_indexed_by_class_and_term(rows):
    rows = rows.assign(sick=np.resize(["a", "b", "c"], len(rows)))
    result = thinwire.fit(rows, l2=0.1, **LOGISTIC)
    assert result.to_frame().coefficient["c", "age"] == result.coef[2, 0]
    result = thinwire.fit(rows, inference=True, **LOGISTIC)
    assert result.to_frame().coefficient["c", "age"] == pytest.approx(result.coef[2, 0] - result.coef[0, 0])


def test_a_term_without_an_estimate_is_nan(rows):
    with pytest.warns(thinwire.DataWarning, match="not identified"):
        frame = thinwire.fit(rows.assign(months=12 * rows.age), **LOGISTIC).to_frame()
    assert frame.coefficient.isna().to_dict() == {"(intercept)": False, "age": True, ODD: False, "months": True}


def test_frames_of_a_path_of_metrics_and_of_a_solution(rows):
    result = thinwire.path([rows[:90], rows[90:]], alphas=4, cv=2, metrics=True, **LOGISTIC)
    assert result.path_frame().score.idxmin() == result.alpha and list(result.path_frame().index) == list(result.alphas)
    assert list(result.to_frame().coefficient) == [result.intercept, *result.coef]
    assert result.metrics.to_frame().weight.to_dict() == {"node 0": 90, "node 1": 110, "(pooled)": 200}
    bowl = thinwire.LocalFunction(lambda x: np.sum((x - [1, 2]) ** 2) + 1, lambda x: 2 * (x - [1, 2]))
    assert list(thinwire.minimize([bowl], [0, 0]).to_frame().coefficient) == pytest.approx([1, 2], abs=1e-2)


def test_a_summary_does_not_import_pandas(monkeypatch):
    result = thinwire.fit((np.eye(3), np.arange(3.0)), l2=0.1)
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert "x2" in str(result) and "x2" in result._repr_html_()


def test_a_result_scores_as_its_model_does():
    result = thinwire.fit((np.eye(3), np.arange(3.0)), l2=0.1)
    assert result.decision_function(np.eye(3)) == pytest.approx(result.coef + result.intercept)
