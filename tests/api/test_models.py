"""Every loss with every penalty, against CVXPY."""

import numpy as np
import pytest
from oracle import LOSSES, PENALTIES, Reference, make_rows, shards
from scipy import sparse

import thinwire


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("loss", LOSSES)
def test_reaches_the_pooled_optimum(loss, penalty):
    seed = LOSSES.index(loss) + list(PENALTIES).index(penalty)
    (X, y), settings = make_rows(loss, seed), {"intercept": seed % 3 > 0, **PENALTIES[penalty]}
    result = thinwire.fit(shards(sparse.csr_array(X) if seed % 2 else X, y), loss=loss, **settings)
    Reference(X, y, loss, **settings).check(result)
    if penalty != "only signs":
        assert result.stopped_by == "duality gap"


@pytest.mark.parametrize("loss", LOSSES)
def test_weights_offsets_and_standardising(loss):
    X, y = make_rows(loss, 20)
    rng = np.random.default_rng(0)
    weights, offset = rng.exponential(size=len(y)), rng.normal(size=len(y)) / 4 * (loss != "multinomial")
    settings = {"l1": 0.02, "l2": 0.01, "standardize": True, "lower": -0.3}
    result = thinwire.fit(shards(X, y, weights, offset), loss=loss, **settings)
    Reference(X, y, loss, weights, None if loss == "multinomial" else offset, **settings).check(result)


@pytest.mark.filterwarnings("ignore::thinwire.NotConvergedWarning")
@pytest.mark.parametrize("penalty", ["l1", "l2", "free columns", "bounds and l1", "groups", "l1 ball", "simplex"])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_gap_is_never_below_the_true_error(loss, penalty):
    X, y = make_rows(loss, 30)
    reference = Reference(X, y, loss, **PENALTIES[penalty])
    for tol in (0.3, 3e-2, 1e-3):
        result = thinwire.fit(shards(X, y), loss=loss, tol=tol, **PENALTIES[penalty])
        assert result.gap <= tol
        reference.check(result, tol)


@pytest.mark.parametrize("class_weight", ["balanced", {1: 3.0}])
def test_class_weights_are_row_weights(class_weight):
    X, y = make_rows("logistic", 3)
    counts = {label: np.mean(y == label) for label in (-1, 1)}
    weights = np.array([1 / counts[label] if class_weight == "balanced" else class_weight.get(label, 1) for label in y])
    result = thinwire.fit(shards(X, y), loss="logistic", l2=0.01, class_weight=class_weight)
    Reference(X, y, "logistic", weights, l2=0.01).check(result)


class EuclideanNorm(thinwire.Penalty):
    def value(self, w):
        return 0.05 * np.sqrt(8) * np.linalg.norm(w)

    def prox(self, v, step):
        return v * max(0.0, 1 - step * 0.05 * np.sqrt(8) / max(np.linalg.norm(v), 1e-300))


def test_a_penalty_given_by_its_prox_alone():
    X, y = make_rows("logistic", 4)
    result = thinwire.fit(shards(X, y), loss="logistic", penalty=EuclideanNorm())
    Reference(X, y, "logistic", group_l1=0.05, groups=[0] * 8).check(result)
    assert (result.gap, result.stopped_by) == (None, "optimality residual")


class DoubleSquared(thinwire.Loss):
    name = "double"
    max_curvature = 2.0

    @staticmethod
    def row(z, y, p, q):
        return (z - y) ** 2, 2 * (z - y), 2.0

    def slope_range(self, y):
        return -np.inf, np.inf

    def conjugate(self, a, y):
        return a * y + a**2 / 4


@pytest.mark.parametrize("method", ["auto", "econtrol-da", "eclk", "ds-admm"])
def test_a_new_loss_needs_no_change_to_a_method(method):
    X, y = make_rows("squared", 5)
    result = thinwire.fit(shards(X, y), loss=DoubleSquared(), l1=0.1, method=method)
    assert result.converged
    assert result.objective == pytest.approx(2 * Reference(X, y, "squared", l1=0.05).optimum, rel=1e-6)


@pytest.mark.parametrize("loss", ["squared", "logistic", "multinomial"])
@pytest.mark.parametrize("penalty", [{"l1": 0.01}, {"l2": 0.01}])
def test_more_columns_than_rows(loss, penalty):
    X, y = make_rows(loss, 6, rows=60, width=350 if loss != "multinomial" else 110)
    Reference(X, y, loss, **penalty).check(thinwire.fit(shards(X, y), loss=loss, **penalty))
