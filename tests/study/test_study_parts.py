import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from cohort import PLAN, cohort, run_part, sites
from sklearn.metrics import brier_score_loss, roc_auc_score
from statsmodels.stats.meta_analysis import combine_effects
from threads import in_threads

import thinwire

ROWS = cohort()
ADULTS = ROWS[ROWS["age"] >= 25].assign(treated=lambda rows: 1 * (rows["arm"] == "treated"))
CHANCE = smf.logit("treated ~ age + stage", ADULTS).fit(disp=0).predict()
OWN = np.where(ADULTS["treated"], CHANCE, 1 - CHANCE)
TIMES = [2, 4, 6, 8, 10]


@pytest.fixture(scope="module")
def study():
    return thinwire.run_study(PLAN, sites(ROWS))


def kaplan_meier(rows, **keywords):
    found = sm.SurvfuncRight(rows["time"], rows["died"], **keywords)
    places = np.searchsorted(found.surv_times, TIMES, "right") - 1
    return found.surv_prob[places], found.surv_prob_se[places]


@pytest.mark.parametrize("kind", ["plain", "delayed entry", "frequency weights"])
def test_curves_are_kaplan_and_meiers_where_times_lie_on_the_grid(kind):
    rows = ROWS.assign(time=2 * np.ceil(ROWS["time"] / 2), times=1 + ROWS.index % 3)
    rows["entry"] = 2.0 * ((rows["time"] > 2) & (rows.index % 4 == 0))
    keys = {"formula": f"Surv({'entry, ' * (kind == 'delayed entry')}time, died) ~ arm", "times": TIMES}
    keys |= {"weights": "times", "weight_kind": "frequency"} if kind == "frequency weights" else {}
    for curve in run_part("curve", rows, {"min_cell": 1}, **keys).curves:
        own = rows[rows["arm"] == curve["group"]]
        entry = own["entry"] * (kind == "delayed entry")
        assert curve["at_risk"][1:] == [((entry < time) & (own["time"] >= time)).sum() for time in TIMES]
        own = own.loc[own.index.repeat(own["times"])] if kind == "frequency weights" else own
        survival, errors = kaplan_meier(own, entry=entry if kind == "delayed entry" else None)
        np.testing.assert_allclose([curve["survival"][1:], curve["standard_error"][1:]], [survival, errors])
        assert np.all(np.diff([curve["lower"][1:], survival, curve["upper"][1:]], axis=0) > 0)


def test_a_curve_between_the_times_of_its_grid_is_close_and_hides_few_events():
    (curve,) = run_part("curve", ROWS, formula="Surv(time, died) ~ 1", times=TIMES).curves
    np.testing.assert_allclose(curve["survival"][1:], kaplan_meier(ROWS)[0], atol=0.003)
    (fine,) = run_part("curve", ROWS, formula="Surv(time, died) ~ 1", times=np.arange(1, 301).tolist()).curves
    steps = np.diff([count for count in fine["events"] if count is not None])
    assert not ((steps > 0) & (steps < 5)).any() and min(filter(None, fine["at_risk"])) >= 5
    assert [value is None for value in fine["survival"]] == [count is None for count in fine["events"]]


def test_no_digit_of_a_curve_depends_on_how_suppressed_intervals_share_their_events():
    def curve(early):
        times = [1.5] * early + [2.5] * (9 - early) + [1.3] * 20 + [2.8] * 30 + [9] * 40
        rows = ROWS[:99].assign(time=times, died=[1] * 9 + [0] * 90)
        return run_part("curve", rows, formula="Surv(time, died) ~ 1", times=[1, 2, 3, 4])

    found = curve(1)
    assert found.curves[0]["survival"][2] is None and found.to_json() == curve(2).to_json() == curve(4).to_json()
    assert "From 3 on" in str(found) and "median lies beyond 4" in str(found)


def test_a_site_counts_events_and_clusters_before_it_gives_an_estimate():
    def estimates(rows, **keys):
        plan = {"model": [{"name": "m", "by_site": ["stage"], **keys}]}
        return [
            term["estimate"][0]
            for term in thinwire.run_study(plan, [rows, ROWS.assign(id=ROWS.index)]).by_site["m"].terms
        ]

    late = ROWS["stage"] == "III"
    few_events = ROWS.assign(died=ROWS["died"] * (~late | ((late * ROWS["died"]).cumsum() <= 2)), id=0)
    second, third = estimates(few_events, formula="Surv(time, died) ~ stage", loss="cox")
    assert third is None is not second
    few_people = ROWS.assign(id=ROWS.index.where(~late, 1000 + ROWS.index % 3))
    assert estimates(few_people, formula="gain ~ stage", cluster="id")[1] is None
    assert None not in estimates(few_people, formula="gain ~ stage")


def test_a_negative_binomial_model_is_that_of_a_single_fit():
    keys = {"formula": "visits ~ stage + arm", "loss": "negative-binomial", "inference": True}
    plan = {"model": [{"name": "m", "by_site": ["arm"], **keys}], "validation": [{"name": "v", "model": "m"}]}
    found, alone = thinwire.run_study(plan, sites(ROWS)).models["m"], thinwire.fit(sites(ROWS), **keys)
    assert found.model.loss.theta == alone.model.loss.theta and (found.coef == alone.coef).all()


