"""Cox's partial likelihood, against its definition written out event by event."""

import json
from dataclasses import replace

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import logsumexp, softmax
from typer.testing import CliRunner

import thinwire
from thinwire.cli import app
from thinwire.data import from_arrays
from thinwire.runtime.job import open_job
from thinwire.selection.folds import make_folds

COLUMNS = ["a", "b", "c"]
MODEL = {"loss": "cox", "formula": "Surv(entry, time, dead) ~ a + b + c + strata(ward)"}


def make_rows(seed=0, rows=90, days=6, late=True):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(size=rows), "b": rng.normal(2000, 5, rows), "c": rng.integers(2, size=rows)})
    frame["entry"] = rng.integers(days, size=rows) * late
    frame["time"] = frame.entry + np.ceil(days * rng.exponential(np.exp(frame.c / 2 - frame.a)))
    others = {"dead": 1 * (rng.random(rows) < 0.7), "w": rng.integers(4, size=rows) / 2}
    return frame.assign(**others, site=np.arange(rows) % 2, ward=rng.integers(2, size=rows))


def by_site(frame):
    return [rows for _, rows in frame.groupby("site")]


def terms(frame, weights):
    """For each event: its factor, the weights of the rows at risk under Efron's rule, and those of the tied events."""
    strata = (2 * frame.site + frame.ward).to_numpy()
    time, entry, dead = frame.time.to_numpy(), frame.entry.to_numpy(), (frame.dead.to_numpy() > 0) & (weights > 0)
    for stratum, now in set(zip(strata[dead], time[dead], strict=True)):
        at_risk, dying = (strata == stratum) & (entry < now) & (time >= now), (strata == stratum) & dead & (time == now)
        for gone in np.arange(dying.sum()) / dying.sum():
            yield weights[dying].mean(), weights * (at_risk - gone * dying), weights * dying * (1 - gone)


def definition(frame, weights, coef):
    """The loss above its infimum, its gradient and its Hessian."""
    X, loss, gradient, hessian = frame[COLUMNS].to_numpy() - [0, 2000, 0], 0.0, np.zeros(3), np.zeros((3, 3))
    for factor, at_risk, dying in terms(frame, weights):
        own, z = X[at_risk > 0], X[at_risk > 0] @ coef + np.log(at_risk[at_risk > 0])
        mean, observed = softmax(z) @ own, dying @ X / dying.sum()
        loss += factor * (logsumexp(z) - observed @ coef - np.log(dying.sum()))
        gradient += factor * (mean - observed)
        hessian += factor * ((own - mean).T * softmax(z)) @ (own - mean)
    return loss / weights.sum(), gradient / weights.sum(), hessian / weights.sum()


def problem_of(frame, form=np.asarray):
    nodes = []
    for rows in by_site(frame):
        keys = {key: rows[name].to_numpy(float) for key, name in (("time",) * 2, ("entry",) * 2, ("strata", "ward"))}
        nodes.append(replace(from_arrays(form(rows[COLUMNS].to_numpy()), rows.dead, rows.w), keys=keys))
    with open_job(nodes, thinwire.Settings(loss="cox", l2=1e-3, prefer="bytes")) as job:
        return job.formulate().problem


@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from([1, 4, 200]), st.booleans(), st.booleans(), st.sampled_from([0, 1, 6]))
def test_the_loss_and_its_derivatives_follow_the_definition(seed, days, late, is_sparse, size):
    frame, coef = make_rows(seed, 40, days, late), size * np.array([1, 0.05, -1])
    problem = problem_of(frame, sparse.csr_array if is_sparse else np.asarray)
    found, scale = problem.evaluate(problem.point(coef, 0.0)), problem.pooled.scale
    loss, gradient, hessian = definition(frame, frame.w.to_numpy(), coef)
    assert found.losses.sum() == pytest.approx(loss, rel=1e-11)
    assert found.gradients.sum(axis=0) * scale == pytest.approx(gradient, abs=1e-10)
    own = sum(problem.hessian(found, node, np.arange(3)) for node in range(2))
    assert own * np.outer(scale, scale) == pytest.approx(hessian, abs=1e-9)


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([3, 40]), st.booleans(), st.integers(1, 11))
def test_many_points_at_once_are_each_one_alone(seed, days, late, count):
    problem = problem_of(make_rows(seed, days=days, late=late))
    points = np.random.default_rng(seed).normal(size=(count, problem.size)) / 2
    losses, gradients, _ = problem.evaluate_many(points)
    for place, point in enumerate(points):
        np.testing.assert_allclose(losses[:, place], problem.evaluate(point).losses, rtol=1e-11, atol=1e-14)
        np.testing.assert_allclose(gradients[:, place], problem.evaluate(point).gradients, atol=1e-12)


