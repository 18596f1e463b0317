"""Nearly dependent columns, huge cells, separation and users' own terms: the right answer, or no claim of one."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import LOSSES, Reference, make_rows, shards
from scipy import sparse

import thinwire
from thinwire.certificate.rounding import scaling_checksum
from thinwire.network import Network
from thinwire.protocols.tracked import TrackedSum

FAMILIES = {"squared": sm.families.Gaussian(), "logistic": sm.families.Binomial(), "poisson": sm.families.Poisson()}
quiet = pytest.mark.filterwarnings("ignore::thinwire.NotConvergedWarning", "ignore::thinwire.DataWarning")


def mixed(X, condition, seed=0):
    """Columns with the same span and this condition number, and the matrix that makes them."""
    turn = np.linalg.qr(np.random.default_rng(seed).normal(size=(X.shape[1],) * 2))[0]
    mixing = np.geomspace(1, 1 / condition, X.shape[1])[:, None] * turn
    return X @ mixing, mixing


def glm(loss, X, y):
    return sm.GLM(y.clip(0) if loss == "logistic" else y, sm.add_constant(X), FAMILIES[loss]).fit(tol=1e-13)


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_is_proven_on_columns_of_condition_1e10(loss):
    X, y = make_rows(loss, 1, width=5, uneven=False)
    result, optimum = thinwire.fit(shards(mixed(X, 1e10)[0], y), loss=loss), Reference(X, y, loss).optimum
    assert result.stopped_by == "duality gap" and result.gap <= 1e-6
    assert result.objective == pytest.approx(optimum, rel=3e-6)  # mixing rounds the weakest direction at 1e-6


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(0, 10), st.sampled_from(list(FAMILIES)), st.booleans())
def test_standard_errors_follow_a_change_of_columns(seed, digits, loss, is_sparse):
    X, y = make_rows(loss, seed, width=4, uneven=False)
    (columns, mixing), peer = mixed(X, 10.0**digits, seed), glm(loss, X, y)
    found = thinwire.fit(shards(sparse.csr_array(columns) if is_sparse else columns, y), loss=loss, inference=True)
    back = np.linalg.inv(mixing)
    errors = np.sqrt((back @ peer.cov_params()[1:, 1:] @ back.T).diagonal())
    np.testing.assert_allclose(found.inference.standard_error[1:], errors, rtol=1e-3)
    assert (np.abs(found.coef - back @ peer.params[1:]) < 1e-3 * errors).all()


@pytest.mark.parametrize("given", [{}, {"method": "fista"}, {"method": "ds-admm"}, {"topology": "ring"}])
def test_a_cubic_in_calendar_years(given):
    rng = np.random.default_rng(2)
    year = rng.integers(1995, 2016, 300).astype(float)
    y = ((year - 2005) / 10) ** 3 + rng.normal(size=300) / 5
    result = thinwire.fit(shards(year[:, None] ** [1, 2, 3], y), **given)
    assert result.converged and result.coef[2] == pytest.approx(np.polyfit(year - 2005, y, 3)[0], rel=1e-3)


def test_unpenalised_powers_beside_penalised_columns():
    X, y = make_rows("squared", 3, width=3, uneven=False)
    u = np.linspace(-1, 1, len(y))[:, None]
    y, penalty = y + 3 * u[:, 0] ** 3, {"l1": 0.05, "l1_weights": [1, 1, 1, 0, 0, 0]}
    result = thinwire.fit(shards(np.hstack([X, (2000 + 10 * u) ** [1, 2, 3]]), y), **penalty)
    optimum = Reference(np.hstack([X, u ** [1, 2, 3]]), y, "squared", **penalty).optimum
    assert result.converged and result.objective == pytest.approx(optimum, rel=2e-6)


@quiet
@pytest.mark.parametrize("given", [{"lower": -1e30}, {"method": "fista", "method_options": {"precondition": False}}])
def test_columns_that_cannot_be_mixed_are_never_falsely_converged(given):
    X, y = make_rows("squared", 4, width=4, uneven=False)
    result = thinwire.fit(shards(mixed(X, 1e8)[0], y), max_rounds=600, **given)
    assert not result.converged or result.objective < Reference(X, y, "squared").optimum * (1 + 2e-6)


@quiet
@pytest.mark.parametrize("condition", [1, 1e8])
def test_too_many_free_coefficients_for_a_proof(monkeypatch, condition):
    monkeypatch.setattr("thinwire.protocols.setup.MAX_POOLED", 3)
    X, y = make_rows("squared", 5, uneven=False)
    result = thinwire.fit(shards(mixed(X, condition)[0], y), max_rounds=600)
    assert result.gap is None and (result.converged or condition > 1)
    assert not result.converged or result.objective < Reference(X, y, "squared").optimum * (1 + 2e-6)


def least_squares(A, b, shift=0.0):
    return thinwire.LocalFunction(lambda x: np.sum((A @ x - b) ** 2) / 2 + shift, lambda x: (A @ x - b) @ A)


@quiet
@pytest.mark.parametrize("start", [0.0, 1.0])
@pytest.mark.parametrize(("width", "condition"), [(5, 1), (5, 1e2), (5, 1e5), (5, 1e8), (120, 1), (120, 1e8)])
def test_users_functions_converge_truly_or_say_so(width, condition, start):
    X, y = make_rows("squared", 6, rows=600, width=width, uneven=False)
    functions = [least_squares(*part) for part in shards(mixed(X, condition)[0], y, cuts=(0.5,))]
    result = thinwire.minimize(functions, np.full(width, start), max_rounds=500)
    assert result.converged or condition > 1e3
    assert not result.converged or result.objective < np.linalg.lstsq(X, y)[1][0] / 2 * (1 + 1e-6)


@pytest.mark.parametrize("shift", [0.0, -50.0])
def test_users_functions_whose_minimum_is_zero_or_less(shift):
    X = make_rows("squared", 7, uneven=False)[0]
    result = thinwire.minimize([least_squares(X, X @ np.arange(8.0), shift)], np.zeros(8))
    assert result.converged and result.coef == pytest.approx(np.arange(8), abs=1e-4)


@dataclass(frozen=True)
class Quadratic(thinwire.Loss):
    """The squared loss less y^2 / 2, which is zero at the start and negative from there on."""

    name = "quadratic"
    max_curvature = 1.0

    @staticmethod
    def row(z, y, p, q):
        return z * (z / 2 - y), z - y, 1.0

    def slope_range(self, y):
        return -np.inf, np.inf

    def conjugate(self, a, y):
        return (a + y) ** 2 / 2


@pytest.mark.parametrize("given", [{}, {"l1": 0.05}, {"l2": 0.1, "intercept": False}, {"l1": 0.05, "method": "fista"}])
def test_a_loss_that_goes_negative(given):
    X, y = make_rows("squared", 8, uneven=False)
    own, usual = (thinwire.fit(shards(X, y), loss=loss, **given) for loss in (Quadratic(), "squared"))
    assert own.stopped_by == "duality gap" and own.coef == pytest.approx(usual.coef, abs=2e-3)
    assert own.objective == pytest.approx(usual.objective - np.mean(y**2) / 2, rel=1e-5) and own.objective < 0


class Reward(thinwire.Penalty):
    def value(self, w):
        return -10 * w.sum()

    def prox(self, v, step):
        return v + 10 * step


def test_a_penalty_that_goes_negative():
    X, y = make_rows("squared", 8, uneven=False)
    result = thinwire.fit(shards(X, y), penalty=Reward(), intercept=False)
    assert result.converged and result.objective < 0
    np.testing.assert_allclose(result.coef, np.linalg.solve(X.T @ X, X.T @ y + 10 * len(y)), atol=1e-3)


@pytest.mark.parametrize("count", [1, 15])
@pytest.mark.parametrize("penalty", [{}, {"l1": 0.01}])
@pytest.mark.parametrize("loss", ["huber:0.8", "quantile:0.3"])
def test_far_targets_add_a_constant_and_nothing_else(loss, penalty, count):
    X, y = make_rows(loss, 9, width=3)
    near, far = (y + size * (np.arange(len(y)) % 16 == 3) * (np.arange(len(y)) < 16 * count) for size in (30, 1e12))
    result, reference = thinwire.fit(shards(X, far), loss=loss, **penalty), Reference(X, near, loss, **penalty)
    slope = float(loss.partition(":")[2])
    assert result.converged and result.rounds < 400
    assert result.objective == pytest.approx(reference.optimum + slope * np.mean(far - near), rel=1e-12)
    reference.w.value, reference.b.value = result.coef, np.array([result.intercept])
    assert reference.problem.objective.value < reference.optimum * (1 + 2e-5)


def test_far_targets_on_a_path():
    X, y = make_rows("huber", 9, width=3)
    near, far = (thinwire.path(shards(X, np.r_[code, y[1:]]), loss="huber", alphas=5) for code in (50, 1e12))
    assert far.converged
    np.testing.assert_allclose(far.coefs, near.coefs, atol=2e-3)


@pytest.mark.parametrize("loss", ["squared", "huber:0.8"])
def test_a_far_target_with_a_column_of_its_own_is_fitted(loss):
    X, y = make_rows(loss, 10, width=3)
    result = thinwire.fit(shards(np.c_[X, np.arange(len(y)) == 0], np.r_[1e9, y[1:]]), loss=loss)
    assert result.converged and result.coef[3] == pytest.approx(1e9, rel=1e-6)
    assert result.objective == pytest.approx(Reference(X[1:], y[1:], loss).optimum * 239 / 240, rel=1e-5)


@pytest.mark.parametrize("cell", [1e10, -1e10, 1e30])
@pytest.mark.parametrize("penalty", [{}, {"l1": 0.01}, {"l2": 0.01}])
@pytest.mark.parametrize("loss", ["logistic", "squared-hinge", "hinge"])
def test_a_huge_cell_is_left_behind_or_pins_its_coefficient(loss, penalty, cell):
    X, y = make_rows(loss, 11, width=3, uneven=False)
    X[:, 0] += y
    X[0, 0], y[0] = cell, 1
    others = {name: strength * 240 / 239 for name, strength in penalty.items()}
    optimum = Reference(X[1:, int(cell < 0) :], y[1:], loss, **others).optimum * 239 / 240
    result = thinwire.fit(shards(X, y), loss=loss, **penalty)
    assert result.converged and result.rounds < 700 and result.objective == pytest.approx(optimum, rel=2e-6)


def test_a_rescaled_fit_resumes_to_the_same_bits(tmp_path):
    X, y = make_rows("logistic", 11, width=3, uneven=False)
    X[:, 0] += y
    X[0, 0], y[0] = 1e12, 1
    whole = thinwire.fit(shards(X, y), loss="logistic")
    cut = thinwire.fit(
        shards(X, y), loss="logistic", checkpoint=tmp_path, callback=lambda _, at: at.safeguards.rescalings > 0
    )
    resumed = thinwire.fit(shards(X, y), loss="logistic", checkpoint=tmp_path)
    assert not cut.converged and resumed.resumed_from_round and (resumed.coef == whole.coef).all()


@pytest.mark.parametrize("errors", [True, "robust"])
@pytest.mark.parametrize(("level", "named"), [("c", ["ward=c"]), ("a", ["(intercept)", "ward=b", "ward=c"])])
@pytest.mark.parametrize("loss", ["logistic", "poisson"])
def test_separated_terms_are_named_and_the_others_keep_their_tests(loss, level, named, errors):
    X, y = make_rows(loss, 12, width=2)
    table = pd.DataFrame({"u": X[:, 0], "v": X[:, 1], "ward": np.resize(list("abc"), len(y)), "y": y.clip(0)})
    table.loc[table.ward == level, "y"] = 0
    with pytest.warns(thinwire.DataWarning, match="ward=c.*no finite estimate"):
        result = thinwire.fit([table[:100], table[100:]], target="y", loss=loss, inference=errors)
    found, rest = result.inference, table[table.ward != level]
    assert result.converged and result.undetermined.separated == named
    for values in (found.estimate, found.standard_error, found.p_value, found.ratio):
        assert np.array(found.terms)[np.isnan(values)].tolist() == named
    design = sm.add_constant(np.c_[rest.u, rest.v, rest.ward == "b"])
    peer = sm.GLM(rest.y.to_numpy(), design, FAMILIES[loss]).fit(cov_type="HC0" if errors == "robust" else "nonrobust")
    np.testing.assert_allclose(
        [found.estimate[1:3], found.standard_error[1:3]], [peer.params[1:3], peer.bse[1:3]], 1e-4
    )


def test_a_class_that_one_level_lacks():
    X, y = make_rows("multinomial", 13, width=2)
    marked = (np.arange(len(y)) < 40) & (y != 2)
    with pytest.warns(thinwire.DataWarning, match="2 against 0: x2"):
        result = thinwire.fit(shards(np.c_[X, marked], y), loss="multinomial", inference=True)
    assert np.argwhere(np.isnan(result.inference.p_value)).tolist() == [[1, 3]]


def test_strong_effects_are_not_called_separated():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2))
    y = 40 * X[:, 0] + rng.logistic(size=2000) > 0
    result = thinwire.fit(shards(X, y), loss="logistic", inference=True)
    assert result.undetermined is None
    np.testing.assert_allclose(result.inference.standard_error, glm("logistic", X, 1.0 * y).bse, rtol=1e-3)


def test_equal_columns_share_their_coefficient_and_are_named():
    X, y = make_rows("squared", 14, width=2)
    with pytest.warns(thinwire.DataWarning, match="'x1', 'x2': not identified"):
        result = thinwire.fit(shards(X[:, [0, 1, 1]], y))
    np.testing.assert_allclose(result.coef, glm("squared", X, y).params[[1, 2, 2]] / [1, 2, 2], atol=1e-5)


@pytest.mark.parametrize("fault", ["steps", "memory"])
def test_nodes_that_work_out_other_numbers_get_no_gap(monkeypatch, fault):
    """As if the nodes had other tuning constants than the coordinator."""
    X, y = make_rows("logistic", 15)
    update = TrackedSum.update

    def unlike(tracked, network, vectors, scalars, precision, purpose):
        if fault == "memory" and purpose == "updates":
            tracked.sent[2] += precision.steps / 3
        return update(tracked, network, vectors, scalars, precision, purpose)

    if fault == "steps":
        send = thinwire.protocols.tracked._send
        monkeypatch.setattr("thinwire.protocols.tracked._send", lambda *a: send(*a[:3], a[3] * 1.25, *a[4:]))
    monkeypatch.setattr(TrackedSum, "update", unlike)
    with pytest.raises(thinwire.NodeError, match="do not add up"):
        thinwire.fit(shards(X, y), loss="logistic", l1=0.01, tol=1e-2, prefer="bytes")


def test_a_node_with_other_scales_gets_no_proof_from_newtons_method(monkeypatch):
    total = Network.sum

    def unlike(network, values, purpose, *bound, **more):
        checksum = values == scalings[-1] if scalings else False
        return total(
            network, values + 1e-6 * checksum * (np.arange(len(values)) == 2)[:, None], purpose, *bound, **more
        )

    def noted(problem):
        scalings.append(scaling_checksum(problem))
        return scalings[-1]

    scalings = []
    monkeypatch.setattr("thinwire.methods.auto.newton.method.scaling_checksum", noted)
    monkeypatch.setattr(Network, "sum", unlike)
    with pytest.raises(thinwire.NodeError, match="do not add up"):
        thinwire.fit(shards(*make_rows("logistic", 15)), loss="logistic", l1=0.01)


@pytest.mark.parametrize("settings", [{}, {"l2": 1e-3}, {"l1": 1e-3, "standardize": True}])
def test_a_column_that_varies_only_in_its_last_digits_is_fitted_or_refused(settings):
    X, y = np.random.default_rng(0).normal(size=(2, 400, 2))
    y = 2 * X[:, 0] + y[:, 0]
    assert thinwire.fit([(X + np.array([1e12, 0]), y)], nodes=2, **settings).coef[0] == pytest.approx(2, abs=0.2)
    with pytest.raises(thinwire.InputError, match=r"column 'x0' varies only.*subtract about 1e\+14"):
        thinwire.fit([(X + np.array([1e14, 0]), y)], nodes=2, **settings)


@quiet
def test_columns_that_are_constant_but_for_rounding_or_small_beside_l2_are_taken():
    X = np.random.default_rng(0).dirichlet(np.ones(50), 400)
    assert thinwire.fit([(np.column_stack([X[:, 0], X.sum(axis=1)]), X[:, 1])], nodes=2, l2=1.0).converged


@pytest.mark.parametrize("settings", [{"inference": "robust"}, {"l2": 0.1}])
def test_counts_without_any_event_have_no_model(settings):
    with pytest.raises(thinwire.InputError, match="every count is zero"):
        thinwire.fit([(np.arange(20.0)[:, None], np.zeros(20))], loss="poisson", **settings)
