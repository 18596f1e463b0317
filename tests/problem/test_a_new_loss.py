"""A loss that is one class in a user's file does all that a built-in one does."""

import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import cvxpy as cp
import numpy as np
import oracle
import pytest
import statsmodels.api as sm

import thinwire
from thinwire.problem.losses import LOSSES, Squared, make_loss
from thinwire.settings.catalogue import OPTIONS

Gamma = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "new_loss.py"))["Gamma"]
RNG = np.random.default_rng(3)
X = RNG.normal(size=(400, 5)) * [1, 10, 0.1, 1, 1] + [0, 50, 0, 0, 0]
COSTS = RNG.gamma(2.0, 500 * np.exp(X @ [0.5, -0.03, 2.0, 0, 0]))


def test_its_estimates_and_standard_errors_are_those_of_statsmodels():
    family = sm.families.Gamma(sm.families.links.Log())
    peer = sm.GLM(COSTS, sm.add_constant(X), family).fit(tol=1e-13)
    result = thinwire.fit([(X, COSTS)], loss="gamma", nodes=4, inference=True)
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


@dataclass(frozen=True)
class Tweedie(thinwire.Loss):
    """Its information depends on the prediction, and its conjugate has no closed form."""

    name, target_kind, dispersion = "tweedie", "count", "estimated"
    power: float = 1.5

    def __post_init__(self):
        if not 1 < self.power < 2:
            raise ValueError("the power must lie between 1 and 2")

    @staticmethod
    def row(z, y, p, q):
        up, down = np.exp((2 - p) * z), y * np.exp((1 - p) * z)
        return up / (2 - p) + down / (p - 1), up - down, (2 - p) * up + (p - 1) * down

    def slope_range(self, y):
        return np.where(y > 0, -np.inf, 0.0), np.inf

    def conjugate(self, a, y):
        z = np.zeros(len(a))
        for step in 256 * 0.5 ** np.arange(60):
            z -= step * np.sign(self.row(z, y, self.power, 0)[1] - a)
        return a * z - self.row(z, y, self.power, 0)[0]

    def information(self, z, curvatures):
        return np.exp((2 - self.power) * z)


def test_a_parameter_and_an_information_that_varies_reach_the_standard_errors():
    y, offset = COSTS / 100 * (np.arange(400) % 4 > 0), np.linspace(-1, 1, 400)
    peer = sm.GLM(y, sm.add_constant(X), sm.families.Tweedie(var_power=1.3), offset=offset).fit(tol=1e-13)
    found = thinwire.fit([(X, y, None, offset)], loss="tweedie:1.3", nodes=3, inference=True).inference
    assert found.standard_error == pytest.approx(peer.bse, rel=1e-4)
    with pytest.raises(thinwire.InputError, match="between 1 and 2"):
        make_loss("tweedie:2.5")


def test_a_conjugate_that_is_too_low_is_refused():
    class Careless(Gamma):
        def conjugate(self, a, y):
            return super().conjugate(a, y) - 0.01

    with pytest.raises(thinwire.InputError, match="conjugate of the gamma loss is too low"):
        thinwire.fit([(X, COSTS)], loss=Careless(), l1=0.01)


def test_the_help_and_the_shared_tests_know_every_built_in_loss():
    built_in = {name for name, kind in LOSSES.items() if kind.__module__ == Squared.__module__}
    assert built_in == {spec.split(":")[0] for spec in oracle.LOSSES}
    assert built_in <= set(re.findall(r"[\w-]+", OPTIONS["loss"].text))