@settings(max_examples=15)
@given(st.integers(0, 999))
def test_a_tilted_plane_stays_below_the_loss(seed):
    problem, (x, shift, away) = problem_of(make_rows(seed, 40)), np.random.default_rng(seed).normal(size=(3, 3))
    shift /= problem.tilted(x, shift)[1].max()
    plane, reaches = problem.tilted(x, shift)
    assert reaches.max() == pytest.approx(1)
    for y in x, x - shift, x - 2 * shift, x + away:
        assert (plane.losses + plane.gradients @ (y - x) <= problem.evaluate(y).losses + 1e-12).all()


@pytest.mark.parametrize("prefer", ["rounds", "bytes"])
@pytest.mark.parametrize(
    "penalty",
    [{}, {"l1": 0.05}, {"l1": 0.05, "l1_weights": [0, 1, 1]}, {"l2": 0.3, "standardize": True, "nonnegative": True}],
)
def test_the_gap_bounds_the_error(penalty, prefer):
    frame, w = make_rows(1, 50), cp.Variable(3)
    X = frame[COLUMNS].to_numpy() - [0, 2000, 0]
    u, objective = cp.multiply(X.std(axis=0), w) if "standardize" in penalty else w, 0
    for _, at_risk, dying in terms(frame, np.ones(50)):
        logs = np.log(at_risk[at_risk > 0] / dying.sum())
        objective += cp.log_sum_exp((X[at_risk > 0] - dying @ X / dying.sum()) @ w + logs) / 50
    objective += penalty.get("l1", 0) * cp.norm1(cp.multiply(penalty.get("l1_weights", 1), u))
    objective += penalty.get("l2", 0) / 2 * cp.sum_squares(u)
    optimum = cp.Problem(cp.Minimize(objective), [w >= 0] * ("nonnegative" in penalty)).solve(cp.CLARABEL)
    for tol in 1e-2, 1e-6:
        result = thinwire.fit(by_site(frame), **MODEL, **penalty, prefer=prefer, tol=tol)
        w.value = result.coef
        assert result.stopped_by == "duality gap" and result.gap <= tol
        assert objective.value * (1 - result.gap) <= optimum * (1 + 1e-7)
        assert result.objective == pytest.approx(objective.value, rel=tol / 10)


def figures(result):
    return result.to_json() | {"seconds": 0}


def test_nothing_but_the_order_of_a_sites_own_times_matters():
    frame = make_rows()
    warped = frame.assign(**{name: np.exp(frame[name] / 9) + 1000 * frame.site for name in ("entry", "time")})
    plain, other = (thinwire.fit(by_site(rows), **MODEL, inference="robust", metrics=True) for rows in (frame, warped))
    assert figures(plain) == figures(other)


def test_times_that_differ_by_rounding_are_tied():
    frame = make_rows(late=False)
    rounded = frame.assign(time=(frame.time / 10 + frame.a) - frame.a)
    assert rounded.time.nunique() > frame.time.nunique()
    assert (thinwire.fit(by_site(rounded), **MODEL).coef == thinwire.fit(by_site(frame), **MODEL).coef).all()


def test_nodes_take_whole_strata():
    frame, model = make_rows(), MODEL | {"formula": MODEL["formula"] + " + strata(site)"}
    assert thinwire.fit(frame, **model, nodes=3).coef == pytest.approx(thinwire.fit(by_site(frame), **MODEL).coef, 1e-4)
    with pytest.raises(thinwire.InputError, match="would cut a stratum"):
        thinwire.fit(frame, **model, nodes=5)
    with pytest.raises(thinwire.InputError, match="would change the model"):
        thinwire.fit(frame, loss="cox", formula="Surv(time, dead) ~ a", nodes=2)


