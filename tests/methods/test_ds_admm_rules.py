"""DS-ADMM: the paper's matrix form, its messages, and users' own proxes and regularisers."""

import cvxpy as cp
import networkx as nx
import numpy as np
import pytest
import transcriptions
from scipy.linalg import block_diag
from stepping import make_run, make_shards, minimize_states, quadratic, states

import thinwire
from thinwire.methods import DSADMM

GRAPHS = {"ring": nx.cycle_graph(5), "kite": nx.Graph([(0, 1), (0, 2), (1, 2), (1, 3), (2, 3), (3, 4)])}


def matrix_form(shards, W, beta, r, tau, l1):
    """Minimises the augmented Lagrangian over all agents at once. Yields u, v and both multipliers."""
    n, d, m = len(shards), shards[0][0].shape[1], sum(len(y) for _, y in shards)
    W, eye = np.kron(W, np.eye(d)), np.eye(n * d)
    A, B, Q = np.vstack([W, eye]), np.vstack([eye, W]), beta * ((1 + tau) * eye - W @ W)
    H, g = block_diag(*(X.T @ X / m for X, _ in shards)), np.concatenate([X.T @ y / m for X, y in shards])
    curvature = beta * B.T @ B + Q
    np.testing.assert_allclose(curvature, curvature[0, 0] * eye, atol=1e-14)  # so the v step is a plain prox
    u, v, lam = np.zeros(n * d), np.zeros(n * d), np.zeros(2 * n * d)
    while True:
        u = np.linalg.solve(H + beta * A.T @ A + Q, g + A.T @ (lam + beta * B @ v) + Q @ u)
        lam = lam - r * beta * (A @ u - B @ v)
        t = 1 / curvature[0, 0]
        v = transcriptions.prox(t * (B.T @ (beta * A @ u - lam) + Q @ v), t, l1 / n)
        lam = lam - beta * (A @ u - B @ v)
        yield np.concatenate([u, v, lam])


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(("r", "tau", "beta"), [(0.99, 0.01, 0.2), (0.5, 1.0, 1.5), (0.0, 0.1, 0.05)])
def test_agents_follow_the_matrix_form(graph, r, tau, beta):
    shards, method = make_shards(nodes=5, width=4), DSADMM(beta=beta, r=r, tau=tau)
    W = transcriptions.metropolis(nx.to_numpy_array(GRAPHS[graph], range(5)))
    seen = list(states(make_run(shards, method, l1=0.2, topology=GRAPHS[graph]), method, 200))[1:]
    for state, expected in zip(seen, matrix_form(shards, W, beta, r, tau, 0.2), strict=False):
        lam2 = state.lam2_half - beta * (state.u - W @ state.v)
        np.testing.assert_allclose(np.ravel([state.u, state.v, state.lam1, lam2]), expected, rtol=0, atol=1e-12)


def test_worked_trace():
    seen = minimize_states([quadratic(c) for c in (1, 2, 6)], 1, 1.5, DSADMM(beta=1), 150, topology=nx.path_graph(3))
    np.testing.assert_allclose(seen[0].v.ravel(), (0.6283642695, 1.7247648799, 2.8211654904), atol=1e-10)
    np.testing.assert_allclose(seen[1].v.ravel(), (0.8526111756, 2.2271909044, 3.6017706331), atol=1e-10)
    np.testing.assert_allclose(seen[-1].v, 2.5)


def test_an_iteration_is_two_rounds_of_two_vectors_each_way():
    method = DSADMM(beta=1.0)
    run = make_run(make_shards(nodes=5), method, topology=GRAPHS["kite"])
    ledger = run.network.ledger
    rounds, spent = ledger.rounds, ledger.bytes_total
    list(states(run, method, 7))
    assert ledger.rounds - rounds == 14 and ledger.bytes_total - spent == 7 * 6 * 2 * (4 * 8) * 8


def test_news_travels_one_edge_an_exchange():
    def first(last_centre):
        functions = [quadratic(1)] * 7 + [quadratic(last_centre)]
        return np.array(
            [s.v[:, 0] for s in minimize_states(functions, 1, 0.0, DSADMM(beta=1), 3, topology=nx.path_graph(8))]
        )

    assert (first(1) != first(5)).sum(axis=1).tolist() == [2, 4, 6]


def test_beta_changes_on_schedule_and_its_sums_are_counted():
    method = DSADMM(adaptations=3)
    run = make_run(make_shards(nodes=5), method, l1=0.1, topology="ring")
    seen = list(states(run, method, 90))
    assert [state.iterations for state in seen if state.beta != state.previous_beta] == [10, 20, 40]
    old, new = seen[10], seen[20]
    dual = np.linalg.norm([new.lam1 - old.lam1, new.lam2_half - old.lam2_half])
    assert new.beta == pytest.approx(np.sqrt(old.beta * np.sqrt(2) * dual / np.linalg.norm(new.v - old.v)))
    assert run.network.ledger.bytes_by_purpose["adaptation"] == 3 * 4 * 2 * 3 * 8


@pytest.mark.parametrize("method", ["ds-admm", "dprox-admm", "nids", "pg-extra"])
def test_each_agent_may_have_its_own_regulariser(method):
    centres = np.random.default_rng(0).normal(1, 2, (4, 5))
    own = [
        thinwire.ElasticNetPenalty(l1=1.5),
        thinwire.ElasticNetPenalty(l2=2),
        thinwire.GroupLasso(0.5, [0] * 5),
        None,
    ]
    functions = [quadratic(centre, penalty=penalty) for centre, penalty in zip(centres, own, strict=True)]
    result = thinwire.minimize(functions, np.zeros(5), method=method, topology="ring", tol=1e-9)
    x = cp.Variable(5)
    penalties = 1.5 * cp.norm1(x) + cp.sum_squares(x) + 0.5 * 5**0.5 * cp.norm2(x)
    optimum = cp.Problem(cp.Minimize(sum(cp.sum_squares(x - centre) / 2 for centre in centres) + penalties)).solve()
    assert result.converged and result.objective == pytest.approx(optimum, rel=1e-7)


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e4])
def test_a_prox_alone_suffices_from_any_start_and_at_any_scale(scale):
    def distance(c):
        return thinwire.LocalFunction(
            lambda x: np.abs(x - c).sum(), prox=lambda v, t: c + transcriptions.prox(v - c, t, 1)
        )

    centres = scale * np.random.default_rng(1).standard_normal((7, 3))
    result = thinwire.minimize(list(map(distance, centres)), np.full(3, 5 * scale), method="ds-admm", topology="ring")
    assert result.converged
    np.testing.assert_allclose(result.coef, np.median(centres, axis=0), atol=1e-4 * scale)
