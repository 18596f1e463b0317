"""EControl with dual averaging: its identities, its parameter rules and its outputs."""

import math

import numpy as np
import pytest
import transcriptions
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from stepping import make_run, make_shards, minimize_states, quadratic, states

import thinwire
from thinwire.compression import TopK
from thinwire.methods import DualAverage, EControlDA
from thinwire.methods.baselines import EFSGD
from thinwire.methods.econtrol import default_eta

TOP1, TOP2 = TopK(1, 64), TopK(2, 64)
TWO_D = [quadratic([4, 3])]


def virtual_point(run, state):
    real = state.average
    return DualAverage(real.origin, state.gradient_sums.sum(axis=0), real.weight_sum, real.gamma).point(
        run.problem.penalty.split_ridge()[1]
    )


def test_worked_trace():
    method = EControlDA(TOP1, gamma=4, eta=1 / 4, initial_step=False)
    expected = [(0.75, 0.5), (1.3125, 1), (1.875, 1.21875), (2.12109375, 1.4375), (2.3671875, 1.548828125)]
    np.testing.assert_array_equal([state.x for state in minimize_states(TWO_D, 2, 1.0, method, 5)], expected)


@pytest.mark.parametrize(("gamma", "gap"), [(4, 1.6e-2), (16, 9.8e-4)])
def test_proximal_ef_stalls_where_econtrol_does_not(gamma, gap):
    def late_gap(method):
        points = np.array([state.x for state in minimize_states(TWO_D, 2, 1.0, method, 1000)[-200:]])
        return np.mean(np.sum((points - [4, 3]) ** 2 / 2 + np.abs(points), axis=1)) - 6

    assert late_gap(EFSGD(TOP1, gamma=gamma)) == pytest.approx(gap, rel=0.05)
    assert abs(minimize_states(TWO_D, 2, 1.0, EControlDA(TOP1, gamma=gamma), 1000)[-1].x - [3, 2]).max() < 1e-7


@pytest.mark.parametrize("batch", [None, 2])
@pytest.mark.parametrize(("weights", "gamma"), [(1.0, 20.0), (lambda t: 1 + t / 50, lambda t: 20 + t)])
def test_errors_account_for_all_that_compression_changes(batch, weights, gamma):
    method = EControlDA(TOP2, batch, gamma=gamma, weights=weights, output="virtual")
    run = make_run(make_shards(), method, l1=0.1, l2=0.05)
    for state in list(states(run, method, 200))[1:]:
        error = state.errors.sum(axis=0)
        np.testing.assert_allclose(state.average.gradient_sum - state.gradient_sums.sum(axis=0), error, atol=1e-10)
        np.testing.assert_allclose(state.estimate, state.estimates.sum(axis=0), atol=1e-13)
        assert (
            np.linalg.norm(virtual_point(run, state) - state.x) <= np.linalg.norm(error) / state.average.gamma + 1e-12
        )


def test_the_identity_does_not_drift_in_20000_rounds():
    method = EControlDA(TOP2, 2, gamma=200.0, output="virtual")
    run = make_run(make_shards(), method, l1=0.1)
    state = method.start(run, run.problem.start)
    for _ in range(20_000):
        method.step(run, state)
    drift = state.average.gradient_sum - state.gradient_sums.sum(axis=0) - state.errors.sum(axis=0)
    assert np.abs(drift).max() < 1e-12 * np.abs(state.gradient_sums).max()  # the sums' own rounding


def test_without_compression_real_and_virtual_iterates_coincide():
    method = EControlDA("none", 3, gamma=20.0, output="virtual")
    run = make_run(make_shards(), method, l1=0.1)
    for state in list(states(run, method, 50))[1:]:
        assert np.abs(state.errors).max() < 1e-14
        np.testing.assert_allclose(virtual_point(run, state), state.x, atol=1e-13)


