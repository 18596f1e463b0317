import itertools
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import enet_path
from threads import in_threads

import thinwire
from thinwire.runtime.checkpoint import supervisor
from thinwire.selection import gram, walks


def problem(seed=0, rows=240, columns=6):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    return X, X[:, :3] @ [0.8, -0.6, 0.4] + rng.normal(size=rows)


def shards(*arrays):
    return list(zip(*(np.split(array, (50, 130)) for array in arrays), strict=True))


def row_by_row(data, **given):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gram, "MAX_ENTRIES", 0)
        return thinwire.path(data, **given)


def objectives(result):
    return [step["objective"] for step in result.steps]


CLASSES = shards(problem()[0], problem()[1] > 0)
SHORT = {"loss": "logistic", "alphas": 6, "cv": 2}


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(walks, "SEGMENT", 2)


@pytest.mark.parametrize("given", [{}, {"max_rounds": 1000}], ids=["windows", "segments"])
def test_fifty_strengths_in_five_folds_take_under_a_hundred_rounds(given):
    found = thinwire.path(CLASSES, loss="logistic", cv=5, **given)
    assert found.rounds <= 100 and all(step["gap"] <= 1e-6 for step in found.steps) and found.converged
    whole = thinwire.path(CLASSES, loss="logistic", cv=5, prefer="bytes")
    assert whole.rounds > 2 * found.rounds and found.bytes_per_link < 1.5 * whole.bytes_per_link
    np.testing.assert_allclose(objectives(found), objectives(whole), rtol=1e-6)
    np.testing.assert_allclose(found.validation.scores, whole.validation.scores, rtol=1e-3)


@pytest.mark.parametrize(
    "given", [SHORT, SHORT | {"metric": "auc"}, {"alphas": 6, "cv": 3}, {"cv": "sites", "alphas": 3}]
)
def test_processes_find_the_same_in_the_rounds_that_are_reported(short_segments, given):
    data = CLASSES if "loss" in given else shards(*problem())
    alone = thinwire.path(data, **given)
    futures, board = in_threads(lambda backend: thinwire.path([data[backend.rank]], engine=backend, **given))
    for found in (future.result() for future in futures):
        np.testing.assert_array_equal(found.coefs, alone.coefs)
        np.testing.assert_array_equal(found.validation.mean, alone.validation.mean)
        assert (found.rounds, found.bytes_total, found.gap) == (alone.rounds, alone.bytes_total, alone.gap)
    assert board.rounds == alone.rounds


@pytest.mark.filterwarnings("ignore::thinwire.NotConvergedWarning")
@pytest.mark.parametrize("ending", ["crash", "callback"])
def test_interleaved_lanes_resume_to_the_same_bits(short_segments, tmp_path, monkeypatch, ending):
    monkeypatch.setattr(supervisor, "SAVE_SECONDS", 0)
    monkeypatch.setattr(supervisor, "SAVE_SHARE", np.inf)

    def work(steps, backend):
        count = itertools.count(1)

        def callback(run, progress):
            if (is_due := next(count) == steps) and ending == "crash":
                raise ZeroDivisionError
            return is_due

        return thinwire.path([CLASSES[backend.rank]], engine=backend, checkpoint=tmp_path, callback=callback, **SHORT)

    whole = thinwire.path(CLASSES, **SHORT)
    for steps in (31, 40):
        cut = in_threads(lambda backend, steps=steps: work(steps, backend))[0][0]
        assert cut.exception() if ending == "crash" else cut.result().stopped_by == "callback"
    resumed = in_threads(lambda backend: work(0, backend))[0][0].result()
    assert resumed.resumed_from_round > 10
    np.testing.assert_array_equal(resumed.coefs, whole.coefs)
    np.testing.assert_array_equal(resumed.validation.scores, whole.validation.scores)
    assert (resumed.rounds, resumed.bytes_total) == (whole.rounds, whole.bytes_total)


