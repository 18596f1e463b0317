"""Paths whose strengths are solved a window at a time."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Reference, make_rows, shards
from scipy import sparse
from sklearn.linear_model import lasso_path
from threads import in_threads

import thinwire
from thinwire._utils.errors import MessageError
from thinwire.certificate import tangent_gap
from thinwire.methods.auto.windows.messages import Next, Window
from thinwire.methods.auto.windows.tuning import WINDOW
from thinwire.runtime.checkpoint import supervisor
from thinwire.runtime.job import open_job
from thinwire.selection import gram
from thinwire.settings import Settings

seeds = st.integers(0, 10**6)
GROUPS = np.append(np.arange(18) // 3, [-1, 6])
PENALTIES = {
    "lasso": {},
    "elastic net": {"l1_ratio": 0.5, "standardize": True},
    "ridge": {"l1_ratio": 0.0, "eps": 1e-2},
    "groups": {"group": True, "groups": GROUPS},
    "free columns": {"l1_weights": np.append([0, 0], np.linspace(0.5, 2, 18))},
    "bounds": {"lower": -0.2, "upper": 0.1, "intercept": False},
}
SPLITS = {"own rows": (0.4, 0.4, 0.7), "no own rows": (0, 0.3, 0.7), "one node": ()}


@pytest.fixture(autouse=True)
def _no_gram_path(monkeypatch):
    monkeypatch.setattr(gram, "MAX_ENTRIES", 0)


def windowed(data, **given):
    """The path, and how many of its strengths were proven in windows."""
    proven = []
    found = thinwire.path(data, callback=lambda run, progress: proven.append(progress.is_shared), **given)
    return found, sum(proven)


def single_fit(alpha, l1_ratio=1.0, group=False, eps=None, **others):
    return {"group_l1" if group else "l1": alpha * l1_ratio, "l2": alpha * (1 - l1_ratio), **others}


@pytest.mark.parametrize(
    ("loss", "penalty", "split"),
    [
        *zip(
            itertools.cycle(["logistic", "squared", "poisson", "logistic"]), [*PENALTIES] * 3, np.repeat([*SPLITS], 6)
        ),
        ("huber:1.35", "lasso", "own rows"),
        ("gamma", "elastic net", "no own rows"),
    ],
)
def test_each_strength_is_as_good_as_its_gap_says(loss, penalty, split):
    X, y = make_rows(loss, rows=400, width=20)
    weights, offset = np.random.default_rng(0).uniform(0, 2, 400), np.linspace(-0.3, 0.3, 400)
    data = shards(X, y, weights, offset, cuts=SPLITS[split])
    data[-1] = (sparse.csr_array(data[-1][0]), *data[-1][1:])
    found, proven = windowed(data, loss=loss, alphas=24, **{"eps": 0.03} | PENALTIES[penalty])
    assert proven == 24 and found.rounds < 70
    for place in (3, 12, 23):
        step, model = found.steps[place], found.model_at(place)
        reference = Reference(X, y, loss, weights, offset, **single_fit(step["alpha"], **PENALTIES[penalty]))
        reference.w.value, reference.b.value = model.coef, np.array([model.intercept])
        assert reference.problem.objective.value == pytest.approx(step["objective"], rel=1e-11)
        assert step["objective"] * (1 - step["gap"]) <= reference.optimum * (1 + 2e-8) and step["gap"] <= 1e-6


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_wide_lasso_takes_tens_of_rounds_where_one_fit_after_another_takes_hundreds(form):
    X, y = make_rows("squared", rows=80, width=500, uneven=False)
    data = [(form(X), y) for X, y in shards(X, y)]
    (found, proven), in_turn = windowed(data), thinwire.path(data, prefer="bytes")
    coefs = lasso_path(X - X.mean(axis=0), y - y.mean(), alphas=found.alphas, tol=1e-12, max_iter=10**5)[1]
    assert proven == 50 and found.rounds < 70 < in_turn.rounds / 5
    np.testing.assert_allclose(found.coefs, coefs.T, atol=2e-4)
    assert not found.coefs[0].any()


def test_a_tall_path_sends_no_hessian_and_few_more_bytes():
    data = shards(*make_rows("logistic", rows=8000, width=100, uneven=False), cuts=(0.25, 0.5, 0.75))
    found, in_turn = (thinwire.path(data, loss="logistic", prefer=prefer) for prefer in (None, "bytes"))
    assert found.rounds < in_turn.rounds / 3 and found.bytes_per_link < 1.4 * in_turn.bytes_per_link


@pytest.mark.parametrize("scale", [0.02, 0.05, 0.2, 5])
def test_rows_that_are_not_typical_give_way_to_pooled_hessians(scale):
    X, y = make_rows("logistic", rows=1200, width=20, uneven=False)
    X[:400, :10] *= scale
    found, proven = windowed(shards(X, y, cuts=(1 / 3, 2 / 3)), loss="logistic")
    assert proven == 50 and found.rounds < 90


def test_strengths_that_a_window_leaves_unproven_are_solved_in_turn(monkeypatch):
    data = shards(*make_rows("poisson"))
    expected = thinwire.path(data, loss="poisson", alphas=20, eps=0.05)
    monkeypatch.setitem(vars(WINDOW), "most_rounds", 1)
    found, proven = windowed(data, loss="poisson", alphas=20, eps=0.05)
    assert found.converged and proven == 0
    np.testing.assert_allclose(*([step["objective"] for step in each.steps] for each in (found, expected)), rtol=1e-6)


@pytest.mark.parametrize("given", [{"masked": True}, {"prefer": "bytes"}, {"max_rounds": 99}, {"topology": "ring"}])
def test_no_window_is_opened_where_its_rounds_or_bytes_would_not_suit(given):
    found, proven = windowed(shards(*make_rows("logistic")), loss="logistic", alphas=8, eps=0.3, **given)
    assert found.converged and proven == 0


CASES = {
    "tall": (make_rows("logistic", rows=900, width=60), {"loss": "logistic", "cv": 2}),
    "wide": (make_rows("squared", rows=60, width=200), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_processes_that_crash_and_resume_find_the_same_bits(case, tmp_path, monkeypatch):
    (rows, given), eps = CASES[case], 0.05
    data, given = shards(*rows, cuts=(0.5, 0.7)), given | {"alphas": 20, "eps": eps}
    monkeypatch.setattr(supervisor, "SAVE_SECONDS", 0)
    monkeypatch.setattr(supervisor, "SAVE_SHARE", np.inf)

    def work(steps, backend):
        count = itertools.count(1)

        def crash(run, progress):
            if next(count) == steps:
                raise ZeroDivisionError

        return thinwire.path([data[backend.rank]], engine=backend, checkpoint=tmp_path, callback=crash, **given)

    for steps in (3, 9, 12):
        assert in_threads(lambda backend, steps=steps: work(steps, backend))[0][0].exception()
    alone, resumed = thinwire.path(data, **given), in_threads(lambda backend: work(0, backend))[0][0].result()
    assert resumed.resumed_from_round > 5
    np.testing.assert_array_equal(resumed.coefs, alone.coefs)
    assert (resumed.rounds, resumed.bytes_total) == (alone.rounds, alone.bytes_total)


@settings(max_examples=8)
@given(seeds, st.sampled_from([0.0, 1e-4, 0.1]), st.sampled_from([0.0, 0.05]))
def test_a_tangent_plane_bounds_the_optimum_from_any_point(seed, distance, l2):
    (X, y), rng = make_rows("logistic", seed), np.random.default_rng(seed)
    given = {"loss": "logistic", "l1_weights": [0, 0, 1, 1, 1, 1, 1, 1]}
    best = thinwire.fit((X, y), l1=0.01, l2=l2 / 2, tol=1e-13, **given)
    with open_job((X, y), Settings(l1=0.02, l2=l2, **given)) as job:
        problem = job.formulate(any_strength=True).problem
    x = problem.point(best.coef, best.intercept) + distance * rng.normal(size=9)
    (loss,), (gradient,) = problem.evaluate(x)
    error = np.where(np.isin(np.arange(9), problem.free), 0.0, distance / 10)
    plane = tangent_gap.Plane(gradient + error * rng.uniform(-1, 1, 9), error, gradient @ x, loss)
    anchors = tangent_gap.anchor_sums(problem, x).reshape(2 * len(problem.free), -1)
    bound = tangent_gap.lower_bound(problem, 0.5, x, plane, anchors)
    assert bound <= best.objective * (1 + 1e-13)
    assert distance > 1e-4 or bound > best.objective * (1 - 1e-5 - 1000 * distance)


def random_window(rng, count, size):
    coordinates = np.flatnonzero(rng.random(size) < 0.5)
    is_fine, exponents = rng.random((count, len(coordinates))) < 0.7, rng.integers(-30, 0, (2, count))
    return Window(
        coordinates, rng.normal(size=is_fine.shape) * is_fine, is_fine, exponents, np.ones(count, bool), 0.0625
    )


@given(seeds, st.booleans(), st.integers(1, 10))
def test_a_message_gives_each_point_to_half_its_spacing_and_zeros_exactly(seed, opens, count):
    rng = np.random.default_rng(seed)
    last, sent = random_window(rng, 3 if opens else count, 30), random_window(rng, count, 30)
    sent.opens, sent.next, sent.hessian_precision, sent.lines = (
        opens,
        Next.SCOUT,
        0.25,
        np.arange(len(sent.coordinates))[::2],
    )
    heard = Window.decode(encoded := sent.encode(last, 30), last, 30, count)
    assert (np.abs(heard.points - sent.points) <= np.ldexp(0.5, sent.exponents[1, :, None])).all()
    assert not heard.points[sent.points == 0].any()
    for name in ("coordinates", "is_fine", "exponents", "is_live", "next", "hessian_precision", "lines", "opens"):
        np.testing.assert_array_equal(getattr(heard, name), getattr(sent, name))
    for damaged in (encoded[:-1], encoded + b"\0", b"\xff" + encoded[1:]):
        with pytest.raises(MessageError):
            Window.decode(damaged, last, 30, count)
