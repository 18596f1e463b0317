"""Passes over rows against plain NumPy; losses and penalties against their defining identities."""

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import LOSSES, make_rows, shards
from scipy import sparse
from scipy.special import expit

import thinwire
from thinwire.data import Shard
from thinwire.problem import hessians
from thinwire.problem.local_prox import NewtonProx, PiecewiseLinearProx
from thinwire.problem.losses import Logistic, Poisson, make_loss
from thinwire.problem.rows import Keep, RowBlock
from thinwire.runtime.job import open_job

seeds = st.integers(0, 10_000)


@given(seeds, st.integers(1, 70), st.booleans())
def test_passes_match_numpy(seed, width, intercept):
    rng = np.random.default_rng(seed)
    blocks = [rng.normal(size=(rows, width)) * (rng.random((rows, width)) < 0.4) for rows in rng.integers(0, 300, 3)]
    parts = [(X, rng.choice([-1.0, 1.0], len(X)), rng.random(len(X)), rng.normal(size=len(X))) for X in blocks]
    rows = RowBlock(
        [Shard(X if at % 2 else sparse.csr_array(X), *rest) for at, (X, *rest) in enumerate(parts)], intercept
    )
    moments = rows.moments()
    rows.scaling[:] = rng.random((2, width)) + 0.5
    points = rng.normal(size=(3, rows.size))
    losses, gradients = found = rows.evaluate(Logistic(), (0.0, 0.0), points, Keep.CURVATURES)
    for node, (X, y, weights, offset) in enumerate(parts):
        A = np.column_stack([(X - rows.scaling[1]) * rows.scaling[0], np.ones((len(X), int(intercept)))])
        z, own = A @ points[node] + offset, rows.node_rows[node]
        assert losses[node] == pytest.approx(weights @ np.logaddexp(0, -y * z))
        np.testing.assert_allclose(gradients[node], A.T @ (-y * weights * expit(-y * z)), atol=1e-9)
        np.testing.assert_allclose(rows.forward(points)[own], z - offset, atol=1e-9)
        np.testing.assert_allclose(rows.squared_norms()[own], (A**2).sum(axis=1))
        some = np.arange(0, rows.size, 2)
        expected = A[:, some].T * (weights * expit(z) * expit(-z)) @ A[:, some]
        np.testing.assert_allclose(hessians.hessian(rows, node, found.curvatures, some), expected, atol=1e-9)
        if len(X):
            mean = np.average(X, 0, weights)
            np.testing.assert_allclose(moments[node][1:], [mean, np.average((X - mean) ** 2, 0, weights)], atol=1e-12)


def test_compiled_exp_and_log_keep_their_digits():
    z = np.concatenate([np.linspace(-700, 700, 4001), np.linspace(-3, 3, 4001)])
    y = np.abs(z[::-1]).round()
    for loss, targets, expected in [
        (Logistic(), np.ones_like(z), np.logaddexp(0, -z)),
        (Poisson(), y, np.exp(z) - y * z + y * np.log(y.clip(1)) - y),
    ]:
        rows = RowBlock([Shard(z[at : at + 1, None], targets[at : at + 1]) for at in range(len(z))], False)
        losses = rows.evaluate(loss, loss.parameters, np.ones(1))[0]
        np.testing.assert_allclose(losses, expected, rtol=2e-14, atol=0 if loss.name == "logistic" else 1e-13)


def test_results_do_not_depend_on_threads(monkeypatch):
    X, y = make_rows("logistic", rows=30_000, width=40)
    results = []
    for threads in "123":
        monkeypatch.setenv("THINWIRE_THREADS", threads)
        results.append(thinwire.fit(shards(X, y), loss="logistic", l1=1e-3))
    assert all((other.coef == results[0].coef).all() and other.history == results[0].history for other in results)


def problem_of(loss, form=np.asarray, **shape):
    X, y = make_rows(loss, **shape)
    with open_job(shards(form(X), y), thinwire.Settings(loss=loss, l2=0.01)) as job:
        return job.formulate()


