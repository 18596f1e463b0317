"""The shortcuts of the default method: each must be taken where it applies, and leave the answer alone."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import PENALTIES, Reference, make_rows, shards
from scipy import sparse
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Lasso, PoissonRegressor, Ridge
from sklearn.preprocessing import PolynomialFeatures

import thinwire
from thinwire.certificate.check import Candidate, check
from thinwire.data import Shard
from thinwire.methods.auto.initial_hessian import InitialHessian
from thinwire.methods.auto.messages import Action
from thinwire.methods.auto.tuning import TUNING
from thinwire.network import LocalEngine, Network, make_topology
from thinwire.problem import hessians, passes
from thinwire.problem.losses import Logistic
from thinwire.problem.rows import RowBlock
from thinwire.protocols.tracked import Precision, TrackedSum
from thinwire.runtime.job import open_job
from thinwire.settings import Settings

SMOOTH = ["squared", "logistic", "squared-hinge", "poisson", "huber:0.8", "multinomial"]
seeds = st.integers(0, 10_000)
fit = partial(thinwire.fit, prefer="bytes")


def wide_rows(rows, width, seed=0):
    """Columns that share three strong factors."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, width)) + rng.normal(size=(rows, 3)) @ rng.normal(size=(3, width))
    return X, X[:, :8] @ rng.normal(size=8) + rng.normal(size=rows)


def check_rounds(result):
    """The rounds from the last step's entry in the history to the check's."""
    return result.history[-1]["round"] - result.history[-2]["round"]


@pytest.mark.parametrize(
    "penalty", ["l1", "l2", "free columns", "bounds and l1", "sparse groups", "l1 ball", "simplex"]
)
@pytest.mark.parametrize("loss", SMOOTH)
def test_the_one_round_certificate_takes_one_round_and_never_overstates(monkeypatch, loss, penalty):
    monkeypatch.setitem(vars(TUNING), "cheap_round_factor", 1)
    X, y = make_rows(loss, 40, rows=400)
    rng = np.random.default_rng(0)
    weights, offset = rng.uniform(0.5, 2, len(y)), rng.normal(size=len(y)) / 4 * (loss != "multinomial")
    reference = Reference(X, y, loss, weights, None if loss == "multinomial" else offset, **PENALTIES[penalty])
    for tol in (0.1, 1e-3, 1e-6):
        result = fit(shards(X, y, weights, offset, cuts=(0.4, 0.7)), loss=loss, tol=tol, **PENALTIES[penalty])
        reference.check(result, tol)
    assert check_rounds(result) == 1


def test_a_one_round_certificate_of_a_point_that_overflows_does_not_pass():
    with open_job(shards(*make_rows("poisson")), Settings(loss="poisson", l2=0.1)) as job, np.errstate(all="ignore"):
        run = job.formulate()
        candidate = Candidate(np.full(run.problem.size, 1e3), expected_objective=0.5)
        assert check(run, candidate, 0.55, TrackedSum.empty(run.network, run.problem.size)).passed is None


def test_a_coordinator_that_lacks_a_column_falls_back_on_the_full_check():
    X, y = make_rows("squared", 1, rows=400, uneven=False)
    X[:200, 0] = 0
    y += X[:, 0]
    result = fit(shards(X, y, cuts=(0.5,)), l1=0.01)
    Reference(X, y, "squared", l1=0.01).check(result)
    assert result.coef[0] != 0


@pytest.mark.parametrize("form", ["dense", "mixed", "ring"])
def test_skipping_inactive_columns_finds_the_same_lasso(monkeypatch, form):
    monkeypatch.setitem(vars(TUNING), "submatrix_work", 0)
    (X, y), actions = wide_rows(150, 900), []
    data = shards(X, y, cuts=(0.3, 0.6))
    if form == "mixed":
        data[1] = sparse.csr_array(data[1][0]), data[1][1]
    result = fit(
        data,
        l1=0.3,
        topology="ring" if form == "ring" else None,
        callback=lambda _, progress: actions.append(progress.state.current.message.action),
    )
    assert result.converged and actions.count(Action.STEP_IN_SUBMATRIX) > len(actions) / 3
    np.testing.assert_allclose(result.coef, Lasso(0.3, tol=1e-12, max_iter=100_000).fit(X, y).coef_, atol=1e-4)


