"""A fit from an earlier model reaches the same optimum, in fewer rounds."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from oracle import make_rows, shards

import thinwire
from thinwire.runtime.start import starting_lines

CUTS = (0.25, 0.5, 0.75)


def first_objective(result):
    return result.history[0]["objective"]


@pytest.mark.parametrize(("prefer", "share"), [(None, 0.5), ("bytes", 0.85)])
def test_a_tenth_more_rows(prefer, share, tmp_path):
    X, y = make_rows("logistic", rows=8000, width=90)
    settings = {"loss": "logistic", "l2": 1e-4, "prefer": prefer}
    thinwire.fit((X[:7200], y[:7200]), **settings).save(saved := tmp_path / "yesterday.json")
    cold, warm = (thinwire.fit(shards(X, y, cuts=CUTS), start=start, **settings) for start in (None, saved))
    assert warm.converged and warm.objective == pytest.approx(cold.objective, rel=1e-6)
    assert warm.rounds <= share * cold.rounds


@pytest.mark.parametrize("loss", ["squared", "poisson", "multinomial", "huber:0.8", "hinge"])
@pytest.mark.parametrize("keywords", [{"prefer": "bytes"}, {"standardize": True}, {"intercept": False}])
def test_from_the_optimum_the_first_point_is_optimal(loss, keywords):
    nodes, settings = shards(*make_rows(loss)), {"loss": loss, "l1": 0.01, "l2": 0.01, **keywords}
    cold = thinwire.fit(nodes, **settings)
    warm = thinwire.fit(nodes, start=cold, **settings)
    assert warm.converged and first_objective(warm) == pytest.approx(cold.objective, rel=1e-5)


def test_features_go_by_name_and_classes_by_label():
    X, y = make_rows("logistic", width=3)
    table = pd.DataFrame(X, columns=["a", "b", "c"]).assign(y=np.where(y > 0, "yes", "no"), g=["u", "v"] * 120)
    settings = {"target": "y", "loss": "logistic", "l2": 0.01}
    earlier = thinwire.fit(table.drop(columns="b"), **settings)
    changed = table.assign(g=["t", "u", "v"] * 80)[["g", "y", "c", "b"]]
    now = thinwire.fit(changed, levels={"y": ["yes", "no"]}, **settings).model
    known = dict(zip(earlier.features, earlier.coef, strict=True))
    expected = [-known.get(name, 0) for name in now.schema.features] + [-earlier.intercept]
    assert starting_lines(earlier, now.loss, now.schema).ravel().tolist() == expected
    with pytest.warns(thinwire.DataWarning, match="none of these features"):
        assert thinwire.fit((X, y), loss="logistic", l2=0.01, start=earlier).converged
    with pytest.raises(thinwire.InputError, match="logistic loss, not the squared"):
        thinwire.fit((X, y), start=earlier)
    with pytest.raises(thinwire.InputError, match="not a ndarray"):
        thinwire.fit((X, y), start=earlier.coef)


@pytest.mark.parametrize("prefer", [None, "bytes"])
@pytest.mark.parametrize("factor", [-30, 1e4])
def test_a_start_in_other_units_does_no_harm(prefer, factor):
    nodes, settings = shards(*make_rows("poisson")), {"loss": "poisson", "l2": 0.01, "prefer": prefer}
    cold = thinwire.fit(nodes, **settings)
    warm = thinwire.fit(nodes, start=replace(cold.model, coef=factor * cold.coef), **settings)
    assert warm.converged and warm.objective == pytest.approx(cold.objective, rel=1e-6)


@pytest.mark.parametrize("kind", [thinwire.LogisticRegression, thinwire.LinearSVC, thinwire.Lasso])
def test_estimators(kind):
    X, y = make_rows("multinomial", rows=3000, width=70)
    cold, warm = kind(nodes=3).fit(X, y), kind(nodes=3, warm_start=True).fit(X[:2700], y[:2700]).fit(X, y)
    assert warm.converged_ and warm.n_rounds_ < cold.n_rounds_
    assert [each.objective for each in warm.results_] == pytest.approx([each.objective for each in cold.results_])
    assert kind(nodes=3).fit(X[:2700], y[:2700]).fit(X, y).n_rounds_ == cold.n_rounds_
    assert warm.fit(X[:, :5], y > 0).converged_