@pytest.mark.parametrize("weights", [1.0, lambda t: t + 1.0])
def test_the_drawn_round_follows_the_weights(weights):
    method = EControlDA("none", gamma=50.0, weights=weights, output="virtual", initial_step=False)
    run, drawn = make_run(make_shards(nodes=1), method), []
    for seed in range(400):
        seeded = type(run)(run.problem, run.network, seed)
        state = method.start(seeded, run.problem.start)
        for _ in range(5):
            method.step(seeded, state)
        drawn.append(state.drawn_round)
    shares = np.array([weights(t) if callable(weights) else 1 for t in range(5)])
    assert chisquare(np.bincount(drawn, minlength=5), 400 * shares / shares.sum()).pvalue > 0.001


def test_the_virtual_output_is_the_drawn_virtual_iterate():
    points, drawn = [], []

    def keep(run, progress):
        points.append(virtual_point(run, progress.state))
        drawn.append(progress.state.drawn_round)

    method = EControlDA(TOP2, gamma=30.0, output="virtual")
    with pytest.warns(thinwire.NotConvergedWarning):
        result = thinwire.fit(make_shards(), l1=0.1, intercept=False, method=method, max_rounds=60, callback=keep)
    np.testing.assert_allclose(result.coef, points[drawn[-1]], atol=1e-13)
    assert result.rounds <= 60


def test_weights_and_a_varying_gamma_follow_the_definition():
    method = EControlDA("none", gamma=lambda t: 3 + t, weights=lambda t: 1 + t / 2, initial_step=False)
    x, total, weight = np.zeros(2), 0, 0
    for t, state in enumerate(minimize_states(TWO_D, 2, 1.0, method, 8)):
        total, weight = total + (1 + t / 2) * (x - [4, 3]), weight + 1 + t / 2
        x = transcriptions.prox(-total / (3 + t), weight / (3 + t), 1.0)
        np.testing.assert_allclose(state.x, x, atol=1e-14)


def test_the_initial_step_is_exact_with_gamma_2l():
    (state,) = minimize_states(TWO_D, 2, 1.0, EControlDA(TOP1, gamma=4), 1)
    np.testing.assert_allclose(state.average.origin, [1.5, 1.0])


def test_a_falling_gamma_is_refused():
    with pytest.raises(thinwire.InputError, match="never falls"):
        minimize_states(TWO_D, 2, 1.0, EControlDA(gamma=lambda t: 10 - t), 3)


@pytest.mark.parametrize("noise", [0.0, 30.0])
def test_the_paper_rule(noise):
    method = EControlDA(TOP1, rule="paper", noise=noise, radius=2.0, horizon=1000)
    (state,) = minimize_states(TWO_D * 3, 2, 1.0, method, 1)
    ell, delta, variance = 3, 1 / 2, noise**2 / 4
    terms = math.sqrt(1000 * variance / 3), 17 * (1000 * ell * variance) ** (1 / 3) / delta ** (4 / 3)
    assert state.average.gamma == pytest.approx(max(24 * math.sqrt(2) * ell / delta, *terms))
    assert state.eta == pytest.approx(delta / (3 * math.sqrt(1 - delta) * (1 + math.sqrt(1 - delta))))
    assert state.restarts is None


@given(st.floats(1e-6, 1 - 1e-9))
def test_eta_stays_in_the_stable_range(delta):
    s = math.sqrt(1 - delta)
    assert 0 < default_eta(delta) <= 1 and default_eta(delta) < (1 - s) / (2 * s)


def test_minibatches_approach_the_optimum_with_no_step_size():
    shards, problem = make_shards(rows=100), {"l1": 0.1, "l2": 0.01}
    with pytest.warns(thinwire.NotConvergedWarning):
        result = thinwire.fit(shards, method=EControlDA(batch=8), max_rounds=3000, **problem)
    assert result.objective < 1.02 * thinwire.fit(shards, **problem).objective  # seeds give 1.003 to 1.015


def test_restarts_save_rounds_and_recover_from_a_far_too_long_step():
    shards = [(X + 3 * X[:, :1], y) for X, y in make_shards()]
    plain, restarted, reckless = (
        thinwire.fit(shards, l1=0.05, method=EControlDA("topk:2", **options))
        for options in ({"restarts": False}, {}, {"step_factor": 100})
    )
    assert reckless.converged and restarted.rounds < plain.rounds / 2
