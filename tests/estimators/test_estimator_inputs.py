import json
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.exceptions import ConvergenceWarning

import thinwire

X, Y = make_classification(120, 5, n_redundant=0, flip_y=0.2, random_state=0)
X = X.astype(np.float32).astype(np.float64)


def fitted(X=X, y=Y, **given):
    return thinwire.LogisticRegression(**{"tol": 1e-10, "nodes": 3, **given}).fit(X, y)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([-1, 1]),
        np.array([2, 7], np.uint8),
        np.array([2.0, 7.0]),
        np.array([False, True]),
        np.array(["no", "yes"]),
        np.array(["10", "9"]),
        np.array(["", "NA"]),
        np.array(["A", "a"], object),
    ],
    ids=str,
)
def test_any_two_labels_give_one_model_and_come_back(labels):
    usual, other = fitted(), fitted(y=labels[Y])
    np.testing.assert_array_equal(other.coef_, usual.coef_)
    np.testing.assert_array_equal(other.classes_, labels, strict=True)
    np.testing.assert_array_equal(other.predict(X), labels[usual.predict(X)], strict=True)


def test_one_class_is_an_error():
    with pytest.raises(ValueError, match="only one class"):
        fitted(y=np.ones(120))


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "convert",
    [sparse.csr_array, sparse.csc_matrix, np.float32, pd.DataFrame, read_only, np.asfortranarray, np.ndarray.tolist],
)
def test_every_kind_of_array_gives_one_model_and_is_left_alone(convert):
    given = convert(X)
    before, usual, other = pickle.dumps(given), fitted(), fitted(given, read_only(Y))
    np.testing.assert_allclose(other.coef_, usual.coef_, atol=1e-4)
    np.testing.assert_allclose(other.intercept_, usual.intercept_, atol=1e-4)
    np.testing.assert_array_equal(other.predict(given), usual.predict(X))
    assert pickle.dumps(given) == before


@pytest.mark.parametrize("is_sparse", [False, True])
def test_rows_are_not_copied_or_made_dense(is_sparse):
    rng = np.random.default_rng(0)
    rows = (
        sparse.random_array((20_000, 2000), density=0.05, format="csr", rng=rng)
        if is_sparse
        else rng.random((20_000, 100))
    )
    y, estimator = rng.random(20_000), thinwire.Lasso(1.0, nodes=4)
    estimator.fit(rows[:100], y[:100])
    tracemalloc.start()
    estimator.fit(rows, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.5 * 8 * rows.size


def test_set_params_after_clone_takes_effect():
    changed = clone(fitted()).set_params(C=0.01, l1_ratio=1.0, nodes=2).fit(X, Y)
    np.testing.assert_array_equal(changed.coef_, fitted(C=0.01, l1_ratio=1.0, nodes=2).coef_)
    assert changed.results_[0].nodes == 2
    assert np.count_nonzero(changed.coef_) < 5


def test_the_run_is_reported_and_a_short_one_warns():
    done = fitted()
    assert done.gap_ <= 1e-10
    assert done.bytes_total_ > done.bytes_per_link_ > done.n_rounds_ > 0
    with pytest.warns(ConvergenceWarning, match="round limit"):
        assert not fitted(max_iter=5).converged_
    with pytest.warns(ConvergenceWarning):
        thinwire.LassoCV(alphas=3, max_iter=2).fit(X, Y)


@pytest.mark.parametrize(
    "model, y",
    [
        (thinwire.LassoCV(alphas=10), Y),
        (thinwire.Ridge(), np.tile(Y, (20, 1)).T),
        (thinwire.LinearSVC(), np.arange(120) % 12),
    ],
)
def test_the_round_limit_holds_for_each_fit_on_its_own(model, y):
    limited = clone(model).set_params(max_iter=60).fit(X, y)
    assert limited.converged_ and limited.n_rounds_ > 40
    assert np.array_equal(limited.coef_, clone(model).fit(X, y).coef_)


def test_tables_reach_the_other_settings_by_name():
    site = np.array(["north", "south", "west"])[np.arange(120) % 3]
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "ward": np.where(X[:, 2] > 0, "x", "y")})
    settings = {"site_intercepts": True, "inference": True, "metrics": True}
    ours = thinwire.LogisticRegression(C=np.inf, settings=settings).fit(table, Y, node=site)
    plain = np.column_stack([X[:, :2], X[:, 2] <= 0, site == "south", site == "west"])
    assert ours.features_ == ["a", "b", "ward=y", "site=south", "site=west"]
    np.testing.assert_allclose(
        ours.predict_proba(table, node=site), fitted(plain, C=np.inf).predict_proba(plain), atol=1e-5
    )
    assert list(ours.metrics_.sites) == ["north", "south", "west"]
    assert ours.inference_.terms[1:] == ours.features_
    with pytest.raises(ValueError, match="none for 'east'"):
        ours.predict(table[:1], node=["east"])