@pytest.mark.parametrize(
    ("column", "words"),
    [("site / 3", "not identified"), ("(1 - dead) * (a > 0)", "no finite estimate")],
    ids=["constant within sites", "a level without events"],
)
def test_a_term_without_an_estimate_is_named_and_spares_the_others(column, words):
    frame = make_rows().eval(f"c = {column}")
    with pytest.warns(thinwire.DataWarning, match=f"'c': {words}"):
        result = thinwire.fit(by_site(frame), **MODEL, inference=True)
    rest = frame if "site" in column else frame[frame.c == 0]
    peer = thinwire.fit(by_site(rest), **MODEL | {"formula": MODEL["formula"].replace(" + c", "")}, inference=True)
    assert result.converged and np.isnan(result.inference.estimate[2])
    assert result.inference.standard_error[:2] == pytest.approx(peer.inference.standard_error, rel=5e-3)
    assert list(result.inference.proportional_hazards) == ["a", "b", "(all)"]


@pytest.mark.filterwarnings("ignore:column 'a' has values")
def test_a_huge_cell_is_not_taken_for_separation():
    frame = make_rows(late=False)
    row = frame[frame.dead == 0].time.idxmax()
    result = thinwire.fit(by_site(frame.assign(a=frame.a.mask(frame.index == row, -1e6))), **MODEL)
    assert result.converged and result.undetermined is None
    assert result.coef == pytest.approx(thinwire.fit(by_site(frame.drop(row)), **MODEL).coef, abs=2e-3)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ("dead = 0", "no row ends in an event"),
        ("ward = b", "no event has another row at risk"),
        ("time = 20 + a", "put the events in order"),
        ("time = 20 + a \n entry = time - 1 - c", "put the events in order"),
    ],
)
def test_a_likelihood_without_a_maximum_is_refused(changes, words):
    with pytest.raises(thinwire.InputError, match=words):
        thinwire.fit(by_site(make_rows().eval(changes)), **MODEL, max_rounds=300)


def test_a_held_out_fold_is_scored_by_what_it_adds_to_the_others():
    frame, model = pd.concat(by_site(make_rows())), MODEL | {"tol": 1e-10}
    scores = thinwire.path(by_site(frame), **model, alphas=[0.03], cv=3).validation.scores[:, 0]
    with open_job(by_site(frame), thinwire.Settings(**model)) as job:
        trained = [1.0 * np.concatenate(fold.train) for fold in make_folds(job, 3)]
    for score, kept in zip(scores, trained, strict=True):
        coef = thinwire.fit(by_site(frame[kept > 0]), **model, l1=0.03).coef
        added = 90 * definition(frame, np.ones(90), coef)[0] - kept.sum() * definition(frame, kept, coef)[0]
        assert score == pytest.approx(added / (90 - kept.sum()), rel=1e-4)


def test_the_command_says_what_was_fitted_and_saves_a_model_of_risk_scores(tmp_path):
    frame, files = make_rows(), [str(tmp_path / name) for name in ("north.csv", "south.csv", "model.json")]
    for rows, file in zip(by_site(frame), files, strict=False):
        rows.to_csv(file, index=False)
    words = ["fit", *files[:2], "--loss", "cox", "--formula", MODEL["formula"], "--inference", "--out", files[2]]
    printed = CliRunner().invoke(app, words).stdout
    assert "stratified by site and by ward" in printed and "hazard ratio" in printed and "(intercept)" not in printed
    model, saved = thinwire.Model.load(files[2]), json.loads((tmp_path / "model.json").read_text())
    assert saved["stratified_by"] == ["site", "ward"]
    assert model.predict(frame[COLUMNS]) == pytest.approx(frame[COLUMNS].to_numpy() @ model.coef)
    scored = thinwire.evaluate(model, files[:2]).pooled
    assert scored["concordance"] == pytest.approx(saved["inference"]["concordance"], abs=2e-3)
    assert scored["loss"] == pytest.approx(definition(frame, np.ones(90), model.coef)[0])


@pytest.mark.parametrize("seed", range(8))
def test_a_level_without_events_is_named_within_two_checks(seed):
    frame = make_rows(seed, 60).eval("c = (1 - dead) * c")
    with pytest.warns(thinwire.DataWarning, match="'c': no finite estimate"):
        assert thinwire.fit(by_site(frame), **MODEL).rounds <= 20
