import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import sparse
from sklearn import metrics

import thinwire

RNG = np.random.default_rng(0)
ROWS = 400
X = RNG.normal(size=(ROWS, 3)) * [1, 100, 0.01] + [0, 1000, 1]
Z = (X - X.mean(axis=0)) / X.std(axis=0) @ [0.6, -0.4, 0.1]
TARGETS = {
    "squared": 1e6 + Z + RNG.normal(size=ROWS) * (1 + np.abs(Z)),
    "logistic": (Z + RNG.logistic(size=ROWS) > 0.5).astype(int),
    "poisson": RNG.poisson(np.exp(Z)),
    "multinomial": np.digitize(Z + RNG.logistic(size=ROWS), [-1, 1]),
}
COUNTS, PRECISIONS, OFFSET = RNG.integers(0, 4, ROWS), RNG.uniform(0.1, 1, ROWS), RNG.normal(size=ROWS) / 3
PARTS = [slice(0, 50), slice(50, 50), slice(50, 220), slice(220, ROWS)]
FAMILIES = {"logistic": sm.families.Binomial(), "poisson": sm.families.Poisson()}


def shards(*arrays):
    return [tuple(None if array is None else array[part] for array in arrays) for part in PARTS]


def expected_metrics(loss, model, X, y, weights):
    on = {"sample_weight": weights}
    if loss in ("squared", "poisson"):
        guess = model.predict(X)
        return {
            "loss": metrics.mean_tweedie_deviance(y, guess, power=int(loss == "poisson"), **on) / 2,
            "mse": metrics.mean_squared_error(y, guess, **on),
            "rmse": metrics.root_mean_squared_error(y, guess, **on),
            "mae": metrics.mean_absolute_error(y, guess, **on),
            "r2": metrics.r2_score(y, guess, **on),
        }
    chances = model.predict_proba(X)
    return {
        "loss": metrics.log_loss(y, chances, **on),
        "accuracy": metrics.accuracy_score(y, model.predict(X), **on),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, model.predict(X), **on),
        "brier": np.average(((chances - np.eye(chances.shape[1])[y]) ** 2).sum(axis=1), weights=weights)
        / (1 + (loss == "logistic")),
        **({"auc": metrics.roc_auc_score(y, chances[:, 1], **on)} if loss == "logistic" else {}),
    }


@pytest.mark.parametrize("loss", TARGETS)
def test_metrics_match_scikit_learn_at_each_site_and_pooled(loss, tmp_path):
    y, balance = TARGETS[loss], "balanced" if loss == "logistic" else None
    result = thinwire.fit(shards(X, y, PRECISIONS), loss=loss, l2=0.01, class_weight=balance, metrics=True)
    assert list(result.metrics.sites) == ["node 0", "node 2", "node 3"]
    places = {"node 0": PARTS[0], "node 3": PARTS[3], None: slice(None)}
    for name, part in places.items():
        found = dict(result.metrics.sites.get(name, result.metrics.pooled))
        expected = expected_metrics(loss, result.model, X[part], y[part], PRECISIONS[part])
        assert found.pop("auc", 0) == pytest.approx(expected.pop("auc", 0), abs=3e-3)
        assert found == pytest.approx({"weight": PRECISIONS[part].sum(), **expected}, rel=1e-7)
    result.save(tmp_path / "model.json")
    assert thinwire.evaluate(tmp_path / "model.json", shards(X, y, PRECISIONS)) == result.metrics


def test_non_smooth_losses_are_reported_unsmoothed():
    result = thinwire.fit(shards(X, Z + OFFSET), loss="quantile:0.2", l2=0.1, metrics=True)
    expected = metrics.mean_pinball_loss(Z + OFFSET, result.predict(X), alpha=0.2)
    assert result.metrics.pooled["loss"] == pytest.approx(expected)


def test_a_site_with_one_class_has_no_auc():
    y = TARGETS["logistic"]
    result = thinwire.fit([(X[y == label], y[y == label]) for label in (0, 1)], loss="logistic", metrics=True)
    stored = json.loads(json.dumps(result.to_json(), allow_nan=False))["metrics"]
    assert stored["sites"]["node 0"]["auc"] is None
    assert stored["pooled"]["auc"] == pytest.approx(
        metrics.roc_auc_score(y, result.model.decision_function(X)), abs=1e-3
    )


