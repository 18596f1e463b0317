from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight

import thinwire
from thinwire.results.records import Validation
from thinwire.runtime.job import open_job
from thinwire.selection.folds import make_folds

X, Y = make_classification(300, 6, weights=[0.7], flip_y=0.1, random_state=0)
SITE = np.repeat([0, 1, 2], [60, 100, 140])
X = X * (1 + SITE[:, None]) + SITE[:, None]  # pooled moments then differ from those of any two sites
DATA = [(X[site == SITE], Y[site == SITE]) for site in range(3)]


@pytest.mark.parametrize("metric", ["loss", "auc"])
def test_nothing_of_a_site_that_is_left_out_reaches_its_fit(metric):
    given = {"standardize": True, "class_weight": "balanced", "l1_ratio": 0, "alphas": [1, 0.03], "tol": 1e-11}
    found = thinwire.path([(X[:0], Y[:0]), *DATA], loss="logistic", cv="sites", metric=metric, **given).validation
    assert found.folds == ["node 1", "node 2", "node 3"]
    np.testing.assert_allclose(found.weights, [60, 100, 140])
    for (site, place), score in np.ndenumerate(found.scores):
        C = 1 / (given["alphas"][place] * np.sum(site != SITE))
        peer = make_pipeline(StandardScaler(), LogisticRegression(C=C, class_weight="balanced", tol=1e-12))
        balance = compute_sample_weight("balanced", Y[site != SITE])
        chances = peer.fit(X[site != SITE], Y[site != SITE], standardscaler__sample_weight=balance).predict_proba(
            DATA[site][0]
        )[:, 1]
        expected = (log_loss if metric == "loss" else roc_auc_score)(DATA[site][1], chances)
        assert score == pytest.approx(expected, abs=1e-5 if metric == "loss" else 3e-3)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.integers(2, 7), st.integers(0, 99))
def test_folds_are_even_and_stratified(sizes, count, seed):
    rng = np.random.default_rng(seed)
    data = [(np.ones((size, 1)), np.arange(size) % 3 == 0, rng.random(size) < 0.9) for size in [30, *sizes]]
    with open_job(data, thinwire.Settings(loss="logistic", seed=seed)) as job:
        folds = list(make_folds(job, count))
    held = []
    for node, (_, y, weighty) in enumerate(data):
        tests = np.array([fold.test[node] for fold in folds])
        assert (tests.sum(axis=0) == 1).all()
        assert (tests != [fold.train[node] for fold in folds]).all()
        assert np.ptp((tests & y & weighty).sum(axis=1)) <= 1
        held.append((tests & weighty).sum(axis=1))
    assert np.ptp(np.sum(held, axis=0)) <= 1


def test_the_chosen_model_is_the_fit_to_all_rows_at_the_best_strength():
    best, simple = (thinwire.path(DATA, loss="logistic", alphas=12, cv=4, rule=rule) for rule in ("best", "1se"))
    assert best.chosen == best.validation.mean.argmin()
    assert 0 < simple.chosen < best.chosen
    assert best.objective == pytest.approx(thinwire.fit(DATA, loss="logistic", l1=best.alpha).objective, rel=2e-6)
    np.testing.assert_array_equal(best.coef, best.coefs[best.chosen])


def test_folds_count_by_weight_and_only_where_they_have_a_score():
    scores = np.array([[0.5, 0.9, 0.8], [0.7, 0.7, 0.9], [np.nan] * 3])
    found = Validation("auc", True, ["a", "b", "c"], scores, np.array([1.0, 3.0, 5.0]))
    np.testing.assert_allclose(found.mean, [0.65, 0.75, 0.875])
    np.testing.assert_allclose(found.standard_error[0], np.sqrt((0.15**2 + 3 * 0.05**2) / 4))
    assert found.choose("best") == 2


def test_a_single_node_cannot_be_left_out():
    with pytest.raises(thinwire.InputError, match="nodes with rows, not 1"):
        thinwire.path((X, Y), cv="sites")


def test_a_fold_that_would_train_on_one_class_is_named():
    with pytest.raises(thinwire.InputError, match="without node 0, the rows are all of one class"):
        thinwire.path([(X[label == Y], Y[label == Y]) for label in (0, 1)], loss="logistic", cv="sites")


def test_the_settings_are_plain_values():
    plan = thinwire.PathSettings(alphas=np.array([0.1, 1, 0.1]), cv="sites")
    assert asdict(plan)["alphas"] == (1.0, 0.1)
    assert thinwire.PathSettings(**asdict(plan) | {"alphas": [1, 0.1]}) == plan
