import json

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import enet_path

import thinwire


def problem(loss="squared", seed=0, rows=150, columns=6):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) * rng.uniform(0.5, 3, columns) + rng.normal(size=columns)
    z = (X[:, :3] - X[:, :3].mean(axis=0)) @ [0.4, -0.3, 0.2]
    noisy = z + rng.normal(size=rows)
    targets = {"poisson": rng.poisson(np.exp(z)), "multinomial": np.digitize(noisy, [-0.5, 0.5])}
    return X, targets.get(loss, noisy > 0 if loss in ("logistic", "hinge", "squared-hinge") else noisy)


def shards(*arrays, cuts=(20, 90)):
    return list(zip(*(np.split(array, cuts) for array in arrays), strict=True))


@pytest.mark.parametrize("l1_ratio", [1.0, 0.3])
def test_the_grid_and_the_models_are_those_of_scikit_learn(l1_ratio):
    X, y = problem()
    found = thinwire.path(shards(X, y), l1_ratio=l1_ratio, alphas=20, tol=1e-10)
    alphas, coefs, _ = enet_path(X - X.mean(axis=0), y - y.mean(), l1_ratio=l1_ratio, alphas=20, tol=1e-13)
    np.testing.assert_allclose(found.alphas, alphas, rtol=1e-10)
    np.testing.assert_allclose(found.coefs, coefs.T, atol=2e-5)
    assert found.converged
    assert all(step["gap"] <= 1e-10 for step in found.steps)
    assert found.chosen == 19
    np.testing.assert_array_equal(found.model_at(-1).predict(X), found.predict(X))


SHAPES = {
    "plain": {},
    "free columns": {"l1_weights": [0, 1, 2, 1, 0, 1]},
    "elastic net with free columns": {"l1_weights": [0, 1, 2, 1, 0, 1], "l1_ratio": 0.2},
    "standardised": {"standardize": True},
    "signs": {"lower": [-np.inf, 0, 0, 0, 0, 0], "upper": [0, *[np.inf] * 5]},
    "groups": {"group": True, "groups": [0, 0, 1, 1, 1, -1]},
    "no intercept": {"intercept": False},
}


@pytest.mark.parametrize(
    ("loss", "shape"),
    [("logistic", shape) for shape in SHAPES]
    + [(loss, "free columns") for loss in ("squared", "poisson", "multinomial", "huber:0.5", "quantile:0.3")]
    + [("multinomial", "groups"), ("squared-hinge", "plain")],
)
def test_the_largest_strength_is_where_the_first_column_enters(loss, shape):
    X, y = problem(loss)
    rng = np.random.default_rng(1)
    data, given = shards(X, y, rng.uniform(0, 2, len(y)), 0.3 * rng.normal(size=len(y))), SHAPES[shape]
    first = thinwire.path(data, loss=loss, alphas=1, **given).alphas[0]
    around = thinwire.path(data, loss=loss, alphas=[1.01 * first, 0.98 * first], tol=1e-9, **given)
    held = (np.array(given.get("l1_weights", 1)) > 0) & (np.array(given.get("groups", [0] * 6)) >= 0)
    above, below = np.abs(around.coefs[..., held]).reshape(2, -1).max(axis=1)
    assert above == 0 < below


def test_the_largest_strength_of_a_non_smooth_loss_comes_from_its_multipliers():
    X, y = problem(rows=151)
    first = thinwire.path(shards(X, y), loss="quantile:0.3", alphas=1).alphas[0]
    slopes = np.where(y > np.sort(y)[45], -0.3, 0.7)
    slopes[np.argsort(y)[45]] -= slopes.sum()
    assert first == pytest.approx(np.abs(slopes @ X).max() / 151, rel=0.02)


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.lists(st.integers(0, 60), max_size=4), st.sampled_from([1e-4, 1.0, 1e4]))
def test_the_path_follows_the_targets_scale_and_not_the_split(seed, cuts, scale):
    X, y = problem(seed=seed, rows=60)
    whole = thinwire.path((sparse.csr_array(X), y), alphas=4, tol=1e-9)
    parts = thinwire.path(shards(X, scale * y, cuts=sorted(cuts)), alphas=4, tol=1e-9)
    np.testing.assert_allclose(parts.alphas / scale, whole.alphas, rtol=1e-8)
    np.testing.assert_allclose(parts.coefs / scale, whole.coefs, atol=1e-4)
    assert not parts.coefs[0].any()


def test_group_lasso_and_ridge_paths_reach_the_optimum():
    X, y = problem()
    w, b, alpha = cp.Variable(6), cp.Variable(), cp.Parameter(nonneg=True)
    groups = 2**0.5 * cp.norm(w[:2]) + 2 * cp.norm(w[2:])
    for penalty, shape in [
        (groups, {"group": True, "groups": [0, 0, 1, 1, 1, 1]}),
        (cp.sum_squares(w) / 2, {"l1_ratio": 0}),
    ]:
        found = thinwire.path(shards(X, y), alphas=6, **shape)
        reference = cp.Problem(cp.Minimize(cp.sum_squares(X @ w + b - y) / (2 * len(y)) + alpha * penalty))
        for step in found.steps:
            alpha.value = step["alpha"]
            assert step["objective"] == pytest.approx(reference.solve(cp.CLARABEL), rel=1.1e-6)
        assert np.abs(found.coefs[0]).max() < 0.05 * np.abs(found.coefs[-1]).max()