def test_evaluation_names_rows_without_a_known_label():
    result = thinwire.fit((X, TARGETS["logistic"]), loss="logistic")
    with pytest.raises(thinwire.InputError, match="a label that the model lacks"):
        thinwire.evaluate(result, (X, TARGETS["multinomial"]))
    with pytest.raises(thinwire.InputError, match="weight is negative"):
        thinwire.evaluate(result, (X, TARGETS["logistic"], -PRECISIONS))


@pytest.mark.parametrize("weight", [np.nan, -1.0])
def test_evaluation_never_ignores_a_column_of_weights(weight):
    table = pd.DataFrame({"x": Z, "y": OFFSET, "w": PRECISIONS})
    result, spoilt = thinwire.fit(table, target="y", weights="w"), table.assign(w=[weight, *PRECISIONS[1:]])
    with pytest.raises(thinwire.InputError, match="row 0: a weight is negative, missing"):
        thinwire.evaluate(result, spoilt)
    assert len(result.predict(spoilt)) == ROWS


def test_evaluation_leaves_out_the_rows_that_the_fit_dropped_for_their_weight():
    table = pd.DataFrame({"x": Z, "y": OFFSET, "w": [np.nan, *PRECISIONS[1:]]})
    result = thinwire.fit(table, target="y", weights="w", missing="drop", metrics=True)
    assert thinwire.evaluate(result, table).pooled == pytest.approx(result.metrics.pooled)


def test_a_quantity_written_as_true_and_false_is_evaluated_as_it_was_fitted(tmp_path):
    pd.DataFrame({"x": Z, "y": OFFSET > 0}).to_csv(file := tmp_path / "rows.csv", index=False)
    result = thinwire.fit(file, target="y", metrics=True)
    assert thinwire.evaluate(result, file).pooled == pytest.approx(result.metrics.pooled)


fit_finely = partial(thinwire.fit, tol=1e-10)  # by default, errors are those from before a last short step


def assert_matches(found, peer, level=0.95):
    np.testing.assert_allclose(found.estimate, peer.params, rtol=1e-4)
    np.testing.assert_allclose(found.standard_error, peer.bse, rtol=5e-4)  # the Hessian is from one step earlier
    np.testing.assert_allclose(found.p_value, peer.pvalues, rtol=1e-2, atol=1e-12)
    assert (np.abs(found.interval - np.asarray(peer.conf_int(1 - level))) < 1e-3 * np.asarray(peer.bse)[:, None]).all()


@pytest.mark.parametrize("errors", [True, "robust"])
@pytest.mark.parametrize("weights", [None, COUNTS, PRECISIONS], ids=["unweighted", "counts", "precisions"])
@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson"])
def test_inference_matches_statsmodels(loss, weights, errors):
    y, kind = TARGETS[loss], "HC0" if errors == "robust" else "nonrobust"
    meaning = {"weight_kind": "frequency" if weights is COUNTS else "precision", "confidence": 0.9}
    found = fit_finely(shards(X, y, weights, OFFSET), loss=loss, inference=errors, **meaning).inference
    rows = np.repeat(np.arange(ROWS), COUNTS if weights is COUNTS else 1)
    design, precisions = sm.add_constant(X[rows]), weights if weights is PRECISIONS else np.ones(len(rows))
    if loss == "squared":
        peer = sm.WLS((y - OFFSET)[rows], design, precisions).fit(cov_type=kind)
        assert found.ratio is None
    else:
        peer = sm.GLM(y[rows], design, FAMILIES[loss], OFFSET[rows], var_weights=precisions).fit(
            cov_type=kind, tol=1e-12
        )
        np.testing.assert_allclose(np.log(found.ratio_interval[1]), peer.conf_int(0.1)[1], rtol=1e-4)
    assert_matches(found, peer, 0.9)


@pytest.mark.parametrize("given", [{"inference": "robust"}, {"inference": True, "weight_kind": "sampling"}])
@pytest.mark.parametrize("factor", [1, 1000, 0.37])
def test_sampling_weights_give_the_sandwich_at_any_scale(given, factor):
    y, weights = TARGETS["logistic"], COUNTS + 1
    found = fit_finely(shards(X, y, factor * weights), loss="logistic", **given).inference
    assert (found.errors, found.weight_kind) == ("robust", "sampling")
    assert_matches(found, sm.GLM(y, sm.add_constant(X), FAMILIES["logistic"], var_weights=weights).fit(cov_type="HC0"))


