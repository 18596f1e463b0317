"""Newton's method: its rounds, its proof against CVXPY, and the sites and steps that could defeat it."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from oracle import PENALTIES, Reference, make_rows, shards
from scipy import sparse

import thinwire
from thinwire.certificate.newton_gap import bounds
from thinwire.methods.auto.newton.subproblem import newton_step
from thinwire.problem.expansion import Expansion
from thinwire.problem.rows import Keep
from thinwire.runtime.job import open_job
from thinwire.settings import Settings

NO_ROWS = (0, 0.1, 0.4)  # the coordinator has none
FAMILIES = {"logistic": sm.families.Binomial(), "poisson": sm.families.Poisson(), "squared": sm.families.Gaussian()}


def assert_is_irls(result, X, y, loss, offset=None):
    peer = sm.GLM(y > 0 if loss == "logistic" else y, sm.add_constant(X), FAMILIES[loss], offset).fit(tol=1e-13)
    assert result.stopped_by == "duality gap" and result.gap <= 1e-6
    assert (np.abs(result.inference.estimate - peer.params) <= 2e-3 * peer.bse).all()
    assert result.inference.standard_error == pytest.approx(peer.bse, rel=6e-3)
    assert result.inference.deviance == pytest.approx(peer.deviance, rel=1e-7)


@pytest.mark.parametrize(("loss", "most"), [("squared", 2), ("logistic", 4), ("poisson", 4)])
@pytest.mark.parametrize("width", [5, 50])
def test_rounds_with_standard_errors(loss, most, width):
    X, y = make_rows(loss, 1, 200 * width, width)
    result = thinwire.fit(shards(X, y, cuts=NO_ROWS), loss=loss, inference=True)
    assert result.rounds <= most
    assert_is_irls(result, X, y, loss)


@pytest.mark.parametrize("penalty", PENALTIES)
def test_least_squares_takes_two_rounds_under_any_penalty(penalty):
    X, y = make_rows("squared", 2)
    result = thinwire.fit(shards(X, y, cuts=NO_ROWS), **PENALTIES[penalty])
    assert result.rounds == 2
    Reference(X, y, "squared", **PENALTIES[penalty]).check(result)


@pytest.mark.parametrize("degree", [2, 3, 4])
def test_nearly_collinear_least_squares_takes_three(degree):
    rng = np.random.default_rng(3)
    years = rng.integers(1990, 2021, 500).astype(float)
    y = np.sin(years / 6) + rng.normal(size=500) / 5
    result = thinwire.fit(shards(years[:, None] ** np.arange(1, degree + 1), y), inference=True)
    peer = sm.OLS(y, (years[:, None] - 2005) ** np.arange(degree + 1)).fit()
    assert result.rounds <= 3 and result.converged
    assert result.coef[-1] == pytest.approx(peer.params[-1], rel=1e-6)
    assert result.inference.standard_error[-1] == pytest.approx(peer.bse[-1], rel=1e-4)


def test_a_column_with_a_huge_mean_costs_a_round_and_no_digits():
    X, y = make_rows("squared", 4, 400, 3)
    result = thinwire.fit(shards(X + np.array([1.7e9, 0, 0]), y), inference=True)
    peer = sm.OLS(y, sm.add_constant((X + np.array([1.7e9, 0, 0])) - [1.7e9, 0, 0])).fit()
    assert result.rounds == 3
    assert result.coef == pytest.approx(peer.params[1:], rel=1e-7)
    assert result.inference.standard_error[1:] == pytest.approx(peer.bse[1:], rel=1e-7)


@given(st.integers(0, 10**6), st.floats(0, 2.5), st.sampled_from(["squared", "logistic"]))
def test_a_dependent_column_is_named_whatever_the_set_up_loses_to_rounding(seed, digits, loss):
    X, y = make_rows(loss, seed, 600, 4)
    X = X + 10**digits * X.std(axis=0)
    with pytest.warns(thinwire.DataWarning, match="not identified"):
        result = thinwire.fit(shards(np.column_stack([X, X[:, 0] - 3 * X[:, 1]]), y), loss=loss, inference=True)
    alone = thinwire.fit(shards(X, y), loss=loss, inference=True)
    assert result.undetermined.not_identified == ["x0", "x1", "x4"] and result.rounds <= alone.rounds + 2
    assert result.inference.standard_error[3:5] == pytest.approx(alone.inference.standard_error[3:], rel=0.01)


@pytest.mark.parametrize("prefer", [None, "bytes"])
@pytest.mark.parametrize("seed", [*range(8), 12, 120, 198, 205])  # the last have a row in which the column is near 0
def test_a_column_in_other_units_is_named_and_not_fitted_to_its_rounding(seed, prefer):
    X, y = make_rows("logistic", seed, 220, 3, uneven=False)
    steps = np.rint(7000 + 3000 * X[:, 0])
    X = np.column_stack(
        [steps, np.rint(steps / 25 + 9 * X[:, 1]), np.round(steps / 2300 + X[:, 2] / 20, 2), steps / 1e3]
    )
    with pytest.warns(thinwire.DataWarning, match="'x0', 'x3': not identified"):
        assert thinwire.fit(shards(X, y), loss="logistic", prefer=prefer).converged


def test_tiny_and_one_class_sites_and_a_level_that_most_lack():
    X, y = make_rows("logistic", 5, 1500, 6)
    X[:, 0] = np.arange(1500) >= 1470
    order = np.r_[np.argsort(y[:300]), 300:1500]
    X, y = X[order], y[order]
    result = thinwire.fit(
        [(X[a:b], y[a:b]) for a, b in [(0, 1), (1, 3), (3, 90), (90, 250), (250, 300), (300, 1500)]],
        loss="logistic",
        inference=True,
    )
    assert len(set(y[3:90])) == len(set(y[250:300])) == 1 and result.rounds <= 6
    assert_is_irls(result, X, y, "logistic")


def test_rare_events_and_a_rare_level_keep_their_standard_errors():
    rng = np.random.default_rng(6)
    X = np.column_stack([rng.normal(size=(30_000, 3)), np.arange(30_000) % 1000 == 0])
    y = 1.0 * (rng.random(30_000) < 1 / (1 + np.exp(6.5 - X @ [0.8, -0.5, 0, 5])))
    result = thinwire.fit(shards(X, y, cuts=(0.01, 0.05, 0.5)), loss="logistic", inference=True)
    assert y.mean() < 0.003 and result.rounds <= 6
    assert_is_irls(result, X, y, "logistic")


def test_a_first_step_that_overshoots_is_taken_back():
    """Cases and controls are at different sites, so no site's own fit says anything of the slopes."""
    X, y = make_rows("logistic", 0, 1500, 5)
    X, y, controls = X[np.argsort(y)], np.sort(y), np.mean(y < 0)
    result = thinwire.fit(
        shards(X, y, cuts=(controls, controls + 0.13, controls + 0.26)), loss="logistic", inference=True
    )
    assert result.history[0]["objective"] > np.log(2) and result.rounds <= 7
    assert_is_irls(result, X, y, "logistic")