@pytest.mark.parametrize("given", [{"method": "eclk"}, {"method": "ds-admm"}, {"topology": "ring"}])
def test_other_methods_and_graphs_walk_the_same_path(given):
    data = shards(*problem())
    usual, other = (thinwire.path(data, alphas=4, eps=0.1, cv=2, **more) for more in ({}, given))
    assert other.converged
    np.testing.assert_allclose(other.coefs, usual.coefs, atol=2e-3)
    np.testing.assert_allclose(other.validation.scores, usual.validation.scores, rtol=2e-3)


def test_warm_starts_cost_a_fraction_of_cold_ones():
    data = shards(*problem("logistic", rows=600, columns=80), cuts=(200, 400))
    found = thinwire.path(data, loss="logistic")
    cold = [thinwire.fit(data, loss="logistic", l1=alpha).bytes_per_link for alpha in found.alphas[4::10]]
    assert found.bytes_per_link < 0.6 * 50 * np.mean(cold)
    assert sum(step["bytes_per_link"] for step in found.steps) <= found.bytes_per_link


@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_the_first_model_is_empty(seed):
    X = problem(seed=seed)[0]
    found = thinwire.path(shards(X, X[:, 0] > np.median(X[:, 0])), loss="logistic", alphas=1)
    assert found.converged
    assert not found.coef.any()


def test_a_ridge_path_spans_columns_of_any_scale():
    X, y = problem()
    data = shards(X * [1, 1, 1, 1, 1, 1e4], y)
    np.testing.assert_allclose(thinwire.path(data, l1_ratio=0, alphas=10).coef, thinwire.fit(data).coef, atol=0.01)


def test_free_columns_that_separate_the_classes_are_refused(monkeypatch):
    monkeypatch.setattr("thinwire.selection.grid.NULL_ROUNDS", 100)
    X = problem()[0]
    with pytest.raises(thinwire.InputError, match="separate the classes"):
        thinwire.path((X, X[:, 0] > X[:, 0].mean()), loss="logistic", l1_weights=[0, *[1] * 5])


def test_a_path_ends_at_a_fit_that_uses_up_the_methods_own_limit(monkeypatch):
    monkeypatch.setattr(thinwire.methods.Auto, "default_max_rounds", 3)
    with pytest.warns(thinwire.NotConvergedWarning):
        found = thinwire.path(shards(*problem()), alphas=[0.1, 0.01, 0.001], cv=2, prefer="bytes")
    assert found.alphas.tolist() == [0.1]
    assert found.validation.scores.shape == (2, 1)


def test_a_constant_target_gives_empty_models():
    found = thinwire.path(shards(problem()[0], np.full(150, 3.0)), alphas=3)
    assert found.converged
    assert not found.coefs.any()
    np.testing.assert_allclose(found.intercepts, 3)


def test_a_fit_that_stops_short_marks_the_path():
    with pytest.warns(thinwire.NotConvergedWarning, match="round limit"):
        found = thinwire.path(shards(*problem("poisson")), loss="poisson", alphas=5, max_rounds=2)
    assert not found.converged
    assert max(step["rounds"] for step in found.steps) == 2
    json.dumps(found.to_json(), allow_nan=False)


@pytest.mark.parametrize("cv", [None, 3])
def test_a_callback_ends_the_whole_path(cv):
    def stop(run, progress):
        return run.network.ledger.rounds > 40

    found = thinwire.path(shards(*problem()), cv=cv, callback=stop, prefer="bytes")
    assert (found.converged, found.stopped_by, found.validation) == (False, "callback", None)
    assert len(found.alphas) == len(found.coefs) == len(found.steps) == found.chosen + 1 < 50


def test_a_checkpoint_resumes_a_path_to_the_same_result(tmp_path):
    data, given = shards(*problem("logistic")), {"loss": "logistic", "alphas": 8, "cv": 2, "l1_weights": [0, *[1] * 5]}
    whole = thinwire.path(data, **given)

    def stop(run, progress):
        return run.network.ledger.rounds > 0.8 * whole.rounds

    assert not thinwire.path(data, **given, checkpoint=tmp_path, callback=stop).converged
    resumed = thinwire.path(data, **given, checkpoint=tmp_path)
    assert resumed.resumed_from_round > 0.7 * whole.rounds
    np.testing.assert_array_equal(resumed.coefs, whole.coefs)
    np.testing.assert_array_equal(resumed.validation.scores, whole.validation.scores)
    assert (resumed.rounds, resumed.bytes_total) == (whole.rounds, whole.bytes_total)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"l1": 0.1}, "sets the penalty itself"),
        ({"alphas": 0}, "from 1 to"),
        ({"alphas": 10**9}, "from 1 to"),
        ({"alphas": 0.5}, "list of positive"),
        ({"alphas": [1, -1]}, "list of positive"),
        ({"eps": 2}, "eps"),
        ({"l1_ratio": 1.5}, "l1_ratio"),
        ({"group": True, "l1_ratio": 0}, "l1_ratio above 0"),
        ({"groups": [0] * 6}, "group lasso path"),
        ({"l1_weights": [0] * 6}, "a column to penalise"),
        ({"cv": 1}, "number of folds"),
        ({"cv": 200}, "at least 200 rows"),
        ({"cv": "sites", "site_intercepts": True}, "no intercept of its own"),
        ({"cv": 3, "metric": "auc"}, "loss, mse"),
        ({"rule": "worst"}, "best or 1se"),
        ({"inference": True}, "no penalty"),
        ({"folds": 3}, "unknown setting"),
    ],
)
def test_bad_settings_are_named(given, message):
    with pytest.raises(thinwire.InputError, match=message):
        thinwire.path(shards(*problem()), **given)