@pytest.mark.parametrize("weights", [COUNTS, PRECISIONS])
def test_the_kind_of_a_weight_is_never_guessed(weights):
    with pytest.raises(thinwire.InputError, match="--weight-kind"):
        fit_finely(shards(X, Z, weights), inference=True)


@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.parametrize("code", [1e6, -1e30])
def test_the_auc_survives_outliers(code, count):
    y, spoilt = TARGETS["logistic"], X.copy()
    spoilt[:: ROWS // count, 0] = code
    result = thinwire.fit(shards(X, y), loss="logistic", l2=0.1)
    expected = metrics.roc_auc_score(y, result.model.decision_function(spoilt))
    assert thinwire.evaluate(result, shards(spoilt, y)).pooled["auc"] == pytest.approx(expected, abs=3e-3)


@pytest.mark.parametrize("given", [{"intercept": False}, {"standardize": True}, {"topology": "ring"}])
def test_inference_is_in_the_users_units_for_sparse_rows(given):
    thin, y = X * (COUNTS[:, None] != np.arange(3)), TARGETS["logistic"]
    found = fit_finely(shards(sparse.csr_array(thin), y), loss="logistic", inference=True, **given).inference
    assert_matches(found, sm.Logit(y, sm.add_constant(thin) if given.get("intercept", True) else thin).fit(disp=0))


@pytest.mark.parametrize("errors", [True, "robust"])
def test_several_classes_are_compared_with_the_first(errors):
    y = TARGETS["multinomial"]
    found = fit_finely(shards(X, y), loss="logistic", inference=errors).inference
    peer = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0, cov_type="HC0" if errors == "robust" else "nonrobust")
    np.testing.assert_allclose(found.estimate, peer.params.T, rtol=1e-3)
    np.testing.assert_allclose(found.standard_error, peer.bse.T, rtol=1e-5)


def test_only_collinear_columns_lose_their_standard_errors():
    y = TARGETS["squared"]
    with pytest.warns(thinwire.DataWarning, match="'x0', 'x3', 'x4': not identified"):
        found = fit_finely(shards(np.column_stack([X, 2 * X[:, 0], np.zeros(ROWS)]), y), inference=True).inference
    assert (np.isnan(found.estimate) == np.isnan(found.standard_error)).all()
    assert np.isnan(found.standard_error).tolist() == [False, True, False, False, True, True]
    np.testing.assert_allclose(
        found.standard_error[[0, 2, 3]], sm.OLS(y, sm.add_constant(X)).fit().bse[[0, 2, 3]], 1e-5
    )


def test_four_hospitals_give_the_pooled_odds_ratios(shared_data):
    files = sorted((shared_data / "heart").glob("*.csv"))
    given = {"target": "num", "positive": (1, 2, 3, 4), "missing": "mean", "categorical": ("cp",)}
    found = fit_finely(files, loss="logistic", site_intercepts=True, inference=True, **given).inference
    table = pd.concat([pd.read_csv(file, na_values="?").assign(site=str(file)) for file in files], ignore_index=True)
    y, table["cp"] = table.pop("num") > 0, table["cp"].astype(int)
    table = pd.get_dummies(table, columns=["cp", "site"], prefix_sep="=", drop_first=True, dtype=float)
    assert_matches(found, sm.Logit(y, sm.add_constant(table.fillna(table.mean())[found.terms[1:]])).fit(disp=0))
    assert found.ratio_name == "odds ratio"


@pytest.mark.parametrize(
    "given",
    [{"l2": 0.1}, {"nonnegative": True}, {"loss": "huber"}, {"loss": "logistic", "class_weight": "balanced"}],
)
def test_inference_is_refused_where_it_would_be_wrong(given):
    with pytest.raises(thinwire.InputError, match="standard errors"):
        fit_finely((X, TARGETS["logistic"]), inference=True, **given)


def test_inference_on_too_many_columns_is_refused_before_fitting():
    with pytest.raises(thinwire.InputError, match="2,000 coefficients"):
        fit_finely((sparse.eye_array(3000, format="csr"), np.arange(3000.0)), inference=True)