def test_a_column_that_wakes_unseen_is_caught(monkeypatch):
    """With an endless screening radius, nodes go on skipping a column whose gradient has passed its threshold."""
    monkeypatch.setitem(vars(TUNING), "submatrix_work", 0)
    monkeypatch.setitem(vars(TUNING), "screening_factor", 1e12)
    (X, y), woken = wide_rows(150, 900), np.zeros(900, bool)

    def watch(run, progress):
        message = progress.state.current.message
        if message.action == Action.STEP_IN_SUBMATRIX:
            coef, intercept = run.problem.model(message.point)
            woken[(np.abs((X @ coef + intercept - y) @ X) > 0.1 * len(y)) & ~message.active[:900]] = True

    result = fit(shards(X, y), l1=0.1, callback=watch)
    assert result.converged and result.coef[woken].any()
    np.testing.assert_allclose(result.coef, Lasso(0.1, tol=1e-12, max_iter=100_000).fit(X, y).coef_, atol=1e-4)


def test_wide_ridge_needs_far_fewer_rounds_than_it_has_rows():
    X, y = wide_rows(400, 2000)
    result = fit([(X, y)], nodes=4, l2=0.2)
    assert result.converged and result.rounds < 60
    np.testing.assert_allclose(result.coef, Ridge(0.2 * len(y)).fit(X, y).coef_, atol=1e-4)


@pytest.mark.parametrize("l1", [0, 0.05])
def test_wide_groups_of_unlike_scales(l1):
    X, y = wide_rows(60, 400)
    rng = np.random.default_rng(1)
    X *= 10 ** rng.uniform(-1, 1, 400)
    penalty = {"group_l1": 0.5, "l1": l1, "groups": rng.integers(0, 50, 400)}
    Reference(X, y, "squared", **penalty).check(fit(shards(X, y), **penalty))


@settings(max_examples=10)
@given(seeds, st.booleans())
def test_leading_directions_are_the_factors_and_not_the_noise(seed, is_sparse):
    X = wide_rows(200, 300, seed)[0]
    rows = RowBlock([Shard(sparse.csr_array(X) if is_sparse else X, np.zeros(200))], intercept=False)
    directions = hessians.leading_directions(rows, 0, 16, 1, np.sum(X**2) / 200)
    assert directions.shape == (300, 3)
    _, values, exact = np.linalg.svd(X / 200**0.5)
    top = exact[:3].T * values[:3]
    assert np.linalg.norm(directions @ directions.T - top @ top.T) < 0.1 * values[0] ** 2


@pytest.mark.parametrize("graph", [None, "ring"])
@given(seeds, st.integers(0, 13))
def test_a_tracked_sum_is_within_its_stated_error_after_huge_vectors(graph, seed, digits):
    rng, network = np.random.default_rng(seed), Network(LocalEngine(5), graph and make_topology(graph, 5))
    tracked = TrackedSum.empty(network, 20)
    for size, step in ((1.0, 0.0123), (10.0**digits, 0.0456), (1.0, 0.0789), (1.0, 1.1e-9)):
        vectors, precision = size * rng.normal(size=(5, 20)), Precision.even(20, step)
        total = tracked.update(network, vectors, np.zeros((5, 1)), precision, "updates")[0]
    assert (np.abs(total - vectors.sum(axis=0)) <= tracked.error(network, precision) + 1e-14).all()
    assert tracked.needs_reset(1.0) or digits < 6