def test_an_offset_is_an_exposure():
    exposure = np.random.default_rng(0).uniform(1, 5, 120)
    counts = np.random.default_rng(1).poisson(exposure * np.exp(X[:, 0] / 2))
    with_offset = thinwire.PoissonRegressor(alpha=0).fit(X, counts, offset=np.log(exposure))
    rates = thinwire.PoissonRegressor(alpha=0).fit(X, counts / exposure, sample_weight=exposure)
    np.testing.assert_allclose(with_offset.predict(X, offset=np.log(exposure)), exposure * rates.predict(X), 1e-4)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (thinwire.Lasso(-1), "strength"),
        (thinwire.Lasso("big"), "strength"),
        (thinwire.Ridge([1, 2]), "2 entries"),
        (thinwire.ElasticNet(l1_ratio=2), "l1_ratio"),
        (thinwire.Lasso(nodes=0), "nodes"),
        (thinwire.Lasso(settings={"l1": 1}), "cannot hold 'l1'"),
        (thinwire.LogisticRegression(C=0), "C must"),
        (thinwire.LogisticRegression("l3"), "penalty must"),
        (thinwire.LinearSVC(multi_class="crammer_singer"), "ovr"),
        (thinwire.LogisticRegressionCV(scoring="f1"), "GridSearchCV"),
        (thinwire.LinearSVCCV(scoring="neg_log_loss"), "cannot score"),
        (thinwire.RidgeCV(scoring="r2"), "give cv"),
    ],
)
def test_bad_parameters_are_named(estimator, message):
    with pytest.raises(thinwire.InputError, match=message):
        estimator.fit(X, Y)


RANK = """
import json, sys, numpy as np, thinwire
from mpi4py import MPI
rank, stored = MPI.COMM_WORLD.rank, np.load(sys.argv[1])
own = stored["y"] == ["absent", "no", "yes"][rank]
X, y = stored["X"][own], stored["y"][own]
one = thinwire.LogisticRegression(C=0.1, class_weight="balanced", tol=1e-10).fit(X, y)
chosen = thinwire.RidgeCV([1, 30, 1000], tol=1e-10).fit(X[:, 1:], X[:, 0] + (y == "yes"))
folded = thinwire.LogisticRegressionCV(Cs=[1e-6, 1.0], cv=3).fit(X, y)
with open(f"{sys.argv[1]}.{rank}", "w") as file:
    json.dump([one.classes_.tolist(), one.coef_.tolist(), chosen.best_score_, folded.C_], file)
"""


def test_each_rank_gives_its_own_rows_even_none_or_one_class(tmp_path):
    pytest.importorskip("mpi4py")
    np.savez(tmp_path / "rows.npz", X=X, y=np.array(["no", "yes"])[Y])
    launcher = [Path(sys.executable).with_name("mpiexec"), "-n", "3"]
    subprocess.run([*launcher, sys.executable, "-c", RANK, tmp_path / "rows.npz"], check=True, timeout=300)
    for rank in range(3):
        classes, coef, score, C = json.loads((tmp_path / f"rows.npz.{rank}").read_text())
        assert (classes, C) == (["no", "yes"], 1.0)
        np.testing.assert_allclose(coef, fitted(C=0.1, class_weight="balanced").coef_, atol=1e-4)
        assert score == pytest.approx(thinwire.RidgeCV([1, 30, 1000]).fit(X[:, 1:], X[:, 0] + Y).best_score_)