@pytest.mark.parametrize("given", [SHORT, {"alphas": 6, "cv": 2}])
def test_a_signal_ends_all_lanes_with_a_model(short_segments, tmp_path, given):
    count = itertools.count()

    def interrupt(run, progress):
        if next(count) == 12:
            signal.raise_signal(signal.SIGINT)

    with pytest.warns(thinwire.NotConvergedWarning, match="interruption"):
        cut = thinwire.path(CLASSES, checkpoint=tmp_path, callback=interrupt, **given)
    assert cut.validation is None and len(cut.alphas) == len(cut.coefs) >= 1 and next(count) < 20
    resumed = thinwire.path(CLASSES, checkpoint=tmp_path, **given)
    np.testing.assert_array_equal(resumed.coefs, thinwire.path(CLASSES, **given).coefs)


def test_a_fit_does_not_take_over_the_folder_of_a_path(tmp_path):
    thinwire.path(CLASSES, checkpoint=tmp_path, **SHORT)
    with pytest.raises(thinwire.InputError, match="the command was path"):
        thinwire.fit(CLASSES, loss="logistic", l1=1.0, checkpoint=tmp_path)


@settings(max_examples=6)
@given(st.integers(0, 10**6))
def test_a_least_squares_path_of_ill_scaled_columns_takes_three_rounds(seed):
    X, y = problem(seed)
    units = 10.0 ** np.random.default_rng(seed).integers(-6, 7, 6)
    found = thinwire.path(shards((X + 1e3) * units, y + 1e6), alphas=8, cv=4, standardize=True, tol=1e-9)
    _, coefs, _ = enet_path((X - X.mean(axis=0)) / X.std(axis=0), y - y.mean(), l1_ratio=1, alphas=8, tol=1e-13)
    assert found.rounds == 3 and all(step["gap"] <= 1e-9 for step in found.steps)
    np.testing.assert_allclose(found.coefs * units * X.std(axis=0), coefs.T, atol=5e-5)


@pytest.mark.parametrize(
    "given",
    [
        {"metric": "r2"},
        {"masked": True, "tol": 1e-7},
        {"l1_ratio": 0, "metric": "rmse"},
        {"group": True, "groups": [0, 0, 1, 1, 1, -1, 2, 3]},
        {"intercept": False, "nonnegative": True},
        {"standardize": True, "l1_weights": [0, 1, 2, 1, 1, 1, 1, 1]},
        {"cv": "sites", "l1_ratio": 0.5},
    ],
)
def test_gram_matrices_give_the_path_and_the_scores_of_the_rows(given):
    (X, y), rng = problem(), np.random.default_rng(1)
    X = np.column_stack([X, np.arange(240) == 7, np.full(240, 0.3)])  # one fold lacks the first of these
    extra = [rng.uniform(0, 2, 240), *[rng.normal(size=240)] * (given.get("metric") != "r2")]
    data = [(sparse.csr_array(X) if at == 1 else X, *rest) for at, (X, *rest) in enumerate(shards(X, y, *extra))]
    given = {"alphas": 4, "cv": 3, "tol": 1e-8} | given
    found, expected = thinwire.path(data, **given), row_by_row(data, **given)
    assert found.rounds <= 4 and found.converged
    np.testing.assert_allclose(found.alphas, expected.alphas, rtol=1e-6)
    np.testing.assert_allclose(objectives(found), objectives(expected), rtol=1e-7)
    np.testing.assert_allclose(found.validation.scores, expected.validation.scores, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(found.validation.weights, expected.validation.weights)


@pytest.mark.filterwarnings("ignore::thinwire.NotConvergedWarning")
@pytest.mark.parametrize("kind", ["huge cell", "standardised", "no noise", "twins"])
def test_rows_are_walked_where_a_gram_matrix_has_lost_the_digits(kind):
    X, y = problem()
    given = {"alphas": [1e-2, 1e-12], "cv": "sites", "max_rounds": 40}
    if kind == "huge cell":
        X[:50, 0] += 1e12
    elif kind == "standardised":  # without the first site, the column varies by far less than its pooled deviation
        X[:50, 0] += 1e10
        given |= {"alphas": [1e-1, 1e-2], "standardize": True}
    elif kind == "no noise":
        y = X @ np.arange(6.0)
    else:
        X[:, 1] = X[:, 0] + 1e-8 * y
    found, expected = thinwire.path(shards(X, y), **given), row_by_row(shards(X, y), **given)
    assert found.rounds > 4
    np.testing.assert_array_equal(found.coefs, expected.coefs)
