"""Each stopping test by itself, at points whose true error is known from CVXPY or in closed form."""

from functools import cache

import cvxpy as cp
import numpy as np
import pytest
from stepping import make_run, make_shards

import thinwire
from thinwire.certificate.free_gap import FreeGap
from thinwire.certificate.one_round import OneRoundGap
from thinwire.certificate.stationarity import NewtonDecrement, SmallResidual
from thinwire.certificate.two_rounds import TwoRoundGap
from thinwire.certificate.verdict import GAP, RESIDUAL, Objective, Verdict
from thinwire.methods import Auto
from thinwire.network import Revealed
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.tracked import TrackedSum

SHARDS = make_shards("logistic", rows=60, width=6)
X, Y = (np.concatenate(parts) for parts in zip(*SHARDS, strict=True))


@cache
def optimum(l1, l2):
    w = cp.Variable(6)
    objective = cp.mean(cp.logistic(-cp.multiply(Y, X @ w))) + l1 * cp.norm1(w) + l2 / 2 * cp.sum_squares(w)
    value = cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    return np.where(np.abs(w.value) > 1e-7, w.value, 0), value


def verdict(test, w, l1=0.0, l2=0.0):
    """Also checks the rounds that the test says it takes."""
    run = make_run(SHARDS, Auto(), loss="logistic", l1=l1, l2=l2)
    x = w * run.problem.pooled.scale
    objective = np.logaddexp(0, -Y * (X @ w)).mean() + l1 * np.abs(w).sum() + l2 / 2 * w @ w
    candidate, before = Candidate(x, expected_objective=objective), run.network.ledger.rounds
    known = Verdict() if test in (Objective, OneRoundGap, TwoRoundGap) else Verdict(objective)
    found = test(run, candidate, run.problem.evaluate_for_check(x), TrackedSum.empty(run.network, 6)).apply(known)
    assert 0 < run.network.ledger.rounds - before <= test.round_trips
    assert found.objective == pytest.approx(objective, rel=1e-12)
    return found


@pytest.mark.parametrize(
    ("test", "l1", "l2"),
    [
        *((test, *both) for test in (TwoRoundGap, OneRoundGap) for both in [(0.03, 0), (0, 0.1), (0.03, 0.1)]),
        (FreeGap, 0, 0),
    ],
)
def test_a_bound_is_never_above_the_optimum_and_is_tight_there(test, l1, l2):
    (best, value), rng = optimum(l1, l2), np.random.default_rng(0)
    for distance in (1e-4, 1e-3, 1e-2, 0.1, 1, 10):
        found = verdict(test, best + distance * rng.normal(size=6), l1, l2)
        assert found.lower_bound <= value * (1 + 1e-9)
        assert not found.passed or found.objective <= value * (1 + 1.001e-6)
    assert verdict(test, best, l1, l2).passed == GAP


@pytest.mark.parametrize("test", [SmallResidual, NewtonDecrement])
def test_stationarity_passes_at_the_optimum_alone_and_claims_no_bound(test):
    best = optimum(0, 0)[0]
    assert verdict(test, best)[1:3] == (-np.inf, RESIDUAL)
    assert verdict(test, best + 0.01).passed is None


def test_the_objective_alone_proves_nothing():
    assert verdict(Objective, optimum(0.03, 0)[0], 0.03)[1:3] == (-np.inf, None)


@pytest.mark.parametrize("settings", [{"l1": 0.03}, {"inference": "robust"}])
def test_a_default_fit_reads_single_nodes_only_to_set_up(settings):
    revealed = set()
    thinwire.fit(SHARDS, loss="logistic", callback=lambda run, _: revealed.update(run.network.revealed), **settings)
    assert revealed == {Revealed.COLUMNS, Revealed.MOMENTS}