def test_propensity_weights_feed_a_model_a_curve_and_the_balance(study):
    peer = smf.wls("gain ~ arm", ADULTS, weights=1 / OWN).fit(cov_type="HC0")
    found, balance = study.models["effect"].inference, study.weights["ipw"]
    np.testing.assert_allclose([found.estimate, found.standard_error], [peer.params, peer.bse], rtol=1e-4)
    arms = [ADULTS["treated"] == arm for arm in (0, 1)]
    means = [np.average(ADULTS["age"][arm], weights=1 / OWN[arm]) for arm in arms]
    deviation = np.mean([ADULTS["age"][arm].var() for arm in arms]) ** 0.5
    assert balance.smd_after[0] == pytest.approx((means[1] - means[0]) / deviation, abs=1e-4)
    assert balance.smd_before[0] > 0.5 > 0.1 > abs(balance.smd_after[0])
    weights = 1 / OWN[arms[1]]
    assert balance.effective_rows[1] == pytest.approx(weights.sum() ** 2 / (weights**2).sum(), rel=1e-4)
    weighted = kaplan_meier(ADULTS[arms[1]], freq_weights=weights)[0]
    assert "weighted by ipw" in str(study.curves["survival"])
    assert study.curves["survival"].curves[1]["survival"][-1] == pytest.approx(weighted[-1], abs=0.01)


@pytest.mark.parametrize(
    ("keys", "weights"),
    [
        ({"estimand": "att"}, CHANCE / OWN),
        ({"estimand": "overlap"}, 1 - OWN),
        (
            {"stabilize": True},
            np.where(ADULTS["treated"], ADULTS["treated"].mean(), 1 - ADULTS["treated"].mean()) / OWN,
        ),
        ({"clip": 0.3}, 1 / OWN.clip(0.3, 0.7)),
    ],
)
def test_each_estimand_has_its_weights(keys, weights):
    plan = {key: PLAN[key] for key in ("where", "levels")} | {"weights": [PLAN["weights"][0] | keys]}
    plan["model"] = [PLAN["model"][1], {"name": "m", "formula": "gain ~ age", "weights": "ipw", "where": "sick == 1"}]
    found, sick = thinwire.run_study(plan, sites(ROWS)).models["m"], ADULTS["sick"] == 1
    peer = smf.wls("gain ~ age", ADULTS[sick], weights=weights[sick]).fit()
    np.testing.assert_allclose([found.intercept, *found.coef], peer.params, rtol=1e-3)


def test_a_row_without_a_propensity_is_never_dropped_silently():
    models = [PLAN["model"][1] | {"where": "age > 40"}, {"name": "m", "formula": "gain ~ arm", "weights": "ipw"}]
    plan = {"model": models, "weights": PLAN["weights"]}
    with pytest.raises(thinwire.InputError, match="rows have no weight"):
        thinwire.run_study(plan, sites(ROWS))
    counts = thinwire.run_study(plan | {"missing": "drop"}, sites(ROWS)).models["m"].counts
    assert (counts.used, counts.dropped) == ((ROWS["age"] > 40).sum(), (ROWS["age"] <= 40).sum())


def test_sites_own_estimates_and_their_summary():
    rows = ROWS.assign(gain=ROWS["gain"] + (ROWS.index < 300) * (ROWS["arm"] == "treated"))
    plan = {"model": [{"name": "m", "formula": "gain ~ arm + age", "by_site": ["arm"]}]}
    found = thinwire.run_study(plan, [*sites(rows), rows[:7], rows[:3]]).by_site["m"]
    (term,), fits = found.terms, [smf.ols("gain ~ arm + age", own).fit() for own in sites(rows)]
    estimates, errors = np.transpose([[fit.params.iloc[1], fit.bse.iloc[1]] for fit in fits])
    assert found.rows == [100, 200, 300, 7, None] and term["estimate"][3:] == [None, None]
    np.testing.assert_allclose([term["estimate"][:3], term["standard_error"][:3]], [estimates, errors], rtol=1e-6)
    peer = combine_effects(estimates, errors**2, method_re="dl")
    expected = [peer.q, peer.i2, peer.tau2, peer.mean_effect_re, peer.sd_eff_w_re, peer.test_homogeneity().pvalue]
    assert [term[name] for name in ("q", "i2", "tau2", "summary", "summary_error", "p_value")] == pytest.approx(
        expected
    )


def test_a_site_gives_no_estimate_that_would_show_a_small_cell():
    small = ROWS[:100][lambda rows: (rows["sick"] == 0) | (rows["arm"] == "control") | (rows.index < 8)]
    assert 0 < ((small["sick"] == 1) & (small["arm"] == "treated")).sum() < 5
    plan = {"model": [{"name": "m", "formula": "sick ~ arm", "loss": "logistic", "by_site": True}]}
    estimates = thinwire.run_study(plan, [small, ROWS[100:], ROWS[ROWS["sick"] == 1]]).by_site["m"].terms[0]["estimate"]
    assert [each is None for each in estimates] == [True, False, True]