def test_a_fit_recovers_from_steps_that_nearly_overflow():
    X, y = wide_rows(40, 400, 2)
    counts = np.random.default_rng(0).poisson(np.exp(y / y.std())).astype(float)
    resets = []
    result = fit(
        shards(X, counts, cuts=(0, 0.3, 0.6)),
        loss="poisson",
        l1=0.1,
        callback=lambda _, progress: resets.append(progress.state.current.tracked.round_off == 0),
    )
    assert result.converged and any(resets)
    slopes = np.exp(X @ result.coef + result.intercept) - counts
    gradient, used = X.T @ slopes / len(y), result.coef != 0
    assert abs(slopes.mean()) < 1e-3 and np.abs(gradient).max() < 0.1 * (1 + 1e-3)
    np.testing.assert_allclose(gradient[used], -0.1 * np.sign(result.coef[used]), rtol=1e-3)


@pytest.mark.parametrize("nodes", [1, 16])
def test_poisson_on_columns_that_are_nearly_alike(nodes):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(600, 400))
    for j in range(1, 400):
        X[:, j] = 0.98 * X[:, j - 1] + 0.2 * X[:, j]
    z = X[:, ::50].sum(axis=1)
    counts = rng.poisson(np.exp(z / z.std()))
    result = fit([(X, counts)], nodes=nodes, loss="poisson", l2=0.05, max_rounds=140)
    expected = PoissonRegressor(alpha=0.05, solver="newton-cholesky", tol=1e-10).fit(X, counts)
    np.testing.assert_allclose(result.coef, expected.coef_, atol=1e-3)


@pytest.mark.parametrize("topology", [None, "ring"])
def test_newtons_method_rescues_a_fit_that_drags_on(topology):
    X, y = load_diabetes(return_X_y=True, scaled=False)
    X = PolynomialFeatures(3).fit_transform(X)
    result = fit([(X, y)], nodes=3, topology=topology, l2=1 / len(y), max_rounds=1500)
    best = Ridge(solver="svd").fit(X, y)
    optimum = (np.sum((best.predict(X) - y) ** 2) + best.coef_ @ best.coef_) / (2 * len(y))
    assert result.converged and result.objective == pytest.approx(optimum, rel=1e-6)
    assert len(result.history) > X.shape[1] and result.details["newton_steps"] <= 8


def test_a_ridge_fit_that_nearly_interpolates_is_proven():
    rng = np.random.default_rng(0)
    X, y = 100 * rng.normal(size=(100, 2000)), rng.normal(size=100)
    result, best = fit([(X, y)], nodes=2, l2=0.01), Ridge().fit(X, y)
    optimum = (np.sum((best.predict(X) - y) ** 2) + best.coef_ @ best.coef_) / 200
    assert result.converged and result.objective * (1 - result.gap) <= optimum * (1 + 1e-9)


def test_very_wide_sparse_rows_pass_like_any_others():
    rng, width = np.random.default_rng(0), passes._CACHED + 1
    X, y = sparse.random_array((50, width), density=1e-4, format="csr", random_state=rng), rng.choice([-1.0, 1.0], 50)
    point = rng.normal(size=width)
    losses, gradients = RowBlock([Shard(X, y)], False).evaluate(Logistic(), (0.0, 0.0), point)
    assert losses[0] == pytest.approx(np.logaddexp(0, -y * (X @ point)).sum())
    np.testing.assert_allclose(gradients[0], X.T @ (-y / (1 + np.exp(y * (X @ point)))), atol=1e-12)


def test_a_coordinator_with_one_class_of_many_builds_no_large_block_from_it(monkeypatch):
    rng = np.random.default_rng(0)
    y = np.arange(6000) % 6
    X = rng.normal(size=(6, 60))[y] + rng.normal(size=(6000, 60))
    blocks, update = [], InitialHessian.update

    def spy(self, *arguments):
        update(self, *arguments)
        blocks.append(len(self.coordinates))

    monkeypatch.setattr(InitialHessian, "update", spy)
    fit = partial(thinwire.fit, loss="multinomial", l1=2e-3)
    by_class = fit([(X[y == label], y[y == label]) for label in range(6)])
    assert by_class.converged and max(blocks) == 0
    mixed = fit((X, y), nodes=6)
    assert max(blocks) > 0
    assert by_class.objective == pytest.approx(mixed.objective, rel=1e-5)
