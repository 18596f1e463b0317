"""Estimates, errors and statistics beside those that R gave. `r/answers.R` holds its calls."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import thinwire

FOLDER = Path(__file__).with_name("r")
ROWS, ANSWERS = pd.read_csv(FOLDER / "rows.csv"), json.loads((FOLDER / "answers.json").read_text())
LATE, PRECISIONS = "Surv(entry, time, dead) ~ age + arm", {"weights": "w", "weight_kind": "precision"}
MODELS = {
    "cox at one site": ("cox", LATE, {"weights": "w", "weight_kind": "frequency"}),
    "cox with strata": ("cox", "Surv(time, dead) ~ age + arm + strata(ward)", {}),
    "cox with sampling weights": ("cox", LATE, {"weights": "w", "weight_kind": "sampling"}),
    "cox with clusters": ("cox", "Surv(time, dead) ~ age + offset(ward)", {"cluster": "family"}),
    "negative binomial": ("negative-binomial", "visits ~ age + arm", {}),
    "negative binomial with clusters": ("negative-binomial", "visits ~ age + arm", {"cluster": "family"}),
    "poisson": ("poisson", "visits ~ age + arm", {}),
    "gamma": ("gamma", "cost ~ age + arm", {}),
    "gamma with robust errors": ("gamma", "cost ~ age + arm", {"inference": "robust"}),
    "gamma with weights": ("gamma", "cost ~ age + arm", PRECISIONS),
    "tweedie": ("tweedie:1.4", "claim ~ age + arm", {}),
    "binomial": ("binomial", "share ~ age + arm", {"weights": "w"}),
    "binomial with clusters": ("binomial", "share ~ age + arm", {"weights": "w", "cluster": "family"}),
    "squared with weights": ("squared", "cost ~ age + arm", PRECISIONS),
}


def by_site(rows):
    return [own.drop(columns="site") for _, own in rows.groupby("site")]


@pytest.mark.parametrize("way", [{}, {"prefer": "bytes"}, {"masked": True}], ids=["newton", "quasi-newton", "masked"])
@pytest.mark.parametrize("name", ANSWERS)
def test_every_figure_is_that_of_r(name, way):
    (loss, formula, given), peer = MODELS[name], ANSWERS[name]
    nodes = [ROWS, ROWS[:0], ROWS[:0]] if "one site" in name else by_site(ROWS)
    result = thinwire.fit(nodes, loss=loss, formula=formula, **{"inference": True} | given | way)
    found, covariance = result.inference, np.atleast_2d(peer["covariance"])
    errors = np.sqrt(covariance.diagonal())
    assert result.stopped_by == "duality gap"
    assert np.abs((found.estimate - peer["estimate"]) / errors).max() < 0.01
    assert np.abs((found.covariance - covariance) / np.outer(errors, errors)).max() < 0.01
    if "sampling" in name:
        assert found.aic is None and found.proportional_hazards is None
    else:
        assert found.aic == (peer["aic"] and pytest.approx(peer["aic"], abs=0.01))
    if loss != "cox":
        for key in ("deviance", "null_deviance", "dispersion"):
            assert getattr(found, key) == pytest.approx(peer[key], rel=2e-3), key
        assert result.theta == (peer["theta"] and pytest.approx(peer["theta"], rel=1e-3))
        return
    assert found.concordance == pytest.approx(peer["concordance"], abs=2e-3)
    if "sampling" not in name:
        assert found.null_deviance - found.deviance == pytest.approx(peer["likelihood_ratio"], abs=0.01)
    if peer["tests"]:
        tests = found.proportional_hazards
        assert {term: test.degrees_of_freedom for term, test in tests.items()} == {"age": 1, "arm": 2, "(all)": 3}
        assert [test.statistic for test in tests.values()] == pytest.approx(peer["tests"], rel=0.01)


@pytest.mark.parametrize(("name", "most"), [("cox with strata", 4), ("gamma", 5), ("negative binomial", 7)])
def test_inference_adds_no_rounds_to_newtons(name, most):
    loss, formula, _ = MODELS[name]
    assert thinwire.fit(by_site(ROWS), loss=loss, formula=formula, inference=True).rounds <= most


def test_real_studies_match_r(shared_data):
    for name, peer in json.loads((shared_data / "studies" / "answers.json").read_text()).items():
        result = thinwire.fit(by_site(pd.read_csv(shared_data / "studies" / peer["file"])), **peer["settings"])
        found = result.inference
        assert result.counts.used == peer["rows"] and result.rounds <= 6 + ("theta" in peer), name
        assert np.abs((found.estimate - peer["estimate"]) / peer["standard_error"]).max() < 0.01, name
        assert found.standard_error == pytest.approx(peer["standard_error"], rel=0.01), name
        assert found.aic == pytest.approx(peer["aic"], abs=0.01), name
