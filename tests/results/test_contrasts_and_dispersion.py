"""Contrasts, joint tests, clusters and theta, against statsmodels and identities."""

import json

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import sparse
from test_against_r import ROWS, by_site

import thinwire


def fit(formula, rows=ROWS, **settings):
    return thinwire.fit(by_site(rows), formula=formula, **{"inference": True} | settings)


@pytest.mark.parametrize(("loss", "target"), [("squared", "cost"), ("poisson", "visits")])
def test_contrasts_and_joint_tests_are_those_of_statsmodels(loss, target):
    formula, is_exact = f"{target} ~ arm + age", loss == "squared"
    peer = smf.ols(formula, ROWS).fit() if is_exact else smf.glm(formula, ROWS, family=sm.families.Poisson()).fit()
    found, factors = fit(formula, loss=loss, tol=1e-10).inference, [[0, -1, 1, 0], [0, 0, 0, 10]]
    own, theirs = found.contrast({"arm=c": 1, "arm=b": -1}, factors[1]), peer.t_test(factors)
    assert own.terms == ["-1 arm=b +1 arm=c", "+10 age"] and "+10 age" in repr(own)
    assert own.estimate == pytest.approx(theirs.effect, rel=1e-5) and own.p_value == pytest.approx(theirs.pvalue, 1e-3)
    assert own.interval == pytest.approx(theirs.conf_int(), rel=1e-4)
    expected = peer.wald_test(np.eye(4)[1:3], use_f=is_exact, scalar=True).pvalue
    redundant = found.wald_test("arm=b", "arm=c", factors[0])
    for test in found.wald_test("arm"), found.joint_tests["arm"], redundant:
        assert test.degrees_of_freedom == 2 and test.p_value == pytest.approx(expected, rel=1e-3)


def test_a_term_of_a_multinomial_model_is_tested_in_all_classes():
    found = fit("arm ~ age + ward", loss="multinomial", tol=1e-10).inference
    peer = sm.MNLogit(ROWS.arm, sm.add_constant(ROWS[["age", "ward"]])).fit(disp=0)
    assert found.covariance == pytest.approx(peer.cov_params().to_numpy(), rel=1e-3, abs=1e-8)
    assert found.names[4] == "c against a: age" and found.aic == pytest.approx(peer.aic)
    assert found.wald_test("age").p_value == pytest.approx(peer.wald_test(np.eye(6)[[1, 4]], scalar=True).pvalue, 1e-3)


def test_a_term_without_an_estimate_spoils_only_the_contrasts_that_use_it():
    with pytest.warns(thinwire.DataWarning, match="not identified"):
        result = fit("cost ~ age + ward + I(2 * ward)")
    found = result.inference.contrast({"age": 1}, {"age": 1, "ward": 1})
    assert np.isnan(found.standard_error).tolist() == [False, True] == np.isnan(found.estimate).tolist()
    assert np.isnan(result.inference.wald_test("age", "ward").p_value)
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["inference"]["covariance"][2][2] is None


@pytest.mark.parametrize("wrong", [{"agee": 1}, [1, 2, 3], {"age": 0}, {"age": np.nan}, "age"])
def test_a_wrong_contrast_is_refused(wrong):
    with pytest.raises(thinwire.InputError, match=r"combination|no coefficient 'agee'"):
        fit("cost ~ age").inference.contrast(wrong)


@pytest.mark.parametrize(("loss", "formula"), [("multinomial", "arm ~ age"), ("poisson", "visits ~ age + C(family)")])
def test_clusters_of_one_row_give_robust_errors(loss, formula):
    rows = ROWS.assign(unit=range(150), visits=ROWS.visits + 1, family=np.arange(150) % 50)  # so many levels are sparse
    clustered, robust = fit(formula, rows, loss=loss, cluster="unit"), fit(formula, rows, loss=loss, inference="robust")
    assert (clustered.inference.errors, clustered.inference.clusters) == ("clustered", 150)
    assert clustered.inference.covariance == pytest.approx(robust.inference.covariance * 150 / 149, rel=1e-6, abs=1e-12)


def test_a_test_of_more_coefficients_than_clusters_is_undefined():
    result = fit("cost ~ age + arm", cluster="ward", rows=ROWS.assign(site=0))
    assert np.isnan(result.inference.wald_test("arm").statistic) and "so few clusters" in repr(result)