def test_exposures_do_not_slow_it():
    X, y = make_rows("poisson", 8, 2000, 4)
    offset = np.random.default_rng(8).normal(12, 0.2, 2000)
    result = thinwire.fit(shards(X, y, np.ones(2000), offset), loss="poisson", inference=True, weight_kind="frequency")
    assert result.rounds <= 4
    assert_is_irls(result, X, y, "poisson", offset)


def test_a_separated_level_is_named_and_not_proven_finite():
    X, y = make_rows("logistic", 9, 600, 4)
    X[:, 2] = (y > 0) & (np.arange(600) % 20 == 0)
    with pytest.warns(thinwire.DataWarning, match="separation"):
        result = thinwire.fit(shards(X, y), loss="logistic", inference=True)
    assert result.converged and result.undetermined.separated == [result.features[2]] and result.rounds <= 18


@given(
    st.sampled_from(["squared", "logistic", "poisson", "multinomial", "gamma"]),
    st.sampled_from(sorted(PENALTIES)),
    st.integers(0, 10**6),
    st.floats(-4, -0.5),
    st.booleans(),
)
def test_the_bounds_hold_around_the_optimum(loss, penalty, seed, distance, is_stale):
    """At any point, the lower bound is below the quasi-Newton method's optimum, and the target within its gap."""
    nodes, rng = shards(*make_rows(loss, seed % 5)), np.random.default_rng(seed)
    best = thinwire.fit(nodes, loss=loss, prefer="bytes", tol=1e-10, **PENALTIES[penalty])
    with open_job(nodes, Settings(loss=loss, **PENALTIES[penalty])) as job:
        problem = job.formulate().problem
    everything, none = np.arange(problem.size), np.zeros(problem.size)
    x = problem.penalty.project(
        problem.point(best.coef.T, best.intercept) + 10**distance * rng.normal(size=problem.size)
    )
    longest, away = problem.rows.squared_norms().max() ** 0.5, is_stale * rng.normal(size=problem.size) / 300
    found, elsewhere = problem.evaluate(x), problem.evaluate(x + away, keep=Keep.CURVATURES)
    hessian = sum(problem.hessian(elsewhere, node, everything) for node in range(len(nodes)))
    staleness = 2 * problem.loss.self_concordance * longest * np.linalg.norm(away)
    at = Expansion(x, found.losses.sum(), found.gradients.sum(axis=0), hessian, everything, 0.0, none, none, staleness)
    target = problem.penalty.project(newton_step(problem, at, 1e-3).target)
    proven = bounds(problem, at, target, longest)
    assert proven is not None or distance > -2.5
    if proven is not None:
        true = problem.evaluate(target).losses.sum() + problem.penalty.value(target)
        assert true - (best.objective - problem.constant) <= proven.objective - proven.lower_bound + 1e-9 * true
        assert proven.lower_bound <= (best.objective - problem.constant) * (1 + 1e-12)