@pytest.mark.parametrize("loss", LOSSES)
def test_fenchel_equality_and_derivatives(loss):
    problem, rng = problem_of(loss).problem, np.random.default_rng(0)
    x, direction = rng.normal(size=(2, problem.size)) / 3
    ahead, behind = (problem.evaluate(x + h * direction) for h in (1e-6, -1e-6))
    losses, gradients = found = problem.evaluate(x, keep=Keep.CURVATURES)
    rows = problem.rows
    conjugates = make_loss(loss).conjugate(found.duals, problem.dual_targets())
    np.testing.assert_allclose(rows.node_sums(found.duals * rows.forward(x) - conjugates), losses, atol=1e-12)
    np.testing.assert_allclose((ahead[0] - behind[0]) / 2e-6, gradients @ direction, atol=1e-7)
    hessian = hessians.hessian(rows, 3, found.curvatures, np.arange(problem.size))
    np.testing.assert_allclose((ahead[1] - behind[1])[3] / 2e-6, hessian @ direction, atol=1e-7)


@pytest.mark.parametrize("loss", ["logistic", "multinomial"])
def test_minibatches_are_unbiased(loss):
    run = problem_of(loss)
    x = np.full(run.problem.size, 0.1)
    draws = np.array([run.problem.evaluate(x, 7, run.keys(0, step))[1] for step in range(1500)])
    assert (np.abs(draws.mean(axis=0) - run.problem.evaluate(x)[1]) <= 5 * draws.std(axis=0) / np.sqrt(1500)).all()


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("loss", "width"), [("squared", 8), ("logistic", 8), ("logistic", 620), ("hinge", 8)])
def test_local_prox_matches_cvxpy(loss, width, form):
    problem = problem_of(loss, form, rows=60, width=width).problem
    prox, rows = problem.local_prox({}), problem.rows
    if isinstance(prox, PiecewiseLinearProx | NewtonProx):
        prox.sweeps, prox.accuracy = 100_000, 1e-10
    inputs = np.random.default_rng(1).normal(size=(4, problem.size)) / np.sqrt(width)
    results = prox(inputs, 3.0)
    own, u = rows.node_rows[2], cp.Variable(problem.size)
    A, y = np.column_stack([rows.forward(unit)[own] for unit in np.eye(problem.size)]), rows.targets[own]
    margins = cp.multiply(y, A @ u)
    values = {"squared": cp.square(A @ u - y) / 2, "logistic": cp.logistic(-margins), "hinge": cp.pos(1 - margins)}
    task = cp.Problem(cp.Minimize(rows.weights[own] @ values[loss] + cp.sum_squares(u - inputs[2]) / 6))
    optimum = task.solve(cp.CLARABEL)
    u.value = results[2]
    assert task.objective.value <= optimum + 1e-8
    np.testing.assert_allclose(results[1], inputs[1], atol=1e-12)  # the empty node


BASE = thinwire.ElasticNetPenalty(l1=0.2, l2=0.3)
PENALTIES = [
    thinwire.ElasticNetPenalty(0.5, 0.2, -0.4, [1, 1, 0.1, 1, 1, -0.2]),
    thinwire.ElasticNetPenalty(0.5),
    thinwire.GroupLasso(0.7, [0, 0, 1, 1, 1, 2]),
    thinwire.GroupLasso(0.4, [0, 0, 1, 1, 1, -1], base=BASE),
    *(kind(1.5, base) for kind in (thinwire.L1Ball, thinwire.L2Ball, thinwire.Simplex) for base in (None, BASE)),
]


@pytest.mark.parametrize("penalty", PENALTIES, ids=lambda penalty: type(penalty).__name__)
@given(seeds)
def test_a_prox_meets_fenchels_equality(penalty, seed):
    """w is the prox of v exactly when u = (v - w) / step has value(w) + conjugate(u) = u.w."""
    rng = np.random.default_rng(seed)
    v, steps = 2 * rng.normal(size=6), np.exp(2 * rng.normal(size=6))
    w = penalty.metric_prox(v, steps)
    u = (v - w) / steps * (1 - 1e-11)
    assert penalty.value(w) + penalty.conjugate(u, u) == pytest.approx(u @ w, abs=1e-7, rel=1e-7)
    assert penalty.conjugate(u - 0.1, u + 0.1) >= penalty.conjugate(*[u + rng.uniform(-0.1, 0.1, 6)] * 2)
    np.testing.assert_allclose(
        thinwire.Penalty.metric_prox(penalty, v, steps.clip(0.1, 10)), penalty.prox(v, steps.clip(0.1, 10)), atol=1e-9
    )