@pytest.mark.parametrize("loss", ["squared", "poisson", "negative-binomial", "gamma"])
def test_frequency_weights_give_the_statistics_of_repeated_rows(loss):
    settings = {"formula": "cost ~ age", "loss": loss, "tol": 1e-10}
    weighted = fit(weights="w", weight_kind="frequency", **settings).inference
    repeated = fit(rows=ROWS.loc[ROWS.index.repeat(ROWS.w)], **settings).inference
    for name in ("aic", "deviance", "dispersion", "residual_degrees_of_freedom", "covariance"):
        assert getattr(weighted, name) == pytest.approx(getattr(repeated, name), rel=1e-3), name


def test_the_summary_warns_of_overdispersed_counts():
    assert "use robust errors or the negative-binomial loss" in repr(fit("visits ~ age", loss="poisson"))
    assert "too small" not in repr(fit("visits ~ age", loss="negative-binomial"))


@pytest.mark.parametrize("theta", [0.05, 3, 200])
def test_theta_maximises_the_likelihood_and_is_saved(theta, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 2))
    y = rng.poisson(rng.gamma(theta, np.exp(4 + X[:, 0] / 2) / theta))
    result = thinwire.fit((sparse.csr_array(X), y), loss="negative-binomial", nodes=3)
    peer = sm.NegativeBinomial(y, sm.add_constant(X)).fit([4, 0.5, 0, 1 / theta], method="newton", disp=0)
    assert result.theta == pytest.approx(1 / peer.params[-1], rel=1e-3) and result.rounds <= 10
    result.save(tmp_path / "model.json")
    assert thinwire.Model.load(tmp_path / "model.json").loss.theta == result.theta == result.to_json()["theta"]


def test_counts_without_excess_variance_give_the_poisson_fit_and_a_warning():
    rows = ROWS.assign(visits=np.random.default_rng(0).binomial(6, 0.5, 150))
    with pytest.warns(thinwire.DataWarning, match="no more than Poisson's"):
        found = fit("visits ~ age", rows, loss="negative-binomial").inference
    assert found.standard_error == pytest.approx(
        fit("visits ~ age", rows, loss="poisson").inference.standard_error, 1e-3
    )


def test_a_path_keeps_one_theta_near_that_of_a_single_fit():
    settings = {"formula": "visits ~ age + arm", "loss": "negative-binomial"}
    path = thinwire.path(by_site(ROWS), alphas=3, cv=2, **settings)
    assert path.converged and path.theta == pytest.approx(fit(**settings).theta, rel=0.01)


@pytest.mark.parametrize(
    ("rows", "settings", "words"),
    [
        (ROWS, {"formula": "share ~ age", "loss": "binomial"}, "depend on their trials"),
        (ROWS, {"formula": "cost ~ age", "loss": "binomial", "weights": "w"}, "outside the domain of the binomial"),
        (ROWS.assign(share=1.0 * (ROWS.age > 60)), {"formula": "share ~ age", "loss": "binomial"}, "0 or 1 exactly"),
        (ROWS, {"formula": "claim ~ age", "loss": "gamma"}, "such as 0, lie outside the domain of the gamma"),
        (ROWS, {"formula": "claim ~ age", "loss": "tweedie:2.5"}, "between 1 and 2"),
        (ROWS, {"formula": "visits ~ age", "loss": "negative-binomial:0"}, "theta must be positive"),
    ],
)
def test_what_has_no_answer_is_refused(rows, settings, words):
    with pytest.raises(thinwire.InputError, match=words):
        fit(rows=rows, **settings)


@pytest.mark.parametrize("loss", ["gamma", "tweedie:1.5"])
@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_the_unit_of_a_positive_target_moves_only_the_intercept(loss, unit):
    plain, scaled = (fit("cost ~ age", ROWS.assign(cost=ROWS.cost * u), loss=loss) for u in (1, unit))
    assert scaled.stopped_by == "duality gap" and scaled.coef == pytest.approx(plain.coef, rel=1e-4)
    assert scaled.intercept == pytest.approx(plain.intercept + np.log(unit), abs=1e-3)


def test_a_fit_that_a_callback_ends_between_turns_resumes_to_the_same_theta(tmp_path):
    settings = {"formula": "visits ~ age + arm", "loss": "negative-binomial"}
    assert fit(**settings, checkpoint=tmp_path, callback=lambda _, at: at.converged).stopped_by == "callback"
    resumed, whole = fit(**settings, checkpoint=tmp_path), fit(**settings)
    assert resumed.resumed_from_round and resumed.theta == whole.theta
    assert resumed.inference.covariance == pytest.approx(whole.inference.covariance)
