"""A loss that is one class in a user's file does all that a built-in one does."""

import runpy
from dataclasses import dataclass
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
import statsmodels.api as sm

import thinwire
from thinwire.problem.losses import Squared, make_loss

Gamma = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "new_loss.py"))["Gamma"]
RNG = np.random.default_rng(3)
X = RNG.normal(size=(400, 5)) * [1, 10, 0.1, 1, 1] + [0, 50, 0, 0, 0]
COSTS = RNG.gamma(2.0, 500 * np.exp(X @ [0.5, -0.03, 2.0, 0, 0]))


@pytest.mark.parametrize(("inference", "covariance"), [(True, "nonrobust"), ("robust", "HC0")])
def test_its_estimates_and_standard_errors_are_those_of_statsmodels(inference, covariance):
    family = sm.families.Gamma(sm.families.links.Log())
    peer = sm.GLM(COSTS, sm.add_constant(X), family).fit(tol=1e-13, cov_type=covariance)
    result = thinwire.fit([(X, COSTS)], loss="gamma", nodes=4, inference=inference)
    assert result.stopped_by == "duality gap" and result.objective == pytest.approx(peer.deviance / 800, rel=1e-9)
    assert result.inference.estimate == pytest.approx(peer.params, rel=1e-5, abs=1e-6)
    assert result.inference.standard_error == pytest.approx(peer.bse, rel=1e-4)


@pytest.mark.parametrize("method", ["auto", "ds-admm"])
def test_its_penalised_fit_is_certified(method):
    w, b = cp.Variable(5), cp.Variable()
    z = X @ w + b - np.log(COSTS)
    optimum = cp.Problem(cp.Minimize(cp.mean(cp.exp(-z) + z - 1) + 0.03 * cp.norm1(w))).solve()
    result = thinwire.fit([(X, COSTS)], loss=Gamma(), l1=0.03, nodes=4, method=method)
    assert result.gap <= 1e-6 and result.objective == pytest.approx(optimum, rel=2e-6) and not result.coef.all()


def test_it_is_cross_validated_saved_and_loaded(tmp_path):
    chosen = thinwire.path([(X, COSTS)], loss="gamma", nodes=2, cv=3, alphas=5)
    chosen.save(tmp_path / "model.json")
    loaded = thinwire.Model.load(tmp_path / "model.json")
    assert loaded.loss.name == "gamma"
    assert loaded.predict(X) == pytest.approx(np.exp(X @ chosen.coef + chosen.intercept))


def test_targets_outside_its_domain_are_refused():
    with pytest.raises(thinwire.InputError, match=r"1 targets?, such as -2.*domain of the gamma loss"):
        thinwire.fit([(X, np.append(COSTS[1:], -2))], loss="gamma")


def test_a_built_in_name_cannot_be_taken_over_or_saved_for_another_formula(tmp_path):
    @dataclass(frozen=True)
    class Doubled(Squared):
        name = "squared"

        @staticmethod
        def row(z, y, p, q):
            return (z - y) ** 2, 2 * (z - y), 2.0

        def conjugate(self, a, y):
            return a * (y + a / 4)

    assert type(make_loss("squared")) is Squared
    with pytest.raises(thinwire.InputError, match="a name of its own"):
        thinwire.fit([(X, COSTS)], loss=Doubled(), l2=1).save(tmp_path / "model.json")
