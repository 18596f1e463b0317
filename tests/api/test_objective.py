"""The objective means the same for every input: awkward scales, shards and weights."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import Reference, make_rows, shards
from scipy import sparse

import thinwire

TIGHT = {"tol": 1e-11}


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_a_large_l1_leaves_only_the_intercept(loss):
    X, y = make_rows(loss)
    result = thinwire.fit(shards(X, y), loss=loss, l1=100.0)
    assert result.converged and not result.coef.any()
    assert result.intercept == pytest.approx(y.mean() if loss == "squared" else 2 * np.arctanh(y.mean()), rel=1e-12)


@pytest.mark.parametrize("shift", [1000, 1.7e9])
def test_shifting_the_target_moves_only_the_intercept(shift):
    X, y = make_rows("squared")
    plain, shifted = (thinwire.fit(shards(X, target), l1=0.02) for target in (y, y + shift))
    assert shifted.converged
    np.testing.assert_allclose(shifted.coef, plain.coef, atol=1e-5)
    assert shifted.intercept - shift == pytest.approx(plain.intercept, abs=1e-4)


@given(st.lists(st.floats(0, 1), max_size=6), st.booleans(), st.sampled_from(["logistic", "poisson", "squared"]))
def test_any_split_gives_one_answer(cuts, by_label, loss):
    X, y = make_rows(loss, 1)
    order = np.argsort(y) if by_label else np.arange(len(y))
    settings = {"loss": loss, "l1": 0.01, "l2": 0.01, **TIGHT}
    pooled, split = (
        thinwire.fit([(X, y)], **settings),
        thinwire.fit(shards(X[order], y[order], cuts=sorted(cuts)), **settings),
    )
    assert pooled.converged and split.converged
    np.testing.assert_allclose(split.coef, pooled.coef, atol=1e-4)
    assert split.objective == pytest.approx(pooled.objective, rel=1e-10)


@pytest.mark.parametrize("factor", [1e-12, 1e-4, 1e4, 1e12])
@pytest.mark.parametrize("loss", ["squared", "quantile:0.3"])
def test_the_solution_scales_with_the_target(loss, factor):
    X, y = make_rows(loss)
    plain = thinwire.fit(shards(X, y), loss=loss, l1=0.02)
    scaled = thinwire.fit(shards(X, factor * y), loss=loss, l1=0.02 * (factor if loss == "squared" else 1))
    assert scaled.converged
    np.testing.assert_allclose(scaled.coef / factor, plain.coef, atol=2e-3)


@pytest.mark.parametrize("value", [0.0, 7.3])
@pytest.mark.parametrize("settings", [{}, {"l1": 0.1}, {"l2": 0.1, "loss": "quantile"}])
def test_a_constant_target(value, settings):
    X, y = make_rows("squared")
    result = thinwire.fit(shards(X, np.full_like(y, value)), **settings)
    assert result.converged and not result.coef.any() and result.intercept == pytest.approx(value)


@pytest.mark.parametrize("rows", [240, 5])
def test_an_exact_fit_stops(rows):
    X, _ = make_rows("squared", rows=rows)
    y = X @ np.arange(8.0) + 5
    result = thinwire.fit(shards(X, y))
    assert (result.converged, result.gap) == (True, None)
    np.testing.assert_allclose(result.predict(X), y, atol=1e-7)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("penalty", [{"l1": 0.01}, {"l2": 0.01}, {}, {"l1": 1e-7}])
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_nearly_constant_constant_empty_and_duplicate_columns(loss, penalty, form):
    X, y = make_rows(loss, 2)
    X = np.column_stack([X[:, 1:], 1 + 1e-3 * X[:, 0], np.full(len(y), 3.7), np.zeros(len(y)), X[:, 2]])
    result = thinwire.fit(shards(form(X), y), loss=loss, **penalty)
    Reference(X, y, loss, **penalty).check(result)


def test_a_column_like_a_timestamp():
    X, y = make_rows("squared", 2)
    plain = thinwire.fit(shards(X, y), l1=0.01)
    shifted = thinwire.fit(shards(X + np.eye(8)[0] * 1.7e12, y), l1=0.01)
    assert shifted.converged
    np.testing.assert_allclose(shifted.coef, plain.coef, atol=1e-3)


@pytest.mark.parametrize("loss", ["logistic", "hinge", "squared-hinge"])
def test_huge_margins_stay_finite(loss):
    X, y = make_rows(loss, 3)
    X[:5] *= 1e4
    Reference(X, y, loss, l2=0.01).check(thinwire.fit(shards(X, y), loss=loss, l2=0.01))


@pytest.mark.parametrize("loss", ["logistic", "hinge", "squared-hinge", "multinomial"])
def test_separable_classes_without_a_penalty(loss):
    X, _ = make_rows("squared")
    y = np.digitize(X[:, 0], np.quantile(X[:, 0], [0.3, 0.6] if loss == "multinomial" else [0.5]))
    with pytest.raises(thinwire.InputError, match=r"separable.*l2"):
        thinwire.fit(shards(X, y), loss=loss)


def test_bounds_hold_in_the_users_units():
    X, y = make_rows("squared", 4)
    X[:, 3] = 2.0
    settings = {"l1": 0.01, "lower": 0.05, "upper": 0.3, "standardize": True}
    result = thinwire.fit(shards(X, y), **settings)
    assert result.coef.min() >= 0.05 and result.coef.max() <= 0.3
    Reference(X, y, "squared", **settings).check(result)


def test_integer_weights_repeat_rows_and_zero_weights_drop_them():
    X, y = make_rows("logistic", 5)
    counts = np.random.default_rng(0).integers(0, 4, len(y))
    counts[:48] = 0  # the coordinator's whole shard
    weighted = thinwire.fit(shards(X, y, counts), loss="logistic", l1=0.01, **TIGHT)
    repeated = thinwire.fit([(X.repeat(counts, axis=0), y.repeat(counts))], loss="logistic", l1=0.01, **TIGHT)
    np.testing.assert_allclose(weighted.coef, repeated.coef, atol=1e-6)


@pytest.mark.parametrize("heavy_row", [0, -1])
@pytest.mark.parametrize("loss", ["squared", "logistic", "hinge", "poisson"])
def test_one_heavy_row(loss, heavy_row):
    X, y = make_rows(loss, 6)
    weights = np.ones(len(y))
    weights[heavy_row] = 1e4
    Reference(X, y, loss, weights, l1=1e-3).check(thinwire.fit(shards(X, y, weights), loss=loss, l1=1e-3))


def test_counts_in_the_millions():
    X, y = make_rows("poisson", 7)
    small, large = (thinwire.fit(shards(X, k * y), loss="poisson", l1=0.01 * k) for k in (1, 1e6))
    assert large.converged
    np.testing.assert_allclose(large.coef, small.coef, atol=1e-4)


@pytest.mark.parametrize(("limit", "prefer"), [(3, None), (3, "bytes"), (4, "bytes"), (7, "bytes")])
def test_the_round_limit_returns_the_best_model_with_a_warning(limit, prefer):
    X, y = make_rows("logistic")
    with pytest.warns(thinwire.NotConvergedWarning, match="round limit"):
        result = thinwire.fit(shards(X, y), loss="logistic", l1=0.01, max_rounds=limit, prefer=prefer)
    assert not result.converged and result.rounds == limit
    assert result.objective == min(entry["objective"] for entry in result.history)
    Reference(X, y, "logistic", l1=0.01).check(result, tol=None)


def test_a_tolerance_beyond_float64_ends_soon():
    X, y = make_rows("logistic")
    with pytest.warns(thinwire.NotConvergedWarning, match="rounding errors"):
        result = thinwire.fit(shards(X, y), loss="logistic", l1=0.01, tol=1e-30)
    assert result.rounds < 300
    Reference(X, y, "logistic", l1=0.01).check(result, tol=None)


@pytest.mark.parametrize("l1", [1e-3, 1e-2, 0.1])
def test_a_penalty_that_is_faint_on_some_columns_only(l1):
    X, y = make_rows("squared", 8)
    X, y = X * np.geomspace(1, 1e4, 8), 1e5 * y
    result = thinwire.fit(shards(X, y), l1=l1)
    residuals = y - np.column_stack([X, np.ones(len(y))]) @ np.linalg.lstsq(np.column_stack([X, np.ones(len(y))]), y)[0]
    assert result.stopped_by == "duality gap"
    assert result.objective == pytest.approx(np.mean(residuals**2) / 2 + l1 * np.abs(result.coef).sum(), rel=1e-6)


@pytest.mark.parametrize(
    ("factor", "penalty"),
    [(0.01, {"l1": 0.02, "lower": -0.3, "upper": 0.5}), (100, {"group_l1": 5e-4, "groups": np.arange(8) // 3})],
)
def test_bounds_and_groups_are_proven_on_columns_of_any_scale(factor, penalty):
    X, y = make_rows("squared", 3, rows=40, uneven=False)
    X, y = X * 10.0 ** np.array([4, -3, 0, 4, 3, -2, 4, 1]), factor * y
    Reference(X, y, "squared", **penalty).check(thinwire.fit(shards(X, y), **penalty))


def test_a_site_with_one_class_and_its_own_intercept():
    X, y = make_rows("logistic", 9)
    with pytest.warns(thinwire.DataWarning, match="site=node 1.*no finite estimate"):
        result = thinwire.fit([(X, y), (X[:5], np.ones(5))], loss="logistic", l2=0.01, site_intercepts=True)
    assert result.converged and result.rounds < 100
    assert result.objective == pytest.approx(
        Reference(X, y, "logistic", l2=0.01 * 245 / 240).optimum * 240 / 245, rel=2e-6
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"penalty": "l1"}, "l1= and l2="),
        ({"standardize": "no"}, "True or False, not 'no'"),
        ({"l1": "0.1"}, "not '0.1'"),
        ({"method_options": "batch=3"}, "mapping"),
        ({"groups": [0] * 8}, "without a group_l1"),
        ({"lower": [0] * 7 + [None]}, "no bound"),
        ({"checkpoint": True}, "folder"),
        ({"lambda_": 1}, "unknown setting"),
    ],
)
def test_mistaken_settings(settings, message):
    with pytest.raises(thinwire.InputError, match=message):
        thinwire.fit([make_rows("squared")], **settings)


def test_mistaken_labels():
    X, y = make_rows("logistic")
    with pytest.raises(thinwire.InputError, match="-1, 1 at node 0 but 0, 1 at node 1"):
        thinwire.fit([(X, y), (X, y.clip(0))], loss="logistic", l2=0.1)
    with pytest.raises(thinwire.InputError, match="fractions"):
        thinwire.fit([(X, X[:, 0])], loss="logistic", l2=0.1)
