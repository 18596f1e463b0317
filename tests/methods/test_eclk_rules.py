"""ECLK: its identities, its parameter rules, its guard and its schedule."""

import math
from itertools import pairwise

import numpy as np
import pytest
import transcriptions
from stepping import make_run, make_shards, minimize_states, quadratic, states

import thinwire
from thinwire.compression import RandK, TopK
from thinwire.methods import ECLK

TOP1 = TopK(1, 64)


def test_worked_trace():
    method = ECLK(TOP1, theta1=1 / 3, theta2=1 / 3, smoothness=2, p=1, guard=False)
    seen = minimize_states([quadratic([4, 3])], 2, 1.0, method, 3)
    np.testing.assert_allclose([state.z for state in seen], [(3 / 2, 1), (8 / 3, 2), (47 / 12, 61 / 27)], atol=1e-14)
    np.testing.assert_allclose(seen[2].y, (197 / 108, 91 / 81), atol=1e-14)
    np.testing.assert_allclose(seen[2].errors, [(49 / 108, 0)], atol=1e-14)


@pytest.mark.parametrize("compressor", [TOP1, RandK(3, 64)])
def test_perturbed_iterates_follow_the_uncompressed_recursion(compressor):
    shards, (l1, l2) = make_shards(), (0.1, 0.05)
    method = ECLK(compressor, 0, smoothness=40.0, mu=0.35, mu_f=0.3, p=0.3, guard=False)
    rows = transcriptions.Rows(shards, "squared")
    for old, new in pairwise(states(make_run(shards, method, l1=l1, l2=l2), method, 200)):
        s, c, w = old.s, old.s * 0.3 / 2, old.reference.point
        before, after = (state.errors.sum(axis=0) / (1 + c) for state in (old, new))
        # The subgradient that makes the identity hold must be one of the penalty at z+.
        xi = (c * (old.x - before) + old.z - before - (1 + c) * (new.z - after)) / s - rows.gradients(old.x).sum(axis=0)
        moving = new.z != 0
        np.testing.assert_allclose(xi[moving], (l1 * np.sign(new.z) + l2 * new.z)[moving], atol=1e-12)
        assert np.abs(xi[~moving]).max(initial=0) <= l1 + 1e-12
        mixture = old.theta1 * new.z + old.theta2 * w + (1 - old.theta1 - old.theta2) * old.y
        np.testing.assert_allclose(new.y, mixture, atol=1e-13)
        assert any(np.array_equal(new.reference.point, point) for point in (w, old.y))


def test_errors_stay_zero_without_compression_and_vanish_with_it():
    peaks = {}
    for spec in ("none", "topk:2"):
        method = ECLK(spec, 1)
        run = make_run(make_shards(), method, l1=0.1, l2=0.1)
        peaks[spec] = [np.abs(state.errors).max() for state in states(run, method, 300)]
    assert max(peaks["none"]) == 0 and peaks["topk:2"][-1] < 1e-6 * max(peaks["topk:2"])


@pytest.mark.parametrize("options", [{}, {"ridge_in_f": True}, {"mu": 0.1}, {"mu_f": 0.05}, {"batch": 1}, {"batch": 0}])
def test_mu_may_sit_in_f_or_in_psi_with_any_batch(options):
    shards, problem = make_shards(rows=40), {"l1": 0.1, "l2": 0.1, "tol": 1e-9}
    result = thinwire.fit(shards, method=ECLK("topk:2", **options), **problem)
    assert result.converged and result.objective == pytest.approx(thinwire.fit(shards, **problem).objective, rel=2e-9)


def test_the_paper_rule():
    shards, method, (n, mu, delta, p) = make_shards(), ECLK("topk:4", rule="paper", p=0.2), (4, 0.1, 0.5, 0.2)
    L = max((X**2).sum(axis=1).max() for X, _ in shards)
    Lbar = max(np.linalg.norm(X, 2) ** 2 / len(X) for X, _ in shards)
    L2 = 4 * L / n + 112 * (1 - delta) * Lbar / (9 * delta**2) + 56 * (1 - delta) * L / (9 * delta)
    (state,) = states(make_run(shards, method, l2=mu), method, 0)
    assert (state.batch, state.theta2) == (1, pytest.approx(1 / 3))
    assert state.theta1 == pytest.approx(math.sqrt(mu / (L2 * p)) / 3, rel=1e-3)
    assert state.s == pytest.approx(1 / (3 * state.theta1 * L2), rel=1e-3)
    assert thinwire.fit(shards, l2=mu, intercept=False, method=method).converged


def test_the_practical_rule():
    method = ECLK("topk:1", 1, smoothness=5.0, mu=0.01)
    (state,) = states(make_run(make_shards(), method, l2=0.01), method, 0)
    assert state.p == 1 / 8 and state.theta1 == pytest.approx(math.sqrt(0.01 / (5 / 8)) / 3)


def test_the_schedule_for_mu_zero():
    method = ECLK(TOP1, 1, mu=0, smoothness=60.0, p=0.3)
    run = make_run(make_shards(), method, l1=0.1)
    thetas = list(dict.fromkeys(state.theta1 for state in states(run, method, 100)))
    assert len(thetas) > 15 and thetas == pytest.approx([2 / (j + 6) for j in range(len(thetas))])
    assert thinwire.fit(make_shards(), l1=0.1, method=ECLK("topk:2", mu=0), tol=1e-4).converged


def test_the_guard_rescues_a_far_too_long_step():
    def fit(guard):
        return thinwire.fit(
            make_shards(), l2=0.1, method=ECLK("topk:1", 1, smoothness=0.05, guard=guard), max_rounds=9000
        )

    guarded = fit(True)
    assert guarded.converged and math.log2(guarded.details["smoothness"] / 0.05).is_integer()
    with pytest.warns(thinwire.NotConvergedWarning):
        unguarded = fit(False)
    assert np.isfinite(unguarded.coef).all() and unguarded.objective <= unguarded.history[0]["objective"]
