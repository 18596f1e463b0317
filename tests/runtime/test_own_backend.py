"""A backend of the user's own: threads that stand for processes."""

import threading

import numpy as np
import pytest
import threads
from oracle import make_rows, shards
from sklearn.base import clone

import thinwire

RANKS = 3


def in_threads(work):
    return threads.in_threads(work, RANKS)[0]


@pytest.fixture(scope="module")
def nodes():
    return shards(*make_rows("logistic"), cuts=(0.3, 0.6))


@pytest.mark.parametrize(("function", "keywords"), [("fit", {"l1": 0.01}), ("path", {"alphas": 3, "cv": 2})])
def test_threads_give_the_model_of_one_process(nodes, function, keywords):
    run, keywords = getattr(thinwire, function), keywords | {"loss": "logistic"}
    alone = run(nodes, **keywords)
    for future in in_threads(lambda backend: run([nodes[backend.rank]], engine=backend, **keywords)):
        np.testing.assert_array_equal(future.result().coef, alone.coef)
        assert future.result().rounds == alone.rounds
    for future in in_threads(lambda backend: thinwire.evaluate(alone, [nodes[backend.rank]], engine=backend)):
        assert future.result().pooled == pytest.approx(thinwire.evaluate(alone, nodes).pooled)


def test_each_thread_reads_its_share_of_the_files(tmp_path, nodes):
    for at, (X, y) in enumerate(nodes):
        np.savetxt(tmp_path / f"{at}.csv", np.column_stack([y, X[:, :2]]), delimiter=",", header="y,a,b", comments="")
    alone = thinwire.fit(tmp_path, target="y")
    for future in in_threads(lambda backend: thinwire.fit(tmp_path, target="y", engine=backend)):
        assert (future.result().coef == alone.coef).all() and future.result().counts.used == alone.counts.used


def test_an_estimators_clone_keeps_the_backend(nodes):
    pooled = thinwire.Ridge(tol=1e-12).fit(*map(np.concatenate, zip(*nodes, strict=True)))
    for future in in_threads(
        lambda backend: clone(thinwire.Ridge(tol=1e-12, engine=backend)).fit(*nodes[backend.rank])
    ):
        assert future.result().coef_ == pytest.approx(pooled.coef_, abs=1e-5)


def test_the_backend_surrounds_the_reading_of_rows_too(nodes):
    futures = in_threads(lambda backend: thinwire.fit([nodes[0]] if backend.rank else [], engine=backend))
    kinds = [type(future.exception()) for future in futures]
    assert kinds == [thinwire.InputError, threading.BrokenBarrierError, threading.BrokenBarrierError]


def test_several_processes_never_fit_alone_by_mistake(nodes):
    with pytest.raises(NotImplementedError, match="its own engine"):
        thinwire.fit(nodes, engine=type("Forgetful", (thinwire.Backend,), {"ranks": 2})())