def words(rows, width, seed):
    rng = np.random.default_rng(seed)
    columns = (width ** rng.random(15 * rows)).astype(int) - 1
    X = sparse.csr_array((np.ones(15 * rows), (np.arange(rows).repeat(15), columns)), (rows, width)).sign()
    return X, np.sign(X @ rng.normal(size=width) + rng.logistic(size=rows))


@pytest.mark.parametrize(
    ("width", "penalty", "most"), [(150, {"l1": 1e-3}, 7), (150, {"l2": 1e-4}, 6), (3000, {"l1": 2e-3}, 12)]
)
def test_preferring_rounds_extends_it_to_large_models(width, penalty, most):
    nodes = shards(*words(6000, width, 10), cuts=NO_ROWS)
    usual, few = (thinwire.fit(nodes, loss="logistic", prefer=prefer, **penalty) for prefer in (None, "rounds"))
    assert few.converged and few.objective == pytest.approx(usual.objective, rel=1e-6)
    assert few.rounds <= min(most, usual.rounds / 2) and not usual.details
    entries = min(width, 400) ** 2 / 2
    assert few.bytes_by_purpose["updates"] / 3 / few.details["newton_steps"] < 4 * entries  # under half of float64


def test_preferring_bytes_turns_it_off():
    nodes = shards(*make_rows("logistic", 11, 3000, 40))
    usual, few = (thinwire.fit(nodes, loss="logistic", l1=0.01, prefer=prefer) for prefer in (None, "bytes"))
    assert usual.details["newton_steps"] and not few.details
    assert few.bytes_per_link < usual.bytes_per_link / 10 and few.objective == pytest.approx(usual.objective, rel=1e-6)


def test_standard_errors_bring_it_in_at_any_size():
    X, y = make_rows("logistic", 12, 6000, 90)
    result = thinwire.fit(shards(X, y), loss="logistic", inference=True)
    assert result.rounds <= 5
    assert_is_irls(result, X, y, "logistic")


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"prefer": "time"}, "rounds or bytes"), ({"prefer": "rounds", "method": "eclk"}, "no setting 'prefer'")],
)
def test_a_wrong_preference_is_refused(settings, message):
    with pytest.raises(thinwire.InputError, match=message):
        thinwire.fit(shards(*make_rows("squared")), **settings)


@pytest.mark.parametrize("settings", [{"topology": "ring"}, {"masked": True}])
def test_it_uses_sums_only(settings):
    X, y = make_rows("poisson", 13, 900, 5)
    assert_is_irls(thinwire.fit(shards(X, y), loss="poisson", inference=True, **settings), X, y, "poisson")