@pytest.mark.parametrize("masked", [None, True])
def test_a_saved_model_is_validated_as_on_the_pooled_rows(tmp_path, masked):
    model = thinwire.fit(cohort(80, 1), formula="sick ~ age + stage + log(marker)", loss="logistic")
    model.save(tmp_path / "model.json")
    found = run_part("validation", ROWS, {"masked": masked}, file=str(tmp_path / "model.json"), where="age >= 25")
    scores, y = model.model.decision_function(ADULTS), ADULTS["sick"]
    chances, measures = model.predict_proba(ADULTS)[:, 1], found.measures
    slope = sm.Logit(y, sm.add_constant(scores)).fit(disp=0)
    large = sm.GLM(y, np.ones(len(y)), sm.families.Binomial(), offset=scores).fit()
    assert (found.rows, found.excluded) == (len(y), len(ROWS) - len(y))
    assert measures["AUC"][0] == pytest.approx(roc_auc_score(y, scores), abs=0.003)
    assert measures["Brier score"][0] == pytest.approx(brier_score_loss(y, chances))
    assert measures["observed over expected"][0] == pytest.approx(y.sum() / chances.sum())
    for name, fit in ("slope", slope), ("intercept", large):
        expected = [fit.params.iloc[-1], *fit.conf_int().iloc[-1]]
        assert measures[f"calibration {name}"] == pytest.approx(expected, abs=1e-3)
    cases = np.array(
        [[group["rows"] * group["observed"], group["rows"] * (1 - group["observed"])] for group in found.calibration]
    )
    assert cases.sum() == pytest.approx(len(y)) and cases.min() > 4.5 and 5 <= len(cases) <= 11


@pytest.mark.parametrize(
    "model",
    [
        {"formula": "gain ~ age + arm"},
        {"formula": "visits ~ age + offset(log(w))", "loss": "poisson"},
        {"formula": "Surv(time, died) ~ age + arm + strata(stage)", "loss": "cox", "inference": True},
    ],
)
def test_a_model_is_calibrated_on_its_own_rows(model):
    study = thinwire.run_study(
        {"model": [{"name": "m", **model}], "validation": [{"name": "v", "model": "m"}]}, sites(ROWS)
    )
    measures = study.validations["v"].measures
    assert measures["calibration slope"][0] == pytest.approx(1, abs=1e-3)
    if "concordance" in measures:
        assert measures["concordance"][0] == pytest.approx(study.models["m"].inference.concordance, abs=1e-4)
    else:
        assert measures["calibration intercept"][0] == pytest.approx(0, abs=1e-3)


def test_ten_models_take_the_rounds_of_the_slowest_and_are_those_of_single_fits():
    models = [
        {"formula": f"sick ~ age + I(marker > {at / 3})", "loss": "logistic", "inference": True} for at in range(1, 10)
    ]
    models.append({"formula": "gain ~ age + marker + stage", "cv": 3, "alphas": 4})
    study = thinwire.run_study({"model": [{"name": str(at), **each} for at, each in enumerate(models)]}, sites(ROWS))
    alone = [(thinwire.path if "cv" in each else thinwire.fit)(sites(ROWS), **each) for each in models]
    assert study.rounds == max(each.rounds for each in alone) <= 5
    for found, expected in zip(study.models.values(), alone, strict=True):
        np.testing.assert_array_equal(found.coef, expected.coef)


@pytest.mark.parametrize("masked", [None, True])
def test_processes_get_the_same_study_in_the_rounds_that_are_reported(masked):
    def figures(found):
        parts = {name: own.coef.tolist() for name, own in found.models.items()}
        records = (found.tables, found.curves, found.weights, found.validations)
        return parts, [own.to_json() for each in records for own in each.values()], found.by_site["effect"].terms

    plan = PLAN | {"masked": masked}
    alone = thinwire.run_study(plan, sites(ROWS))
    futures, board = in_threads(lambda backend: thinwire.run_study(plan, sites(ROWS)[backend.rank], engine=backend))
    assert all(figures(future.result()) == figures(alone) for future in futures)
    assert board.rounds - bool(masked) == alone.rounds == futures[1].result().rounds  # masks first exchange keys


def test_nodes_that_are_left_without_rows_change_nothing(study):
    found = thinwire.run_study(PLAN, [ROWS[:0], *sites(ROWS), ROWS[ROWS["age"] < 25]])
    assert found.tables["baseline"].variables[1] == study.tables["baseline"].variables[1]
    assert found.by_site["effect"].rows == study.by_site["effect"].rows
    np.testing.assert_allclose(found.weights["ipw"].smd_after, study.weights["ipw"].smd_after, atol=1e-4)


def test_a_masked_table_with_a_logistic_and_a_cox_model_takes_four_rounds():
    models = [PLAN["model"][1] | {"inference": True}, PLAN["model"][2]]
    plan = {"masked": True, "levels": PLAN["levels"], "table": PLAN["table"], "model": models}
    study = thinwire.run_study(plan, [ROWS[:0], *sites(ROWS)])
    assert study.masked and study.converged and study.rounds == 4
