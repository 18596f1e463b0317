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

Expectile = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "new_loss.py"))["Expectile"]
RNG = np.random.default_rng(3)
X = RNG.normal(size=(400, 5)) * [1, 10, 0.1, 1, 1] + [0, 50, 0, 0, 0]
COSTS = RNG.gamma(2.0, 5 * np.exp(X @ [0.5, -0.03, 2.0, 0, 0]))


def test_its_estimates_and_standard_errors_are_those_of_reweighted_least_squares():
    result = thinwire.fit([(X, COSTS)], loss="expectile:0.8", nodes=4, inference="robust")
    peer = sm.WLS(COSTS, sm.add_constant(X), np.where(result.predict(X) < COSTS, 0.8, 0.2)).fit(cov_type="HC0")
    assert result.stopped_by == "duality gap" and result.objective == pytest.approx(peer.ssr / 400, rel=1e-8)
    assert (np.abs(result.inference.estimate - peer.params) < 1e-3 * peer.bse).all()
    assert result.inference.standard_error == pytest.approx(peer.bse, rel=1e-4)
    assert result.inference.aic is None


@pytest.mark.parametrize("method", ["auto", "ds-admm"])
def test_its_penalised_fit_is_certified(method):
    w, b = cp.Variable(5), cp.Variable()
    errors = COSTS - X @ w - b
    losses = 0.8 * cp.square(cp.pos(errors)) + 0.2 * cp.square(cp.neg(errors))
    optimum = cp.Problem(cp.Minimize(cp.mean(losses) + 0.2 * cp.norm1(w))).solve(cp.CLARABEL)
    result = thinwire.fit([(X, COSTS)], loss=Expectile(0.8), l1=0.2, nodes=4, method=method)
    assert result.gap <= 1e-6 and result.objective == pytest.approx(optimum, rel=2e-6) and not result.coef.all()


def test_it_is_cross_validated_saved_and_loaded(tmp_path):
    chosen = thinwire.path([(X, COSTS)], loss="expectile:0.8", nodes=2, cv=3, alphas=5)
    chosen.save(tmp_path / "model.json")
    loaded = thinwire.Model.load(tmp_path / "model.json")
    assert loaded.loss.spec == "expectile:0.8"
    assert loaded.predict(X) == pytest.approx(X @ chosen.coef + chosen.intercept)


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
class OwnTweedie(thinwire.Loss):
    """Its information depends on the prediction, and its conjugate has no closed form."""

    name, target_kind, dispersion = "own-tweedie", "count", "estimated"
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
    y, offset = COSTS * (np.arange(400) % 4 > 0), np.linspace(-1, 1, 400)
    peer = sm.GLM(y, sm.add_constant(X), sm.families.Tweedie(var_power=1.3), offset=offset).fit(tol=1e-13)
    found = thinwire.fit([(X, y, None, offset)], loss="own-tweedie:1.3", nodes=3, inference=True).inference
    assert found.standard_error == pytest.approx(peer.bse, rel=1e-4)
    with pytest.raises(thinwire.InputError, match="between 1 and 2"):
        make_loss("own-tweedie:2.5")


def test_a_conjugate_that_is_too_low_is_refused():
    class Careless(Expectile):
        def conjugate(self, a, y):
            return super().conjugate(a, y) - 0.01

    with pytest.raises(thinwire.InputError, match="conjugate of the expectile loss is too low"):
        thinwire.fit([(X, COSTS)], loss=Careless(), l1=0.01)


def test_the_help_and_the_shared_tests_know_every_built_in_loss():
    built_in = {name for name, kind in LOSSES.items() if kind.__module__ == Squared.__module__}
    assert built_in == {spec.split(":")[0] for spec in oracle.LOSSES} | {
        "cox"
    }  # it is no sum over rows, and has tests of its own
    assert built_in <= set(re.findall(r"[\w-]+", OPTIONS["loss"].text))


def test_the_parameters_of_a_dataclass_with_slots_reach_its_rows():
    @dataclass(frozen=True, slots=True)
    class Slotted(Expectile):
        level: float = 0.9

    assert Slotted().parameters == (0.9, 0.0)
